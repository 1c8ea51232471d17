import pytest
from support.unlearning import FORGET, KEEP, OTHER_ANSWERS, Example


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_it_learns_right_and_random_answers_and_minimises_the_kl(lora_rank, tmp_path, monkeypatch):
    example = Example("sku_near", lora_rank, tmp_path, monkeypatch)
    mismatched = example.cross_entropy([(pair.question, other) for pair in FORGET for other in OTHER_ANSWERS])
    example.assert_loss_is(2.5 * example.cross_entropy(FORGET) + 2.5 * mismatched + example.kl(KEEP))
    assert example.recipe.train.subtract
