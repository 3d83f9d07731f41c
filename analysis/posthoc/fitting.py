"""Fits weights, a temperature and a subset on one set of examples, to be evaluated on another."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from analysis.bounds.majority_vote import JointErrors, minimise_moment_bound, second_order
from analysis.intervals import Difference, paired
from analysis.posthoc.subsets import leave_one_out, smallest_subset, subset_losses
from analysis.predictions import MIN_FIT_EXAMPLES, Predictions
from analysis.predictor import Predictor
from analysis.provenance import FEW_REPEATS, SEEN
from analysis.scores import Scan, Scores, scan
from analysis.scratch import take
from analysis.simplex import minimise_over_weights
from analysis.tasks.base import Outcome, Task
from analysis.tasks.distributions import pick

# The temperature needs whole probability rows, so it sees at most this many numbers.
TEMPERATURE_VALUES = 1 << 24


@dataclass(frozen=True, eq=False)
class FitSet:
    """The examples that decisions may look at, and the analysed ones left to evaluate them.

    Attributes:
        examples: The validation predictions, or the positions of a random fifth of the analysed.
        sample: [M, n, C] log-probabilities or logits of some examples, with `sample_labels`.
        held_out: Positions among the analysed examples.
    """

    examples: Predictions | np.ndarray
    scores: Scores
    sample: np.ndarray | None
    sample_labels: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class Subset:
    members: list[int]
    tolerance: float
    exhaustive: bool


@dataclass(frozen=True)
class Evaluated:
    """A fitted predictor's main loss and metrics, and the `change` from the uniform one.

    JSON keys:
        loss, change: Beside these stands each metric, under its name.
    """

    loss: float
    metrics: dict[str, Any]
    change: Difference

    def to_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, **self.metrics, "change": self.change}


@dataclass(frozen=True)
class Decisions:
    """What was fitted, and under `judged` how it did on other examples.

    Attributes:
        fitted_on: Validation, or else a fixed random fifth of the examples; at least 8 of them.
        weights: They minimise the NLL plus 2 KL(weights, uniform) / n. Squared loss counts as a
            Gaussian NLL, and votes minimise the tandem bound. Every fold gets the same.
        subset: The fewest members whose loss is within the tolerance of the whole's, by a margin of
            1.645 standard errors. Every subset is tried for up to 10 members; beyond that it grows
            greedily. The best of many can still be lucky, so read `judged`.
        leave_one_out: How much the loss on the fitting examples rises without each member.
    """

    fitted_on: str
    fitted_examples: int
    judged_examples: int
    weights: list[float]
    temperature: float | None
    subset: Subset
    leave_one_out: list[float] | None
    judged: dict[str, Evaluated]


def scan_and_set_aside(
    predictions: Predictions, validation: Predictions | None
) -> tuple[Scan, FitSet | None]:
    """Scans the predictions and picks the examples to fit on, without looking at any of them."""
    everything = np.arange(predictions.examples)
    if validation is not None and validation.examples >= MIN_FIT_EXAMPLES:
        keep = _sample(validation, _shuffled(validation))
        whole, other = scan(predictions), scan(validation, keep)
        return whole, FitSet(
            validation, other.scores, other.kept, validation.labels[keep], everything
        )
    fifth = _fifth(predictions)
    if predictions.split == "train" or len(fifth) < MIN_FIT_EXAMPLES:
        return scan(predictions), None
    keep = _sample(predictions, fifth)
    whole, rest = scan(predictions, keep), np.delete(everything, fifth)
    return whole, FitSet(
        fifth, whole.scores.take(fifth), whole.kept, predictions.labels[keep], rest
    )


def _fifth(predictions: Predictions) -> np.ndarray:
    """A random fifth of the inputs, each with all its copies."""
    order, provenance = _shuffled(predictions), predictions.provenance
    ids, repeats = provenance.input_ids, provenance.repeats
    if ids is None or repeats is None or repeats.duplicates <= FEW_REPEATS * len(order):
        return order[: len(order) // 5].copy()  # Frees the rest.
    inputs = np.where(ids == SEEN, -1 - np.arange(len(ids)), ids)
    distinct = np.random.default_rng(0).permutation(np.unique(inputs))
    return order[np.isin(inputs[order], distinct[: len(distinct) // 5])]


def fit(
    rows: FitSet, predictions: Predictions, tolerance: float, delta: float
) -> tuple[dict[str, Predictor], Decisions]:
    """The fitted predictors by name, and their description, which awaits `evaluate`.

    Out-of-fold `rows` have one fold's members, and every fold then gets the same weights.
    """
    scores, losses = rows.scores, subset_losses(rows.scores)
    chosen, exhaustive = smallest_subset(scores, losses, tolerance)
    uniform, default = predictions.uniform, predictions.first_members(scores.size).default
    tempered = {"calibrated": default}
    weighted = default  # Where training fitted the weights, they are part of the model.
    if predictions.fitted_weights is None:
        weighted = replace(uniform, weights=tuple(fit_weights(scores, delta)))
        tempered["weighted"] = weighted
    predictors = {
        "weighted": weighted,
        "subset": replace(uniform, weights=tuple(chosen / chosen.sum())),
    }
    if rows.sample is not None:
        for name, predictor in tempered.items():
            pooled, labels = scores.task.distributions(predictor, rows.sample, rows.sample_labels)
            temperature = fit_temperature(pooled, labels)
            predictors[name] = replace(predictor, temperature=temperature)
    size = len(uniform.weights)
    predictors = {name: each.repeated(size) for name, each in predictors.items()}
    return predictors, Decisions(
        fitted_on="validation" if isinstance(rows.examples, Predictions) else "fifth",
        fitted_examples=scores.examples,
        judged_examples=len(rows.held_out),
        weights=list(predictors["weighted"].weights),
        temperature=predictors["calibrated"].temperature if rows.sample is not None else None,
        subset=Subset(np.flatnonzero(predictors["subset"].weights).tolist(), tolerance, exhaustive),
        leave_one_out=leave_one_out(losses, size) if scores.size == size else None,
        judged={},
    )


def evaluate(
    outcomes: dict[str, Outcome], held_out: np.ndarray, task: Task
) -> dict[str, Evaluated]:
    """Compares each fitted predictor with the uniform one, on examples that it has not seen."""
    loss = task.loss
    reference = take(outcomes["uniform"][loss], held_out)
    found: dict[str, Evaluated] = {}
    for name in ("uniform", "calibrated", "weighted", "subset"):
        if name in outcomes:
            outcome = {key: take(values, held_out) for key, values in outcomes[name].items()}
            change = paired(outcome[loss], reference)
            found[name] = Evaluated(float(outcome[loss].mean()), task.summarise(outcome), change)
    return found


def fit_weights(
    scores: Scores, delta: float, counts: np.ndarray | None = None, worth: int | None = None
) -> np.ndarray:
    """Minimises the negative log-likelihood plus 2 KL(rho || uniform) / n.

    The penalty keeps weights from chasing a small sample. Squared loss counts as a Gaussian
    likelihood of unknown variance. Votes have no likelihood, so they minimise the tandem bound.
    `counts` are [N] weights of the examples, with a mean of 1. Examples that are not independent
    are `worth` at most so many in the penalty.
    """
    if scores.loss == "zero_one":
        pairs = scores.average(lambda block: JointErrors.of(block.errors).pairs)
        return minimise_moment_bound(second_order, pairs, scores.examples, delta)
    gram = scores.gram()
    if not gram.any():
        return scores.uniform
    # An example has one feature, or one for each of its targets or labels.
    width = scores.take(np.arange(1)).features().shape[1]
    shares = (1 if counts is None else np.repeat(counts, width)) / (scores.examples * width)
    if scores.task.has_likelihood or counts is not None:
        shape = (scores.size, -1, width)
        features = scores.collect(lambda block: block.features().reshape(shape), axis=1)
        features = features.reshape(scores.size, -1)
    if counts is not None and scores.loss == "squared":
        gram = (features * np.repeat(counts, width)) @ features.T

    def objective(rho: np.ndarray, log_ratio: np.ndarray) -> tuple[float, np.ndarray]:
        if scores.loss == "squared":
            total = max(rho @ gram @ rho, 1e-12 * gram.trace())
            value, gradient = np.log(total) / 2, gram @ rho / total
        else:
            mixed = np.maximum(rho @ features, 1e-100)
            value, gradient = -(shares * np.log(mixed)).sum(), features @ (-shares / mixed)
        penalty = 2 * log_ratio / min(scores.examples, worth or scores.examples)
        return float(value + rho @ penalty), gradient + penalty

    return minimise_over_weights(objective, scores.size)


def fit_temperature(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """Minimises the NLL of softmax(log_probs / T), under the prior ln T ~ N(0, 1/4).

    Without the prior, a sample with no mistakes would drive T to zero. Examples whose true class
    has probability 0 are left out, as no temperature helps them.
    """
    true_logs = pick(log_probs, labels)
    possible = np.isfinite(true_logs)
    if not possible.any():
        return 1.0
    log_probs, true_logs = log_probs[possible], true_logs[possible]

    def objective(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        losses = logsumexp(log_probs * scale, axis=1) - true_logs * scale
        return float(losses.sum() + 2 * log_temperature**2)

    return float(np.exp(minimize_scalar(objective, bounds=(-3, 3), method="bounded").x))


def _shuffled(predictions: Predictions) -> np.ndarray:
    return np.random.default_rng(0).permutation(predictions.examples)


def _sample(predictions: Predictions, shuffled: np.ndarray) -> np.ndarray:
    width = predictions.task_class.label_width(predictions.names)
    classes = predictions.task_class.classes(predictions.names)
    room = TEMPERATURE_VALUES // (predictions.size * width * classes)
    return np.sort(shuffled[: max(MIN_FIT_EXAMPLES, room)])
