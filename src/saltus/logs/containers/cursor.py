"""An incremental JSON parser, for files that are too large to hold in memory.

The standard library decodes each value. Event parsers such as ijson refuse the `NaN` that Python writes into
many logs, and report no line numbers.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from saltus.logs import limits
from saltus.logs.values import Malformed

_SPACE = re.compile(r"[ \t\n\ufeff]*")  # Joining files leaves byte-order marks between records.
_PUNCTUATION = re.compile(r"[,:\]}]")
_LONGEST_EXPONENT = 8


class CutShort(Malformed):
    """The file ends in the middle of a JSON value."""

    def __init__(self) -> None:
        super().__init__("is cut short by the end of the file; copy or write the file again")


def repeated(key: str) -> Malformed:
    return Malformed(f"gives the key {key!r} twice in one object; keep one")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


class Cursor:
    """A position in a stream of text chunks. Only the text that is still to be parsed is buffered."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._offset = chunks, "", 0
        self.line = 1
        self.position = 0
        """The number of characters consumed so far."""

    @property
    def last_line(self) -> int:
        """The number of the file's last line, which is valid once the end has been reached."""
        return self.line + self._text.count("\n", self._offset) - self._text.endswith("\n")

    def peek(self) -> str:
        """Skip white space and return the next character, or an empty string at the end."""
        while True:
            if space := _SPACE.match(self._text, self._offset):
                self._move(space.end())
            if self._offset < len(self._text) or not self._grow():
                return self._text[self._offset : self._offset + 1]

    def take(self, *allowed: str) -> str:
        """Consume and return the next character, which must be one of `allowed`."""
        if not (char := self.peek()):
            raise CutShort
        if char not in allowed:
            if not _PUNCTUATION.search(self._text, self._offset) and not self._grow():
                raise CutShort  # As after the 1 of `1e`.
            raise _not_json(f"Expecting {' or '.join(map(repr, allowed))}", self.line)
        self._move(self._offset + 1)
        return char

    def entries(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once before each entry of a list or object, for the caller to consume that entry."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take(",", closing) == ",":
            yield

    def key(self) -> str:
        if self.peek() not in ('"', ""):
            raise _not_json("Expecting a key in double quotes", self.line)
        key = self.value()
        self.take(":")
        return key

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                self._read_on(error)
                continue
            except RecursionError:
                raise limits.too_deep() from None
            except ValueError:
                raise Malformed("holds a number with thousands of digits; write it as text") from None
            # A number at the very end of the text may go on in the next piece.
            if len(self._text) - end > _LONGEST_EXPONENT or not self._grow():
                break
        limits.check_size(end - self._offset)
        limits.check_depth(value)
        self._move(end)
        return value

    def _read_on(self, error: json.JSONDecodeError) -> None:
        # In a value that is merely unfinished, the decoder stops at the start of the last string or word.
        if not error.msg.startswith("Unterminated string") and _PUNCTUATION.search(self._text, error.pos):
            line = self.line + self._text.count("\n", self._offset, error.pos)
            raise _not_json(error.msg.removesuffix(" at"), line) from None
        limits.check_size(len(self._text) - self._offset)
        if not self._grow():
            raise CutShort from None

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._offset, to)
        self.position += to - self._offset
        self._offset = to

    def _grow(self) -> bool:
        """Double the buffer, so that a long value is re-parsed few times. Return False at the end."""
        remaining = len(self._text) - self._offset
        more, added = [], 0
        for chunk in self._chunks:
            more.append(chunk)
            added += len(chunk)
            if added and added > min(remaining, limits.RECORD_SIZE - remaining):
                break
        if added:
            self._text, self._offset = "".join([self._text[self._offset :], *more]), 0
        return bool(added)


def _not_json(problem: str, line: int) -> Malformed:
    return Malformed(f"is not JSON ({problem} on line {line}); mend or remove it")
