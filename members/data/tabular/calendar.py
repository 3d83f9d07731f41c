"""The cycles of the day, the week and the year, as features of a date."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

CycleName = Literal["day", "week", "year"]
DAY_SECONDS, YEAR_DAYS = 86_400, 365.2425


class Cycle(NamedTuple):
    features: tuple[str, ...]
    encode: Callable[[np.ndarray], np.ndarray]
    """[N, features] from [N] whole seconds since 1970, by the local clock."""
    days: float
    """Its period."""
    least_periods: float
    """With fewer in training, a model cannot tell the cycle from what happened just once."""


def _time_of_day(seconds: np.ndarray) -> np.ndarray:
    phase = seconds % DAY_SECONDS / DAY_SECONDS
    angle = 2 * np.pi * phase
    return np.stack([(phase - 0.5) * 12**0.5, np.sin(angle), np.cos(angle)], axis=1)


def _weekday(seconds: np.ndarray) -> np.ndarray:
    from_monday = (seconds // DAY_SECONDS + 3) % 7  # 1970 began on a Thursday.
    return from_monday[:, None] == np.arange(7)


def _season(seconds: np.ndarray) -> np.ndarray:
    angle = 2 * np.pi * (seconds // DAY_SECONDS) / YEAR_DAYS
    return np.stack([np.sin(angle), np.cos(angle)], axis=1)


_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
CYCLES: dict[CycleName, Cycle] = {
    "day": Cycle(("hour", "hour_sin", "hour_cos"), _time_of_day, 1, 2.5),
    "week": Cycle(_WEEKDAYS, _weekday, 7, 2.5),
    "year": Cycle(("season_sin", "season_cos"), _season, YEAR_DAYS, 1.9),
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
