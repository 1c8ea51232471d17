"""Calling an estimator function on a batch, and checking what it returns."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from saltus.credit.contract import Context, Credit, Floats
from saltus.errors import SaltusError, locate
from saltus.parts import Part
from saltus.records import Episode, Step

T = TypeVar("T")


class _Unusable(Exception):
    """What is wrong with an estimator's result."""


def label(function: Part) -> str:
    return getattr(function, "__name__", type(function).__name__)


def inputs_of(function: Part) -> int:
    """How many leading parameters Saltus fills: a group, or a batch and the `context`."""
    return 2 if list(inspect.signature(function).parameters)[1:2] == ["context"] else 1


def groups(episodes: Sequence[Episode]) -> list[list[int]]:
    """The positions of each group's members."""
    found: dict[object, list[int]] = {}
    for at, episode in enumerate(episodes):
        found.setdefault(episode.group_key, []).append(at)
    return list(found.values())


def by_group(episodes: Sequence[Episode], results_of: Callable[[list[int]], Iterable[T]]) -> list[T]:
    """Ask for each group's results, given its members' positions, and put them in the order of the batch."""
    results: dict[int, T] = {}
    for members in groups(episodes):
        results.update(zip(members, results_of(members), strict=True))
    return [results[at] for at in range(len(episodes))]


def call(
    function: Part, episodes: Sequence[Episode], context: Context, settings: Mapping[str, Any]
) -> list[Credit]:
    """The credit that either kind of function gives each episode. All of them must have a reward."""

    def run(given: list[Episode], *more: Context) -> list[Credit]:
        # The function gets a list of its own, which must come back in the order that its results are read in.
        results = function(handed := list(given), *more, **settings)
        if list(map(id, handed)) != list(map(id, given)):
            raise _Unusable("must not change its list of episodes; sort or filter a copy")
        if isinstance(results, str | Mapping) or not np.iterable(results):
            raise _Unusable(f"must return a list with an entry for each episode, not {results!r:.60}")
        if len(results := list(results)) != len(given):
            raise _Unusable(f"returned {len(results)} results for {len(given)} episodes")
        return [_as_credit(result, episode) for result, episode in zip(results, given, strict=True)]

    try:
        if inputs_of(function) == 2:
            credits = run(list(episodes), context)
        else:
            credits = by_group(episodes, lambda members: run([episodes[at] for at in members]))
        _check_finite(credits, episodes)
    except _Unusable as fault:
        raise SaltusError(f"the estimator {label(function)!r} {fault}") from None
    except SaltusError:
        raise
    except Exception as error:
        raise SaltusError(f"the estimator {label(function)!r} failed: {locate(error)}") from error
    return credits


def _as_credit(result: Any, episode: Episode) -> Credit:
    count = len(episode.steps)
    if not isinstance(result, Credit):
        values = np.asarray(result, dtype=np.float64)
        return Credit(values.repeat(count) if values.ndim == 0 else _array(values, count, "advantages"))
    tokens, targets = result.token_advantages, result.value_targets
    for what, given in (("token advantages", tokens), ("value targets", targets)):
        if given is not None and len(given) != count:
            raise _Unusable(f"returned {what} for {len(given)} steps of an episode of {count}")
    return Credit(
        _array(result.advantages, count, "advantages"),
        None if result.base is None else _array(result.base, count, "base advantages"),
        None if result.matches is None else _array(result.matches, count, "matches", np.intp),
        None if tokens is None else list(map(_token_array, tokens, episode.steps)),
        # One number stands for the value at the step's first token.
        None if targets is None else [np.asarray(own, dtype=np.float64).ravel() for own in targets],
        None if result.weights is None else _array(result.weights, count, "weights"),
        None if result.clip_scales is None else _array(result.clip_scales, count, "clip scales"),
    )


def _array(values: Any, count: int, what: str, dtype: type = np.float64) -> Any:
    array: Any = np.asarray(values, dtype=dtype)
    if array.shape != (count,):
        raise _Unusable(f"returned {what} of shape {array.shape} where {count} are needed")
    return array


def _token_array(values: Any, step: Step) -> Floats | None:
    count = sum(len(call.scored) for call in step.calls)
    return None if values is None else _array(values, count, "token advantages")


def _check_finite(credits: list[Credit], episodes: Sequence[Episode]) -> None:
    def finite(some: list[Credit]) -> bool:
        arrays: list[Floats | None] = []
        for own in some:
            arrays += own.advantages, own.base, own.weights, own.clip_scales
            arrays += *(own.value_targets or ()), *(own.token_advantages or ())
        return bool(np.isfinite(np.concatenate([array for array in arrays if array is not None])).all())

    if not finite(credits):
        task = next(e.task_id for e, own in zip(episodes, credits, strict=True) if not finite([own]))
        raise _Unusable(f"returned a value that is not a finite number, for an episode of task {task!r}")
