"""Child processes that cannot outlive this one, even if it is killed.

A child's environment carries a mark, which its own children inherit. One watcher process holds the far end
of a pipe from here. However this process ends, the pipe closes, and the watcher kills all that is marked.
"""

import atexit
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache

import psutil

MARK = "SALTUS_OWNER"
STARTING_TIME = 5.0


def mark() -> dict[str, str]:
    """The variable to add to a new child's environment. Start the child with `start_new_session=True`."""
    return {MARK: f"{_family(os.getpid())}/{uuid.uuid4().hex}"}


def end(child: subprocess.Popen[bytes], marked: Mapping[str, str]) -> None:
    """Kill a child and all that it started."""
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    _kill(marked[MARK])


@contextmanager
def dismissed() -> Iterator[None]:
    """On leaving, kill every marked child, so that pools of them do not linger after a run."""
    try:
        yield
    finally:
        if _family.cache_info().currsize:
            psutil.wait_procs(_kill(_family(os.getpid())), timeout=1)


def _kill(marked: str) -> list[psutil.Process]:
    """Kill every process whose mark starts so, and the process group that it leads."""
    killed = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if _environment(process).get(MARK, "").startswith(marked):
                # The group has those that dropped the mark, and the mark those that left the group.
                if hasattr(os, "killpg") and os.getpgid(process.pid) == process.pid:
                    os.killpg(process.pid, signal.SIGKILL)
                killed.append(process)
                process.kill()
    return killed


def _environment(process: psutil.Process) -> Mapping[str, str]:
    """A process shows none while it is turning into another program, so that is waited out."""
    while True:
        busy = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        if (
            (variables := process.environ())
            or not busy
            or time.time() > process.create_time() + STARTING_TIME
        ):
            return variables
        time.sleep(0.005)


@cache
def _family(pid: int) -> str:
    """A marked process marks its children under its own mark, so that they end with it."""
    family = f"{os.environ.get(MARK, '')}/{uuid.uuid4().hex}"
    watcher = subprocess.Popen(
        [sys.executable, "-P", __file__, family],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if name != MARK},
        start_new_session=True,  # Out of reach of a signal to this process's group.
    )
    atexit.register(lambda: os.getpid() == pid and watcher.communicate())
    return family


if __name__ == "__main__":
    sys.stdin.read()
    _kill(sys.argv[1])
