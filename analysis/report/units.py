"""Losses as people read them: squared loss as its root, which is in the target's own units."""

import math

from analysis.intervals import Difference
from analysis.wording import LOSS_NAMES, loss_change, loss_value


def name(loss: str) -> str:
    return "RMSE" if loss == "squared" else LOSS_NAMES[loss]


def value(loss: str, amount: float) -> float:
    return math.sqrt(max(amount, 0)) if loss == "squared" else amount


def text(loss: str, amount: float) -> str:
    return loss_value(loss, value(loss, amount))


def change(loss: str, amount: float, of: float) -> float:
    """The change in what is shown, when a loss of size `of` changes by `amount`."""
    return value(loss, of + amount) - value(loss, of) if loss == "squared" else amount


def change_text(loss: str, amount: float, of: float) -> str:
    return loss_change(loss, change(loss, amount, of), abs(value(loss, of)))


def difference_text(loss: str, difference: Difference) -> str:
    """The mean, and in brackets its interval."""
    amounts = difference.mean, *(difference.interval or ())
    mean, *ends = (change_text(loss, each, difference.reference) for each in amounts)
    return f"{mean} ({ends[0]} to {ends[1]})" if ends else mean
