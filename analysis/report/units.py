"""Losses as people read them: squared loss as its root, which is in the target's own units."""

from typing import Any

import numpy as np

from analysis.intervals import Difference
from analysis.wording import LOSS_NAMES, loss_change, loss_value


def name(loss: str) -> str:
    return "RMSE" if loss == "squared" else LOSS_NAMES[loss]


def value(loss: str, amount: Any) -> Any:
    """Of a number, or of each in a list or array."""
    return np.sqrt(np.maximum(amount, 0)) if loss == "squared" else amount


def text(loss: str, amount: float) -> str:
    return loss_value(loss, value(loss, amount))


def change(loss: str, amount: Any, of: float) -> Any:
    """The change in what is shown, when a loss of size `of` changes by `amount`."""
    return value(loss, of + amount) - value(loss, of) if loss == "squared" else amount


def change_text(loss: str, amount: float, of: float) -> str:
    return loss_change(loss, change(loss, amount, of), abs(value(loss, of)))


def versus(loss: str, difference: Difference, called: str = "") -> str:
    """Both losses and their difference."""
    own, other = (text(loss, difference.reference + each) for each in (difference.mean, 0))
    return f"{called or name(loss)} {own} against {other} ({difference_text(loss, difference)})"


def difference_text(loss: str, difference: Difference) -> str:
    """The mean, plus or minus the margin of its interval."""
    mean, of = difference.mean, difference.reference
    if difference.interval is None:
        return change_text(loss, mean, of)
    margin = difference.interval[1] - mean
    if loss == "squared" and margin:  # a - b = (a^2 - b^2) / (a + b), which keeps the verdict.
        margin /= value(loss, of + mean) + value(loss, of)
    shown = loss_change(loss, margin, abs(value(loss, of))).lstrip("+")
    return f"{change_text(loss, mean, of)} \N{PLUS-MINUS SIGN} {shown}"
