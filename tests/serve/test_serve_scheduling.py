"""One client's request, however it is slow, keeps no other waiting."""

import asyncio
import json
import threading

import pytest
from support.models import make_engine, random_model

from saltus.engine import sampler
from saltus.engine.adapters import Adapter
from saltus.engine.generation import Request
from saltus.serve import scheduling
from saltus.serve.model import ServedModel
from saltus.serve.protocol import ApiError, Chat


def chat(text="hi", **options):
    body = {"model": "m", "messages": [{"role": "user", "content": text}], "temperature": 0, **options}
    return Chat.read(json.dumps(body).encode())


def answer(served, text="hi", **options):
    return served.answer(chat(text, **options), lambda _: None, False)


def serving(**settings):
    return ServedModel(make_engine(random_model(max_position_embeddings=4096), **settings), "m")


def without_end(monkeypatch):
    def draw(generations, hidden, head):
        for generation in generations:
            generation.append(100, 0.0)

    monkeypatch.setattr(sampler, "sample_next_tokens", draw)


def overtakes(served, slow, has_begun, quick):
    """Whether `quick` is answered first, though it is sent only once `slow` is under way."""

    async def race():
        task = asyncio.create_task(slow)
        while not (has_begun() or task.done()):
            await asyncio.sleep(0)
        await quick
        return not task.done(), task.cancel()

    return served.engine.run(race())[0]


def test_a_request_that_is_far_too_long_is_refused_after_a_glance(monkeypatch):
    served, sizes = serving(), []
    tokenizer = served.engine.template.tokenizer
    encode = type(tokenizer).encode

    def counting(self, text, **options):
        sizes.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "encode", counting)
    long = "a 1 " * 400_000
    tool = {"type": "function", "function": {"name": "f", "description": long}}
    call = {"id": "1", "function": {"name": "f", "arguments": long}}
    for options in (
        {"text": long},
        {"tools": [tool]},
        {"messages": [{"role": "assistant", "content": f"{long}</think>"}]},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        {"messages": [{"role": "user", "content": ""}] * 8000},
    ):
        with pytest.raises(ApiError, match="maximum context length is 4096"):
            served.engine.run(answer(served, **options))
    assert sum(sizes) < 150_000


def test_slow_templates_hold_up_no_other_request(monkeypatch):
    served, released, waiting = serving(), threading.Event(), []
    render = served.engine.template.render

    def slow_render(messages, tools):
        if messages[0]["content"] == "slow":
            waiting.append(1)
            assert released.wait(20)
        return render(messages, tools)

    async def many():  # More than a default pool has threads.
        await asyncio.gather(*(answer(served, "slow", max_tokens=1) for _ in range(40)))

    monkeypatch.setattr(served.engine.template, "render", slow_render)
    try:
        assert overtakes(served, many(), lambda: len(waiting) == 40, answer(served, max_tokens=1))
    finally:
        released.set()


def test_a_long_prompt_is_read_between_the_tokens_of_others():
    served = serving(batch_tokens=32)
    slow, network = answer(served, "z" * 4000, max_tokens=1), served.engine.network
    assert overtakes(served, slow, lambda: network.computed, answer(served, max_tokens=3))
    assert network.computed < 2000


def test_a_reply_that_may_fill_the_cache_leaves_room_for_others(monkeypatch):
    served = serving(cache_tokens=4096)
    without_end(monkeypatch)
    slow, network = answer(served, max_tokens=4090), served.engine.network
    assert overtakes(served, slow, lambda: network.computed, answer(served, "other", max_tokens=20))
    assert network.computed < 2000


def test_a_long_reply_gives_another_adapter_its_turn(monkeypatch):
    engine = make_engine(random_model(max_position_embeddings=4096), lora_rank=2)
    turns = scheduling.ChunkedSampler(engine, take_turns=True)
    without_end(monkeypatch)
    slow, quick = (
        turns.sample(Request((5, 6), 0, most, adapter=Adapter(name, engine.state_dict())), lambda _: None)
        for name, most in (("ann", 4000), ("bob", 3))
    )
    assert overtakes(ServedModel(engine, "m"), slow, lambda: engine.network.computed, quick)
    assert engine.network.computed < 2000


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_pieces_change_no_reply_and_compute_nothing_twice(share_prefixes, monkeypatch):
    served = serving(batch_tokens=16, share_prefixes=share_prefixes)
    engine, text = served.engine, "a long question " * 5
    monkeypatch.setattr(scheduling, "CHUNK_TOKENS", 3)
    call = engine.run(answer(served, text, max_tokens=11)).source
    assert not share_prefixes or engine.network.computed == len(call.prompt + call.reply) - 1
    whole = engine.run(engine.sample(Request(call.prompt, 0, 11, 0.0)))
    assert (call.reply, call.cut_off) == (whole.reply, True)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"stop": "x" * 257}, "stop.0"),
        ({"messages": [1] * 100_000}, "messages"),
        ({"messages": [{"role": "user"}] * 8193}, "messages"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}] * 1025}, "tools"),
        ({"choices": ["x"] * 4097}, "choices"),
        ({"choices": ["x" * 1025]}, "choices.0"),
        ({"choices": ["x" * 1000] * 132}, "choices"),
        ({"stream_options": {"other": True}}, "stream_options.other"),
    ],
)
def test_what_would_slow_every_token_is_refused(options, param):
    with pytest.raises(ApiError) as refused:
        chat(**options)
    assert refused.value.body["error"]["param"].startswith(param)
