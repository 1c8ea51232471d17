"""Reads the samples in the zip archive that Inspect writes as `.eval`. Nothing is unpacked to disk."""

import sys
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from saltus.errors import SaltusError, describe
from saltus.logs import limits
from saltus.logs.containers import text
from saltus.logs.containers.cursor import Cursor
from saltus.logs.inputs import Input
from saltus.logs.scan import Record
from saltus.logs.values import Malformed, as_object, located

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD)
_HEADERS = ("header.json", "_journal/start.json")  # A run that is not finished has only the second.
_CHUNK_BYTES = 4096  # Small, since zipfile decompresses all that it reads at once.


def samples(file: IO[bytes], size: int, source: Input) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(file) as archive:
            limits.check_expansion(size, sum(member.file_size for member in archive.infolist()))
            names = dict.fromkeys(archive.namelist())  # A sample that was run again is listed twice.
            if not (headers := [name for name in _HEADERS if name in names]):
                raise SaltusError(f"{source.name} is a zip archive, but no Inspect log; unpack it first")
            header = _member(archive, headers[0], source)
            listed = (name for name in names if name.startswith("samples/") and name.endswith(".json"))
            for number, name in enumerate(listed, start=1):
                yield Record(_member(archive, name, source), source, number, name, header)
    except (zipfile.BadZipFile, zlib.error, ZstdError, EOFError, RuntimeError, ValueError) as error:
        raise SaltusError(
            f"{source.name}: cannot read the archive ({describe(error)}); copy it again"
        ) from None


def _member(archive: Any, name: str, source: Input) -> dict[str, Any]:
    place, entry = f"{source.name}, {name}", archive.getinfo(name)
    with located(place):
        limits.check_size(entry.file_size)
        if entry.compress_type not in _METHODS:
            raise Malformed("is compressed with neither deflate nor zstd; unpack the archive first")
        with archive.open(entry) as member:
            chunks = iter(partial(member.read1, _CHUNK_BYTES), b"")
            return as_object(Cursor(text.decoded(chunks, place)).value())
