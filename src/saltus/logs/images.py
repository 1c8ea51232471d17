"""Deduplicates the images in a log: each is stored once, and then referred to by its SHA-256 digest."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from saltus.errors import SaltusError
from saltus.files import atomic
from saltus.logs.encoding import Row
from saltus.logs.scan import Record, Scan

FOLDER, KEY = "images", "sha256"
_DIGEST = "[0-9a-f]{64}"


def stored_once(rows: Iterable[Row], folder: Path | None = None) -> Iterator[Row]:
    """Keep each image only in the first row that has it, or move it to `folder` if that is given."""
    written: set[str] = set()

    def store(part: Row) -> Row:
        data = base64.b64decode(part["image"])
        digest = hashlib.sha256(data).hexdigest()
        is_new = digest not in written
        written.add(digest)
        if folder and not (folder / digest).exists():
            with atomic(folder / digest) as scratch:
                scratch.write_bytes(data)
        kept = {key: value for key, value in part.items() if key != "image" or (is_new and not folder)}
        return kept | {KEY: digest}

    return (_with_images(row, store) for row in rows)


def restored(records: Iterator[Record], scan: Scan) -> Iterator[Record]:
    """Put the images back into one file's records, from earlier rows or from the run's images folder."""
    known: dict[str, Any] = {}

    def restore(part: Row) -> Row:
        digest = str(part.get(KEY))
        if not re.fullmatch(_DIGEST, digest):
            return part
        if "image" in part:
            known[digest] = part["image"]
        elif digest not in known:
            file = record.source.path.resolve().parent.parent / FOLDER / digest
            data = file.read_bytes() if file.is_file() else None
            if data is None or hashlib.sha256(data).hexdigest() != digest:
                raise SaltusError(
                    f"{record.place}: its image is neither earlier in the file nor intact at {file}; "
                    "use the whole log, or the whole run folder"
                )
            known[digest] = base64.b64encode(data).decode()
        return part | {"image": known[digest]}

    for record in records:
        yield replace(record, value=_with_images(record.value, restore))


def remove_unused(run: Path) -> None:
    """Delete the images of a run that none of its logs refers to."""
    if files := {file.name: file for file in (run / FOLDER).glob("[0-9a-f]" * 64)}:
        for log in run.glob("*/*.jsonl"):
            for digest in re.findall(f'"{KEY}":"({_DIGEST})"'.encode(), log.read_bytes()):
                files.pop(digest.decode(), None)
        for file in files.values():
            file.unlink()


def _with_images(row: Any, change: Callable[[Row], Row]) -> Any:
    """Apply `change` to each image part. A malformed row is left for the decoder to refuse."""

    def changed(owner: Any, key: str) -> Any:
        if not (isinstance(owner, dict) and isinstance(owner.get(key), list)):
            return owner
        return owner | {key: [change(part) if isinstance(part, dict) else part for part in owner[key]]}

    if isinstance(row, dict) and isinstance(row.get("steps"), list):
        row = row | {"steps": [changed(step, "observation") for step in row["steps"]]}
    return changed(row, "final_observation")
