from support.credit_cases import HALF, advantages, close, flat, walk
from support.shipped import shipped


def test_only_a_step_from_a_shared_state_gets_a_step_term():
    group = [walk("S a X b W", 1), walk("S c Y d L", 0)]
    assert flat(advantages(group, shipped("gigpo").credit.estimator)) == close(
        [2 * HALF, HALF], [-2 * HALF, -HALF]
    )


def test_the_quicker_of_two_successes_is_preferred():
    # GRPO sees a tie. From S, the returns are 1 and 0.95.
    group = [walk("S a W", 1), walk("S b X c W", 1)]
    assert flat(advantages(group, shipped("gigpo").credit.estimator)) == close([HALF], [-HALF, 0])
