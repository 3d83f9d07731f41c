"""One class for each example, from the members' probabilities or only their votes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from scipy.special import entr, logsumexp

from analysis import decomposition
from analysis.combining import (
    Combined,
    PredictorSettings,
    Rule,
    count_votes,
    floored,
    log_mean_probabilities,
    vote_winners,
)
from analysis.curves import average_precision, counts_above, roc_auc
from analysis.decomposition import Decomposition
from analysis.grouping import members_of
from analysis.io.errors import InputError
from analysis.io.text import listed, quoted
from analysis.reliability import Curve, calibration_error
from analysis.tasks.base import LARGEST_VALUE, Outcome, Pooled, Refuse, Scanned, Task
from analysis.tasks.distributions import (
    LEAST_PROBABILITY,
    adjusted,
    class_scores,
    describe,
    finite_logs,
    pick,
    precision_recall_f1,
    uncertainties,
)
from analysis.wording import percent

# Rows further than this from summing to 1 are refused; nearer ones were rounded on saving.
SUM_TOLERANCE = 0.03
_RANKED_CLASSES, _CONFUSED_CLASSES, _ROC_POINTS = 30, 100, 100


class Classification(Task):
    """Outputs are [M, N, C] "probs" or "log_probs", and labels [N] class indices."""

    name = "classification"
    loss = "cross_entropy"
    point_loss = "cross_entropy"
    error_loss = "zero_one"
    rules: ClassVar[tuple[Rule, ...]] = ("average", "vote")
    has_probabilities = True
    has_likelihood = True
    has_classes = True
    key_metrics = ("accuracy", "roc_auc")
    noun, nouns = "class", "classes"
    regions = "sets"
    constant_guess = "the commonest class"
    spread_unit = "nats"

    def stored_labels(self, labels: np.ndarray, names: Sequence[Any]) -> np.ndarray:
        return labels.astype(np.int64)

    def check_labels(self, labels: np.ndarray, names: Sequence[Any]) -> None:
        if labels.dtype.kind not in "iu":
            raise InputError(f"Labels must be class indices, but they are {labels.dtype}.")
        low, high, classes = labels.min(), labels.max(), len(names)
        if low >= 1 and high == classes:
            raise InputError(
                f"Labels run from {low} to {high} for {classes} classes, so they seem to start at "
                "1. Subtract 1: classes are counted from 0."
            )
        if low < 0 or high >= classes:
            raise InputError(
                f"Label {low if low < 0 else high} is out of range: the predictions have {classes} "
                f"classes, 0 to {classes - 1}."
            )

    def scan(
        self, chunk: np.ndarray, labels: np.ndarray, names: Sequence[Any], refuse: Refuse
    ) -> Scanned:
        logs, probs, rescaled = self._probabilities(chunk, refuse)
        votes, true_logs = logs.argmax(axis=2), pick(logs, labels)
        described = describe(logs, probs, votes, labels)
        arrays = {name: each.astype(np.float32) for name, each in described.items()}
        arrays |= {"predictions": votes.astype(np.int32), "true_logs": finite_logs(true_logs)}
        return Scanned(logs, arrays, int(np.isneginf(true_logs).sum()), rescaled)

    def read(self, chunk: np.ndarray, refuse: Refuse) -> np.ndarray:
        return self._probabilities(chunk, refuse)[0]

    def read_new(self, outputs: np.ndarray, names: Sequence[Any], size: int) -> np.ndarray:
        outputs = super().read_new(outputs, names, size)
        if np.abs(logsumexp(outputs, axis=2)).max() > SUM_TOLERANCE:
            raise InputError(
                "Expected log-probabilities. Take the log, or a log-softmax of logits."
            )
        return outputs

    def _probabilities(
        self, chunk: np.ndarray, refuse: Refuse
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Checked float64 log-probabilities and probabilities, and how many rows were rescaled."""
        chunk = chunk.astype(np.float64)
        with np.errstate(all="ignore"):
            logs, probs = (np.log(chunk), chunk) if self.kind == "probs" else (chunk, np.exp(chunk))
            totals = np.einsum("mnc->mn", probs)
        drift = np.abs(totals - 1)
        if not (drift.max() <= SUM_TOLERANCE and probs.min() >= 0):
            refuse(np.isnan(chunk), "is NaN")
            refuse(np.isposinf(chunk), "is infinite")
            hint = "Are these logits? Name the array `logits`, or pass --kind logits"
            refuse(probs < 0, f"has a negative probability. {hint}")
            off = drift > SUM_TOLERANCE
            refuse(off, f"sums to {totals[off][0]:.4g}, not 1. {hint}")
        rounded = drift > 1e-5
        if rounded.any():
            probs[rounded] /= totals[rounded][:, None]
            logs[rounded] -= np.log(totals[rounded])[:, None]
        return logs, probs, int(rounded.sum())

    def combine(self, predictor: PredictorSettings, outputs: np.ndarray) -> Combined:
        if predictor.rule == "vote":
            return count_votes(predictor.weights, outputs.argmax(axis=2), outputs.shape[2])
        outputs, weights = predictor.used(outputs)
        prediction, pooled = _average(predictor, outputs, weights)
        return Combined(prediction, pooled, weights @ (outputs.argmax(axis=2) != prediction))

    def member_values(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(outputs, dtype=np.float64)

    def point_losses(self, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum(pick(values, labels), LEAST_PROBABILITY))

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
            losses["cross_entropy"] = decomposition.cross_entropy(true_logs, rho, False, weights)
        losses["zero_one"] = decomposition.zero_one(predictions, labels, rho, weights)
        return losses

    def constant_loss(self, labels: np.ndarray, loss: str) -> float:
        fractions = np.bincount(labels) / len(labels)
        return float(entr(fractions).sum() if loss == "cross_entropy" else 1 - fractions.max())

    def outcome_of_scores(
        self,
        predictor: PredictorSettings,
        predictions: np.ndarray,
        true_logs: np.ndarray,
        labels: np.ndarray,
    ) -> Outcome:
        winners = vote_winners(predictor.weights, predictions).astype(np.int32)
        return {"prediction": winners, "zero_one": winners != labels}

    def outcomes_of_outputs(
        self,
        predictor: PredictorSettings,
        outputs: np.ndarray,
        labels: np.ndarray,
        variants: Iterable[tuple[float, bool]],
    ) -> Iterator[Outcome]:
        prediction, pooled = _average(predictor, *predictor.used(outputs))
        true_logs, wrong = pick(pooled, labels), prediction != labels
        classes = pooled.shape[1]
        for floor, is_ranked in variants:
            if floor:
                yield {"zero_one": wrong, "cross_entropy": -floored(true_logs, floor, classes)}
                continue
            outcome = {
                "prediction": prediction.astype(np.int32),
                "zero_one": wrong,
                "cross_entropy": -finite_logs(true_logs),
                **describe(pooled, np.exp(pooled), prediction, labels),
            }
            if is_ranked and classes <= _RANKED_CLASSES:
                outcome["log_probabilities"] = pooled
            yield outcome

    def member_outcome(self, predictions: np.ndarray, labels: np.ndarray) -> Outcome:
        return {"zero_one": predictions != labels}

    def distributions(
        self, predictor: PredictorSettings, outputs: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return log_mean_probabilities(*predictor.used(outputs)), labels

    def summarise(self, outcome: Outcome) -> dict[str, Any]:
        correct = ~outcome["zero_one"]
        metrics = {"accuracy": float(correct.mean())}
        if "confidence" in outcome:
            metrics["nll"] = float(outcome["cross_entropy"].mean())
            metrics["brier"] = max(0.0, float(outcome["brier"].mean(dtype=np.float64)))
            metrics["ece"] = calibration_error(outcome["confidence"], correct)
            metrics["entropy"] = max(0.0, float(outcome["entropy"].mean(dtype=np.float64)))
        return metrics

    def metrics(self, outcome: Outcome, labels: np.ndarray, positive: int) -> dict[str, Any]:
        """Of over two classes, each is ranked against the rest, and all that occur count alike."""
        metrics = self.summarise(outcome)
        present, counts = np.unique(labels, return_counts=True)
        recalls = np.bincount(labels, ~outcome["zero_one"])[present] / counts
        metrics["balanced_accuracy"] = float(recalls.mean())
        if "log_probabilities" in outcome and len(present) > 1:
            logs = outcome["log_probabilities"]
            ranked = [positive] if logs.shape[1] == 2 else present
            for name, metric in (("roc_auc", roc_auc), ("average_precision", average_precision)):
                values = [metric(_class_score(logs, each), labels == each) for each in ranked]
                metrics[name] = float(np.mean(np.array(values, dtype=float)))
        return metrics

    def weighted_metrics(
        self, outcome: Outcome, mean: Callable[[np.ndarray], float]
    ) -> dict[str, float]:
        return {"accuracy": 1 - mean(outcome["zero_one"])}

    def curves(
        self, outcome: Outcome, labels: np.ndarray, names: Sequence[Any], positive: int
    ) -> dict[str, Any]:
        predicted, classes = outcome["prediction"], len(names)
        hits, chosen, true = (
            np.bincount(each, minlength=classes)
            for each in (labels[predicted == labels], predicted, labels)
        )
        by_class = {"examples": true.tolist()} | precision_recall_f1(hits, chosen, true)
        found: dict[str, Any] = {"classes": by_class}
        if classes <= _CONFUSED_CLASSES:
            counts = np.bincount(labels * classes + predicted, minlength=classes**2)
            found["confusion"] = counts.reshape(classes, classes).tolist()
        if classes == 2 and "log_probabilities" in outcome and true.all():
            found["roc"] = _roc(outcome["log_probabilities"], labels, positive)
        return found

    def sweep_figures(self, losses: dict[str, Decomposition], error: float) -> dict[str, float]:
        return {
            "diversity_tight": losses[self.loss].diversity_tight or 0.0,
            "accuracy": 1 - error,
            "member_accuracy": 1 - losses["zero_one"].member_mean,
            "vote_error": losses["zero_one"].ensemble,
            "vote_diversity": losses["zero_one"].diversity,
        }

    def compared(
        self, outcome: Outcome, labels: np.ndarray, rows: np.ndarray, positive: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Of the positive one of two classes, or else of the top class."""
        logs = outcome.get("log_probabilities")
        if logs is not None and logs.shape[1] == 2:
            return np.exp(logs[rows, positive]), labels[rows] == positive
        return outcome["confidence"][rows], ~outcome["zero_one"][rows]

    def unseen_names(self, labels: np.ndarray, names: Sequence[Any]) -> list[Any]:
        counts = np.bincount(labels, minlength=len(names))
        return [names[index] for index in np.flatnonzero(counts == 0).tolist()]

    def pool(
        self, outputs: np.ndarray, weights: np.ndarray, classes: int, fold_size: int
    ) -> tuple[Pooled, np.ndarray | None]:
        logs = np.asarray(outputs, dtype=np.float64)
        pooled = log_mean_probabilities(*PredictorSettings(self.name, tuple(weights)).used(logs))
        return Pooled(pooled.argmax(axis=1), *uncertainties(logs, pooled, weights)), pooled

    def conformal_scores(
        self, pooled: Pooled, log_probs: np.ndarray | None, labels: np.ndarray
    ) -> np.ndarray:
        assert log_probs is not None
        return class_scores(pick(log_probs, labels))[:, None]

    def scores_of_names(self, labels: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        return np.isin(labels, positions)[:, None]

    def scores_by_name(
        self, scores: np.ndarray, labels: np.ndarray, count: int
    ) -> Iterator[np.ndarray]:
        return (scores[own] for own in members_of(labels, count))

    def covered(self, assessed: dict[str, np.ndarray], labels: np.ndarray) -> np.ndarray:
        return pick(assessed["set"], labels)[:, None].astype(np.float32)

    def subject(self, names: Sequence[Any], target: str | None) -> str:
        what = f"one of {len(names):,} classes: {listed(names, 4)}"
        return f"{quoted(target)}, {what}" if target else what

    def compared_name(self, names: Sequence[Any], positive: int) -> str | None:
        return f"share of {quoted(names[positive])}" if len(names) == 2 else "accuracy"

    def disagreement_text(self, amount: float) -> str:
        return f"Two members disagree on {percent(amount)} of the examples."


class Votes(Classification):
    """Outputs are [M, N] class indices."""

    loss = "zero_one"
    point_loss = "zero_one"
    rules = ("vote",)
    output_dtype = np.int64
    has_probabilities = False
    has_likelihood = False

    def width(self, names: Sequence[Any]) -> int:
        return 1

    def scan(
        self, chunk: np.ndarray, labels: np.ndarray, names: Sequence[Any], refuse: Refuse
    ) -> Scanned:
        refuse(~(np.abs(chunk) < LARGEST_VALUE), "is NaN, infinite or huge")
        outside = (chunk < 0) | (chunk >= len(names)) | (chunk % 1 != 0)
        refuse(outside, f"is not a class index from 0 to {len(names) - 1}")
        return Scanned(chunk, {"predictions": chunk.astype(np.int32)})

    def read(self, chunk: np.ndarray, refuse: Refuse) -> np.ndarray:
        return chunk.astype(int)

    def read_new(self, outputs: np.ndarray, names: Sequence[Any], size: int) -> np.ndarray:
        positions = {name: index for index, name in enumerate(names)}
        indices = np.vectorize(lambda vote: positions.get(vote, np.nan), [float])(outputs)
        return Task.read_new(self, indices, names, size)[:, :, 0].astype(int)

    def compared(
        self, outcome: Outcome, labels: np.ndarray, rows: np.ndarray, positive: int
    ) -> None:
        return None

    def pool(
        self, outputs: np.ndarray, weights: np.ndarray, classes: int, fold_size: int
    ) -> tuple[Pooled, np.ndarray | None]:
        """Each voter is sure, so all of the entropy is epistemic."""
        counted = count_votes([1 / len(outputs)] * len(outputs), outputs, classes)
        assert counted.log_probabilities is not None
        entropy = np.maximum(entr(np.exp(counted.log_probabilities)).sum(axis=1), 0)
        pooled = Pooled(counted.prediction, entropy, entropy, np.zeros(len(entropy)))
        return pooled, counted.log_probabilities

    def compared_name(self, names: Sequence[Any], positive: int) -> None:
        return None

    def outline(self, size: int, names: Sequence[Any]) -> str:
        return f"{size} members' votes"


def _average(
    predictor: PredictorSettings, log_probs: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The [N] predicted classes, and the [N, C] log-probabilities."""
    pooled = log_mean_probabilities(log_probs, weights)
    prediction = pooled.argmax(axis=1)
    if predictor.threshold is not None:
        prediction = (np.exp(pooled[:, 1]) >= predictor.threshold).astype(np.int64)
    return prediction, adjusted(pooled, predictor)


def _class_score(logs: np.ndarray, label: int) -> np.ndarray:
    # Log-odds still differ where two probabilities round to 1.
    return logs[:, label] - logs[:, 1 - label] if logs.shape[1] == 2 else logs[:, label]


def _roc(logs: np.ndarray, labels: np.ndarray, positive: int) -> Curve:
    false, true = counts_above(_class_score(logs, positive), labels == positive)
    steps = false / false[-1] + true / true[-1]
    shown = np.unique(np.searchsorted(steps, np.linspace(0, 2, _ROC_POINTS)))
    rates = (false[shown] / false[-1]).tolist(), (true[shown] / true[-1]).tolist()
    return {"false_positive_rate": rates[0], "recall": rates[1]}
