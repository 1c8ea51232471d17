from support.credit_cases import advantages, walk
from support.shipped import shipped


def test_it_divides_neither_by_the_deviation_nor_by_length():
    recipe = shipped("dr_grpo")
    assert advantages([walk("S a X b Y", 10), walk("S c Z", 0)], recipe.credit.estimator) == [[5, 5], [-5]]
    assert recipe.objective.aggregation == "episode_sum" != shipped("grpo").objective.aggregation
