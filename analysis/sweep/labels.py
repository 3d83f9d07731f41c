"""How a sweep's keys, values and intervals are written."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from analysis.io.text import printable
from analysis.sweep.stored import DIVERSITY, MEASURE, Settings
from analysis.wording import loss_value


def shown_keys(keys: Sequence[str]) -> list[str]:
    """The swept keys, and diversity, in which the control differs even if it is not swept."""
    return list(dict.fromkeys([*keys, DIVERSITY]))


def short_names(keys: Iterable[str]) -> dict[str, str]:
    """Each key's last part, where that tells it from the others."""
    last = {key: key.rpartition(".")[2] for key in keys}
    names = list(last.values())
    return {key: printable(end if names.count(end) == 1 else key) for key, end in last.items()}


def value_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return printable(value if isinstance(value, str) else json.dumps(value), 40)


def cells(settings: Settings, keys: Sequence[str]) -> list[str]:
    return [value_text(settings[key]) if key in settings else "-" for key in shown_keys(keys)]


def describe(settings: Settings, keys: Sequence[str]) -> str:
    names = short_names(shown_keys(keys))
    return " ".join(f"{names[k]}={value_text(settings[k])}" for k in names if k in settings)


def method(settings: Settings, keys: Sequence[str]) -> str:
    if settings[DIVERSITY] == 0:
        return "independent"
    measure = f"{printable(settings.get(MEASURE))} " if MEASURE in keys else "diversity "
    return measure + value_text(settings[DIVERSITY])


def with_margin(loss: str, figure: dict[str, Any] | None) -> str:
    if figure is None:
        return "-"
    text = loss_value(loss, figure["mean"])
    if figure["interval"] is None:
        return text
    return f"{text} ± {loss_value(loss, figure['interval'][1] - figure['mean'])}"


def span(loss: str, change: dict[str, Any]) -> str:
    if change["interval"] is None:
        return "-"
    return " to ".join(loss_value(loss, end, signed=True) for end in change["interval"])


def last_line(error: Any) -> str:
    """A traceback ends with its cause."""
    return printable(str(error).strip().rpartition("\n")[2], 300)


def outcome(change: dict[str, Any]) -> str:
    low, high = change["interval"] or (-1, 1)
    return "better" if high < 0 else "worse" if low > 0 else "within noise"
