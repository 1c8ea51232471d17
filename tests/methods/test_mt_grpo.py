from support.credit_cases import HALF, advantages, close, flat, walk
from support.shipped import shipped


def test_a_good_tool_call_is_not_blamed_for_a_wrong_answer():
    group = [walk("S a X b Y", [1, 0]), walk("S a X b Y", [0, 1])]  # GRPO sees a tie.
    assert flat(advantages(group, shipped("mt_grpo").credit.estimator)) == close([0, -HALF], [0, HALF])


def test_episodes_of_one_turn_and_of_three():
    group = [walk("S a X b Y", [2, 1]), walk("S a X b Y c Z", [0, 1, 2]), walk("S a X", 0)]
    # The outcomes 1, 2, 0 have Z of 0, 1, -1. The rewards before are 2, 1, 0. The totals are 3, 3, 0.
    assert flat(advantages(group, "mt_grpo", turn_weight=0.5)) == close([0.5, 0], [1, 1, 1], [-2 / 3**0.5])
