"""Deciding which steps are the same: keys for states, and ids for keys that match."""

from collections.abc import Callable, Hashable, Iterable
from difflib import SequenceMatcher
from functools import cache

import numpy as np

from saltus.credit.contract import Ints
from saltus.records import Episode, as_text

Similar = Callable[[str, str], bool]


def states(episode: Episode, *, as_seen: bool = False) -> list[Hashable]:
    """Return a key for the state before each step, and one more for the state after the last.

    The key is the environment's `state`, or else the observation. `as_seen` always takes the observation,
    with its images apart from its text. Matching by similarity needs that, since two `state` keys that look
    alike need not name similar states.
    """
    observations = [step.observation for step in episode.steps] + [episode.final_observation]
    names = [step.state for step in episode.steps] + [episode.final_state]
    valid = [True] + [step.valid for step in episode.steps]
    keys: list[Hashable] = []
    key: Hashable
    situation: Hashable = None
    for observation, name, reached in zip(observations, names, valid, strict=True):
        if name is not None and not as_seen:
            key = situation = name
        elif observation is None:
            key = object()  # An unknown state equals no other.
        else:
            key = observation if as_seen else as_text(observation)
            if reached:
                situation = key
            elif key != situation:
                key = (situation, key)  # "Nothing happens." does not say where the agent is.
        keys.append(key)
    return keys


def match(keys: Iterable[Hashable], similar: Similar | None = None) -> Ints:
    """Number the keys from 0, giving the same id to those that match.

    Keys match if they are equal. Given `similar`, a key joins the first cluster whose first key is similar.
    """
    distinct: dict[Hashable, int] = {}
    ids = np.array([distinct.setdefault(key, len(distinct)) for key in keys], dtype=np.intp)
    if similar is None:
        return ids
    similar = cache(similar)
    representatives: list[Hashable] = []
    clusters = []
    for key in distinct:
        candidates = (i for i, other in enumerate(representatives) if _alike(key, other, similar))
        cluster = next(candidates, len(representatives))
        if cluster == len(representatives):
            representatives.append(key)
        clusters.append(cluster)
    return np.array(clusters, dtype=np.intp)[ids]


def _alike(key: Hashable, other: Hashable, similar: Similar) -> bool:
    """Compare two keys element by element: texts must be similar, and everything else equal."""
    if isinstance(key, tuple) and isinstance(other, tuple) and len(key) == len(other):
        return all(_alike(a, b, similar) for a, b in zip(key, other, strict=True))
    return key == other or (isinstance(key, str) and isinstance(other, str) and similar(key, other))


def by_characters(threshold: float) -> Similar:
    """Return a test of whether difflib's ratio for two texts is at least `threshold`."""

    def similar(text: str, other: str) -> bool:
        matcher = SequenceMatcher(None, text, other)
        return matcher.quick_ratio() >= threshold and matcher.ratio() >= threshold

    return similar
