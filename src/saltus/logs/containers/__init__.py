"""From a file to its records. What kind of file it is shows in its first bytes."""

import os
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from saltus.errors import SaltusError
from saltus.logs.containers import delimited, parquet, text
from saltus.logs.containers.documents import Document
from saltus.logs.inputs import Input, suffix_of
from saltus.logs.scan import Record, Scan
from saltus.logs.values import as_object, located

TEXT = "transcript"
"""The one field of the record that a file of plain text gives."""

_JSON, _CSV = (".json", ".jsonl", ".ndjson", ".traj"), (".csv", ".tsv")
_START = 2**16


def records(source: Input, scan: Scan, is_record: Callable[[Any], bool]) -> Iterator[Record]:
    """`is_record` tells a list of records inside a JSON object from a list that is part of one record."""
    try:
        with source.open() as file, located(source.name):
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            magic = file.read(4)
            file.seek(0)
            if magic == b"PAR1":
                yield from parquet.rows(file, size, source)
            elif magic == b"PK\x03\x04":
                from saltus.logs.containers import archive  # Only this needs zstd.

                yield from archive.samples(file, size, source)
            else:
                is_gzip = magic.startswith(b"\x1f\x8b")
                data = text.gunzipped(file, source.name, scan) if is_gzip else text.pieces(file)
                yield from _of_text(text.decoded(data, source.name), source, scan, is_record)
    except OSError as error:
        raise SaltusError(f"cannot read {source.name}: {error}") from None


def beside(path: Path, scan: Scan) -> dict[str, Any]:
    """The JSON object in a file that belongs to a log; empty if there is no such file."""
    if path.is_file():
        scan.companions.add(path.resolve())
        for record in records(Input(path), scan, lambda _: False):
            with located(record.place):
                return as_object(record.value)
    return {}


def _of_text(
    texts: Iterator[str], source: Input, scan: Scan, is_record: Callable[[Any], bool]
) -> Iterator[Record]:
    start = ""
    while len(start) < _START and (more := next(texts, None)) is not None:
        start += more
    texts, suffix = chain([start], texts), suffix_of(source.path)
    opening = start.lstrip()[:1]
    # A text may open with a bracket, as in `[GAME] ...`.
    is_json = opening in ("{", "") or (opening == "[" and start.lstrip()[1:].lstrip()[:1] in "{[]")
    if suffix in _JSON or (is_json and suffix not in _CSV):
        yield from Document(texts, source, is_record).records(scan)
    elif header := delimited.find_header(start[:_START], scan.options, scan.columns):
        yield from delimited.rows(text.lines(texts), header, source, scan)
    elif opening and scan.columns:
        raise SaltusError(f"{source.name} is not JSON, and no line of it names the columns; add a header")
    elif suffix in _CSV and opening and source.named:
        raise SaltusError(
            f"{source.name}: no line names the columns; add a header, or name them with --action-field "
            "and the like"
        )
    elif opening:
        yield Record({TEXT: text.whole(texts)}, source, 1, "line 1")
