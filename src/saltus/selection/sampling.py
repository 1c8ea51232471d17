"""Fresh actions at states that were met before, for a critic to judge. The environment never sees them."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from saltus.aio import gather
from saltus.engine.generation import Request
from saltus.records import Call, Episode, Step
from saltus.rollout import Arena
from saltus.rollout.played import decided
from saltus.rollout.replies import parse
from saltus.selection.building import part_of
from saltus.signals import Means


def again(arena: Arena, calls: Sequence[Call], draw: Random) -> list[Call]:
    """A new reply to each call's prompt."""
    engine = arena.engine

    async def one(call: Call, seed: int) -> Call:
        most = min(arena.settings.reply_tokens, engine.context_length - len(call.prompt))
        with engine.stream() as stream:
            request = Request(call.prompt, seed, most, arena.settings.temperature, call.choices, (), stream)
            return await engine.sample(request)

    return engine.run(gather([one(call, draw.getrandbits(64)) for call in calls]))


def _tries(episodes: Sequence[Episode], means: Means, states: int, each: int) -> list[Episode]:
    places = [(episode, step) for episode in episodes for step in episode.steps if decided(step)]
    drawn = [place for place in means.draw.sample(places, min(states, len(places))) for _ in range(each)]
    calls = again(means.arena, [step.calls[-1] for _, step in drawn], means.draw)
    return [
        replace(
            part_of(episode, [Step(step.observation, parse(call.text)[1], state=step.state, calls=(call,))]),
            id=f"{episode.id}/try {number}",
            success=None,
        )
        for number, ((episode, step), call) in enumerate(zip(drawn, calls, strict=True))
    ]
