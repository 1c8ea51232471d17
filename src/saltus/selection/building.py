"""What selections share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from saltus.credit.calling import groups
from saltus.records import Episode, Step
from saltus.signals import Means

Function = TypeVar("Function", bound=Callable[..., Any])
Pair = tuple[Episode, Episode, float]
"""The chosen, the rejected, and how much better the first is."""
Need = Literal["environment", "expert", "replay", "groups", "critic"]
"""An environment and not a log; any environment's `expert`; episodes that can be played again; groups of
several episodes; a critic that gives a lead."""


def gives(
    what: Literal["episodes", "pairs"], *, needs: Sequence[Need] = ()
) -> Callable[[Function], Function]:
    """Say what a selection makes and takes, so that a recipe that cannot work is refused."""

    def mark(function: Function) -> Function:
        vars(function).update(gives=what, needs=needs)
        return function

    return mark


def paired(pairs: Iterable[Pair], means: Means | None = None) -> list[Episode]:
    """Each pair as a group of its own. One is left out if a side has no decision, or both are alike."""
    episodes = []
    for number, (chosen, rejected, gap) in enumerate(pairs):
        ours, theirs = (
            [(c.prompt, c.reply) for s in e.steps for c in s.calls if c.scored] for e in (chosen, rejected)
        )
        if ours and theirs and ours != theirs:
            group = f"{chosen.group} pair {number}"
            for side, own in {"chosen": chosen, "rejected": rejected}.items():
                metadata = {**own.metadata, "pair": {"side": side, "gap": gap}}
                episodes.append(
                    replace(own, task_id=chosen.task_id, id=f"{group} {side}", group=group, metadata=metadata)
                )
        elif means:
            means.dropped.note("pairs", 1, "pairs whose sides are alike, or of which one has no decision")
    return episodes


def in_groups(episodes: Sequence[Episode]) -> list[list[Episode]]:
    return [[episodes[at] for at in members] for members in groups(episodes)]


def rewarded(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.reward is not None]


def reward_of(episode: Episode) -> float:
    return episode.reward or 0.0


def decided(step: Step) -> bool:
    """Whether the policy had a choice to make in it."""
    return any(call.scored for call in step.calls)


def part_of(episode: Episode, steps: Iterable[Step]) -> Episode:
    """A call holds its whole prompt, so steps can be trained on without those before them."""
    return replace(episode, steps=tuple(steps), final_observation=None, final_state=None)
