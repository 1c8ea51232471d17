"""Early stopping ends a training episode at twice the expert's length."""

from dataclasses import replace
from functools import partial

from support.games import attempts
from support.models import make_engine
from support.roles import Lookup
from support.shipped import shipped

from saltus import Task
from saltus.rollout import Arena, RolloutSettings
from saltus.train.sources.base import SourceContext
from saltus.train.tasks import TaskOrder


def test_a_policy_that_only_searches_is_stopped_after_four_turns_of_nine():
    async def only_searches(env, model):
        while not env.done:
            reply = await model.chat([{"role": "user", "content": "Go."}], choices=["search red"])
            await env.step(reply.action)

    recipe = shipped("early_stop")
    agent = replace(recipe.agent.build(), agent=only_searches)
    arena = Arena(make_engine(), partial(Lookup, turns=9), agent, RolloutSettings(tasks=1, group_size=2))
    source = recipe.source(SourceContext(arena, TaskOrder([Task("t")], 0), None, None, ""))
    episodes = source.next_batch(1, {})  # The expert searches once, and then answers.
    assert [(len(episode.steps), episode.metadata) for episode in episodes] == [(4, {"stopped": True})] * 2
    assert source.observe(1, episodes, None, {}) == {"budget": 4, "stopped": 1, "expert_failures": 0}
    assert len(arena.play(attempts())[0].steps) == 9
