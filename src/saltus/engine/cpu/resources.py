"""The cores and the memory that this process may use, within the limits of a container or a batch job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores() -> int:
    """Count the cores that this process may run on, or fewer if a CPU quota allows fewer."""
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([len(cpu_affinity()), *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def available_memory() -> int:
    """Count the machine's free bytes, or fewer if a memory limit leaves this process fewer."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for [limit] in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in `files` for each cgroup of this process. In cgroup v2, `controller` is empty."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    # A limit on any ancestor binds too, and libraries such as loky read only the root's.
    groups |= {Path(), *(parent for group in groups for parent in group.parents)}
    for group in groups:
        with suppress(OSError, ValueError):  # No such file, or "max".
            folder = CGROUPS / controller / group
            yield [int(word) for file in files for word in (folder / file).read_text().split()]
