"""Shows on stderr how far a phase has come, once it has taken two seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SILENT_SECONDS = 2.0
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_REDRAWS = 5.0, 0.25
_hidden = ContextVar("hidden_progress", default=False)


@contextmanager
def progress(
    phase: str, total: int | None = None, unit: str = "rows"
) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more units are done.

    A terminal gets one line that is redrawn, and a log a new line every few seconds.
    """
    line = _ProgressLine(phase, total, unit)
    try:
        yield line.advance
    finally:
        line.clear()


@contextmanager
def hidden_progress() -> Iterator[None]:
    """For callers that have no user watching, or that show progress of their own."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


class _ProgressLine:
    def __init__(self, phase: str, total: int | None, unit: str) -> None:
        self._phase, self._total, self._unit = phase, total, unit
        self._due = time.monotonic() + SILENT_SECONDS
        # The pace counts from the first report, which may follow a slow start.
        self._first: tuple[float, int] | None = None
        self._done = 0
        self._drawn = False

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        self._first = self._first or (now, self._done)
        if now < self._due or self._done == self._total or _hidden.get():
            return
        text = self._text(now - self._first[0], self._done - self._first[1])
        if sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
            self._due, self._drawn = now + _SECONDS_BETWEEN_REDRAWS, True
        else:
            print(text, file=sys.stderr, flush=True)
            self._due = now + _SECONDS_BETWEEN_LINES

    def clear(self) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _text(self, seconds: float, done_since: int) -> str:
        if not self._total or self._done > self._total:
            return f"{self._phase}: {self._done:,} {self._unit}"
        text = f"{self._phase}: {self._done:,} of {self._total:,} {self._unit}"
        if not done_since:
            return text
        minutes, left = divmod(round(seconds * (self._total - self._done) / done_since), 60)
        return f"{text}, {minutes}:{left:02d} left"
