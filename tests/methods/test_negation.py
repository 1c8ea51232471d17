import pytest
from support.unlearning import FORGET, Example


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_it_learns_the_answers_and_subtracts_the_change(lora_rank, tmp_path, monkeypatch):
    example = Example("negation", lora_rank, tmp_path, monkeypatch)
    example.assert_loss_is(example.cross_entropy(FORGET))
    assert example.recipe.train.subtract
