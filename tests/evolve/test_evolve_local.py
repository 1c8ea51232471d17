"""Local models as speakers, and every recipe with a real one."""

import json
from functools import partial

import pytest

from saltus.engine import Engine
from saltus.engine.settings import ModelSettings
from saltus.envs.quiz import Quiz
from saltus.evolve.writer import Writer, WriterSettings
from saltus.methods.memo.insights import Operations
from saltus.methods.prompt_replay.search import TurnFeedback
from saltus.rollout import Arena, RolloutSettings, chat
from saltus.rollout.local import LocalChatModel
from saltus.train import evolve, train
from saltus.train.held_out import attempts_at


@pytest.fixture(scope="module")
def engine():
    return Engine.load(ModelSettings(name="tiny", lora_rank=0))


@pytest.mark.parametrize("form", [TurnFeedback, Operations])
def test_even_a_random_model_fills_in_a_form(form, engine):
    writer = Writer(WriterSettings(text_chars=12, temperature=1), lambda: LocalChatModel(engine), 0)
    replies = writer.write(["Write."] * 12, form, 0)
    assert all(replies) and len(set(map(str, replies))) > 3


def test_a_reply_that_is_cut_off_or_a_prompt_that_is_too_long_is_invalid(engine):
    writer = Writer(WriterSettings(reply_tokens=20), lambda: LocalChatModel(engine), 0)
    assert writer.write(["Write.", "x" * 10_000], TurnFeedback, 0) == [None, None] and writer.invalid == 2


@pytest.mark.parametrize("reasoning", [0, 3])
def test_a_speaker_plays_as_the_model_that_trains(reasoning, engine):
    agent, settings = (
        partial(chat, history=0, reasoning_tokens=reasoning),
        RolloutSettings().model_copy(update={"temperature": 0}),
    )
    attempts = attempts_at(Quiz().tasks("test")[:6])
    plain = Arena(engine, Quiz, agent, settings).play(attempts)
    frozen = Arena(LocalChatModel(engine), Quiz, agent, settings).play(attempts)
    for ours, theirs in zip(frozen, plain, strict=True):
        assert [s.signals["tokens"] for s in ours.steps] == [
            sum(len(c.reply) for c in s.calls) for s in theirs.steps
        ]
        assert [step.action for step in ours.steps] == [step.action for step in theirs.steps]


SMALL = {
    "ann": {"evolve.batch": 2, "rollout.reply_tokens": 4},
    "polca": {"evolve": {"candidates": 1, "minibatch": 1}, "rollout.reply_tokens": 4},
    "prompt_replay": {"evolve": {"episodes": 1, "rewrites": 1}, "env.max_steps": 2},
    "memo": {"evolve": {"population": 2, "deals": 1, "keep": 0.5}},
    "inspo": {"source": {"proposals": 1, "proxy_tasks": 1}},
    "slea_rl": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALL)
def test_each_recipe_runs_with_a_real_model(recipe, tmp_path):
    changes = {
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "eval": {"tasks": 1, "validation_tasks": 1},
    }
    changes |= {"writer": {"model": "policy", "text_chars": 20, "excerpt_chars": 100}, **SMALL[recipe]}
    if recipe in ("inspo", "slea_rl"):
        sizes = {"rollout": {"tasks": 2, "group_size": 2}, "warmup.updates": 0, "train.updates": 1}
        train(recipe, changes | sizes, out=tmp_path)
    else:
        evolve(recipe, changes | {"budget.rounds": 1}, out=tmp_path)
    replies = map(json.loads, (tmp_path / "replies.jsonl").read_text().splitlines())
    assert [json.loads(reply["answer"]["text"]) for reply in replies if reply["account"] == "writer"]
