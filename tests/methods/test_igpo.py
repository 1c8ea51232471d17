import math

from support.credit_cases import advantages, flat, near, scored
from support.shipped import shipped


def test_the_answer_is_scored_after_words_that_suit_any_task():
    assert shipped("igpo").signals["gain"].settings["lead"] == "The answer is"


def test_igpo_normalises_and_then_accumulates():
    group = [scored([0, 1], gain=[0.5, 0]), scored([0, 0], gain=[-0.5, 0])]
    # Together, 0.5, 1, -0.5 and 0 have mean 0.25 and variance 5/16.
    unit = 1 / math.sqrt(5)
    assert flat(advantages(group, shipped("igpo").credit.estimator)) == near(
        [4 * unit, 3 * unit, -4 * unit, -unit]
    )
    assert flat(advantages(group, "igpo", together=False, gamma=0.5)) == near([1.5, 1, -1.5, -1])
