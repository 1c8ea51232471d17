import copy
import math

import pytest
import torch
from support.models import gradient, random_model, relative_error

from saltus.adapt.recipe import read_recipe
from saltus.adapt.retriever.losses import adaptation
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.engine import head
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.methods.csplade.losses import transformed_cross_entropy
from saltus.retrieval.encoder import Encoder
from saltus.retrieval.settings import Compute, Encoding

TOKENIZER = tiny_tokenizer()


def test_the_transformed_cross_entropy_by_hand():
    # 1 + relu(H) is (4, 1, 2), so the first token has 4/7.
    loss = transformed_cross_entropy(torch.tensor([[3.0, -2, 1]]), torch.tensor([0]))
    assert loss == pytest.approx(-math.log(4 / 7))


@pytest.mark.parametrize("weight", [None, 0.5])
@pytest.mark.parametrize(
    ("length", "rows"), [(None, ["abcdefg", "abcdefg"]), (8, ["abcdefg<|end|>", "abcdefg"])]
)
def test_adaptation_equals_two_cross_entropies(length, rows, weight, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 300 * 5)
    model, compute = random_model(), Compute(device="cpu", batch_tokens=8)
    encoder = Encoder(copy.deepcopy(model), TOKENIZER, Encoding(variant="bidirectional"), compute)
    settings = read_recipe(
        RetrieverRecipe, "csplade", {"adaptation.length": length, "adaptation.weight": weight}
    )
    metrics = adaptation(encoder, ["abcdefg", " ", "abcdefg"], settings.adaptation, 0).backward(0)
    rows = [torch.tensor([0, *TOKENIZER.encode(row)]) for row in rows]
    logits = torch.cat([model(input_ids=row[None]).logits[0, :-1] for row in rows])
    losses = [
        torch.nn.functional.cross_entropy(values, torch.cat([row[1:] for row in rows]))
        for values in (logits, logits.relu().log1p())
    ]
    assert metrics["loss"] == pytest.approx((loss := losses[0] + (weight or 1) * losses[1]).item(), rel=1e-5)
    ours = torch.cat([parameter.grad.flatten() for parameter in encoder.network.model.parameters()])
    assert relative_error(ours, gradient(loss, model.parameters())) < 1e-4
    assert metrics["terms"] == pytest.approx((logits > 0).sum().item() / len(logits))
    assert settings.adaptation.updates
