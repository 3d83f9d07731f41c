"""Lets Ctrl-C and SIGTERM wait for the next checkpoint."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Wrappers such as `timeout` and `uv run` pass on a signal that the whole group got already.
_ECHO_SECONDS = 0.5


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_status = 128 + number


class Interrupts:
    """Raises Interrupted at once, except for the first signal within `deferred`."""

    def __init__(self) -> None:
        self._deferring, self._received_at = False, 0.0
        self.received: int | None = None

    def raise_if_received(self) -> None:
        if self.received is not None:
            raise Interrupted(self.received)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self.raise_if_received()

    @contextmanager
    def handled(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = [signal.signal(number, self._handle) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, before, strict=True):
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        first = self.received is None
        if not first and time.monotonic() - self._received_at < _ECHO_SECONDS:
            return
        self.received, self._received_at = number, time.monotonic()
        if not (first and self._deferring):
            raise Interrupted(number)
