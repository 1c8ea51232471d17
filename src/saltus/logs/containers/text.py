"""Decompresses and decodes a file into chunks of text."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from saltus.errors import SaltusError
from saltus.logs import limits
from saltus.logs.scan import Scan

PIECE = 2**20
"""The size of a chunk in bytes."""


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, PIECE), b"")


def gunzipped(file: IO[bytes], name: str, scan: Scan) -> Iterator[bytes]:
    """Yield decompressed chunks. A truncated file gives what precedes the cut, and a warning."""
    unpacked = 0
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as packed:
            while chunk := packed.read1(PIECE):  # Unlike `read`, it loses nothing before a cut.
                unpacked += len(chunk)
                limits.check_expansion(file.tell(), unpacked)
                yield chunk
    except EOFError:
        scan.warn(f"{name}: the compressed data is cut short; what came before the cut was read")
    except (gzip.BadGzipFile, zlib.error) as error:
        raise SaltusError(f"{name}: the compressed data is damaged ({error}); copy the file again") from None


def decoded(data: Iterable[bytes], name: str) -> Iterator[str]:
    """Decode UTF-8, -16 or -32, with universal newlines.

    `io.TextIOWrapper` is not used, since it raises if a crash cut the last character in two. Here that
    character is dropped, and the parser reports its line as cut short.
    """
    decoder, newlines, line = None, io.IncrementalNewlineDecoder(None, translate=True), 1
    for chunk in data:
        decoder = decoder or codecs.getincrementaldecoder(json.detect_encoding(chunk))()
        try:
            text = newlines.decode(decoder.decode(chunk))
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise SaltusError(f"{name}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
        line += text.count("\n")
        yield text
    yield newlines.decode("", final=True)


def read_text(path: Path) -> str:
    return "".join(decoded([path.read_bytes()], str(path)))


def lines(texts: Iterable[str]) -> Iterator[str]:
    """Split chunks into lines. Each keeps its newline, unless the text ends without one."""
    pending: list[str] = []
    for text in texts:
        *complete, rest = text.split("\n")
        for line in complete:
            yield "".join([*pending, line, "\n"])
            pending = []
        pending.append(rest)
        limits.check_size(sum(map(len, pending)))
    if last := "".join(pending):
        yield last


def whole(texts: Iterable[str]) -> str:
    """Join chunks into one text, within the record size limit."""
    kept, size = [], 0
    for text in texts:
        size += len(text)
        limits.check_size(size)
        kept.append(text)
    return "".join(kept)
