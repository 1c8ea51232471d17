"""Step advantages for a trainer that does the rest itself."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from saltus import parts
from saltus.credit import Context, estimator
from saltus.credit.contract import Floats
from saltus.errors import SaltusError, describe
from saltus.logs.decoding import decode
from saltus.logs.values import Malformed
from saltus.records import Episode

log = logging.getLogger("saltus")


def step_advantages(
    episodes: Iterable[Episode | Mapping[str, Any]],
    method: str | parts.Part = "salt",
    *,
    context: Context | None = None,
    **settings: Any,
) -> list[Floats]:
    """An array for each episode, in order, with a number for each of its steps.

    An episode is a record, or a dict in the format of a log's line. One that is broken or lacks a reward
    takes no part in its group and gets zeros, with a warning. `context` is for a method that remembers
    earlier batches or follows the progress of training: pass the same one each time.
    """
    unknown: set[str] = set()
    batch = [_as_episode(item, i, unknown) for i, item in enumerate(episodes)]
    if unknown:
        log.warning("ignored the unknown keys %s", ", ".join(sorted(unknown)))
    assignment = estimator(method, **settings)(batch, context)
    if "reward" in unknown and all(step.reward is None for episode in batch for step in episode.steps):
        raise SaltusError("rewards belong on steps: put an episode's on its last step, and 0 on the others")
    for note in assignment.notes:
        log.warning(note)
    credits = [credit for credit in assignment.credits if credit]
    for extra in ("token_advantages", "weights", "clip_scales", "value_targets"):
        if any(getattr(credit, extra) is not None for credit in credits):
            log.warning("the method also gives %s, which only saltus.credit.estimator returns", extra)
    return [
        credit.advantages if credit else np.zeros(len(episode.steps))
        for episode, credit in zip(batch, assignment.credits, strict=True)
    ]


def _as_episode(item: object, i: int, unknown: set[str]) -> Episode:
    if isinstance(item, Episode):
        return item
    if not isinstance(item, Mapping):
        raise SaltusError(f"episodes[{i}] should be an Episode or a dict, not {type(item).__name__}")
    try:
        # Through JSON, so that the tuples, arrays and tensors of a trainer are read as a log's line is.
        return decode(json.loads(json.dumps(item, default=_to_json)), unknown)
    except Malformed as fault:
        raise SaltusError(f"episodes[{i}]: {fault}") from None
    except (TypeError, ValueError) as error:
        raise SaltusError(f"episodes[{i}] should hold only JSON values ({describe(error)})") from None


def _to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"found a {type(value).__name__}")
