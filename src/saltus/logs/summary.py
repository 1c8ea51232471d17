"""Summary statistics that tell a user whether a log was read as they meant."""

import math
from array import array
from collections.abc import Iterator

from saltus.records import Episode


class Summary:
    """Collects a few numbers for each episode, and no text, so that a log of any length fits in memory."""

    def __init__(self) -> None:
        self._tasks, self._groups = array("q"), array("q")
        self._files, self._lengths = array("i"), array("i")
        self._rewards = array("d")

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, episode: Episode, file: int, *, ids_restart: bool) -> None:
        """Count an episode. With `ids_restart`, the same task id in two groups counts as two tasks."""
        reward = None if episode.broken else episode.reward
        self._tasks.append(hash(episode.group_key if ids_restart else episode.task_id))
        self._groups.append(hash(episode.group_key))
        self._files.append(file)
        self._lengths.append(len(episode.steps))
        self._rewards.append(math.nan if reward is None else reward)

    def lines(self) -> Iterator[str]:
        import numpy as np  # Lazily, since reading Saltus's own format prints no summary.

        lengths, rewards = np.asarray(self._lengths), np.asarray(self._rewards)
        order = np.argsort(self._groups)
        starts = np.unique(np.asarray(self._groups)[order], return_index=True)[1]
        sizes = np.diff(starts, append=len(order))
        yield (
            f"tasks {len(np.unique(self._tasks)):,}, episodes {len(self):,} "
            f"({_span(sizes.min(), sizes.max())} a group), "
            f"steps {lengths.sum():,} ({_span(lengths.min(), lengths.max())} an episode)"
        )
        if missing := int(np.isnan(rewards).sum()):
            yield f"episodes without a usable reward: {missing:,}"
        if missing < len(self):
            low, high = (extreme.reduceat(rewards[order], starts) for extreme in (np.fmin, np.fmax))
            differing = np.sum(high - low > 1e-9 * np.fmax(np.abs(low), np.abs(high)))
            yield (
                f"mean reward {np.nanmean(rewards):.3f}; groups whose rewards differ: "
                f"{differing:,} of {len(starts):,}"
            )
        files = np.asarray(self._files)[order]
        if pooled := np.sum(np.minimum.reduceat(files, starts) < np.maximum.reduceat(files, starts)):
            yield f"groups that span files: {pooled:,} (--separate-files keeps files apart)"


def _span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
