from support.credit_cases import advantages, close, flat, near, walk, z
from support.shipped import shipped


def test_a_td_error_reaches_earlier_steps_discounted():
    group = [walk("S a X b W", 1), walk("S a X c L", 0)]
    # The TD errors are 0 from S and +-0.5 from X, of which 0.95 * 0.8 reaches the step before.
    assert flat(advantages(group, shipped("gagpo").credit.estimator)) == near(z([0.38, 0.5, -0.38, -0.5]))


def test_other_discounts_and_no_deviation():
    group = [walk("S a X b W", 8), walk("S a X c L", 0)]
    # V(S) = 2 and V(X) = 4, so the TD errors are 0, +4 and 0, -4; a quarter of the second reaches the first.
    assert flat(advantages(group, "gagpo", gamma=0.5, lam=0.5, divide_by_std=False)) == close(
        [1, 4], [-1, -4]
    )


def test_gagpo_gives_nothing_where_no_state_is_shared():
    assert set(flat(advantages([walk("A a B b C", 0.35), walk("D a E", 0)], "gagpo"))) == {0}
