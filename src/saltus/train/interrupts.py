"""Ctrl-C and SIGTERM stop a run at once, except while the weights are between two updates."""

import logging
import signal
import threading
from typing import Any, Self

log = logging.getLogger("saltus")


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = number


class Interrupts:
    def __init__(self) -> None:
        self.held = False
        self._pending: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.install()
        return self

    def install(self) -> None:
        """Take the signals, also back from a library that has set handlers of its own."""
        if threading.current_thread() is threading.main_thread():  # No other thread is sent signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        """Put a signal off until `release`. A second one still gets through."""
        self.held = True

    def release(self) -> None:
        self.held = False
        if (number := self._pending) is not None:
            self._pending = None
            raise Stopped(number)

    def _handle(self, number: int, frame: object) -> None:
        if not self.held or self._pending is not None:
            raise Stopped(number)
        self._pending = number
        log.info("Finishing this update first. Interrupt again to stop without saving it.")
