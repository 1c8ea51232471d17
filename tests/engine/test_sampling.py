"""The sampler draws from the distribution that training scores, however replies are batched and cached."""

import asyncio
import math
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.games import Talk, calls_of, play
from support.models import (
    END,
    make_engine,
    nudge,
    plain_scores,
    random_calls,
    random_model,
    sample,
    sampled_logprobs,
)

from saltus import Call, SaltusError
from saltus.engine.generation import Request
from saltus.rollout import chat

PROMPT = (5, 6, 7)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_choices_are_drawn_as_often_as_training_scores_them(temperature):
    model = random_model()
    choices = ((10, END), (10, 11, END), (12, 13, 14, END), (12, 13, 15, END))
    calls = sample(
        make_engine(model), [Request(PROMPT, seed, 1, temperature, choices) for seed in range(3000)]
    )
    counts, one_each = Counter(call.reply for call in calls), {call.reply: call for call in calls}
    assert [one_each[choice].origins for choice in choices] == ["ss", "ssf", "sfsf", "sfsf"]
    probabilities = [plain_scores(model, [one_each[choice]])[0].sum().exp().item() for choice in choices]
    assert sum(probabilities) == pytest.approx(1)
    assert [counts[choice] / 3000 for choice in choices] == pytest.approx(probabilities, abs=0.03)


@pytest.mark.pitfall(35)
def test_a_models_default_top_k_and_penalties_are_off():
    model = random_model()
    model.generation_config.update(
        do_sample=True, top_k=1, top_p=0.1, repetition_penalty=9.0, temperature=0.1
    )
    calls = sample(make_engine(model), [Request(PROMPT, seed, 1) for seed in range(3000)])
    probabilities = model(torch.tensor([PROMPT])).logits[0, -1].softmax(-1).detach()
    shares = (
        torch.bincount(torch.tensor([call.reply[0] for call in calls]), minlength=len(probabilities)) / 3000
    )
    assert (shares.cumsum(0) - probabilities.cumsum(0)).abs().max() < 0.03


def test_a_logits_processor_need_not_normalise():
    def three_to_one(generations, logprobs):
        logits = torch.full_like(logprobs, -torch.inf)
        logits[:, 20], logits[:, 21] = 5 + math.log(3), 5
        return logits

    engine = make_engine()
    engine.logits_processor = three_to_one
    calls = sample(engine, [Request(PROMPT, seed, 1) for seed in range(20)])
    probabilities = {call.reply: math.exp(call.logprobs[0]) for call in calls}
    assert probabilities == pytest.approx({(20,): 0.75, (21,): 0.25})


def test_a_sample_hook_can_continue_a_reply_and_keeps_its_entropies():
    async def in_two_parts(request, sample):
        return await sample(request, await sample(replace(request, max_tokens=2), None))

    engine, request = make_engine(), Request(PROMPT, 0, 5, temperature=0, measure=True)
    [whole] = sample(engine, [request])
    engine.sample_hook = in_two_parts
    [joined] = sample(engine, [request])
    assert joined.reply == whole.reply and len(whole.reply) == 5
    assert joined.logprobs == pytest.approx(whole.logprobs, abs=1e-5)
    assert joined.signals["entropy"] == pytest.approx(whole.signals["entropy"], abs=1e-5)


def test_remote_samplers_do_not_silently_skip_a_logits_processor():
    engine = make_engine()
    engine.samplers, engine.logits_processor = (
        SimpleNamespace(ready=nullcontext),
        lambda _, logprobs: logprobs,
    )
    with pytest.raises(SaltusError, match="needs the local sampler"):
        sample(engine, [Request(PROMPT, 0, 1)])


def test_temperature_zero_is_greedy():
    model = random_model()
    [call] = sample(make_engine(model), [Request(PROMPT, 0, 6, 0.0)])
    assert call.prompt + call.reply == tuple(
        model.generate(torch.tensor([PROMPT]), max_new_tokens=6)[0].tolist()
    )


def test_a_reply_does_not_depend_on_its_neighbours():
    engine, requests = make_engine(), [Request((5, seed % 3 + 1), seed, 6) for seed in range(9)]
    assert [call.reply for call in sample(engine, requests)] == [
        sample(engine, [r])[0].reply for r in requests
    ]


def test_each_distinct_token_is_computed_once_across_turns_and_episodes():
    engine = make_engine()
    calls = calls_of(*play(engine, count=6, agent=partial(chat, cut_off="send"), reply_tokens=4))
    rows = [call.prompt + call.reply[:-1] for call in calls]
    distinct = len({row[: i + 1] for row in rows for i in range(len(row))})
    assert engine.network.computed == distinct < sum(map(len, rows)) / 3
    engine.score(calls)
    assert engine.network.computed == 2 * distinct


def test_a_single_choice_needs_no_model():
    engine = make_engine()
    [call] = sample(engine, [Request(PROMPT, 0, choices=((9, 8, END),))])
    assert (call.reply, call.origins, engine.network.computed) == ((9, 8, END), "fff", 0)


@pytest.mark.integration
@pytest.mark.parametrize(
    "trained", [{}, {"lora_rank": 2, "top_layers": 1}, {"share_prefixes": False}], ids=str
)
@pytest.mark.parametrize("budget", [75, 110, 200])
def test_a_small_cache_gives_the_same_episodes(budget, trained):
    def episodes(engine):
        played = []
        for seed in range(2):
            calls = calls_of(*play(engine, count=12, agent=partial(chat, cut_off="send"), reply_tokens=3))
            played.append(
                ([call.reply for call in calls], sampled_logprobs(calls), engine.score(calls[:4]).logprobs)
            )
            nudge(engine, seed=seed)
        return played

    small, large = episodes(make_engine(cache_tokens=budget, **trained)), episodes(make_engine(**trained))
    assert len(small[0][0]) == 36
    torch.testing.assert_close(small, large, atol=1e-4, rtol=0)


def test_a_request_that_is_given_up_frees_its_room():
    engine = make_engine(cache_tokens=300)

    async def impatient():
        long = asyncio.create_task(engine.sample(Request(PROMPT, 0, 280, temperature=0)))
        await engine.sample(Request(PROMPT, 1, 2))
        long.cancel()
        return await engine.sample(Request((9,) * 290, 2, 2))

    assert len(engine.run(impatient()).reply) == 2
    assert not engine.kv_cache.running and engine.kv_cache.reserved == 0


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(SaltusError, match="fit in 20 tokens"):
        sample(make_engine(cache_tokens=20), [Request(PROMPT, 0, 18)])


def test_broken_weights_are_reported_and_hang_nothing():
    engine = make_engine()
    nudge(engine, float("nan"))
    with pytest.raises(SaltusError, match="not finite"):
        play(engine, Talk, 3)


@pytest.mark.pitfall(39)
@pytest.mark.parametrize("trained", [{}, {"lora_rank": 2, "top_layers": 1}], ids=str)
def test_the_sampler_follows_a_change_of_weights(trained):
    engine, request = make_engine(**trained), Request(PROMPT, 0, 4, choices=((10, END), (11, END)))
    [old] = sample(engine, [request])
    nudge(engine, seed=1)
    [new] = sample(engine, [request])
    assert new.version == old.version + 1
    assert abs(engine.score([old]).logprobs.item() - old.logprobs[0]) > 1e-3
    assert engine.score([new]).logprobs.item() == pytest.approx(new.logprobs[0], abs=1e-5)


@pytest.mark.pitfall(36)
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_dropout_is_off(lora_rank):
    engine = make_engine(
        random_model("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5).train(), lora_rank=lora_rank
    )
    if lora_rank:
        for name, weight in engine.parameters.items():
            weight.data *= "lora_B" not in name
    engine.keep_reference()
    calls = random_calls(0)
    with engine.reference():
        reference = engine.score(calls).logprobs
    assert torch.equal(engine.score(calls).logprobs, engine.score(calls).logprobs)
    torch.testing.assert_close(engine.score(calls).logprobs, reference)


@pytest.mark.pitfall(40)
@pytest.mark.parametrize("trained", [{}, {"lora_rank": 2}, {"lora_rank": 2, "top_layers": 1}], ids=str)
def test_the_reference_stays_and_saved_weights_come_back(trained, tmp_path):
    model, calls = random_model(), random_calls(0)
    engine, other = make_engine(model, **trained), make_engine(model, **trained)
    engine.keep_reference()
    before = engine.score(calls).logprobs
    nudge(engine, seed=1)
    with engine.reference():
        reference = engine.score(calls).logprobs
    torch.testing.assert_close(reference, before, atol=1e-4, rtol=0)
    scores = engine.score(calls).logprobs
    assert scores.requires_grad and not torch.allclose(scores, reference, atol=0.01)
    engine.save(tmp_path)
    other.restore(tmp_path)
    torch.testing.assert_close(other.score(calls).logprobs, scores)


@pytest.mark.pitfall(14)
def test_what_follows_the_last_scored_token_is_never_computed():
    engine, call = make_engine(), Call(PROMPT, (10, 11, 12), "sff")
    beyond_the_vocabulary = replace(call, reply=(10, 10**6, 10**6))
    assert torch.equal(engine.score([call]).logprobs, engine.score([beyond_the_vocabulary]).logprobs)
