from dataclasses import replace

import pytest
from support.credit_cases import HALF, advantages, close, flat, walk
from support.shipped import shipped

from saltus import Call, SaltusError
from saltus.credit import Context, estimator


def spoken(episode, *tokens):
    steps = (
        replace(step, calls=(Call((1,), (2,) * n, "s" * n),))
        for step, n in zip(episode.steps, tokens, strict=True)
    )
    return replace(episode, steps=tuple(steps))


def test_successes_are_ranked_by_turns_and_then_by_tokens():
    group = [spoken(walk("S a W", 1, success=True), 2), spoken(walk("S b X c W", 1, success=True), 1, 1)]
    # GRPO sees a tie. The first took fewer turns, but more tokens in its first turn.
    expected = close([HALF - 0.1 * HALF], [-HALF + 0.1 * HALF, -HALF])
    assert flat(advantages(group, shipped("planpo").credit.estimator)) == expected


def test_the_weight_of_tokens_follows_its_schedule():
    group = [
        spoken(walk("S a X", 6, success=True), 3),
        spoken(walk("S a X b Y", 6, success=True), 6, 2),
        spoken(walk("S a X b Y", 5, success=False), 1, 1),
    ]
    # R / T is 6, 3, 0. R / L is 2, 1, 0 at turn 1, and 3, 0 at turn 2. Half way, the weight is 0.075.
    credits = estimator("planpo", divide_by_std=False)(group, Context(progress=0.5)).credits
    assert flat(credit.advantages for credit in credits) == close([3.075], [0, 0.1125], [-3.075, -3.1125])
    rising = estimator("planpo", divide_by_std=False, first_weight=1, last_weight=5)
    assert rising(group, Context(progress=0.25)).credits[0].advantages == close([3 + 2])


@pytest.mark.parametrize(("success", "lacking"), [(None, "`success`"), (True, "tokens")])
def test_planpo_says_what_it_lacks(success, lacking):
    with pytest.raises(SaltusError, match=lacking):
        advantages([walk("S a X", 1, success=success)], "planpo")
