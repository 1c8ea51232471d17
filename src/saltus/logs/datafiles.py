"""Reads the rows of a user's data file: JSON Lines or a JSON list, plain or gzipped, CSV or Parquet."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from saltus.errors import SaltusError
from saltus.logs.containers import TEXT, records
from saltus.logs.fields import column_name
from saltus.logs.inputs import Input
from saltus.logs.options import Options
from saltus.logs.scan import Scan

Reader = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""A function from a row to a task's data, which raises `ValueError`, or `KeyError` for a missing field."""


def read_rows(
    path: Path, read: Reader, columns: Collection[str] = ()
) -> Iterator[tuple[str, Mapping[str, Any], Mapping[str, Any]]]:
    """Yield each row's location, the row, and `read(row)`. A bad row raises an error with its location.

    With the names of some `columns`, the file may be CSV, and a key such as `User ID` becomes `user_id`.
    """
    if not path.is_file():
        raise SaltusError(f"there is no file {path}")
    scan = Scan(Options(), {path}, frozenset(columns))
    record = None
    for record in records(Input(path), scan, lambda _: False):
        row = record.value
        if not isinstance(row, Mapping) or row.keys() == {TEXT}:
            raise SaltusError(f"{record.place}: it should be a JSON object")
        if columns:
            row = {column_name(str(key)): value for key, value in row.items()}
        with faults_at(record.place, row):
            data = read(row)
        yield record.place, row, data
    if record and path.suffix.lower() in (".csv", ".tsv") and _is_totals(record.value):
        raise SaltusError(f"{record.place}: this last row looks like a spreadsheet's totals; remove it")
    for warning in scan.warnings:  # A log may be cut short, but no task is dropped.
        raise SaltusError(warning)


def _is_totals(row: Mapping[str, Any]) -> bool:
    first = next((str(cell).strip() for cell in row.values() if str(cell).strip()), "")
    return first.lower().rstrip(":") in ("total", "totals", "grand total")


@contextmanager
def faults_at(place: str, row: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Turn a `KeyError` or `ValueError` from reading a row into a user's error with its location."""
    try:
        yield
    except KeyError as missing:
        present = ", ".join(key for key, value in (row or {}).items() if value is not None)
        raise SaltusError(f"{place} has no {missing}, only {present}") from None
    except ValueError as fault:
        raise SaltusError(f"{place}: {fault}") from None


def text_field(row: Mapping[str, Any], *names: str) -> str:
    """Return the first of the fields `names` that the row has, which must be text or a number."""
    name = next((name for name in names if row.get(name) is not None), None)
    if name is None:
        raise KeyError(names[0])
    if isinstance(row[name], bool) or not isinstance(row[name], str | int | float):
        raise ValueError(f"{name} should be text, not {row[name]!r:.60}")
    return str(row[name])
