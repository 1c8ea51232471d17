from dataclasses import replace

import numpy as np
import pytest
from support.credit_cases import advantages, flat, walk, wander
from support.shipped import shipped

from saltus import Episode, Image, SaltusError, Step
from saltus.credit import Context, Credit, estimator

EXAMPLE = [
    walk("S a X c M e N g W", 1),
    walk("S a X d Y", 0),
    walk("S b Z c M e N h L", 0),
    walk("S b Z c M e N g W", 1),
]
IN_SIXTHS = {
    1: [[0, 3, 1, 3], [0, -3], [0, 0, 1, -3], [0, 0, 1, 3]],
    2: [[0, 3, 3, 3], [0, -3], [0, 0, 0, -3], [0, 0, 0, 3]],
    3: [[0, 3, 3, 3], [0, -3], [0, 0, 0, -3], [0, 0, 0, 3]],
}


def matches(episodes, **settings):
    return flat(credit.matches.tolist() for credit in estimator("salt", **settings)(episodes).credits)


def test_as_it_ships_it_merges_grpos_advantages_over_four_moves():
    # GRPO gives every step +-sqrt(3) / 2, and the mean alone gives +-1 / 2.
    expected = np.array(flat(IN_SIXTHS[3])) / 6 * 3**0.5
    assert flat(advantages(EXAMPLE, shipped("salt").credit.estimator)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("history", IN_SIXTHS)
def test_worked_example(history):
    result = advantages(EXAMPLE, "salt", history=history, base="dr_grpo")
    assert flat(result) == pytest.approx(np.array(flat(IN_SIXTHS[history])) / 6)


def test_shares_merged_and_changed():
    metrics = estimator("salt", history=1)(EXAMPLE).metrics
    # The two steps "g W" merge, but with an equal advantage.
    assert (metrics["merged"], metrics["changed"]) == (11 / 14, 9 / 14)


@pytest.mark.parametrize("seed", range(5))
def test_keeps_the_sum_and_the_range_of_its_base(seed):
    group = wander(seed, tasks=1, size=12)
    base, merged = flat(advantages(group, "grpo")), flat(advantages(group, "salt", history=1))
    assert merged != pytest.approx(base)
    assert sum(merged) == pytest.approx(sum(base))
    assert min(base) - 1e-12 <= min(merged) and max(merged) <= max(base) + 1e-12


@pytest.mark.parametrize("history", [1, 2, 3])
def test_more_history_only_splits(history):
    group = wander(0, tasks=1, size=100)
    short, long = matches(group, history=history), matches(group, history=history + 1)
    assert len(set(zip(short, long, strict=True))) == len(set(long)) > len(set(short))


def test_a_step_that_every_episode_takes_gets_zero():
    group = [walk(f"S a X {action} Y", reward) for action, reward in zip("bcd", [0.1, 0.7, 0.3], strict=True)]
    assert [values[0] for values in advantages(group, "salt")] == [0, 0, 0]


def test_a_repeated_edge_counts_each_time():
    group = [walk("S a X a X a X", 1), walk("S a X a X", 0)]
    assert advantages(group, "salt", history=1, base="dr_grpo")[1] == pytest.approx([0, 1 / 6])


def test_a_step_with_no_next_observation_never_merges():
    assert advantages([walk("S a X b", 1), walk("S a X b", 0)], "salt", base="rloo") == [[0, 1], [0, -1]]


def test_state_keys_override_observations():
    def keyed(path, reward, last):
        episode = walk(path, reward, final_state=last)
        return replace(episode, steps=(replace(episode.steps[0], state="start"),))

    assert matches([keyed("S a X", 1, "1"), keyed("T a Y", 0, "1"), keyed("S a X", 0, "2")]) == [0, 0, 1]


def test_settings_pass_to_the_base():
    group = [walk("S a X", 1), walk("S b Y c Z d W", 0)]
    assert advantages(group, "salt", pool="steps", divide_by_std=False) == [[0.75], [-0.25] * 3]


def test_a_base_from_a_file(tmp_path):
    (tmp_path / "base.py").write_text("def raw(group):\n    return [e.reward for e in group]\n")
    base = f"{tmp_path}/base.py:raw"
    assert advantages(EXAMPLE[:2], "salt", base=base) == [[0.5, 1, 1, 1], [0.5, 0]]
    with pytest.raises(SaltusError, match=r"passes pool to its base.*no such setting"):
        estimator("salt", base=base, pool="episodes")


def test_a_base_gets_the_context():
    def scheduled(episodes, context):
        return [context.progress] * len(episodes)

    assert estimator("salt", base=scheduled)(EXAMPLE, Context(0.25)).credits[1].advantages[1] == 0.25


def test_weights_of_a_base_are_not_dropped_silently():
    def weighted(group):
        return [Credit([1], weights=[2])]

    with pytest.raises(SaltusError, match="advantages alone"):
        advantages([walk("S a X", 1)], "salt", base=weighted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base": "rloo", "divide_by_std": True}, "no such setting"),
        ({"base": "gigpo"}, "unknown base"),
        ({"similarity": 0.9}, "both or neither"),
        ({"encoder": "numpy:array"}, "both or neither"),
        ({"similarity": 0.9, "encoder": "./absent.py:embed"}, "no file"),
        ({"history": 0}, "history"),
    ],
)
def test_bad_settings_are_refused_before_any_episode(settings, message):
    with pytest.raises(SaltusError, match=message):
        estimator("salt", **settings)


def by_angle(texts):
    """The text "30" lies at 30 degrees."""
    angles = np.radians([float(text) for text in texts])
    return 5 * np.stack([np.cos(angles), np.sin(angles)], axis=1)


SOFT = {"similarity": np.cos(np.radians(15)), "encoder": by_angle}


def test_soft_matching_needs_source_action_and_target():
    paths = ["0 0 0", "10 10 10", "90 0 0", "0 90 0", "0 0 90"]
    assert matches([walk(path, 0) for path in paths], **SOFT) == [0, 0, 1, 2, 3]


def test_soft_matching_compares_with_the_first_of_a_cluster_only():
    assert matches([walk(f"0 {action} 0", 0) for action in (0, 10, 20, 12)], **SOFT) == [0, 0, 1, 0]


def test_soft_matching_reads_text_and_keeps_pictures_apart():
    views = [("0", Image(b"a")), ("10", Image(b"a")), ("0", Image(b"b"))]
    group = [Episode("t", (Step(view, "0", 0.0, state=f"key {view[0]}"),), "0") for view in views]
    assert matches(group, **SOFT) == [0, 0, 1]


def test_each_text_is_embedded_once():
    asked = []

    def one_hot(texts):
        asked.append(sorted(texts))
        return np.eye(len(texts))

    batch = wander(0)
    assert advantages(batch, "salt", similarity=1, encoder=one_hot) == advantages(batch, "salt")
    assert asked == [["S", "X", "Y", "a", "b"]]


@pytest.mark.parametrize("encoder", [lambda texts: [1.0], lambda texts: [[np.nan]] * len(texts), by_angle])
def test_a_faulty_encoder_is_blamed(encoder):
    with pytest.raises(SaltusError, match=r"^the encoder"):
        advantages(EXAMPLE, "salt", similarity=0.9, encoder=encoder)


@pytest.mark.slow
def test_a_real_encoder_merges_paraphrases(tmp_path, caplog):
    from saltus.engine.models.embedding import encoder

    name = "sentence-transformers/all-MiniLM-L6-v2"
    actions = ["open the fridge", "open the refrigerator", "go to sleep"]
    group = [Episode("t", (Step("You are in a kitchen.", action, 0.0),), "Done.") for action in actions]
    assert matches(group, similarity=0.85, encoder=name) == [0, 0, 1]

    beside_a_long_text = encoder(name)(["word " * 600, "a mug", "\ud800"])[1]
    assert beside_a_long_text == pytest.approx(encoder(name)(["a mug"])[0], abs=1e-5)
    assert "only the first 512 tokens" in caplog.text
    with pytest.raises(SaltusError, match="cannot load the encoder"):
        estimator("salt", similarity=0.9, encoder=str(tmp_path))
