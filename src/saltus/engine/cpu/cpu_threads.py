"""Setting PyTorch's thread count from the cores that are free.

Idle OpenMP threads spin. When another program holds a core, a spinning thread keeps its partner from running,
at every operation, and a pass takes several times as long as on one thread. Making them sleep instead halves
the speed of decoding on a quiet machine. So the number of threads follows the load.
"""

import math
import time

import psutil
import torch

from saltus.engine.cpu.resources import available_cores, cpu_affinity

INTERVAL = 0.25
"""The seconds over which the load is measured."""


def busy_seconds() -> float:
    """Return the CPU time that other programs have used on this process's cores.

    Those that run `nice` count too: Linux shares a core evenly between terminals, whatever their priority.
    """
    allowed = cpu_affinity()
    cores = [core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
    return sum(core.user + core.system + getattr(core, "nice", 0) for core in cores) - time.process_time()


class Threads:
    """Keeps PyTorch's thread count within the cores that are free, and never above what the user set."""

    def __init__(self) -> None:
        self._maximum = self._chosen = 0
        self._measured = time.monotonic(), busy_seconds()

    def limit(self) -> None:
        """Cap the count at the available cores. PyTorch counts the whole machine's, even in a container."""
        if torch.get_num_threads() != self._chosen:  # Somebody else has set it.
            self._maximum = torch.get_num_threads()
        self._maximum = min(self._maximum, available_cores())
        self._use(self._maximum)

    def follow_load(self) -> None:
        now, (then, busy) = time.monotonic(), self._measured
        if now - then < INTERVAL:
            return
        self._measured = now, busy_seconds()
        if torch.get_num_threads() != self._chosen:
            self.limit()
        # A program that competes for a core gets only part of it, so a third of one counts as taken.
        taken = math.floor((self._measured[1] - busy) / (now - then) + 0.67)
        self._use(max(1, min(self._maximum, len(cpu_affinity()) - taken)))

    def _use(self, count: int) -> None:
        self._chosen = count
        if count != torch.get_num_threads():
            torch.set_num_threads(count)


THREADS = Threads()
"""The process's one instance, since PyTorch's setting is global."""
