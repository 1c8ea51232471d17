from support.credit_cases import HALF, advantages, close, flat, walk, z
from support.shipped import shipped


def test_a_step_is_credited_with_the_value_of_its_next_state():
    group = [walk("S a X b W", 1), walk("S a X c L", 0)]
    # V(S) = 0.95^2 / 2 and V(X) = 0.95 / 2. The steps from S tie, and those from X get +-HALF.
    first, won, _, lost = z([0.475 - 0.45125, 1 - 0.475, 0.475 - 0.45125, 0 - 0.475])
    expected = close([HALF + first, 2 * HALF + won], [-HALF + first, -2 * HALF + lost])
    assert flat(advantages(group, shipped("g2po").credit.estimator)) == expected


def test_g2po_takes_any_success_at_its_own_reward():
    group = [walk("S a X b W", 1), walk("S a X c L", 0)]
    # V(S) = 1/8 and V(X) = 1/4. W is 1/4, 1 and 1/4, 0. The gains are 1/8, 3/4 and 1/8, -1/4, with mean 3/16.
    expected = close([0.5 - 1 / 16, 0.5 + 0.5 + 9 / 16], [-0.5 - 1 / 16, -0.5 - 0.5 - 7 / 16])
    assert flat(advantages(group, "g2po", gamma=0.5, divide_by_std=False)) == expected
