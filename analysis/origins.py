"""What kind of model each member is, how much of the data it had, and what it counts for."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

NETWORK = "network"
IMPORTED = "imported"
"""The kind of a user's own model file."""


@dataclass(frozen=True)
class Origin:
    """Of a member, or of a baseline.

    Attributes:
        kind: "network", "imported", a library of trees, or a baseline's name.
        weight: In the default predictor, if training fitted one. A run's weights average 1.
        rows: If it trained on a sample: so many of the `available` rows.
        timed_out: The time limit ended its training.
        file: The name of an imported member's file.
    """

    kind: str = NETWORK
    weight: float | None = None
    rows: int | None = None
    available: int | None = None
    timed_out: bool = False
    file: str | None = None

    def __post_init__(self) -> None:
        if self.weight is not None and not 0 < self.weight < math.inf:
            raise ValueError(f"a member's weight is {self.weight}")
        if {type(self.rows), type(self.available)} not in ({int}, {type(None)}):
            raise ValueError("a member's rows and available rows must both be whole numbers")

    @classmethod
    def trained_on(cls, kind: str, rows: int, available: int, timed_out: bool = False) -> Self:
        if rows < available:
            return cls(kind, rows=rows, available=available, timed_out=timed_out)
        return cls(kind, timed_out=timed_out)

    @property
    def handicap(self) -> str | None:
        """What held it back, in words that follow its name."""
        found = []
        if self.rows is not None:
            found.append(f"had only {self.rows:,} of the {self.available:,} training rows")
        if self.timed_out:
            found.append("was cut short by the time limit")
        return " and ".join(found) or None

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}


def default_weights(fitted: Sequence[float | None]) -> tuple[float, ...] | None:
    """Weights that sum to 1, from those of the members. None where training fitted none."""
    if all(weight is None for weight in fitted):
        return None
    weights = [1.0 if weight is None else weight for weight in fitted]
    total = sum(weights)
    return tuple(weight / total for weight in weights)
