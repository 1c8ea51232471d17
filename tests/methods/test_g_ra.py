import pytest
from support.credit_cases import advantages, close, flat, walk, z
from support.shipped import shipped

from saltus import SaltusError
from saltus.credit import estimator


def test_step_rewards_count_only_with_a_good_outcome():
    group = [walk("S a X b Y", [5, 0.5]), walk("S a X b Y", [1, 1]), walk("S a X b Y", [0, 1])]
    assert flat(advantages(group, shipped("g_ra").credit.estimator)) == close(
        *([score] * 2 for score in z([0.5, 2, 1]))
    )


def test_g_ra_shuts_out_what_was_collected_on_the_way_to_a_failure():
    group = [walk("S a X b Y", [5, 0]), walk("S a X b Y", [1, 1])]
    assert flat(advantages(group, "dr_grpo")) == close([1.5, 1.5], [-1.5, -1.5])
    assert flat(advantages(group, "g_ra", threshold=1, base="dr_grpo")) == close([-1, -1], [1, 1])
    with pytest.raises(SaltusError, match="threshold has no default"):
        estimator("g_ra")
