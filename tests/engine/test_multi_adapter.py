"""Adapters that train side by side must each equal a plain model of their own."""

import copy
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from support.models import (
    DEVICE,
    gradient,
    plain_scores,
    random_calls,
    random_model,
    relative_error,
    sample,
    sampled_logprobs,
)

from saltus.engine.generation import Request
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.engine.multi_adapter import MultiAdapterEngine
from saltus.engine.scoring import token_ranges
from saltus.engine.settings import EngineSettings, ModelSettings


def shake(engine, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in engine.trainable().values():
            weight += 0.05 * torch.randn(weight.shape, generator=generator).to(weight)
    engine.weights_changed()


@pytest.mark.parametrize("top_layers", [None, 2])
def test_each_call_is_sampled_scored_and_trained_under_its_own_adapter(top_layers, tmp_path):
    model, settings = random_model(), EngineSettings(device=DEVICE, dtype="float32", batch_tokens=24)
    lora = ModelSettings(lora_rank=4, top_layers=top_layers)
    engine = MultiAdapterEngine(copy.deepcopy(model), tiny_tokenizer(), lora, settings)
    engine.add("other")
    calls = [replace(call, adapter=[None, "other"][i % 2]) for i, call in enumerate(random_calls(0))]
    shake(engine, 0)
    engine.keep_reference()
    with torch.no_grad():
        before = engine.score(calls).logprobs
    shake(engine, 1)
    engine.save(tmp_path)
    plain = {
        name: PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / folder, is_trainable=True).eval()
        for name, folder in [(None, "."), ("other", "roles/other")]
    }

    def by_rows(calls):
        return torch.cat([plain_scores(plain[call.adapter], [call])[0] for call in calls])

    sampled = sample(
        engine, [Request((5, 6, 7), 0, 3, adapter=adapter) for adapter in (None, engine.adapters["other"])]
    )
    assert relative_error(sampled_logprobs(sampled), by_rows(sampled)) < 1e-4
    expected, places = by_rows(calls), token_ranges(calls)
    assert relative_error(engine.score(calls).logprobs, expected) < 1e-4 < relative_error(before, expected)
    with engine.reference():
        assert relative_error(engine.score(calls).logprobs, before) < 1e-5

    coefficients = torch.linspace(-1, 2, len(expected), device=expected.device)
    for indices, scores in engine.micro_batches(calls):
        (coefficients[[place for index in indices for place in places[index]]] @ scores.logprobs).backward()
    weights = [
        dict(peft_model.named_parameters())[key] for peft_model in plain.values() for key in engine.parameters
    ]
    wanted = gradient(coefficients @ expected, weights)
    assert relative_error(torch.cat([w.grad.flatten() for w in engine.trainable().values()]), wanted) < 1e-4
    assert float(engine.gradient_norm()) == pytest.approx(float(wanted.norm()), rel=1e-4)
