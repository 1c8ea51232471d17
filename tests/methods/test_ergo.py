"""ERGO rewrites the context when entropy jumps, where the chat agent would carry on."""

from functools import partial

import pytest
from support.games import calls_of
from support.hooks import ABCD, HELD_OUT, play, scripted_engine
from support.shipped import shipped

from saltus import logs
from saltus.methods.ergo.agent import REWRITE
from saltus.train import evaluate, train


def test_ergo_resets_at_a_jump_in_entropy_and_carries_on_from_there(monkeypatch):
    engine = scripted_engine(
        monkeypatch,
        ("a", 5),
        ("b", 5.25),  # The first turn has nothing to jump from.
        ("c", 5.75),
        ("all", 9),
        ("d", 7),  # A jump of just the threshold. The new reply is kept as it is.
        ("a", 7.25),  # It is compared with the new reply.
    )
    episode = play(
        engine, shipped("ergo").agent, partial(ABCD, lines=("one", "two", "three", "four")), HELD_OUT
    )
    assert [(step.action, step.signals["reset"]) for step in episode.steps] == list(
        zip("abda", (0, 0, 1, 0), strict=True)
    )
    draft, rewriter, again, later = calls_of(episode)[2:]
    assert (draft.role, draft.scored, rewriter.role) == ("discarded", [], "rewriter")
    fresh = "<|system|>Keep talking.<|end|><|user|>all<|end|><|assistant|>"
    assert [engine.template.decode(call.prompt) for call in (rewriter, again, later)] == [
        f"<|user|>one\ntwo\nthree\n\n{REWRITE}<|end|><|assistant|>",
        fresh,
        fresh + "d<|end|><|user|>four<|end|><|assistant|>",
    ]


def test_ergo_keeps_its_draft_if_the_rewrite_is_empty(monkeypatch):
    engine = scripted_engine(monkeypatch, ("a", 1), ("b", 2), ("", 1))
    step = play(engine, shipped("ergo").agent, max_turns=2).steps[1]
    assert (step.action, step.signals) == ("b", {"discarded": 0, "spike": 1, "reset": 0})


@pytest.mark.integration
def test_the_ergo_recipe_resets(tmp_path):
    small = {"model.name": "tiny", "warmup.updates": 1, "eval.tasks": 12, "deterministic": True}
    train("ergo", small | {"agent": {"threshold": 0.02, "rewrite_tokens": 2}}, out=tmp_path)
    steps = [step for episode in logs.read(tmp_path / "held_out/after.jsonl") for step in episode.steps]
    roles = {tuple(call.role for call in step.calls) for step in steps if step.signals["reset"]}
    assert roles == {("discarded", "rewriter", "policy")}
    assert "reset" not in evaluate(tmp_path, {"agent.name": "chat"}).signals
