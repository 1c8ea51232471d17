"""What selections share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from saltus.declarations import Declared, declare
from saltus.records import Call, Episode, Step
from saltus.rollout.played import calls_of, edited, noted
from saltus.signals import Means
from saltus.signals.for_objectives import rescored

Pair = tuple[Episode, Episode, float]
"""The chosen, the rejected, and how much better the first is."""


def gives(what: Literal["episodes", "pairs"], *, needs: Sequence[str] = ()) -> Callable[[Declared], Declared]:
    """`saltus.declare` for a selection: whether it returns pairs, and the capabilities that it needs.

    With the need "critic", a critic scores the selected actions in place of the environment's rewards.
    """
    return declare(
        gives=["pairs"] if what == "pairs" else [],
        needs=["lead" if need == "critic" else need for need in needs],
        prevents=["rewards"] if "critic" in needs else [],
    )


def paired(pairs: Iterable[Pair], means: Means | None = None) -> list[Episode]:
    """Each pair as a group of its own. One is left out if a side has no decision, or both are alike."""
    episodes = []
    for number, (chosen, rejected, gap) in enumerate(pairs):
        ours, theirs = ([(c.prompt, c.reply) for c in calls_of(e) if c.scored] for e in (chosen, rejected))
        if ours and theirs and ours != theirs:
            group = f"{chosen.group} pair {number}"
            for side, own in {"chosen": chosen, "rejected": rejected}.items():
                own = replace(own, task_id=chosen.task_id, id=f"{group} {side}", group=group)
                episodes.append(noted(own, {"pair": {"side": side, "gap": gap}}))
        elif means:
            means.dropped.note("pairs", 1, "pairs whose sides are alike, or of which one has no decision")
    return episodes


def part_of(episode: Episode, steps: Iterable[Step]) -> Episode:
    """A call holds its whole prompt, so steps can be trained on without those before them."""
    return replace(episode, steps=tuple(steps), final_observation=None, final_state=None)


def as_if_fresh(episodes: list[Episode], means: Means) -> list[Episode]:
    """With the present policy's log-probabilities, under the prompts that they now have."""
    found = (value for episode in rescored(episodes, means) for step in episode for value in step)

    def anchor(call: Call) -> Call:
        return replace(call, logprobs=tuple(next(found) for _ in call.reply))

    return [edited(episode, anchor) for episode in episodes]
