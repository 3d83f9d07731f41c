"""The cycles of the day, the week and the year, as features of a date."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from analysis.io.onnx_graph import Value

CycleName = Literal["day", "week", "year"]
DAY_SECONDS, YEAR_DAYS = 86_400, 365.2425


class Cycle(NamedTuple):
    features: tuple[str, ...]
    encode: Callable[[np.ndarray], np.ndarray]
    """[N, features] from [N] whole seconds since 1970, by the local clock."""
    export: Callable[[Value], list[Value]]
    """The same in ONNX, from [N, 1] doubles."""
    days: float
    """Its period."""
    least_periods: float
    """With fewer in training, a model cannot tell the cycle from what happened just once."""


def _time_of_day(seconds: np.ndarray) -> np.ndarray:
    phase = seconds % DAY_SECONDS / DAY_SECONDS
    return np.column_stack([(phase - 0.5) * 12**0.5, _waves(2 * np.pi * phase)])


def _export_time_of_day(seconds: Value) -> list[Value]:
    phase = seconds % DAY_SECONDS / DAY_SECONDS
    return [(phase - 0.5) * 12**0.5, _export_waves(phase * (2 * np.pi))]


def _weekday(seconds: np.ndarray) -> np.ndarray:
    from_monday = (seconds // DAY_SECONDS + 3) % 7  # 1970 began on a Thursday.
    return from_monday[:, None] == np.arange(7)


def _export_weekday(seconds: Value) -> list[Value]:
    from_monday = ((seconds / DAY_SECONDS).op("Floor") + 3) % 7
    return [from_monday.cast(np.int64).op("Equal", np.arange(7)).cast(np.float64)]


def _season(seconds: np.ndarray) -> np.ndarray:
    """In twelve steps. Given the very day, a model learns the weather of its few years by heart."""
    month = np.floor(seconds // DAY_SECONDS * 12 / YEAR_DAYS).astype(np.int64) % 12
    return _waves(np.arange(12) * (2 * np.pi / 12))[month]


def _export_season(seconds: Value) -> list[Value]:
    month = ((seconds / DAY_SECONDS).op("Floor") * 12 / YEAR_DAYS).op("Floor") % 12
    return [_export_waves(month * (2 * np.pi / 12))]


def _waves(angle: np.ndarray) -> np.ndarray:
    """Rounded, or a tree would split on whether the sine of pi is 0 or 1e-16."""
    return np.stack([np.sin(angle), np.cos(angle)], axis=1).round(12)


def _export_waves(angle: Value) -> Value:
    """The sine and the cosine, of which ONNX Runtime long had only the first for doubles."""
    return ((angle + np.array([0, np.pi / 2])).op("Sin") * 1e12).op("Round") / 1e12


_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
CYCLES: dict[CycleName, Cycle] = {
    "day": Cycle(("hour", "hour_sin", "hour_cos"), _time_of_day, _export_time_of_day, 1, 2.5),
    "week": Cycle(_WEEKDAYS, _weekday, _export_weekday, 7, 2.5),
    "year": Cycle(("season_sin", "season_cos"), _season, _export_season, YEAR_DAYS, 1.9),
}


def supported_cycles(days: np.ndarray, any_span: bool = False) -> list[CycleName]:
    """Those that these sorted, distinct dates are fine enough for, and span several times."""
    gaps = np.diff(days)
    if len(gaps) == 0:
        return []
    step, span = np.median(gaps), days[-1] - days[0]
    # Daily dates in UTC may differ by the hour of summer time, which is no cycle of the day.
    hours = np.unique(np.floor(days * 24 + 1e-6) % 24)
    varies_in_day = len(hours) > 2 or (len(hours) == 2 and step < 0.9)
    # Weekly dates have one weekday, and monthly ones any by chance.
    weekdays = np.unique(np.floor(days + 1e-6) % 7)
    fine_enough = {"day": varies_in_day, "week": len(weekdays) > 1 and step < 7, "year": step < 300}
    return [
        name
        for name, cycle in CYCLES.items()
        if fine_enough[name] and (any_span or span >= cycle.least_periods * cycle.days)
    ]
