"""The data selection of the method `reverse_po`."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from saltus.engine.prompt_hints import with_words
from saltus.engine.template import Template
from saltus.errors import SaltusError
from saltus.records import Episode, Step
from saltus.rollout.played import in_groups
from saltus.selection.building import Pair, gives, paired, part_of
from saltus.signals import Means

KEPT = "kept."


@gives("pairs", needs=["groups"])
def reversed_constraints(episodes: list[Episode], means: Means) -> list[Episode]:
    """Reverse preference optimisation: two replies, under an instruction changed to suit the first.

    The task's details list `constraints`, each with its opposite. Steps signal `kept.0`, `kept.1`, ....
    """
    pairs: list[Pair] = []
    for group in in_groups(episodes):
        rivals: dict[object, dict[object, tuple[Episode, Step]]] = defaultdict(dict)
        for episode, step in ((own, step) for own in group for step in own.steps if step.calls):
            if kept := tuple(sorted(pair for pair in step.signals.items() if pair[0].startswith(KEPT))):
                rivals[step.calls[0].prompt].setdefault(kept, (episode, step))
        for replies in rivals.values():
            pairs += _reversals(means.arena.engine.template, list(replies.values()))
    if episodes and not any(name.startswith(KEPT) for e in episodes for s in e.steps for name in s.signals):
        raise SaltusError("the selection reversed_constraints needs signals like kept.0 on the steps")
    return paired(pairs, means)


def _reversals(template: Template, replies: list[tuple[Episode, Step]]) -> Iterator[Pair]:
    """Each with the next, and the other way round."""
    for neighbours in itertools.pairwise(replies):
        for (episode, step), (other, rival) in itertools.permutations(neighbours):
            kept = {name: value for name, value in step.signals.items() if name.startswith(KEPT)}
            changes = [_constraint(episode, name) for name, value in kept.items() if not value]
            chosen, rejected = (_retold(template, own, changes) for own in (step, rival))
            gap = sum(rival.signals.get(name) != value for name, value in kept.items())
            yield part_of(episode, [chosen]), part_of(other, [rejected]), gap


def _constraint(episode: Episode, signal: str) -> tuple[str, str]:
    try:
        words, opposite = episode.metadata["constraints"][int(signal.removeprefix(KEPT))]
    except (LookupError, ValueError, TypeError):
        raise SaltusError(
            f"for {signal}, the task's details need constraints: [[words, opposite], ...]"
        ) from None
    return words, opposite


def _retold(template: Template, step: Step, changes: list[tuple[str, str]]) -> Step:
    calls = []
    for call in step.calls:
        for words, opposite in changes:
            if (prompt := with_words(template, call.prompt, words, opposite)) is None:
                raise SaltusError(f"the constraint {words!r} is not in the prompt word for word")
            call = replace(call, prompt=prompt, logprobs=())
        calls.append(call)
    return replace(step, calls=tuple(calls))
