"""Keeping count of what is left out of training."""

import logging
from collections import Counter


class Dropped:
    """Each kind is a warning the first time, and a metric in every update that has it."""

    def __init__(self) -> None:
        self._counts, self._said = Counter[str](), set[str]()

    def note(self, kind: str, count: int, why: str) -> None:
        if count:
            self._counts[f"dropped_{kind}"] += count
            if why not in self._said:
                self._said.add(why)
                logging.getLogger("saltus").warning("leaving out %s (dropped_%s in the metrics)", why, kind)

    def take(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        return dict(counts)
