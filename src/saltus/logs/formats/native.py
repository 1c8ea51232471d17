"""Saltus's own format, which docs/reference/episodes.md describes."""

from dataclasses import replace
from typing import Any

from saltus.logs import fields, marks
from saltus.logs.decoding import decode
from saltus.logs.encoding import VERSION_KEY
from saltus.logs.formats.steps import is_step
from saltus.logs.images import restored
from saltus.logs.options import Options
from saltus.logs.scan import MASKED, Format, Record, Scan
from saltus.records import Episode


def _recognises(record: dict[str, Any], options: Options) -> bool:
    """Claim a record without a version only if the generic `steps` format would read no more from it."""
    if VERSION_KEY in record and ("steps" in record or len(record) == 1):
        return True
    if options.names_step_fields or options.own_reward_field or not record.keys().isdisjoint(fields.REWARD):
        return False
    steps = record.get("steps")
    if "task_id" not in record or not isinstance(steps, list):
        return False
    if not steps or not is_step(steps[0], options):
        return True  # So that decoding reports what is wrong.
    step = steps[0]
    has_other_reward = "score" in step or not record.keys().isdisjoint(fields.SUCCESS)
    return {"observation", "action"} <= step.keys() and ("reward" in step or not has_other_reward)


def _episode(record: Record, scan: Scan) -> Episode:
    """Decode a line. One that Saltus did not write may have the loss masks and labels of other programs."""
    value = record.value
    episode = decode(value, scan.unknown_keys)
    if not scan.unknown_keys:
        return episode
    # The metadata of this format is the user's own, whatever its keys.
    line, *rows = ({key: row[key] for key in row.keys() - {"metadata"}} for row in (value, *value["steps"]))
    masked = [marks.is_masked(line) or marks.is_masked(row) for row in rows]
    if any(masked):
        steps = (
            replace(step, actor=MASKED) if is_masked else step
            for step, is_masked in zip(episode.steps, masked, strict=True)
        )
        episode = replace(episode, steps=tuple(steps))
    if episode.success is None and (verdict := marks.verdict(line)) is not None:
        episode = replace(episode, success=verdict)
    if "split" in line:
        episode = replace(episode, metadata={"split": line["split"], **episode.metadata})
    return marks.untrainable(episode, next(filter(None, map(marks.fault_in, (value, *rows))), None))


OWN = Format("saltus", _recognises, _episode, (), (), restored)
