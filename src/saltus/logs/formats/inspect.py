"""Reads the samples of an Inspect log."""

from dataclasses import replace
from typing import Any

from saltus.logs import fields, limits
from saltus.logs.formats.messages import turns_of
from saltus.logs.formats.turns import conversation
from saltus.logs.options import Options
from saltus.logs.scan import Format, Record, Scan
from saltus.logs.values import Malformed, as_object, as_string, inside
from saltus.records import Episode

_ATTACHMENT = "attachment://"


def _recognises(record: dict[str, Any], options: Options) -> bool:
    return {"id", "epoch", "messages"} <= record.keys() and not record.keys().isdisjoint(("input", "scores"))


def _sample(record: Record, scan: Scan) -> Episode:
    sample = record.value
    fields.require(sample, "messages", "--messages-field")
    with inside("attachments"):
        attachments = as_object(sample.get("attachments") or {})
    with inside("messages"):
        episode = conversation(turns_of(_resolved(sample["messages"], attachments)))
    metadata = {
        name: value for name in ("task", "model") if (value := fields.get(record.header, f"eval.{name}"))
    }
    if limit := fields.get(sample, "limit.type"):
        metadata["ended"] = f"{limit} limit"
    error = as_string(fields.get(sample, "error.message")) or None
    return replace(
        episode,
        id=as_string(sample.get("uuid")) or None,
        group=as_string(metadata.get("task")) or None,  # Samples are numbered from 1 in every evaluation.
        success=_verdict(sample.get("scores")),
        ending="error" if error and not sample.get("scores") else None,
        error=error,
        metadata={**episode.metadata, **metadata},
    )


def _resolved(messages: Any, attachments: dict[str, Any]) -> Any:
    """Replace each `attachment://` reference with its text, which Inspect stores only once."""
    size = 0

    def resolve(value: Any) -> Any:
        nonlocal size
        if isinstance(value, dict):
            return {key: resolve(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(resolve, value))
        if not (isinstance(value, str) and value.startswith(_ATTACHMENT)):
            return value
        if (name := value.removeprefix(_ATTACHMENT)) not in attachments:
            raise Malformed(f"refer to {value:.80}, which the sample lacks; export the log with attachments")
        text = as_string(attachments[name])
        size += len(text)
        limits.check_size(size)
        return text

    return resolve(messages)


def _verdict(scores: Any) -> bool | None:
    """Return True if every scorer says correct, False if every one says incorrect, and otherwise None."""
    listed = scores.values() if isinstance(scores, dict) else ()
    grades = {as_string(fields.get(score, "value")) for score in listed}
    return grades == {"C"} if grades in ({"C"}, {"I"}) else None


INSPECT = Format("inspect", _recognises, _sample, ("id",), ("scores",))
