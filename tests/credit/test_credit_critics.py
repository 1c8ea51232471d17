"""Methods that read a critic, shape rewards or give weights, on cases worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.credit_cases import advantages, flat, scored

from saltus import Call, Episode, Step
from saltus.credit import estimator


def step(reward, *calls):
    """Each call is a list of values; None stands for a forced token."""
    made = (
        Call(
            (1,),
            (2,) * len(values),
            "".join("f" if value is None else "s" for value in values),
            signals={"value": tuple(99 if value is None else value for value in values)},
        )
        for values in calls
    )
    return Step("", "", reward, calls=tuple(made))


TWO_TURNS = Episode("t", (step(1.0, [1, None], [2]), step(8.0, [4, 6])))


def gae(*episodes, **settings):
    """The advantages of all tokens, or of all steps, and the targets."""
    credits = estimator("gae", **{"whiten": False, **settings})(episodes).credits
    result = [np.concatenate(credit.token_advantages or [credit.advantages]) for credit in credits]
    return np.concatenate(result).tolist(), flat(np.concatenate(credit.value_targets) for credit in credits)


@pytest.mark.parametrize(
    ("settings", "expected", "targets"),
    [
        # Surprises: 0, 1, -1, 2.
        ({"level": "token"}, [0.21875, 0.875, -0.5, 2], [1.21875, 2.875, 3.5, 8]),
        # At first tokens: 1 + 2 - 1 and 8 - 4.
        ({"level": "turn"}, [3, 4], [4, 8]),
        # At last tokens: 1 + 1.5 - 2 and 8 - 6. So turns have advantages 0.75 and 2, and returns 2.75 and 8.
        ({"level": "both"}, [0.1875, 0.75, -0.5, 2], [1.1875, 2.75, 3.5, 8]),
        ({"level": "both", "inner_reward": "advantage"}, [-0.3125, -1.25, -2, -4], [0.6875, 0.75, 2, 2]),
    ],
)
def test_gae(settings, expected, targets):
    assert gae(TWO_TURNS, gamma=0.5, lam=0.5, turn_gamma=0.25, **settings) == (expected, targets)


def test_whitening_is_over_the_batch_and_comes_after_the_targets():
    other = Episode("another task", (step(0.0, [3]),))
    result, targets = gae(TWO_TURNS, other, level="turn", whiten=True)
    assert result == pytest.approx(np.array([5, 1, -6]) / math.sqrt(31)) and targets == [9, 8, 0]
    result, targets = gae(TWO_TURNS, other, whiten=True)  # 8, 7, 4, 2 and -3.
    assert result == pytest.approx(np.array([4.4, 3.4, 0.4, -1.6, -6.6]) / math.sqrt(19.3))
    assert targets == [9, 9, 8, 8, 0]
    assert gae(other, whiten=True) == ([-3], [0])


@pytest.mark.parametrize("level", ["token", "turn", "both"])
@pytest.mark.parametrize("calls", [[[None]], []], ids=["forced", "no call"])
def test_a_step_without_a_decision_pays_the_decision_before(level, calls):
    steps = (
        step(5.0, *calls),
        step(0.25, [1], [2]),
        step(0.75, *calls),
        step(0.0, [4, 6]),
        step(8.0, *calls),
    )
    [credit], [plain] = (
        estimator("gae", level=level, gamma=0.5)([episode]).credits
        for episode in (Episode("t", steps), TWO_TURNS)
    )
    assert credit.advantages.tolist() == [0, plain.advantages[0], 0, plain.advantages[1], 0]
    first, second = map(list, plain.value_targets)
    assert list(map(list, credit.value_targets)) == [[], first, [], second, []]
    assert advantages([Episode("t", (step(5.0, [None]),)), TWO_TURNS], "gae", level=level)[0] == [0]


def test_critic_lead_and_uniform_need_no_reward():
    episodes = [scored([None, None], lead=[0.5, -2]), scored([1], lead=[3])]
    assert advantages(episodes, "critic_lead") == [[0.5, -2], [3]]
    assert advantages(episodes, "uniform") == [[1, 1], [1]]


def test_dapo_charges_for_length_up_to_its_cost():
    group = [scored([0, 1], tokens=[4, second]) for second in (2, 3, 6, 20)]
    shaped = np.array([1, 0.875, 0.5, 0.5])
    result = advantages(group, "dapo", longest=10, buffer=4, cost=0.5)
    assert flat(result) == pytest.approx(((shaped - shaped.mean()) / (shaped.std(ddof=1) + 1e-6)).repeat(2))


def with_token_rewards(episode, *rewards):
    given = iter(rewards)
    calls = [[replace(c, signals={**c.signals, "own": next(given)}) for c in s.calls] for s in episode.steps]
    return Episode(
        "t", tuple(replace(s, calls=tuple(calls)) for s, calls in zip(episode.steps, calls, strict=True))
    )


@pytest.mark.parametrize(
    ("level", "targets"),
    [
        ("token", [7.75, 8, 7, 8]),
        ("turn", [7.75, 7]),
        # The second turn's penalty never reaches the first, whose return is 1 + 0.9 * 8.
        ("both", [7.95, 8.2, 7, 8]),
    ],
)
def test_gae_with_a_reward_for_each_token(level, targets):
    episode = with_token_rewards(TWO_TURNS, (-0.25, 99), (0,), (-1, 0))
    assert gae(episode, level=level, turn_gamma=0.9, token_reward="own")[1] == pytest.approx(targets)


def test_two_levels_give_turns_their_returns_whatever_the_values():
    episode = Episode("t", (step(1.0, [3]), step(0.0, [-7]), step(5.0, [0.5])))
    assert gae(episode, level="both", turn_gamma=0.9)[1] == pytest.approx([5.05, 4.5, 5])


def test_a_critic_needs_no_groups():
    assert not estimator("gae")([TWO_TURNS]).notes and estimator("grpo")([TWO_TURNS]).notes


def test_sage_pays_no_code_in_place_of_the_reward():
    group = [scored([1]), scored([1], no_code=[1])]
    assert advantages(group, "sage", no_code=-3) == [[2], [-2]]
