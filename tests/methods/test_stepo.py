from support.credit_cases import HALF, advantages, close, flat, walk
from support.shipped import shipped


def test_the_steps_of_an_episode_share_its_advantage():
    assert flat(
        advantages([walk("S a X b Y", 1), walk("S a X", 0)], shipped("stepo").credit.estimator)
    ) == close([HALF / 2] * 2, [-HALF])
