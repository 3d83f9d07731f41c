"""How a sweep's keys, values and errors are written."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from analysis.io.text import printable
from analysis.sweep.stored import DIVERSITY, MEASURE, UNLABELLED, Settings, is_joint


def shown_keys(keys: Sequence[str]) -> list[str]:
    """The swept keys, and diversity, in which the control differs even if it is not swept."""
    return list(dict.fromkeys([*keys, DIVERSITY]))


def short_names(keys: Iterable[str]) -> dict[str, str]:
    """Each key's last part, where that tells it from the others."""
    last = {key: key.rpartition(".")[2] for key in keys}
    names = list(last.values())
    return {key: printable(end if names.count(end) == 1 else key) for key, end in last.items()}


def key_names(keys: Sequence[str]) -> list[str]:
    """The headings above `cells`."""
    return list(short_names(shown_keys(keys)).values())


def value_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str):  # A function goes by its file's name alone.
        value = re.sub(r"^.*[/\\](?=[^/\\]+\.py:[\w.]+$)", "", value)
    return printable(value if isinstance(value, str) else json.dumps(value), 40)


def cells(settings: Settings, keys: Sequence[str]) -> list[str]:
    return [value_text(settings[key]) if key in settings else "-" for key in shown_keys(keys)]


def describe(settings: Settings, keys: Sequence[str]) -> str:
    names = short_names(shown_keys(keys))
    return " ".join(f"{names[k]}={value_text(settings[k])}" for k in names if k in settings)


def method(settings: Settings, keys: Sequence[str]) -> str:
    if not is_joint(settings):
        return "independent"
    if settings.get(UNLABELLED):
        weights = value_text(settings[DIVERSITY]), value_text(settings[UNLABELLED])
        return "diversity {}, unlabelled {}".format(*weights)
    measure = f"{value_text(settings.get(MEASURE))} " if MEASURE in keys else "diversity "
    return measure + value_text(settings[DIVERSITY])


def last_line(error: Any) -> str:
    """A traceback ends with its cause."""
    return printable(str(error).strip().rpartition("\n")[2], 300)
