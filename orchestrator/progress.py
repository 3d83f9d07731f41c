"""Tells the user how a run is going, on stderr."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from analysis.io.text import printable_lines

_SECONDS_BETWEEN_LINES = 5.0


class Reporter:
    """Says nothing."""

    shows_progress = False

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def advance(self, step: int, total: int, epochs: int, latest: dict[str, Any] | None) -> None:
        pass

    @contextmanager
    def training(self) -> Iterator[None]:
        yield


class ConsoleReporter(Reporter):
    """A bar on a terminal or in a notebook, otherwise a plain line every few seconds."""

    shows_progress = True

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True, highlight=False)
        self._bar: Progress | None = None
        self._first: tuple[float, int] | None = None
        self._last_line = 0.0

    def note(self, text: str) -> None:
        self._console.print(Text(printable_lines(text)))

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("Warning: ", "yellow"), printable_lines(text)))

    @contextmanager
    def training(self) -> Iterator[None]:
        self._first = None
        if not self._console.is_terminal or self._console.is_dumb_terminal:
            yield
            return
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
        left = TimeRemainingColumn(elapsed_when_finished=True)
        with Progress(*columns, left, console=self._console, refresh_per_second=4) as self._bar:
            self._task = self._bar.add_task("starting", total=None)
            yield
        self._bar = None

    def advance(self, step: int, total: int, epochs: int, latest: dict[str, Any] | None) -> None:
        text = f"epoch {latest['epoch'] if latest else 0}/{epochs}"
        for split in ("train", "validation"):
            if latest and split in latest:
                text += f"  {split} {latest[split]['ensemble']:.4g}"
        if latest and "loss" in latest.get("validation", {}):
            text += f", as trained {latest['validation']['loss']:.4g}"
        if latest and "accuracy" in latest.get("validation", {}):
            text += f" ({latest['validation']['accuracy']:.1%})"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, total=total, description=text)
            return
        now = time.monotonic()
        if self._first is None:
            self._first, self._last_line = (now, step), now
        if step == total:
            self.note(text)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES and step > self._first[1]:
            left = (now - self._first[0]) * (total - step) / (step - self._first[1])
            self.note(f"{text}  {step / total:.0%}, {left // 60:.0f}:{int(left % 60):02d} left")
            self._last_line = now
