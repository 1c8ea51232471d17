from support.credit_cases import HALF, advantages, close, flat, walk
from support.shipped import shipped


def test_a_longer_shared_history_weighs_more():
    group = [walk("S a X b W", 1), walk("T a X c L", 0), walk("S a X d L", 0)]
    # At X, all three give scores of 1.41, -0.71 and -0.71, with weight 2. The two that came from S give +-1,
    # with weight 3. No other step starts from T, and there is no episode term.
    expected = close([1, (2 * 2**0.5 + 3) / 5], [0, -HALF], [-1, (-2 * HALF - 3) / 5])
    assert flat(advantages(group, shipped("hgpo").credit.estimator)) == expected


def test_hgpo_with_the_episode_term_and_other_weights():
    group = [walk("S a X", 1), walk("S b Y", 0)]
    # Level 0 is +-0.707 with weight 1, and level 1 is +-1 with weight 2^alpha.
    expected = (HALF + 4) / 5
    assert flat(advantages(group, "hgpo", with_episode_term=True, alpha=2)) == close([expected], [-expected])


def test_hgpo_looks_no_further_back_than_the_episodes_go():
    group = [walk("S a X b W", 1), walk("S a X c L", 0)]
    assert advantages(group, "hgpo", history=10**12) == advantages(group, "hgpo", history=1)
