"""Hooks, on a real engine whose sampler is told what to say, and with what entropy."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest
from support.games import Talk, calls_of
from support.hooks import TRAINING, play, record, scripted_engine

from saltus import SaltusError
from saltus.envs import Observation
from saltus.methods.t2po.agent import t2po
from saltus.recipe.load import load_recipe
from saltus.rollout import chat
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.hooks import hooked


def through(hook):
    return lambda env, model: chat(env, hooked(env, model, hook))


def test_only_the_draft_that_is_played_has_a_loss(monkeypatch):
    async def second_of_three(turn):
        return [await turn.ask() for _ in range(3)][1]

    engine = scripted_engine(monkeypatch, ("a", 1), ("b", 1), ("c", 1))
    episode = play(engine, through(second_of_three), max_turns=1)
    assert record(episode) == [[("a", "discarded", "ff"), ("b", "policy", "sf"), ("c", "discarded", "ff")]]
    assert (episode.steps[0].action, episode.steps[0].signals) == ("b", {"discarded": 2})


def test_a_reply_that_the_hook_forces_has_no_loss(monkeypatch):
    engine = scripted_engine(monkeypatch)

    async def overrule(turn):
        return replace(await turn.ask(), action="d")

    episode = play(engine, through(overrule))
    assert [step.action for step in episode.steps] == ["d"] * 3
    assert not any(call.scored for call in calls_of(episode))


def test_a_hook_can_ask_again_and_stop(monkeypatch):
    async def no_repeats(turn):
        for _ in range(3):
            reply = await turn.ask()
            if not turn.env.steps or reply.action != turn.env.steps[-1].action:
                return reply
        return turn.stop()

    engine = scripted_engine(monkeypatch, *((letter, 1) for letter in "aabbbb"))
    episode = play(engine, through(no_repeats))
    assert [step.action for step in episode.steps] == ["a", "b"]
    assert [bool(call.scored) for call in calls_of(episode)] == [True, False, True, False, False, False]
    assert (episode.ending, episode.success, episode.metadata) == ("turn_limit", False, {"stopped": True})


def test_other_roles_and_the_other_side_pass_the_hook_by(monkeypatch):
    engine = scripted_engine(monkeypatch)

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


def test_a_hook_must_return_a_reply(monkeypatch):
    engine = scripted_engine(monkeypatch)

    async def forgetful(turn):
        await turn.ask()

    with pytest.raises(SaltusError, match="a hook returns the reply to play"):
        play(engine, through(forgetful))


def test_a_fork_comes_to_its_parents_decisions(monkeypatch):
    engine = scripted_engine(monkeypatch)
    agent = partial(t2po, least=1, window=1, settled=2, progress=2, reasoning_tokens=4)
    parent = play(engine, agent)
    child = play(engine, agent, attempt=branch(TRAINING.task, Fork(parent, 2), "child"))
    ours, theirs = ([call for step in member.steps[:2] for call in step.calls] for member in (child, parent))
    assert [(call.reply, call.role) for call in ours] == [(call.reply, call.role) for call in theirs]
    assert "discarded" in {call.role for call in ours} and not any(call.scored for call in ours)


SERVER = {"cluster": {"server": "vllm", "urls": ["http://localhost:1"]}}
ENDPOINT = {"endpoint": {"base_url": "http://localhost:1", "model": "any"}}


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [("t2po", SERVER, "cluster.server"), ("ergo", SERVER, "cluster.server"), ("ergo", ENDPOINT, "base_url")],
)
def test_a_sampler_that_cannot_measure_is_refused(name, changes, said):
    with pytest.raises(SaltusError, match=f"the agent {name} needs .*{said}"):
        load_recipe(name, changes)
