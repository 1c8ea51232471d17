"""The interface that a user's estimator shares with the built-in ones."""

import math
import subprocess
import sys
import tomllib

import pytest
import tomli_w
from support.credit_cases import advantages, flat, walk

from saltus import Call, Episode, SaltusError, Step
from saltus.credit import Context, Credit, assign, estimator, methods

PAIR = [walk("S a X b Y", 1), walk("S c Z", 0)]


LATE = """
def late(group, gamma: float = 0.9):
    baseline = sum(episode.reward for episode in group) / len(group)
    return [[(e.reward - baseline) * gamma**left for left in reversed(range(len(e.steps)))] for e in group]
"""


def test_an_estimator_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_text(LATE)
    assert advantages(PAIR, f"{tmp_path}/mine.py:late", gamma=0.5) == [[0.25, 0.5], [-0.5]]


def test_a_result_is_a_number_a_sequence_or_a_credit():
    def mixed(group):
        yield from (2, (1, 3), Credit([4], weights=[0.5], value_targets=[7]))

    first, second, third = estimator(mixed)([PAIR[0], *PAIR]).credits
    assert flat(credit.advantages for credit in (first, second, third)) == [2, 2, 1, 3, 4]
    assert (third.weights.tolist(), third.value_targets[0].tolist()) == ([0.5], [7])


def test_a_batch_function_gets_all_usable_episodes_and_keeps_state():
    def counting(episodes, context, scale: float = 1):
        context.state["seen"] = context.state.get("seen", 0) + len(episodes)
        return [scale * context.progress] * len(episodes)

    count, context = estimator(counting, scale=4), Context(0.5, {"seen": 10})
    result = count([*PAIR, walk("S a X", None), walk("S a X", 1, "u")], context)
    assert (count.name, count.settings, context.state) == ("counting", {"scale": 4}, {"seen": 13})
    assert result.credits[3].advantages.tolist() == [2]


def test_token_advantages_cover_the_scored_tokens():
    calls = Call((1,), (2, 3, 4), "sfs"), Call((1,), (5,), "s")
    batch = [Episode("t", (Step("S", "a", 0.0, calls=calls), Step("X", "b", 1.0)))]

    def giving(*tokens):
        return estimator(lambda group: [Credit([0, 0], token_advantages=tokens)])(batch).credits[0]

    assert giving([1, 2, 3], None).token_advantages[0].tolist() == [1, 2, 3]
    for wrong in ([[1, 2, 3, 4], None], [[1, 2, 3]], [[1, 2, math.nan], None]):
        with pytest.raises(SaltusError, match="returned"):
            giving(*wrong)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda group: None, "must return a list"),
        (lambda group: {0: 1, 1: 2}, "must return a list"),
        (lambda group: [1], "1 results for 2 episodes"),
        (lambda group: [[1], [1]], r"shape \(1,\) where 2"),
        (lambda group: [1, Credit([1], weights=[1, 1])], "weights of shape"),
        (lambda group: [1, math.inf], "not a finite number.*task 't'"),
        (lambda group: [1, None], "not a finite number"),
        (lambda group: 1 / 0, "failed: ZeroDivisionError"),
        (lambda group: group.reverse() or [1, 2], "must not change its list"),
    ],
)
def test_a_faulty_estimator_is_named(body, message):
    def mine(group):
        return body(group)

    with pytest.raises(SaltusError, match=f"estimator 'mine'.*{message}"):
        estimator(mine)(PAIR)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("gigp", {}, "did you mean 'gigpo'"),
        ("gigpo", {"gama": 0.9}, "did you mean 'gamma'"),
        ("gigpo", {"gamma": 1.5}, "gamma"),
        ("grpo", {"pool": "rows"}, "'episodes' or 'steps'"),
        ("dr_grpo", {"divide_by_std": True}, "should be False"),
    ],
)
def test_bad_settings_are_refused(method, settings, message):
    with pytest.raises(SaltusError, match=message):
        estimator(method, **settings)


def test_defaults_survive_a_recipe_file():
    for method in methods():
        stated = {key: value for key, value in method.settings.items() if value is not None}
        required = {"threshold": 1.0} if method.name == "g_ra" else {}
        stated = tomllib.loads(tomli_w.dumps(stated | required))
        assert estimator(method.name, **stated).settings == method.settings | required


def test_an_empty_batch():
    result = estimator("salt")([])
    assert (result.credits, result.notes) == ([], [])
    assert result.metrics == {"groups": 0, "excluded": 0, "tied_groups": 1, "single_groups": 0}


def test_assign_clears_and_reports_what_it_leaves_out(caplog):
    stale = Episode("t", (Step("S", "a", None, advantage=5.0),))
    assert [episode.steps[0].advantage for episode in assign([stale, *PAIR], "rloo")] == [None, 1, -1]
    assert "left out 1 of 3" in caplog.text


def test_torch_is_never_imported():
    code = "import sys, saltus.credit, saltus.logs; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_rewards_too_large_to_add_count_as_missing():
    assert Episode("t", (Step("a", "b", 1e308),) * 2).reward is None
