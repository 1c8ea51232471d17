import math

import pytest
import torch
from support.models import make_engine
from support.unlearning import FORGET, KEEP, Example
from torch.nn.functional import logsigmoid

from saltus.adapt.unlearning.losses import Batch, backward
from saltus.adapt.unlearning.recipe import Loss
from saltus.methods.door.losses import refuse


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_it_refuses_repels_and_rehearses(lora_rank, tmp_path, monkeypatch):
    example = Example("door", lora_rank, tmp_path, monkeypatch)
    refusal = example.cross_entropy([("spy a?", "I don't know."), ("spy b?", "Ask b.")], torch.sum)
    original = example.logprobs(FORGET, torch.sum, example.original).detach()
    npo = -4 * logsigmoid(-0.5 * (example.logprobs(FORGET, torch.sum) - original)).mean()
    example.assert_loss_is(0.2 * (refusal + npo) + 0.8 * example.cross_entropy(KEEP, torch.sum))
    assert not example.recipe.train.subtract


def test_the_refusal_and_beta_are_settings():
    engine = make_engine()
    engine.keep_reference()
    batch = Batch(engine, Loss(repel=1, beta=4, refusal="No."), FORGET, KEEP, FORGET, seed=0)
    assert [engine.template.decode(call.reply[:-1]) for call, _ in refuse(batch)] == ["No.", "Ask b."]
    assert backward(batch)["repel"] == pytest.approx(2 / 4 * math.log(2), abs=1e-4)
