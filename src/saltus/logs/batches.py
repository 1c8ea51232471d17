"""Episodes that wait on disk, to be taken out again in batches of whole groups."""

import math
import zlib
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from saltus.logs.decoding import decode
from saltus.logs.encoding import VERSION, VERSION_KEY, Row, encode
from saltus.logs.reading import Entry
from saltus.logs.spool import Spool
from saltus.records import Episode

BATCH_BYTES, BATCH_STEPS = 32 * 2**20, 100_000
"""A batch ends with the group that takes it past either."""
_BYTES_AN_ID = 8


class Store:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._groups, self._sizes = array("I"), array("q")
        self._starts = array("q", [0])
        """How many steps come before each episode, and then how many there are."""
        self._advantages = array("d")
        """Of every step; NaN until its episode is credited."""

    def __len__(self) -> int:
        return len(self._spool)

    @property
    def steps(self) -> int:
        return self._starts[-1]

    def add(self, entry: Entry) -> None:
        episode, offsets = entry.episode, self._spool.offsets
        self._spool.append(entry.row or encode(episode))
        # Two groups with one checksum merely share a batch.
        self._groups.append(zlib.crc32(ascii(episode.group_key).encode()))
        # Prompts share their prefixes on disk, but not in memory.
        ids = sum(len(call.prompt) for step in episode.steps for call in step.calls)
        self._sizes.append(offsets[-1] - offsets[-2] + _BYTES_AN_ID * ids)
        self._starts.append(self._starts[-1] + len(episode.steps))
        self._advantages.extend([math.nan] * len(episode.steps))

    def credit(self, at: int, advantages: Iterable[float]) -> None:
        self._advantages[self._starts[at] : self._starts[at + 1]] = array("d", advantages)

    def rows(self) -> Iterator[Row]:
        """In input order and as they were read, unknown keys included, with an advantage on each step."""
        advantages = (None if math.isnan(value) else value for value in self._advantages)
        for row in self._spool:
            steps = [{**step, "advantage": next(advantages)} for step in row["steps"]]
            yield {VERSION_KEY: VERSION, **row, "steps": steps}

    def episodes(self, positions: list[int]) -> list[Episode]:
        return [decode(self._spool[at], set()) for at in positions]

    def batches(self) -> Iterator[list[int]]:
        """The positions of each batch's episodes, rising. Groups are taken in the order of their first."""
        _, firsts, group_of = np.unique(self._groups, return_index=True, return_inverse=True)
        leaders = firsts[group_of]
        batch: list[int] = []
        size = steps = 0
        for at in map(int, np.argsort(leaders, kind="stable")):
            if leaders[at] == at and (size >= BATCH_BYTES or steps >= BATCH_STEPS):
                yield sorted(batch)
                batch, size, steps = [], 0, 0
            batch.append(at)
            size += self._sizes[at]
            steps += self._starts[at + 1] - self._starts[at]
        yield sorted(batch)
