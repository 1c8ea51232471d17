import pytest
from support.unlearning import FORGET, Example


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_it_maximises_the_cross_entropy_and_adds_the_change(lora_rank, tmp_path, monkeypatch):
    example = Example("ascent", lora_rank, tmp_path, monkeypatch)
    example.assert_loss_is(-example.cross_entropy(FORGET))
    assert not example.recipe.train.subtract
