"""Columns of dates, read as days since 1970 in UTC, and of times of day, read as hours."""

import contextlib
import datetime
import math
import re
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io import dates as parsing
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.onnx_graph import Graph, Value
from members.data.tabular.calendar import CYCLES, CycleName, supported_cycles
from members.data.tabular.column import Cells, ScaledColumn, Writer

SEVERAL_ZONES = "several"
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:\d\d)?)?")
_TIME_STEPS = 4
_DROP = "name the column in data.drop"


class DateColumn(ScaledColumn):
    """The trend, a flag if train had blanks, and then the features of each cycle."""

    kind: Literal["date"] = "date"
    day_first: bool | None = False
    """Whether 01/02/2024 is in February. None if training had no date in that form."""
    zone: str | None = None
    """Training's time zone, SEVERAL_ZONES, or None if it had none."""
    fitted_in: int | None = None
    """The year that two-digit years lie around. Formats 1 and 2 lack it. They did not record the
    zone either, and their `day_first` is also False where it was unknown."""
    span: tuple[float, float] | None = None
    """Training's first and last date. The trend stays level beyond them."""
    steps: int | None = None
    """If set, the trend is the middle of one of so many equal parts of the span."""
    cycles: list[CycleName] = []  # noqa: RUF012
    is_time: bool = False
    """Whether it is data.time, which new inputs may lack."""

    @property
    def width(self) -> int:
        return super().width + sum(len(CYCLES[name].features) for name in self.cycles)

    @property
    def absent_warning(self) -> str | None:
        if not self.is_time:
            return None
        return (
            f"The input lacks the column {self.name!r} (data.time), so its predictions are for no "
            "particular hour, day or season. Add the column, or train with data.calendar=false."
        )

    def with_calendar(self, days: np.ndarray, wanted: bool | Literal["auto"]) -> Self:
        """With the span of the [N] training dates, and the cycles that they support."""
        known = days[~np.isnan(days)]
        if len(known) == 0:
            return self
        span = float(known.min()), float(known.max())
        clock = self.clock(np.unique(known))
        cycles = supported_cycles(clock, any_span=wanted is True) if wanted else []
        column = self.changed(span=span, cycles=cycles)
        if not self.is_time or span[0] == span[1]:
            return column
        # All later rows get the last value of the trend, so that must not stand for the chance
        # events of training's last days. Inputs without their time are most likely later too.
        return column.changed(steps=_TIME_STEPS, fill=span[1])

    def trend(self, days: np.ndarray) -> np.ndarray:
        """[N] days before scaling, NaN where missing."""
        if self.span is None:
            return days
        first, last = self.span
        if self.steps is None:
            return days.clip(first, last)
        length = (last - first) / self.steps
        step = np.floor((days - first) / length).clip(0, self.steps - 1)
        return (step + 0.5) * length + first

    def clock(self, days: np.ndarray) -> np.ndarray:
        """Days since 1970 by the clock of training's zone."""
        if self.zone in (None, "UTC", SEVERAL_ZONES):
            return days
        return parsing.utc_to_clock(days, str(self.zone))

    def read(self, cells: Cells, said: Diagnostics) -> np.ndarray:
        kind = cells.type
        if not parsing.is_date_type(kind):
            words, codes = cells.distinct()
            day_first = self._order(cells, words, codes, said)
            days, offsets = parsing.parse_dates(words, day_first, self.fitted_in)
            wrong = np.isnan(days) & np.asarray(words.is_valid())
            if wrong.any():
                raise cells.refusal(wrong[codes], "a date like 2024-12-31", _DROP)
            return self._in_utc(cells, days[codes], offsets[codes])
        days = cells.chosen(parsing.days_of(cells.table.columns[cells.name]))
        zone = getattr(kind, "tz", None)
        if zone is None:
            return self._in_utc(cells, days, np.full(len(days), np.nan))
        if self.zone is None and self.fitted_in is not None:
            self._in_utc(cells, days, (parsing.utc_to_clock(days, zone) - days) * 1440)
        return days

    def read_cell(self, cell: Any) -> float | None:
        if cell is None:
            return math.nan
        if isinstance(cell, str) and _ISO.fullmatch(cell):
            with contextlib.suppress(ValueError):
                cell = datetime.datetime.fromisoformat(cell)
        if type(cell) is datetime.date:
            cell = datetime.datetime.combine(cell, datetime.time())
        if not isinstance(cell, datetime.datetime) or cell != cell:
            return None
        if (cell.tzinfo is None) != (self.zone is None) or not 1678 <= cell.year <= 2261:
            return None
        return parsing.days_since_1970(cell)

    def label(self, value: float) -> Any:
        return None if math.isnan(value) else parsing.as_text(self.clock(np.array([value]))[0])

    @classmethod
    def writer(cls, columns: Sequence[Self], starts: np.ndarray) -> Writer:
        write_trend = super().writer([column._filled_by_trend() for column in columns], starts)

        def write(values: np.ndarray, out: np.ndarray) -> None:
            trends = [column.trend(days) for column, days in zip(columns, values.T, strict=True)]
            write_trend(np.stack(trends, axis=1), out)
            for place, column in enumerate(columns):
                if column.cycles:
                    column._write_cycles(values[:, place], out[:, starts[place] :])

        return write

    def export(self, graph: Graph, missing: Sequence[str]) -> list[Value]:
        seconds = graph.input(self.name, np.float64).reshape(-1, 1)
        is_missing, days = seconds.op("IsNaN"), seconds / 86_400
        features = self._filled_by_trend().export_values(self._export_trend(days), is_missing)
        if self.cycles:
            clock = self._export_clock((is_missing.where(0, seconds) + 1e-3).op("Floor"))
            cycles = [part for name in self.cycles for part in CYCLES[name].export(clock)]
            features.append(is_missing.where(0, graph.concatenate(cycles)).cast(np.float32))
        return features

    def _filled_by_trend(self) -> Self:
        return self.changed(fill=float(self.trend(np.array(self.fill))))

    def _export_trend(self, days: Value) -> Value:
        if self.span is None:
            return days
        first, last = self.span
        if self.steps is None:
            return days.clip(first, last)
        length = (last - first) / self.steps
        step = ((days - first) / length).op("Floor").clip(0.0, self.steps - 1.0)
        return (step + 0.5) * length + first

    def _export_clock(self, seconds: Value) -> Value:
        """Adds the zone's offset, from a table of its changes between 1970 and 2100."""
        if self.zone in (None, "UTC", SEVERAL_ZONES):
            return seconds

        def offsets(moments: np.ndarray) -> np.ndarray:
            return np.round(self.clock(moments / 86_400) * 86_400 - moments)

        days = np.arange(130 * 366) * 86_400.0
        changing = days[np.flatnonzero(np.diff(offsets(days)))]
        minutes = np.concatenate([[0], (changing[:, None] + 60 * np.arange(1, 1441)).ravel()])
        known = offsets(minutes)
        changes = np.flatnonzero(np.diff(known))
        seconds_with_first = seconds + known[0]
        if len(changes) == 0:
            return seconds_with_first
        passed = seconds.op("GreaterOrEqual", minutes[changes + 1]).cast(np.float64)
        return seconds_with_first + (passed * np.diff(known)[changes]).sum(1, keepdims=True)

    def made_up(self, count: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        import pandas as pd

        seconds = np.round(self.made_up_values(count, rng).clip(-100_000, 100_000) * 86_400)
        seconds[::2] -= seconds[::2] % 3600
        return pd.to_datetime(seconds, unit="s", utc=self.zone is not None), seconds

    def refitted(self, tally: Any) -> Self:
        blanks, low, high = tally
        if self.span is None:
            return super().refitted(tally)
        fill = high if self.is_time else self.fill
        return self.changed(flag_blanks=blanks, span=(low, high), fill=fill)

    def _write_cycles(self, days: np.ndarray, out: np.ndarray) -> None:
        """A missing date leaves them all 0."""
        missing = np.isnan(days)
        rows = np.flatnonzero(~missing) if missing.any() else slice(None)
        seconds = np.floor(self.clock(days[rows]) * 86_400 + 1e-3).astype(np.int64)
        start = super().width
        for cycle in map(CYCLES.__getitem__, self.cycles):
            out[rows, start : start + len(cycle.features)] = cycle.encode(seconds)
            start += len(cycle.features)

    def _order(
        self, cells: Cells, words: pa.Array, codes: np.ndarray, said: Diagnostics
    ) -> bool | None:
        """How to read 01/02/2024. Other cells can get it refused, but never read another way."""
        orders = parsing.orders_of(words)
        if self.day_first or (self.day_first is False and self.fitted_in is not None):
            contrary = orders.month_first if self.day_first else orders.day_first
            if contrary.any():
                first = "day" if self.day_first else "month"
                raise InputError(
                    f"{cells.first(contrary[codes])}, but in training the {first} came first. "
                    "Write dates like 2024-12-31."
                )
            return self.day_first
        dotted, slashed = orders.either & orders.dotted, orders.either & ~orders.dotted
        if self.day_first is False:
            unclear = slashed & orders.day_first.any()
        else:
            unclear = slashed & (orders.month_first.any() or not orders.day_first.any())
        unclear |= dotted & orders.month_first.any()
        if unclear.any():
            raise InputError(
                f"{cells.first(unclear[codes])}, and training's dates did not tell which number is "
                "the day. Write dates like 2024-12-31."
            )
        if self.day_first is False:
            return None
        if slashed.any():
            said.doubt(
                f"{cells.about} has dates in another form than training's. They were read with "
                "the day first, as some of them must be. Write dates like 2024-12-31.",
                np.flatnonzero(slashed[codes]),
            )
        return True

    def _in_utc(self, cells: Cells, days: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """A date without a zone is in training's."""
        if self.fitted_in is None or self.zone == "UTC":
            return days
        if self.zone is None:
            if np.any(np.abs(offsets) > 0):
                raise InputError(
                    f"{cells.first(np.abs(offsets) > 0)}, but training's dates had no time zone. "
                    "Give the time that the clock showed, without a zone."
                )
            return days
        bare = np.isnan(offsets) & ~np.isnan(days)
        if not bare.any():
            return days
        if self.zone == SEVERAL_ZONES:
            raise InputError(
                f"{cells.first(bare)}, but training's dates had several offsets from UTC. Add "
                "this one's, as in 2024-12-31 13:08+01:00."
            )
        return np.where(bare, parsing.clock_to_utc(days, self.zone), days)


class TimeColumn(ScaledColumn):
    kind: Literal["time"] = "time"

    def read(self, cells: Cells, said: Diagnostics) -> np.ndarray:
        words, codes = cells.distinct()
        hours = np.array([parsing.parse_hours(word or "") for word in words.to_pylist()])
        wrong = np.isnan(hours) & np.asarray(words.is_valid())
        if wrong.any():
            raise cells.refusal(wrong[codes], "a time like 13:08", _DROP)
        return hours[codes]

    def export(self, graph: Graph, missing: Sequence[str]) -> list[Value]:
        """From seconds since midnight."""
        seconds = graph.input(self.name, np.float64).reshape(-1, 1)
        return self.export_values(seconds / 3600, seconds.op("IsNaN"))

    def made_up(self, count: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        seconds = np.floor(self.made_up_values(count, rng) * 3600) % 86_400
        return [self.label(each / 3600) for each in seconds], seconds

    def label(self, value: float) -> Any:
        if math.isnan(value):
            return None
        return f"{parsing.EPOCH + datetime.timedelta(seconds=round(value * 3600)):%H:%M:%S}"
