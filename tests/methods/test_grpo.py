from support.credit_cases import advantages, close, flat, walk
from support.shipped import shipped


def test_every_step_gets_the_standardised_reward_of_its_episode():
    group = [walk("S a X b Y", [5, 15]), walk("S a X", 10), walk("S c Z", 0)]
    assert flat(advantages(group, shipped("grpo").credit.estimator)) == close([1, 1], [0], [-1])
