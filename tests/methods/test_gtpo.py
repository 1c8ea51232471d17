from support.credit_cases import advantages, flat, near, z
from support.shipped import shipped

from saltus import Episode, Step


def test_gtpo_pays_a_failure_for_code_like_a_success():
    def coded(action, reward, valid=True):
        return Episode("t", (Step("q", "", 0.0, valid=valid), Step("r", action, reward)))

    group = [coded("a b", 1.0), coded("so:\n```py\na c\n```", 0.0), coded("d", 0.0, valid=False)]
    assert flat(advantages(group, shipped("gtpo").credit.estimator)) == near(
        z([0.9, 1, 0.225, 0.25, -0.1, 0])
    )
    changed = advantages(group, "gtpo", gamma=0.5, alpha=1, format_penalty=2)
    assert flat(changed) == near(z([0.5, 1, 0.25, 0.5, -2, 0]))
    alike = advantages(group, "gtpo", encoder=lambda texts: [[1.0]] * len(texts))
    assert flat(alike) == near(z([0.9, 1, 0.45, 0.5, 0.35, 0.5]))
