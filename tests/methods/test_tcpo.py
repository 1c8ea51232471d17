from dataclasses import replace

from support.credit_cases import advantages, flat, near, scored, z
from support.shipped import shipped


def test_progress_hindsight_and_resamples_are_compared_by_turn():
    scores = [[0.5, 0.25, 1, 1], [0.5, 0.5, 0.5], [1, 0.25, 0.25]]
    tries = [[0.1, 0, 0, 0], [0, 0, 0], [0, 0, 0]]
    group = [scored([0] * len(v), score=v, counterfactual=c) for v, c in zip(scores, tries, strict=True)]
    # At the second turn none improves. The best later scores are 1, 0.5 and 0.25, and the third has fallen.
    by_turn = [
        z([0.6, 0.5, 1]),
        z([1 - 0.375, 0.5 - 0.625, 0.25 - 0.75 - 0.75]),
        z([0.5, 0, -0.75]),
    ]
    first, second, third = zip(*by_turn, strict=True)
    assert flat(advantages(group, shipped("tcpo").credit.estimator)) == near([*first, 0, *second, *third])
    stays = [scored([0, 0], score=[v, 1], counterfactual=[0, 0]) for v in (1, 0.95)]
    assert [values[1] for values in advantages(stays, "tcpo")] == near([0.5**0.5, -(0.5**0.5)])
    # Once both count as solved, the second gains the bonus too, and 0.05 of progress.
    assert [values[1] for values in advantages(stays, "tcpo", solved=0.9)] == near([-(0.5**0.5), 0.5**0.5])
    assert [values[1] for values in advantages(stays, "tcpo", stay_bonus=0.01)] == near(
        [-(0.5**0.5), 0.5**0.5]
    )


def test_a_reply_that_was_cut_off_scores_nothing():
    cut = replace(scored([0], counterfactual=[0]), ending="reply_length")
    assert flat(advantages([cut, scored([0], score=[0.5], counterfactual=[0])], "tcpo")) == near(z([0, 0.5]))
