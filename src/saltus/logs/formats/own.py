"""Saltus's own format, which docs/episodes.md describes."""

from typing import Any

from saltus.logs import fields
from saltus.logs.decoding import decode
from saltus.logs.encoding import VERSION_KEY
from saltus.logs.formats.steps import is_step
from saltus.logs.images import restored
from saltus.logs.options import Options
from saltus.logs.scan import Format


def _recognises(record: dict[str, Any], options: Options) -> bool:
    """Without a version, only a record that the general reader of steps would make no more of."""
    if VERSION_KEY in record and ("steps" in record or len(record) == 1):
        return True
    if options.names_step_fields or options.own_reward_field or not record.keys().isdisjoint(fields.REWARD):
        return False
    if "task_id" not in record or not isinstance(steps := record.get("steps"), list):
        return False
    if not steps or not is_step(step := steps[0], options):
        return True  # So that the fault is named.
    has_other_reward = "score" in step or not record.keys().isdisjoint(fields.SUCCESS)
    return {"observation", "action"} <= step.keys() and ("reward" in step or not has_other_reward)


OWN = Format(
    "saltus", _recognises, lambda record, scan: decode(record.value, scan.unknown_keys), (), (), restored
)
