"""An image is stored once, and after that its digest stands for it."""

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
    """Each image goes in the first row that has it, or else in `folder`."""
    written: set[str] = set()

    def store(part: Row) -> Row:
        digest = hashlib.sha256(data := base64.b64decode(part["image"])).hexdigest()
        is_new = digest not in written
        written.add(digest)
        if folder and not (folder / digest).exists():
            with atomic(folder / digest) as scratch:
                scratch.write_bytes(data)
        kept = {key: value for key, value in part.items() if key != "image" or (is_new and not folder)}
        return kept | {KEY: digest}

    return (_with_images(row, store) for row in rows)


def restored(records: Iterator[Record], scan: Scan) -> Iterator[Record]:
    """The records of one file, each whole again. A run's logs lie in folders beside its images."""
    known: dict[str, Any] = {}

    def restore(part: Row) -> Row:
        if not re.fullmatch(_DIGEST, digest := str(part.get(KEY))):
            return part
        if "image" in part:
            known[digest] = part["image"]
        elif digest not in known:
            file = record.source.path.resolve().parent.parent / FOLDER / digest
            if not file.is_file() or hashlib.sha256(data := file.read_bytes()).hexdigest() != digest:
                raise SaltusError(
                    f"{record.place}: its image is neither earlier in the file nor intact at {file}; "
                    "use the whole log, or the whole run folder"
                )
            known[digest] = base64.b64encode(data).decode()
        return part | {"image": known[digest]}

    for record in records:
        whole = _with_images(record.value, restore)
        yield record if whole is record.value else replace(record, value=whole)


def remove_unused(run: Path) -> None:
    if files := {file.name: file for file in (run / FOLDER).glob("[0-9a-f]" * 64)}:
        for log in run.glob("*/*.jsonl"):
            for digest in re.findall(f'"{KEY}":"({_DIGEST})"'.encode(), log.read_bytes()):
                files.pop(digest.decode(), None)
        for file in files.values():
            file.unlink()


def _with_images(row: Any, change: Callable[[Row], Row]) -> Any:
    """A row with no images is returned as it is. So is a faulty one, for the decoder to refuse."""

    def changed(owner: Any, key: str) -> Any:
        if not (isinstance(owner, dict) and isinstance(content := owner.get(key), list)):
            return owner
        return owner | {key: [change(part) if isinstance(part, dict) else part for part in content]}

    if isinstance(row, dict) and isinstance(steps := row.get("steps"), list):
        new = [changed(step, "observation") for step in steps]
        row = (
            row if all(one is other for one, other in zip(new, steps, strict=True)) else row | {"steps": new}
        )
    return changed(row, "final_observation")
