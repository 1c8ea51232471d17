"""The functions that selections are built from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from saltus.declarations import Declared, declare
from saltus.records import Call, Episode, Step
from saltus.rollout.played import calls_of, map_calls, with_metadata
from saltus.signals import Means
from saltus.signals.rescoring import rescored

Pair = tuple[Episode, Episode, float]
"""A pair is the chosen episode, the rejected one, and the gap by which the first is better."""


def gives(what: Literal["episodes", "pairs"], *, needs: Sequence[str] = ()) -> Callable[[Declared], Declared]:
    """Decorate a selection to declare whether it returns preference pairs, and what it needs.

    With the need "critic", a critic scores the selected actions in place of the environment's rewards.
    """
    return declare(
        gives=["pairs"] if what == "pairs" else [],
        needs=["lead" if need == "critic" else need for need in needs],
        prevents=["rewards"] if "critic" in needs else [],
    )


def paired(pairs: Iterable[Pair], means: Means | None = None) -> list[Episode]:
    """Make each (chosen, rejected, gap) a group of two episodes, for a loss over pairs.

    A pair is dropped if its sides are identical or one has no scored token. With `means`, those are counted.
    """
    episodes = []
    for i, (chosen, rejected, gap) in enumerate(pairs):
        sides = {"chosen": chosen, "rejected": rejected}
        tokens = [[(c.prompt, c.reply) for c in calls_of(episode) if c.scored] for episode in sides.values()]
        if all(tokens) and tokens[0] != tokens[1]:
            group = f"{chosen.group} pair {i}"
            for side, episode in sides.items():
                member = replace(episode, task_id=chosen.task_id, id=f"{group} {side}", group=group)
                episodes.append(with_metadata(member, {"pair": {"side": side, "gap": gap}}))
        elif means:
            means.dropped.note("pairs", 1, "pairs whose sides are identical, or have no token to train on")
    return episodes


def with_steps(episode: Episode, steps: Iterable[Step]) -> Episode:
    """Return the episode with only these steps. A call holds its whole prompt, so no history is lost."""
    return replace(episode, steps=tuple(steps), final_observation=None, final_state=None)


def with_current_logprobs(episodes: list[Episode], means: Means) -> list[Episode]:
    """Replace the sampler's log-probabilities by the current policy's, so that importance ratios are 1."""
    logprobs = (value for episode in rescored(episodes, means) for step in episode for value in step)

    def with_logprobs(call: Call) -> Call:
        return replace(call, logprobs=tuple(next(logprobs) for _ in call.reply))

    return [map_calls(episode, with_logprobs) for episode in episodes]
