"""A list of JSON values in a temporary file, for data that must be read again in another order."""

import json
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from saltus.errors import SaltusError

_IN_MEMORY = 8 * 2**20


class Spool:
    """An append-only list on disk, with random access."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.offsets = array("q", [0])
        """The byte offset of each value, and then of the end of the last."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Any:
        start, end = self.offsets[index], self.offsets[index + 1]
        self._file.seek(start)
        return json.loads(self._file.read(end - start))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def append(self, value: Any) -> None:
        """Add a value. All values must be appended before the first is read."""
        try:
            written = self._file.write(json.dumps(value, separators=(",", ":")).encode())
            self._file.flush()
        except OSError as error:
            with suppress(OSError):  # Or closing would try the write again.
                self._file.close()
            raise SaltusError(
                f"cannot write a temporary file ({error}); set TMPDIR to a folder with room"
            ) from None
        self.offsets.append(self.offsets[-1] + written)


@contextmanager
def spool() -> Iterator[Spool]:
    """Open a `Spool`. Its file has no name, so not even a killed process leaves it behind."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
        yield Spool(file)
