import math

from support.credit_cases import advantages, near, scored
from support.shipped import shipped

from saltus.credit import estimator


def test_cpo_goes_by_the_verdict_and_leaves_an_unreadable_one_out():
    group = [scored([reward], verdict=[verdict]) for reward, verdict in [(1, 0.2), (0, 0.8), (0, math.nan)]]
    assert advantages(group, shipped("cpo").credit.estimator) == [near([-(0.5**0.5)]), near([0.5**0.5]), None]
    assert advantages(group, "cpo", reward_weight=1)[0] == near([0.5**0.5])
    assert estimator("cpo")(group).notes == ["left out 1 of 3 episodes: 1 had an unreadable verdict"]
