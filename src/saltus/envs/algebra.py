"""Compares two LaTeX expressions with Math-Verify.

It runs in child processes, since nothing else can stop SymPy on an answer such as 9^{9^{9^9}}.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

from saltus import subprocesses
from saltus.errors import SaltusError

SECONDS = 5.0
"""The CPU time limit for one comparison. An answer that takes longer is wrong."""

_idle: list[subprocess.Popen[str]] = []
_semaphore = threading.Semaphore(min(4, os.cpu_count() or 1))


@lru_cache(maxsize=4096)
def equivalent(expected: str, given: str) -> bool:
    with _semaphore:
        process = _take()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([expected, given, SECONDS]), file=process.stdin, flush=True)
        if verdict := process.stdout.readline():
            _idle.append(process)
            return json.loads(verdict)
        process.communicate()
    if process.returncode == -signal.SIGPROF:
        return False
    raise SaltusError(f"the process that runs math-verify ended with status {process.returncode}")


def _take() -> subprocess.Popen[str]:
    """Take a live process from the idle pool, or start one."""
    with suppress(IndexError):
        process = _idle.pop()
        while process.poll() is not None:
            process.communicate()
            process = _idle.pop()
        return process
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | subprocesses.mark(),
        start_new_session=True,
    )


def _serve() -> None:
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()  # It warns that its own time limit is off.
    # Without its removal of units, which takes the `t` of `2 t` for one.
    latex = [
        LatexExtractionConfig(normalization_config=NormalizationConfig(malformed_operators=True, nits=True))
    ]
    for line in sys.stdin:
        *texts, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF kills the process.
        expected, given = (parse(f"${text}$", latex, "no_fallback", "first_match", 0) for text in texts)
        print(json.dumps(bool(verify(expected, given, float_rounding=12, timeout_seconds=None))), flush=True)


if __name__ == "__main__":
    _serve()
