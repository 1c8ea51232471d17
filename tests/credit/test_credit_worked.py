"""Small cases worked by hand, for the methods and options that have no vectors."""

import math
from dataclasses import replace

import pytest
from credit_cases import advantages, flat, scored, walk

from saltus import Call, SaltusError
from saltus.credit import Context, estimator

HALF = 0.5**0.5  # Z of either of two different values, with the sample deviation.


def close(*values):
    return pytest.approx(flat(values), abs=2e-4)


def test_gagpo():
    group = [walk("S a X b W", 8), walk("S a X c L", 0)]
    # V(S) = 2 and V(X) = 4, so the surprises are 0, +4 and 0, -4; a quarter of the second reaches the first.
    assert flat(advantages(group, "gagpo", gamma=0.5, lam=0.5, divide_by_std=False)) == close(
        [1, 4], [-1, -4]
    )


def test_gagpo_gives_nothing_where_no_state_is_shared():
    assert set(flat(advantages([walk("A a B b C", 0.35), walk("D a E", 0)], "gagpo"))) == {0}


def test_hgpo_with_the_episode_term_and_other_weights():
    group = [walk("S a X", 1), walk("S b Y", 0)]
    # Level 0 is +-0.707 with weight 1, and level 1 is +-1 with weight 2^alpha.
    expected = (HALF + 4) / 5
    assert flat(advantages(group, "hgpo", with_episode_term=True, alpha=2)) == close([expected], [-expected])


def test_hgpo_looks_no_further_back_than_the_episodes_go():
    group = [walk("S a X b W", 1), walk("S a X c L", 0)]
    assert advantages(group, "hgpo", history=10**12) == advantages(group, "hgpo", history=1)


def test_sage_pays_no_code_in_place_of_the_reward():
    group = [scored([1]), scored([1], no_code=[1])]
    assert advantages(group, "sage", no_code=-3) == [[2], [-2]]


def test_drift_charges_for_invalid_and_repeated_actions():
    clean, repeating = walk("S a X b Y", 1), walk("S a X a Y", 2)
    invalid = replace(clean, steps=(replace(clean.steps[0], valid=False), clean.steps[1]))
    found = advantages([clean, repeating, invalid], "drift", gamma=0.5, beta=1, invalid_cost=2, repeat_cost=3)
    # G is 0.5, 1 - 3 / 2 and 0.5 - 2.
    assert [math.log(own[-1] / found[0][-1]) for own in found] == close([0, -1, -2])


def test_graphgpo_credits_a_loser_for_nearing_anothers_success():
    group = [
        walk("S a X b W", 0, success=True),
        walk("S a X c L", 0, success=False),
        walk("S d L", 0, success=False),
    ]
    # X is 1 from the goal and S is 2, so L counts as 3: q is 4 for a, 8 for b, and 1 for c and d.
    found = advantages(group, "graphgpo", gamma=0.5, goal_reward=8, step_weight=2, divide_by_std=False)
    assert flat(found) == close([2, 7], [2, -7], [-4])


def test_graphgpo_weighs_its_episode_term():
    group = [walk("S a W", 1), walk("S b L", 0)]
    assert flat(advantages(group, "graphgpo", episode_weight=2, step_weight=0)) == close(
        [2 * HALF], [-2 * HALF]
    )


def test_g2po_takes_any_success_at_its_own_reward():
    group = [walk("S a X b W", 1), walk("S a X c L", 0)]
    # V(S) = 1/8 and V(X) = 1/4. W is 1/4, 1 and 1/4, 0. The gains are 1/8, 3/4 and 1/8, -1/4, with mean 3/16.
    expected = close([0.5 - 1 / 16, 0.5 + 0.5 + 9 / 16], [-0.5 - 1 / 16, -0.5 - 0.5 - 7 / 16])
    assert flat(advantages(group, "g2po", gamma=0.5, divide_by_std=False)) == expected


def test_kevin():
    # The returns are 2, 4 and 0.
    assert flat(advantages([walk("S a X b Y", 4), walk("S a X", 0)], "kevin", gamma=0.5)) == close(
        [0, 1], [-1]
    )


def test_stepo():
    assert flat(advantages([walk("S a X b Y", 1), walk("S a X", 0)], "stepo")) == close(
        [HALF / 2] * 2, [-HALF]
    )


def test_mapo():
    group = [walk("S a X b Y", [0, 2]), walk("S a X b Y", [2, 0])]
    # The returns tie at turn 1 and are +-1 at turn 2. The immediate rewards are -1, +1 and +1, -1.
    assert flat(advantages(group, "mapo", alpha=0.25)) == close([-0.75, 1], [0.75, -1])


def spoken(episode, *tokens):
    steps = (
        replace(step, calls=(Call((1,), (2,) * n, "s" * n),))
        for step, n in zip(episode.steps, tokens, strict=True)
    )
    return replace(episode, steps=tuple(steps))


def test_planpo():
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


def test_mt_grpo():
    group = [walk("S a X b Y", [2, 1]), walk("S a X b Y c Z", [0, 1, 2]), walk("S a X", 0)]
    # The outcomes 1, 2, 0 have Z of 0, 1, -1. The rewards before are 2, 1, 0. The totals are 3, 3, 0.
    assert flat(advantages(group, "mt_grpo", turn_weight=0.5)) == close([0.5, 0], [1, 1, 1], [-2 / 3**0.5])


def test_g_ra_shuts_out_what_was_collected_on_the_way_to_a_failure():
    group = [walk("S a X b Y", [5, 0]), walk("S a X b Y", [1, 1])]
    assert flat(advantages(group, "dr_grpo")) == close([1.5, 1.5], [-1.5, -1.5])
    assert flat(advantages(group, "g_ra", threshold=1, base="dr_grpo")) == close([-1, -1], [1, 1])
    with pytest.raises(SaltusError, match="threshold has no default"):
        estimator("g_ra")
