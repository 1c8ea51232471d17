import math

from support.credit_cases import advantages, credits_of, flat, near, scored
from support.shipped import shipped

from saltus.credit import estimator


def test_an_informative_turn_gets_a_bonus_and_a_wider_clip_that_can_act():
    recipe = shipped("a2tgpo")
    group = [scored([0, 1], gain=[0.5, 0]), scored([0, 0], gain=[0.1, 0])]
    credits = credits_of(group, recipe.credit.estimator)
    assert flat(credit.advantages for credit in credits) == near([1.3, 1, -1.3, -1])
    change = 0.3 * (2 / (1 + math.exp(-1)) - 1)
    assert flat(credit.clip_scales for credit in credits) == near([1 + change, 1, 1 - change, 1])
    assert recipe.train.minibatches == 2 and recipe.signals["gain"].settings["lead"] == "The answer is"


def test_a_gain_of_zero_is_still_a_turn():
    group = [scored([0, 0, 0], gain=[0, 0.25, 0]), scored([0, 0, 0], gain=[0.5, 0.25, 0])]
    assert flat(advantages(group, "a2tgpo", alpha=1)) == near([-(0.5**0.5), 0, 0, 0.5**0.5, 0, 0])


def test_a2tgpo_discounts_later_gains_and_can_leave_the_clip_alone():
    group = [scored([0, 0, 0], gain=[0, gain, 0]) for gain in (1, -1)]
    first, _ = estimator("a2tgpo", alpha=1, gamma=0.5, clip_range=0)(group).credits
    assert first.advantages == near([0.5 / 2**0.5, 1, 0]) and first.clip_scales == near([1, 1, 1])
