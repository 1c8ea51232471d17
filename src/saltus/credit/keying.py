"""Applying keys to a batch, and giving credit to the steps that they skipped."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from saltus import parts
from saltus.credit.calling import by_group, label
from saltus.credit.contract import Credit
from saltus.credit.keys import KEYS, SKIPPED
from saltus.errors import SaltusError, locate
from saltus.records import Episode, Step

Keys = str | parts.Part | Mapping[str, Any] | Sequence[str | parts.Part | Mapping[str, Any]]
"""Names, perhaps joined by commas; functions; or tables of a `name` and its settings."""


@dataclass(frozen=True, slots=True)
class Key:
    function: parts.Part
    settings: dict[str, Any]

    def __call__(self, group: list[Episode]) -> list[Episode]:
        try:
            rewritten = list(self.function(list(group), **self.settings))
            if [len(episode.steps) for episode in rewritten] == [len(episode.steps) for episode in group]:
                return rewritten
        except SaltusError:
            raise
        except Exception as error:
            raise SaltusError(f"the key {label(self.function)!r} failed: {locate(error)}") from error
        raise SaltusError(f"the key {label(self.function)!r} must return each episode, with as many steps")


def load_keys(keys: Keys) -> list[Key]:
    if isinstance(keys, str) and ":" not in keys:
        keys = [name.strip() for name in keys.split(",") if name.strip()]
    loaded = []
    for key in keys if isinstance(keys, list | tuple) else [keys]:
        given = dict(key) if isinstance(key, Mapping) else {"name": key}
        name = given.pop("name", "")
        function = name if callable(name) else parts.load(str(name), KEYS, "key")
        loaded.append(
            Key(function, parts.settings(function, given, inputs=1, prefix=f"keys.{label(function)}."))
        )
    return loaded


@dataclass(frozen=True, slots=True)
class Keyed:
    """An episode as a method sees it."""

    episode: Episode
    places: Sequence[int]
    """Where its steps stand in the original. If all were skipped it has one all the same, to hold R."""


def keyed(episodes: Sequence[Episode], keys: Sequence[Key]) -> list[Keyed]:
    def apply(members: list[int]) -> list[Keyed]:
        group = [Keyed(episodes[at], range(len(episodes[at].steps))) for at in members]
        for key in keys:
            group = list(map(_without_skipped, group, key([own.episode for own in group])))
        return group

    return by_group(episodes, apply)


def _without_skipped(before: Keyed, episode: Episode) -> Keyed:
    """A skipped step's reward goes to the last step before it that stays, or else to the first."""
    kept = [at for at, step in enumerate(episode.steps) if step is not SKIPPED]
    if len(kept) == len(episode.steps):
        return Keyed(episode, before.places)
    paid = np.add.reduceat([step.reward or 0.0 for step in before.episode.steps], [0, *kept[1:]]).tolist()
    steps: list[Step] = [episode.steps[at] for at in kept]
    steps = steps or [replace(before.episode.steps[-1], observation="", action="", state=None)]
    rewarded = tuple(replace(step, reward=reward) for step, reward in zip(steps, paid, strict=True))
    if fork := episode.fork:
        episode = replace(episode, parent=replace(fork, step=sum(at < fork.place[0] for at in kept)))
    return Keyed(replace(episode, steps=rewarded), [before.places[at] for at in kept if before.places])


def restored(episodes: Sequence[Episode], seen: Sequence[Keyed], credits: Sequence[Credit]) -> list[Credit]:
    """Credit for the original steps. A skipped one gets its episode's advantage, and matches no other."""
    unused_ids = itertools.count(-1, -1)
    return [
        credit
        if len(own.places) == len(episode.steps)
        else _spread(credit, own.places, len(episode.steps), unused_ids)
        for episode, own, credit in zip(episodes, seen, credits, strict=True)
    ]


def _spread(credit: Credit, places: Sequence[int], count: int, unused_ids: Iterator[int]) -> Credit:
    if credit.value_targets is not None:
        raise SaltusError("a method that gives value targets cannot be used with a key that skips steps")

    def among(values: Any, others: Sequence[Any]) -> Any:
        if values is None:
            return None
        by_place = dict(zip(places, values, strict=False))
        return [by_place.get(at, other) for at, other in enumerate(others)]

    def array(values: Any, others: Sequence[Any]) -> Any:
        return None if values is None else np.array(among(values, others))

    level = [float(np.mean(credit.advantages if credit.base is None else credit.base))] * count
    return Credit(
        array(credit.advantages, level),
        array(credit.base, level),
        array(credit.matches, list(itertools.islice(unused_ids, count))),
        among(credit.token_advantages, [None] * count),
        weights=array(credit.weights, [1.0] * count),
        clip_scales=array(credit.clip_scales, [1.0] * count),
    )
