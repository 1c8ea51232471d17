"""Fresh actions at states that were met before, for a critic to judge. The environment never sees them."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from pydantic import PositiveInt

from saltus.engine.generation import Request
from saltus.loop import side_by_side
from saltus.records import Call, Episode, Step
from saltus.rollout import Arena
from saltus.rollout.played import decided
from saltus.rollout.replies import parse
from saltus.selection.building import gives, paired, part_of
from saltus.signals import Means


def again(arena: Arena, calls: Sequence[Call], draw: Random) -> list[Call]:
    """A new reply to each call's prompt."""
    engine = arena.engine

    async def one(call: Call, seed: int) -> Call:
        most = min(arena.settings.reply_tokens, engine.context_length - len(call.prompt))
        with engine.stream() as stream:
            request = Request(call.prompt, seed, most, arena.settings.temperature, call.choices, (), stream)
            return await engine.sample(request)

    return engine.run(side_by_side([one(call, draw.getrandbits(64)) for call in calls]))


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


@gives("episodes", needs=["critic"])
def replayed(episodes: list[Episode], means: Means, states: PositiveInt = 256) -> list[Episode]:
    """ArCHer: an action at each of some states from all that the critic remembers."""
    return _tries(means.remembered or episodes, means, states, 1)


@gives("pairs", needs=["critic"])
def by_critic(
    episodes: list[Episode],
    means: Means,
    states: PositiveInt = 16,
    tries: PositiveInt = 16,
    pairs: PositiveInt = 4,
) -> list[Episode]:
    """SWEET-RL: of many actions at one state, one from the critic's better half with one from its worse."""
    tried = _tries(episodes, means, states, tries)
    judged = [(own, float(lead)) for own, [lead] in zip(tried, means.critic(tried), strict=True)]
    found = []
    for start in range(0, len(judged), tries):
        ranked = sorted(judged[start : start + tries], key=lambda pair: pair[1])
        for _ in range(pairs * (tries > 1)):
            (better, high), (worse, low) = map(
                means.draw.choice, (ranked[tries // 2 :], ranked[: tries // 2])
            )
            found += [(better, worse, high - low)] if high > low else []
    return paired(found, means)
