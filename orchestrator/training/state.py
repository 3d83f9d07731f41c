"""How far training has come, and the losses of each epoch."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from members.diversity import Term, diversity


@dataclass
class LossMeter:
    """Sums of the losses over the examples seen so far, as plain JSON."""

    examples: int = 0
    ensemble: float = 0.0
    diversity: float = 0.0
    members: list[float] = field(default_factory=list)

    def add(self, scores: np.ndarray, term: Term) -> None:
        """Scores are [M, n] log p(y|x), or [M, n, D] errors in the targets' own units."""
        scores = scores.astype(np.float64, copy=False)
        spread = diversity(scores, term)
        if term == "squared":
            members = np.square(scores).sum(axis=(1, 2)) / scores.shape[2]
            spread = spread.mean(axis=1)
            gap = spread.sum()
        else:
            members = -scores.sum(axis=1)
            gap = diversity(scores, "gap").sum()
        self.examples += scores.shape[1]
        self.ensemble += float(members.mean() - gap)
        self.diversity += float(spread.sum())
        self.members = (members + (self.members or 0.0)).tolist()

    def means(self) -> dict[str, Any]:
        members = np.array(self.members) / self.examples
        return {
            "ensemble": self.ensemble / self.examples,
            "member_mean": float(members.mean()),
            "diversity": self.diversity / self.examples,
            "members": members.tolist(),
        }


@dataclass
class TrainState:
    """All that a checkpoint holds besides the members."""

    step: int = 0
    meter: LossMeter = field(default_factory=LossMeter)
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("all", "steps", "data", "exchange"), 0.0)
    )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainState":
        fields = {key: value for key, value in stored.items() if key != "tally"}
        return cls(meter=LossMeter(**stored["tally"]), **fields)

    def to_json(self) -> dict[str, Any]:
        return {"tally" if key == "meter" else key: value for key, value in asdict(self).items()}

    def timing(self, examples_per_epoch: int) -> dict[str, float]:
        """Speed over the whole of the epochs, and how the steps' own time divides."""
        seconds = self.seconds
        examples = len(self.history) * examples_per_epoch + self.meter.examples
        data, exchange = (seconds[part] / (seconds["steps"] or 1) for part in ("data", "exchange"))
        return {
            "seconds": seconds["all"],
            "examples_per_second": examples / (seconds["all"] or 1),
            "data_share": data,
            "compute_share": 1 - data - exchange,
            "exchange_share": exchange,
        }
