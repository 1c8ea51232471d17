from support.credit_cases import advantages, close, flat, walk
from support.shipped import shipped


def test_the_baseline_is_the_mean_of_the_other_episodes():
    group = [walk("S a X b Y", 3), walk("S a X", 1), walk("S c Z", 0)]
    assert flat(advantages(group, shipped("rloo").credit.estimator)) == close(
        [3 - 0.5] * 2, [1 - 1.5], [0 - 2]
    )
