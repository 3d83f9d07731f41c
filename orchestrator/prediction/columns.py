"""The names of the columns in a table of predictions."""

from collections.abc import Sequence
from typing import Any


def answer_columns(task: str, names: Sequence[Any]) -> list[str]:
    """`names` are the class labels, or the regression targets."""
    if task == "classification":
        return ["prediction", *(f"probability_{name}" for name in names), "disagreement"]
    if len(names) == 1:
        return ["prediction", "disagreement"]
    return [f"{what}_{name}" for what in ("prediction", "disagreement") for name in names]
