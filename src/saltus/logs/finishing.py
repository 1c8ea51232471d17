"""What is done to an episode of any format: leaving turns out, and keeping what describes it."""

import math
from dataclasses import replace
from typing import Any

from saltus.logs import fields
from saltus.logs.formats.messages import calls_of
from saltus.logs.outcomes import success_of
from saltus.logs.scan import DEMONSTRATION, SCRIPT, Record, Scan
from saltus.logs.values import as_id, as_list, as_string, inside
from saltus.records import Content, Episode, Step, joined
from saltus.toolcalls import write_calls

SMALL = 200
"""The longest text that is kept as metadata."""
_MOST_FIELDS, _DEEPEST = 100, 3
_RESERVED = ("source", "ended", "reference_actions")


def without_scripted(episode: Episode, scan: Scan) -> Episode:
    """A turn that is left out becomes part of what the next one saw."""
    options = scan.options
    kept: list[Step] = []
    passed: list[Content] = []
    for at, step in enumerate(episode.steps):
        is_scripted = step.actor == SCRIPT
        if step.actor == DEMONSTRATION or at < options.skip_turns or (is_scripted and options.skip_scripted):
            scan.counts["turns read as context, and not as steps"] += 1
            passed += [step.observation, step.action]
            continue
        if is_scripted:
            scan.counts["steps that look scripted or copied (--skip-scripted leaves them out)"] += 1
        kept.append(replace(step, observation=joined([*passed, step.observation])) if passed else step)
        passed = []
    if len(kept) == len(episode.steps):
        return episode
    final = joined([*passed, episode.final_observation or ""]) if passed else episode.final_observation
    return replace(episode, steps=tuple(kept), final_observation=final)


def with_details(episode: Episode, record: Record, task_field: str | None, scan: Scan) -> Episode:
    """The id, success and metadata of an episode from another program's log."""
    value = record.value
    metadata = {**_scalars(value), **episode.metadata}
    endings = (fields.get(value, path) for path in fields.present(value, fields.ENDED))
    if ended := next(filter(None, endings), None):
        metadata["ended"] = as_string(ended)
    for path in fields.present(value, ("reference_actions",))[:1]:
        with inside(path):
            actions = as_list(fields.unpacked(fields.get(value, path)))
            written = [one if isinstance(one, str) else write_calls(calls_of([one])) for one in actions]
        metadata["reference_actions"] = written
    fields.require(value, given := scan.options.episode_field, "--episode-field")
    paths = [given] if given else fields.present(value, (*fields.EPISODE, "id", "uuid"))
    named = [path for path in paths if path != task_field and _is_small(fields.get(value, path))]
    own_id = fields.read(value, named[0], as_id) if named else None
    success = success_of(value) if episode.success is None else episode.success
    return replace(episode, id=own_id if given else episode.id or own_id, success=success, metadata=metadata)


def _scalars(value: dict[str, Any]) -> dict[str, Any]:
    """Small values by their dotted paths, the outermost first. Those under `metadata` lose that prefix."""
    found: dict[str, Any] = {}
    level = [("", value)]
    for _ in range(_DEEPEST):
        below = []
        for prefix, holder in level:
            for key, item in holder.items():
                path = prefix + key
                if isinstance(item, dict):
                    below.append(("" if path == "metadata" else f"{path}.", item))
                elif _is_small(item) and len(found) < _MOST_FIELDS:
                    found.setdefault(f"log.{path}" if path in _RESERVED else path, item)
        level = below
    return found


def _is_small(value: Any) -> bool:
    if isinstance(value, str):
        return 0 < len(value) <= SMALL
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
