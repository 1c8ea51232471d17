"""Detects duplicate files: a copy in any container or order, or a part of a merged log."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from saltus.logs import fields
from saltus.logs.encoding import VERSION_KEY
from saltus.logs.inputs import Input
from saltus.logs.scan import Record

_HEADER = ("env_id", "eval.task", "info.environment_info.domain_name", *fields.TASK)
"""These fields of the enclosing object tell otherwise equal records apart."""


def copies_among(files: Iterable[tuple[Input, Iterator[Record]]]) -> dict[Input, Input]:
    """Map each redundant file to the file that holds all its records, or that it was converted from.

    Single records are never dropped, since two attempts at a task may well be alike.
    """
    digests: dict[Input, array[int]] = {}
    origins: dict[Input, set[str | None]] = {}
    for source, records in files:
        for record in records:
            digests.setdefault(source, array("q")).append(_digest(record))
            origins.setdefault(source, set()).add(_origin(record))
    by_path = {str(source.path.resolve()): source for source in digests}
    copies = {}
    for source, (origin, *others) in origins.items():
        original = by_path.get(str(Path(origin).resolve())) if origin and not others else None
        if original and origins[original] == {None}:
            copies[source] = original
    by_first_digest: dict[int, list[Input]] = {}
    for source, file_digests in digests.items():
        by_first_digest.setdefault(file_digests[0], []).append(source)
    for whole in sorted(digests, key=lambda source: -len(digests[source])):
        if whole not in copies:
            counts = Counter(digests[whole])
            for part in (part for digest in counts for part in by_first_digest.get(digest, ())):
                if part != whole and part not in copies and Counter(digests[part]) <= counts:
                    copies[part] = whole
    return copies


def _digest(record: Record) -> int:
    header = [fields.get(dict(record.header), path) for path in _HEADER] if record.header else None
    return hash(json.dumps([record.value, header if any(header or ()) else None], sort_keys=True))


def _origin(record: Record) -> str | None:
    """Return the path of the log that `saltus credit` read this episode from."""
    file = fields.get(record.value, "metadata.source.file")
    is_name = isinstance(file, str) and file.isprintable() and len(file) < 255
    return file if is_name and fields.has(record.value, VERSION_KEY) else None
