"""Hooks, on a real engine whose sampler is told what to say, and how unsure to be of it."""

import asyncio
import pickle
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from support.games import Talk, attempts, calls_of
from support.harness import assert_learns
from support.models import make_engine, random_model
from support.runs import metrics_of

from saltus import SaltusError, logs
from saltus.engine import sampler
from saltus.engine.tiny import tiny_tokenizer
from saltus.envs import Observation
from saltus.methods.ergo.agent import REWRITE, ergo
from saltus.methods.t2po.agent import Gauge, Settled, t2po
from saltus.recipe.load import load_recipe
from saltus.rollout import Arena, RolloutSettings, chat
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.hooks import hooked
from saltus.train import evaluate, train

[HELD_OUT] = attempts()
TRAINING = replace(HELD_OUT, group="group")
ABCD = partial(Talk, choices=tuple("abcd"))


@pytest.fixture(scope="module")
def engine():
    tokenizer = tiny_tokenizer()
    return make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


@pytest.fixture
def say(engine, monkeypatch):
    """Each reply is a text and its tokens' entropies, of which the last holds for the rest."""
    waiting, spoken = [], {}

    def draw(generations, hidden, head):
        for generation in generations:
            if generation not in spoken:
                spoken[generation] = waiting.pop(0)
            (text, *entropies), at = spoken[generation], len(generation.reply)
            token = (*engine.template.encode(text), engine.template.end_token)[at]
            entropy = entropies[min(at, len(entropies) - 1)]
            generation.append(token, -1.0, (entropy, entropy, 20 - entropy))

    monkeypatch.setattr(sampler, "draw", draw)
    return lambda *replies: waiting.extend(replies)


def play(engine, agent, env=ABCD, attempt=TRAINING, **settings):
    [episode] = Arena(engine, env, agent, RolloutSettings(reply_tokens=20, **settings)).play([attempt])
    assert not episode.error
    return episode


def through(hook):
    return lambda env, model: chat(env, hooked(env, model, hook))


def record(episode):
    return [[(call.text, call.role, call.origins) for call in step.calls] for step in episode.steps]


def test_only_the_draft_that_is_played_has_a_loss(engine, say):
    async def second_of_three(turn):
        return [await turn.ask() for _ in range(3)][1]

    say(("a", 1), ("b", 1), ("c", 1))
    episode = play(engine, through(second_of_three), max_turns=1)
    assert record(episode) == [[("a", "discarded", "ff"), ("b", "policy", "sf"), ("c", "discarded", "ff")]]
    assert (episode.steps[0].action, episode.steps[0].signals) == ("b", {"discarded": 2})


def test_a_reply_that_the_hook_forces_has_no_loss(engine):
    async def overrule(turn):
        return replace(await turn.ask(), action="d")

    episode = play(engine, through(overrule))
    assert [step.action for step in episode.steps] == ["d"] * 3
    assert not any(call.scored for call in calls_of(episode))


def test_the_manuals_hook_asks_again_and_stops(engine, say):
    names, page = {}, (Path(__file__).parents[2] / "docs/hooks.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    say(*((letter, 1) for letter in "aabbbb"))
    episode = play(engine, names["no_repeats"])
    assert [step.action for step in episode.steps] == ["a", "b"]
    assert [bool(call.scored) for call in calls_of(episode)] == [True, False, True, False, False, False]
    assert (episode.ending, episode.success, episode.metadata) == ("turn_limit", False, {"stopped": True})


def test_other_roles_and_the_other_side_pass_the_hook_by(engine):
    class TwoSides(Talk):
        def reset(self, task, seed):
            return Observation(self.lines.pop(0), self.choices, actor="opponent")

    async def twice(turn):
        await turn.ask()
        return await turn.ask()

    async def agent(env, model):
        ask = partial(hooked(env, model, twice).chat, [{"role": "user", "content": "?"}], choices="ab")
        while not env.done:
            await asyncio.gather(ask(), ask(role="planner"))
            await env.step("a")

    episode = play(engine, agent, TwoSides, max_turns=2)
    roles = [[call.role for call in step.calls] for step in episode.steps]
    assert roles == [["policy", "planner"], ["discarded", "policy", "planner"]]


def test_a_hook_must_return_a_reply(engine):
    async def forgetful(turn):
        await turn.ask()

    with pytest.raises(SaltusError, match="a hook returns the reply to play"):
        play(engine, through(forgetful))


def test_uncertainty_is_scaled_by_what_the_episode_has_shown_so_far():
    first = {"entropy": [1, 3, 2], "top_surprise": [8, 4, 7]}
    # H is 1/2, 1, 1/2 and C is 1/2, 0, 3/4.
    assert Gauge(0.25).uncertainty(first) == pytest.approx([0.5, 1, 0.3125])
    assert Gauge(0.25).score(first) == pytest.approx(0.15625 ** (1 / 3))
    # Within 1..3 and 4..8, and then at the end of both: U is 1/4 * 3/4 + 3/4 * 3/4, and 0.
    second = {"entropy": [2.5, 0.5], "top_surprise": [5, 9]}
    assert Gauge(0.25).after(first).score(second) == pytest.approx((0.75 * 1e-8) ** 0.5)


@pytest.mark.parametrize(("least", "written"), [(1, "pqrst"), (7, "pqrstuv")])
def test_t2po_ends_settled_reasoning_with_tags_that_have_no_loss(engine, say, least, written):
    # U is 0.5, 1, 0.5, 0.55, 0.5, 0.5, ...: the last two changes average 0.5, 0.275, 0.05, 0.025, 0.
    say(("pqrstuvwxyz", 1, 3, 2, 2.1, 2), ("a", 2))
    episode = play(engine, partial(t2po, least=least, window=2, settled=0.1, reasoning_tokens=9), max_turns=1)
    assert record(episode) == [[(written, "policy", "s" * len(written)), ("a", "policy", "sf")]]
    assert engine.template.decode(calls_of(episode)[1].prompt).endswith(f"<think>{written}</think>\n\n")
    rule = Settled(Gauge(0.5), least, 2, 0.1)
    assert pickle.loads(pickle.dumps(rule)) == rule


def test_t2po_redraws_a_turn_that_is_as_unsure_as_the_last(engine, say):
    say(("a", 1), ("b", 11))  # Scores of 0.5 and 1. From here on, a score is (entropy - 1) / 10.
    say(("a", 9), ("c", 6))  # 0.8 is within 0.3 of 1, and 0.5 is not.
    say(("d", 6))  # No change at all is exempt.
    say(("a", 7), ("b", 5), ("c", 8))  # All are too near, and the retries run out.
    episode = play(engine, partial(t2po, reasoning_tokens=0), partial(ABCD, lines="12345"))
    assert [step.action for step in episode.steps] == list("abcdc")
    assert [step.signals["uncertainty"] for step in episode.steps] == pytest.approx([0.5, 1, 0.5, 0.5, 0.7])
    assert [[len(call.scored) for call in step.calls] for step in episode.steps] == [
        [1],
        [1],
        [0, 1],
        [1],
        [0, 0, 1],
    ]


def test_t2po_leaves_held_out_episodes_alone(engine):
    eager = partial(t2po, least=1, window=1, settled=2, progress=2, reasoning_tokens=4)
    plain = record(play(engine, partial(chat, reasoning_tokens=4), attempt=HELD_OUT))
    assert record(play(engine, eager, attempt=HELD_OUT)) == plain != record(play(engine, eager))


def test_a_fork_comes_to_its_parents_decisions(engine):
    agent = partial(t2po, least=1, window=1, settled=2, progress=2, reasoning_tokens=4)
    parent = play(engine, agent)
    child = play(engine, agent, attempt=branch(TRAINING.task, Fork(parent, 2), "child"))
    ours, theirs = ([call for step in own.steps[:2] for call in step.calls] for own in (child, parent))
    assert [(call.reply, call.role) for call in ours] == [(call.reply, call.role) for call in theirs]
    assert "discarded" in {call.role for call in ours} and not any(call.scored for call in ours)


def test_ergo_resets_at_a_jump_in_entropy_and_carries_on_from_there(engine, say):
    say(("a", 5), ("b", 5.25))  # The first turn has nothing to jump from.
    say(("c", 5.75), ("all", 9), ("d", 7))  # A jump of just the threshold. The new reply is kept as it is.
    say(("a", 7.25))  # It is compared with the new reply.
    episode = play(engine, ergo, partial(ABCD, lines=("one", "two", "three", "four")), HELD_OUT)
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


def test_ergo_keeps_its_draft_if_the_rewrite_is_empty(engine, say):
    say(("a", 1), ("b", 2), ("", 1))
    step = play(engine, ergo, max_turns=2).steps[1]
    assert (step.action, step.signals) == ("b", {"discarded": 0, "spike": 1, "reset": 0})


def test_the_ergo_recipe_resets(tmp_path):
    small = {"model.name": "tiny", "warmup.updates": 1, "eval.tasks": 12, "deterministic": True}
    train("ergo", small | {"agent": {"threshold": 0.02, "rewrite_tokens": 2}}, out=tmp_path)
    steps = [step for episode in logs.read(tmp_path / "held_out/after.jsonl") for step in episode.steps]
    roles = {tuple(call.role for call in step.calls) for step in steps if step.signals["reset"]}
    assert roles == {("discarded", "rewriter", "policy")}
    assert "reset" not in evaluate(tmp_path, {"agent.name": "chat"}).signals


SERVER = {"cluster": {"server": "vllm", "urls": ["http://localhost:1"]}}
ENDPOINT = {"endpoint": {"base_url": "http://localhost:1", "model": "any"}}


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [("t2po", SERVER, "cluster.server"), ("ergo", SERVER, "cluster.server"), ("ergo", ENDPOINT, "base_url")],
)
def test_a_sampler_that_cannot_measure_is_refused(name, changes, said):
    with pytest.raises(SaltusError, match=f"uncertainty, which .*{said}"):
        load_recipe(name, changes)


@pytest.mark.slow
def test_t2po_learns(tmp_path):
    changes = {
        "env.things": 1,
        "agent": {"history": 0, "system": "", "reasoning_tokens": 3, "least": 2, "window": 1, "settled": 0.6},
        "objective.entropy.weight": 0.05,
        "warmup": {"teacher": "expert", "updates": 3},
        "train": {"updates": 40, "learning_rate": 1e-3},
        "eval": {"tasks": 24, "attempts": 4},
    }
    assert_learns("t2po", changes, tmp_path, margin=0.2)
    assert any(row["signal_discarded"] for row in metrics_of(tmp_path / "real"))
