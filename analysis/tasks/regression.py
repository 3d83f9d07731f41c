"""One or more numbers for each example, from members that may also give their spread."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp

from analysis import decomposition
from analysis.combining import Combined, PredictorSettings, average_values
from analysis.decomposition import Decomposition
from analysis.io.text import listed, printable, quoted
from analysis.tasks.base import LARGEST_VALUE, Outcome, Pooled, Refuse, Scanned, Task
from analysis.wording import number

_SHOWN_TARGETS = 4


class Regression(Task):
    """Outputs are [M, N, D] "values", and labels [N, D] targets."""

    name = "regression"
    loss = "squared"
    point_loss = "squared"
    error_loss = "squared"
    has_intervals = True
    key_metrics = ("rmse", "r2")
    noun, nouns = "target", "targets"
    regions = "intervals"
    constant_guess = "the mean"
    spread_unit = "standard deviation"

    def stored_labels(self, labels: np.ndarray, names: Sequence[Any]) -> np.ndarray:
        return labels.astype(np.float64)

    def check_labels(self, labels: np.ndarray, names: Sequence[Any]) -> None:
        """Any finite number will do."""

    def scan(
        self, chunk: np.ndarray, labels: np.ndarray, names: Sequence[Any], refuse: Refuse
    ) -> Scanned:
        refuse(~(np.abs(chunk) < LARGEST_VALUE), "is NaN, infinite or huge")
        values = chunk.astype(np.float64)
        return Scanned(values, {"predictions": values})

    def output_unit(self, labels: np.ndarray) -> float:
        """Members compute standardised targets."""
        return float(labels.std(axis=0).max())

    def combine(self, predictor: PredictorSettings, outputs: np.ndarray) -> Combined:
        return _average(predictor, self.means(outputs))

    def member_values(self, outputs: np.ndarray) -> np.ndarray:
        return self.means(outputs).astype(np.float64)

    def point_losses(self, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.square(values - labels).mean(axis=1)

    def errors(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return predictions - labels

    def decompose(
        self,
        predictions: np.ndarray,
        true_logs: np.ndarray,
        labels: np.ndarray,
        rho: np.ndarray,
        weights: np.ndarray | None,
    ) -> dict[str, Decomposition]:
        losses = {}
        if self.has_likelihood:
            losses["nll"] = decomposition.cross_entropy(true_logs, rho, True, weights)
        losses["squared"] = decomposition.squared(predictions - labels, rho, weights)
        return losses

    def constant_loss(self, labels: np.ndarray, loss: str) -> float:
        return float(labels.var(axis=0).mean())

    def outcome_of_scores(
        self,
        predictor: PredictorSettings,
        predictions: np.ndarray,
        true_logs: np.ndarray,
        labels: np.ndarray,
    ) -> Outcome:
        residuals = _average(predictor, predictions).prediction - labels
        outcome = {"squared": (residuals**2).mean(axis=1), "residuals": residuals}
        if self.has_likelihood:
            weights = np.array(predictor.weights)[:, None]
            outcome["nll"] = -logsumexp(true_logs, axis=0, b=weights)
        return outcome

    def member_outcome(self, predictions: np.ndarray, labels: np.ndarray) -> Outcome:
        return {"residuals": predictions - labels}

    def summarise(self, outcome: Outcome) -> dict[str, Any]:
        residuals = outcome["residuals"]
        return ({"nll": float(outcome["nll"].mean())} if "nll" in outcome else {}) | {
            "rmse": float(np.sqrt(np.mean(residuals**2))),
            "mae": float(np.abs(residuals).mean()),
            "rmse_per_target": np.sqrt((residuals**2).mean(axis=0)).tolist(),
        }

    def metrics(self, outcome: Outcome, labels: np.ndarray, positive: int) -> dict[str, Any]:
        metrics, variances = self.summarise(outcome), labels.var(axis=0)
        if variances.all():
            metrics["r2"] = float(np.mean(1 - np.square(metrics["rmse_per_target"]) / variances))
        return metrics

    def weighted_metrics(
        self, outcome: Outcome, mean: Callable[[np.ndarray], float]
    ) -> dict[str, float]:
        return {"rmse": mean(outcome["squared"]) ** 0.5, "mae": mean(np.abs(outcome["residuals"]))}

    def compared(
        self, outcome: Outcome, labels: np.ndarray, rows: np.ndarray, positive: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of the first target."""
        truth = labels[rows, 0]
        return truth + outcome["residuals"][rows, 0], truth

    def pool(
        self, outputs: np.ndarray, weights: np.ndarray, classes: int, fold_size: int
    ) -> tuple[Pooled, None]:
        outputs = np.asarray(outputs, dtype=np.float64)
        combined = self.combine(PredictorSettings(self.name, tuple(weights)), outputs)
        total = self._total_spread(outputs, weights, fold_size, combined.disagreement)
        extremity = np.zeros(outputs.shape[1])
        return Pooled(combined.prediction, total, combined.disagreement, extremity), None

    def _total_spread(
        self, outputs: np.ndarray, weights: np.ndarray, fold_size: int, between: np.ndarray
    ) -> np.ndarray:
        """Widths are fitted out of fold, which shows the spread of `fold_size` members."""
        own = weights[:fold_size] / weights[:fold_size].sum()
        return _average(PredictorSettings(self.name, tuple(own)), outputs[:fold_size]).disagreement

    def conformal_scores(
        self, pooled: Pooled, log_probs: np.ndarray | None, labels: np.ndarray
    ) -> np.ndarray:
        return np.abs(pooled.prediction - labels)

    def covered(self, assessed: dict[str, np.ndarray], labels: np.ndarray) -> np.ndarray:
        return ((assessed["lower"] <= labels) & (labels <= assessed["upper"])).astype(np.float32)

    def subject(self, names: Sequence[Any], target: str | None) -> str:
        return listed(names, _SHOWN_TARGETS)

    def compared_name(self, names: Sequence[Any], positive: int) -> str:
        return f"mean of {quoted(names[0])}"

    def disagreement_text(self, amount: float) -> str:
        return f"Two members typically differ by {number(amount)}."

    def size_text(self, size: list[float]) -> str:
        text = f"were {' and '.join(map(number, size[:_SHOWN_TARGETS]))} wide on average"
        if len(size) > _SHOWN_TARGETS:
            text += f" for the first {_SHOWN_TARGETS} of {len(size)} targets"
        return text

    def size_headings(self, names: Sequence[Any]) -> list[str]:
        if len(names) == 1:
            return ["mean width"]
        return [f"width, {printable(name, 20)}" for name in names[:_SHOWN_TARGETS]]


class Gaussian(Regression):
    """Outputs are [M, N, 2D]: means, then standard deviations. The ensemble is the mixture."""

    loss = "nll"
    least_loss = -np.inf
    has_likelihood = True
    nouns = "Gaussian targets"

    def width(self, names: Sequence[Any]) -> int:
        return 2 * len(names)

    @property
    def of_means(self) -> Task:
        return Regression("values")

    def means(self, outputs: np.ndarray) -> np.ndarray:
        return np.split(outputs, 2, axis=2)[0]

    def scan(
        self, chunk: np.ndarray, labels: np.ndarray, names: Sequence[Any], refuse: Refuse
    ) -> Scanned:
        outputs = super().scan(chunk, labels, names, refuse).outputs
        means, stds = np.split(outputs, 2, axis=2)
        refuse(stds < 1 / LARGEST_VALUE, "has a standard deviation of 0 or less")
        squares = np.minimum(((labels - means) / stds) ** 2, LARGEST_VALUE)
        true_logs = -(squares / 2 + np.log(stds) + np.log(2 * np.pi) / 2).sum(axis=2)
        arrays = {"predictions": means, "true_logs": true_logs, "variance": (stds**2).mean(axis=2)}
        return Scanned(outputs, arrays)

    def _total_spread(
        self, outputs: np.ndarray, weights: np.ndarray, fold_size: int, between: np.ndarray
    ) -> np.ndarray:
        stds = np.split(outputs, 2, axis=2)[1]
        return np.sqrt(np.average(stds**2, axis=0, weights=weights) + between**2)

    def subject(self, names: Sequence[Any], target: str | None) -> str:
        return f"{super().subject(names, target)} with its spread"


def _average(predictor: PredictorSettings, values: np.ndarray) -> Combined:
    values, weights = predictor.used(values)
    values = values.astype(np.float64, copy=False)
    if predictor.clip is not None:
        values = np.clip(values, *predictor.clip)
    return average_values(values, weights)
