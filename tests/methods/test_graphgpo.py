from support.credit_cases import HALF, advantages, close, flat, walk
from support.shipped import shipped


def test_a_failure_is_not_blamed_for_a_step_on_the_way_to_a_success():
    group = [walk("S a X b W", 1), walk("S a X c L", 0), walk("S d L", 0)]
    # In units of 1 / sqrt(3), Z(R) is 2, -1, -1, and the steps from S score 1, 1, -2.
    unit = 3**-0.5
    expected = close([3 * unit, 2 * unit + HALF], [0, -unit - HALF], [-3 * unit])
    assert flat(advantages(group, shipped("graphgpo").credit.estimator)) == expected


def test_graphgpo_credits_a_loser_for_nearing_anothers_success():
    group = [
        walk("S a X b W", 0, success=True),
        walk("S a X c L", 0, success=False),
        walk("S d L", 0, success=False),
    ]
    # X is 1 from the goal and S is 2, so L counts as 3: q is 4 for a, 8 for b, and 1 for c and d.
    result = advantages(group, "graphgpo", gamma=0.5, goal_reward=8, step_weight=2, divide_by_std=False)
    assert flat(result) == close([2, 7], [2, -7], [-4])


def test_graphgpo_weighs_its_episode_term():
    group = [walk("S a W", 1), walk("S b L", 0)]
    assert flat(advantages(group, "graphgpo", episode_weight=2, step_weight=0)) == close(
        [2 * HALF], [-2 * HALF]
    )
