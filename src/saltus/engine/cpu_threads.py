"""Using the cores that are really free.

Idle OpenMP threads spin. When another program holds a core, a spinning thread keeps its partner from running,
at every operation, and a pass takes several times as long as on one thread. Making them sleep instead halves
the speed of decoding on a quiet machine. So the number of threads follows the load.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

INTERVAL = 0.25
"""Seconds over which the load is measured."""


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def control_groups(membership: Path) -> set[Path]:
    """The cgroups whose limits bind this process: those that it is in, and all above them."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    return {Path(), *groups, *(parent for group in groups for parent in group.parents)}


def available_cores(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The cores that this process may run on, or fewer if a container's quota allows fewer."""
    limits = [len(_allowed())]
    for group in control_groups(membership):
        old = cgroups / "cpu" / group
        for files in ([cgroups / group / "cpu.max"], [old / "cpu.cfs_quota_us", old / "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def busy_seconds() -> float:
    """The processor time that other programs have had on our cores.

    Those that run `nice` count too: Linux shares a core evenly between terminals, whatever their priority.
    """
    allowed = _allowed()
    cores = [core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
    return sum(core.user + core.system + getattr(core, "nice", 0) for core in cores) - time.process_time()


class Threads:
    """Keeps PyTorch's thread count within the cores that are free, and never above what the user set."""

    def __init__(self) -> None:
        self._most = self._chosen = 0
        self._measured = time.monotonic(), busy_seconds()

    def limit(self) -> None:
        """PyTorch counts the machine's cores, which in a container are more than it is allowed."""
        if torch.get_num_threads() != self._chosen:  # Somebody else has set it.
            self._most = torch.get_num_threads()
        self._most = min(self._most, available_cores())
        self._use(self._most)

    def follow_load(self) -> None:
        then, busy = self._measured
        if (now := time.monotonic()) - then < INTERVAL:
            return
        self._measured = now, busy_seconds()
        if torch.get_num_threads() != self._chosen:
            self.limit()
        # A program that competes for a core gets only part of it, so a third of one counts as taken.
        taken = math.floor((self._measured[1] - busy) / (now - then) + 0.67)
        self._use(max(1, min(self._most, len(_allowed()) - taken)))

    def _use(self, count: int) -> None:
        self._chosen = count
        if count != torch.get_num_threads():
            torch.set_num_threads(count)


THREADS = Threads()
"""One for the process, as PyTorch's setting is."""
