"""An environment in which one episode in ten hangs, crashes or returns rubbish, and every one leaks."""

import ctypes
import os
import signal
import subprocess
import time

from saltus import Task
from saltus.envs import Observation
from saltus.seeds import derive

HANGS = ("sleeps", "spins", "blocks in C")
FAILS = ("exits", "is killed", "segfaults", "raises", "returns None", "pays text", "returns an object")
FATES = (*HANGS, *FAILS)
LEAKED = []


def fate_of(seed: int) -> str | None:
    """`None` for the nine in ten that behave."""
    number = derive("fate", seed) % (10 * len(FATES))
    return FATES[number] if number < len(FATES) else None


class Unruly:
    own_process = True

    def __init__(self, always: str | None = None, leak: int = 2**20) -> None:
        self.always, self.leak = always, leak

    def tasks(self, split: str) -> list[Task]:
        return [Task(f"{split} {number}") for number in range(20)]

    def reset(self, task: Task, seed: int) -> Observation:
        self.fate = None
        LEAKED.append(b"x" * self.leak)
        return Observation("Pick a door.", ["left", "right"], state=str(os.getpid()))

    def reseed(self, seed: int) -> None:
        self.fate = self.always or fate_of(seed)

    def step(self, action: str) -> object:
        if self.fate:  # It leaves children behind too, one of them in a session of its own.
            for apart in (False, True):
                subprocess.Popen(["sleep", "600"], start_new_session=apart)
        match self.fate:
            case "sleeps":
                time.sleep(600)
            case "spins":
                while True:
                    pass
            case "blocks in C":
                ctypes.PyDLL(None).sleep(600)  # Holds the interpreter's lock.
            case "exits":
                os._exit(3)
            case "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfaults":
                ctypes.string_at(0)
            case "raises":
                raise RuntimeError("the door is stuck")
            case "returns None":
                return None
            case "pays text":
                return "Through.", "much", True
            case "returns an object":
                return object(), 0.0, True
        return "Through.", float(action == "left"), True
