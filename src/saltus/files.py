"""Writing so that nothing of the user's is lost, and a crash leaves the old version or the new one."""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from saltus.credentials import scrub
from saltus.errors import SaltusError

PARTIAL = ".partial"
_SCRATCH = re.compile(rf"\..+\.(\d+|old)\{PARTIAL}")
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def is_run(path: Path) -> bool:
    return (path / "metrics.jsonl").is_file() and (path / "recipe.toml").is_file()


def check_output(
    path: Path, kind: str, is_one: Callable[[IO[bytes]], bool], inputs: Iterable[Path | None] = ()
) -> None:
    """The rule for every file that a command writes, to be checked before the work.

    It may replace an earlier output of its `kind`, unless that is one of the `inputs` or a run's record.
    """
    if path.exists() and not path.is_file():
        raise SaltusError(f"{path} is not a plain file, and so not {kind}; give --out a file")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SaltusError(f"{folder} is not a folder that can be written in; give --out a file elsewhere")
    if not path.exists():
        return
    if any(source and source.exists() and path.samefile(source) for source in inputs):
        raise SaltusError(f"{path} is one of the inputs; give --out another file")
    with path.open("rb") as file:
        if path.stat().st_size and not is_one(file):
            raise SaltusError(f"{path} exists and is not {kind}; give --out another file")
    is_record = folder.name in ("episodes", "held_out", "collected") and is_run(folder.parent)
    if is_record or (path.resolve().name == "metrics.jsonl" and is_run(folder)):
        raise SaltusError(f"{path} is part of a run; give --out another file")
    if not path.stat().st_mode & 0o222:
        raise SaltusError(f"{path} is read-only; give --out another file")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `path` if the block ends well."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
                with suppress(OSError):  # Some file systems have no modes.
                    if scratch.is_dir():  # The folder's mode follows the umask, which safetensors ignores.
                        file.chmod(scratch.stat().st_mode & 0o666)
                    elif path.is_file():
                        file.chmod(path.stat().st_mode & 0o666 | 0o200)
        if scratch.is_dir():
            _carry_over(path, scratch)
            remove(path)
        scratch.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or scratch.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error  # Not the scratch path.
        raise
    finally:
        _delete(scratch)


def _carry_over(old: Path, new: Path) -> None:
    """Keep what the user put into a folder that is written anew, such as a model card beside the weights."""
    for child in old.iterdir() if old.is_dir() else ():
        if not (os.path.lexists(new / child.name) or _WEIGHTS.fullmatch(child.name)):
            if child.is_dir() and not child.is_symlink():
                shutil.copytree(child, new / child.name, symlinks=True)
            else:
                shutil.copy2(child, new / child.name, follow_symlinks=False)


def cache_folder(name: str) -> Path:
    """Where to keep what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "saltus", name)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(scrub(text), encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def remove(path: Path) -> None:
    """Delete a file or folder. It is renamed first, so that no half-deleted folder bears its name."""
    if path.exists():
        _delete(path.replace(path.with_name(f".{path.name}.old{PARTIAL}")))


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left half written below `folder`."""
    for path in list(filter(is_partial, folder.rglob(f".*{PARTIAL}"))):
        _delete(path)


def is_partial(path: Path) -> bool:
    return bool(_SCRATCH.fullmatch(path.name))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):  # On a read-only disk, even deleting what is not there fails.
        path.unlink(missing_ok=True)


@contextmanager
def os_errors(folder: Path) -> Iterator[None]:
    """On a full disk, safetensors raises an error of its own, and tokenizers a bare `Exception`."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ in ("SafetensorError", "Exception"):
            code = int(match[1]) if (match := re.search(r"\(os error (\d+)\)", str(error))) else errno.EIO
            raise OSError(code, os.strerror(code) if match else str(error), str(folder)) from error
        raise
