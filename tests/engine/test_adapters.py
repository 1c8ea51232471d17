"""Every kind of adapter equals peft's own, and requests under different ones do not mix."""

import asyncio
import copy

import pytest
import torch
from support.models import (
    assert_matches_rows,
    make_engine,
    nudge,
    plain_scores,
    random_calls,
    random_model,
    relative_error,
    sample,
    sampled_logprobs,
    twin,
)

from saltus import SaltusError
from saltus.engine import Engine
from saltus.engine.cpu import kernels
from saltus.engine.generation import Request
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.engine.settings import EngineSettings, ModelSettings


def engine_with(model, kind):
    settings = ModelSettings(adapter=kind, lora_rank=2, top_layers=2)
    return Engine(copy.deepcopy(model), tiny_tokenizer(), settings, EngineSettings(device="cpu"))


@pytest.mark.parametrize("kind", ["dora", "ia3", "lokr"])
def test_each_kind_starts_as_nothing_and_equals_peft(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "SMALLEST_WEIGHT", 1)  # The fast path knows only a plain LoRA.
    engine, calls = engine_with(model := random_model(), kind), random_calls(0)
    with torch.no_grad():
        assert relative_error(engine.score(calls).logprobs, plain_scores(model, calls)[0]) < 1e-4
    nudge(engine)
    assert_matches_rows(engine, twin(engine, model, tmp_path), calls)
    (other := engine_with(model, kind)).restore(tmp_path)
    assert all(map(torch.equal, other.parameters.values(), engine.parameters.values()))
    with pytest.raises(SaltusError, match="does not fit"):
        engine_with(model, "lora").restore(tmp_path)


@pytest.mark.parametrize("settings", [{"top_layers": 1}, {}, {"share_prefixes": False}])
def test_requests_under_different_adapters_share_only_the_frozen_layers(settings, tmp_path):
    engine = make_engine(model := random_model(), lora_rank=2, **settings)
    plain = {}
    for number, name in enumerate(["ann", "bob", None]):
        nudge(engine, 0.3, number)
        plain[name] = twin(engine, model, tmp_path / str(name))
    ann, bob = (engine.load_adapter(tmp_path / name, name) for name in ("ann", "bob"))
    order = [ann, None, bob, ann, bob, None]
    calls = sample(
        engine, [Request((5, 6, 7, 8), 0, 3 + i, adapter=adapter) for i, adapter in enumerate(order)]
    )
    assert [call.adapter for call in calls] == [adapter and adapter.name for adapter in order]
    assert len({round(call.logprobs[0], 3) for call in calls}) == 3
    with torch.no_grad():
        for call in calls:
            expected = plain_scores(plain[call.adapter], [call])[0]
            torch.testing.assert_close(sampled_logprobs([call]), expected, atol=1e-4, rtol=0)
        sample(engine, [Request((5, 6), 0, 2, adapter=ann)])
        assert relative_error(engine.score(calls).logprobs, plain_scores(plain[None], calls)[0]) < 1e-4


def test_a_job_may_come_in_the_middle_of_a_reply():
    engine, request = make_engine(lora_rank=2, top_layers=1), Request((5, 6, 7), 1, 12)
    [alone] = sample(engine, [request])

    async def interrupted():
        reply, jobs = asyncio.create_task(engine.sample(request)), 0
        while not reply.done():
            jobs += await engine.compute(lambda: engine.clear_caches() or 1)
        return reply.result(), jobs

    call, jobs = engine.run(interrupted())
    assert call.reply == alone.reply and jobs > 2
