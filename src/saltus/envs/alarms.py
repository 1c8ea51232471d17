"""`signal.alarm` on any thread, since checkers such as Math-Verify set their time limits with it.

Python allows that only on the main thread, where the model runs. After `install`, another thread that asks
for SIGALRM gets a timer of its own, and what its handler raises is raised in that thread. The main thread and
all other signals are left as they are.
"""

import ctypes
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

TICK = 0.01


@dataclass
class _Timer:
    seconds: float
    interval: float
    handler: Any


_timers: dict[int, _Timer] = {}
_local = threading.local()
_lock = threading.RLock()
_get_handler = signal.getsignal


def install() -> None:
    if not hasattr(signal, "SIGALRM") or signal.getsignal is not _get_handler:
        return
    _replace("signal", _set_handler, signal.SIGALRM)
    _replace("getsignal", _handler, signal.SIGALRM)
    _replace("setitimer", _set_timer, signal.ITIMER_REAL)
    _replace("alarm", lambda seconds: math.ceil(_set_timer(seconds)[0]))


@contextmanager
def scope() -> Iterator[None]:
    """Cancel, on exit, an alarm that was left set and would otherwise fire in unrelated code."""
    try:
        yield
    finally:
        if threading.get_ident() in _timers:
            _set_timer(0)


def _replace(name: str, replacement: Callable[..., Any], *selector: int) -> None:
    """Off the main thread, route calls of `signal.<name>` that open with `selector` to `replacement`."""
    original = getattr(signal, name)

    @wraps(original)
    def function(*arguments: Any, **keywords: Any) -> Any:
        if threading.current_thread() is threading.main_thread() or arguments[: len(selector)] != selector:
            return original(*arguments, **keywords)
        return replacement(*arguments[len(selector) :], **keywords)

    setattr(signal, name, function)


def _handler() -> Any:
    """Return this thread's handler, or else the main thread's, which an import may have set."""
    return getattr(_local, "handler", _get_handler(signal.SIGALRM))


def _set_handler(handler: Any) -> Any:
    previous, _local.handler = _handler(), handler
    if timer := _timers.get(threading.get_ident()):
        timer.handler = handler
    return previous


def _set_timer(seconds: float, interval: float = 0.0) -> tuple[float, float]:
    with _lock:
        previous = _timers.pop(threading.get_ident(), None)
        if seconds > 0:
            _timers[threading.get_ident()] = timer = _Timer(seconds, interval, _handler())
            arguments = threading.current_thread(), timer
            threading.Thread(target=_watch, args=arguments, name="saltus-alarm", daemon=True).start()
    return (max(previous.seconds, 0.0), previous.interval) if previous else (0.0, 0.0)


def _watch(thread: threading.Thread, timer: _Timer) -> None:
    """Count a timer down. Threads share the GIL, so each is charged only its share of the busy time."""
    ident = thread.ident or 0
    while _timers.get(ident) is timer and thread.is_alive():
        wall, cpu = time.monotonic(), time.process_time()
        time.sleep(min(max(timer.seconds, TICK), 10 * TICK))
        wall = time.monotonic() - wall
        busy = min(time.process_time() - cpu, wall)
        timer.seconds -= wall - busy + busy / max(1, len(_timers))
        if timer.seconds <= 0 and _timers.get(ident) is timer:
            _fire(ident, timer)
            if not timer.interval:
                break
            timer.seconds = timer.interval
    with _lock:
        if _timers.get(ident) is timer:
            del _timers[ident]


def _fire(ident: int, timer: _Timer) -> None:
    try:
        if callable(timer.handler):
            timer.handler(signal.SIGALRM, None)
        elif timer.handler != signal.SIG_IGN:
            raise TimeoutError("an alarm went off, and had no handler")
    except BaseException as error:
        # Python takes only a class for another thread, and calls it there.
        raised = error
        kind = type(type(error).__name__, (type(error),), {"__init__": lambda self: _copy(raised, self)})
        with _lock:
            if _timers.get(ident) is timer:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(kind))


def _copy(source: BaseException, target: BaseException) -> None:
    target.args = source.args
    vars(target).update(vars(source))
