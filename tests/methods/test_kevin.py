from support.credit_cases import advantages, close, flat, near, walk, z
from support.shipped import shipped


def test_an_early_score_beats_a_late_one_at_the_first_turn():
    group = [walk("S a X b Y", [1, 0]), walk("S a X b Y", [0, 1])]  # GRPO sees a tie.
    assert flat(advantages(group, shipped("kevin").credit.estimator)) == near(z([1, 0, 0.4, 1]))


def test_another_discount():
    # The returns are 2, 4 and 0.
    assert flat(advantages([walk("S a X b Y", 4), walk("S a X", 0)], "kevin", gamma=0.5)) == close(
        [0, 1], [-1]
    )
