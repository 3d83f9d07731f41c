"""How far training has come, and the losses of each epoch."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from members.diversity import Term, diversity
from orchestrator.training.step_plan import StepPlan

_CLEARLY_WORSE = 0.05


@dataclass
class LossMeter:
    """Sums of the losses over the examples seen so far, as plain JSON."""

    examples: float = 0
    ensemble: float = 0.0
    diversity: float = 0.0
    members: list[float] = field(default_factory=list)

    def add(self, scores: np.ndarray, term: Term, weights: np.ndarray | None = None) -> None:
        """Scores are [M, n] log p(y|x), [M, n, L] those of labels, or [M, n, D] errors.

        Errors are in the targets' own units. Labels and targets are averaged.
        """
        scores = scores.astype(np.float64, copy=False)
        spread = diversity(scores, term)
        if term == "squared":
            losses, gap = np.square(scores), spread
        else:
            losses, gap = -scores, diversity(scores, "gap")
        if scores.ndim == 3:
            losses = losses[:, :, 0] if scores.shape[2] == 1 else losses.mean(axis=2)
            spread, gap = spread.mean(axis=1), gap.mean(axis=1)
        if weights is not None:
            losses, spread, gap = losses * weights, spread * weights, gap * weights
        members = losses.sum(axis=1)
        self.examples += len(gap) if weights is None else float(weights.sum())
        self.ensemble += float(members.mean() - gap.sum())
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
    plan: StepPlan | None = None
    """Of a run with a time limit."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainState":
        fields = {key: value for key, value in stored.items() if key != "tally"}
        if "plan" in fields:
            fields["plan"] = StepPlan(**fields["plan"])
        return cls(meter=LossMeter(**stored["tally"]), **fields)

    def to_json(self) -> dict[str, Any]:
        stored = {"tally" if key == "meter" else key: value for key, value in asdict(self).items()}
        if self.plan is None:
            del stored["plan"]
        return stored

    def timing(self, examples_per_step: float) -> dict[str, float]:
        """Speed over the whole of the epochs, and how the steps' own time divides."""
        seconds = self.seconds
        examples = self.step * examples_per_step
        data, exchange = (seconds[part] / (seconds["steps"] or 1) for part in ("data", "exchange"))
        return {
            "seconds": seconds["all"],
            "examples_per_second": examples / (seconds["all"] or 1),
            "data_share": data,
            "compute_share": 1 - data - exchange,
            "exchange_share": exchange,
        }


def validation_curve(history: list[dict[str, Any]]) -> list[float]:
    """Each epoch's validation loss. A run whose first epoch has no `loss` goes on without it."""
    epochs = [epoch["validation"] for epoch in history if "validation" in epoch]
    key = "loss" if epochs and "loss" in epochs[0] else "ensemble"
    return [epoch[key] for epoch in epochs]


def epochs_without_gain(curve: list[float], min_gain: float) -> int:
    """Since the loss last fell by over this fraction, in one epoch or in several."""
    last = 0
    for epoch, loss in enumerate(curve):
        if loss < curve[last] - min_gain * abs(curve[last]):
            last = epoch
    return len(curve) - 1 - last


def overfitting_advice(history: list[dict[str, Any]]) -> str | None:
    """A warning for a run that keeps its last epoch, if that is clearly not its best."""
    curve = validation_curve(history)
    if not curve or curve[-1] - min(curve) <= _CLEARLY_WORSE * abs(min(curve)):
        return None
    return (
        f"The validation loss ended at {curve[-1]:.4g}, but was {min(curve):.4g} at epoch "
        f"{curve.index(min(curve)) + 1}. Set train.patience to keep the best epoch."
    )
