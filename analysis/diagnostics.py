"""Warnings in plain words.

Codes:
    at_chance: A member is no better than always predicting the commonest class or the mean, nor at
        telling the classes apart.
    identical_members: Some members make the same predictions.
    cancelling_members: Members are poor alone and good only together.
    diversity_does_not_carry_over: Diversity on train is more than twice that on held-out examples.
    zero_probability: A true class got probability 0, which counts as 1e-12 in the cross-entropy.
        Error rates and certificates do not depend on that.
    rescaled: Rows summed to 1 only within 0.03.
    missing_class, few_examples: A class or label has no example; there are under 30 examples.
    training_data: What training found in the data, such as test rows that repeat training rows.
    input: Something about the files had to be guessed or left out, or limits what the figures mean.
    not_logged: The results could not be logged back to MLflow.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from analysis.decomposition import pairwise_diversity
from analysis.io.text import counted, listed, printable
from analysis.report import units
from analysis.schema import Results
from analysis.scores import Scan, Scores
from analysis.tasks.distributions import ZERO_PROBABILITY

# With fewer examples, noise would set off the warnings about members.
FEW_EXAMPLES = 30

Found = Iterator[tuple[str, str]]


def find_warnings(
    results: Results, scan: Scan, notes: list[str], from_training: Any
) -> list[dict[str, str]]:
    """Each warning's stable `code` and its `message`. `from_training` is as run.json has it."""
    scores = scan.scores.of_means
    found = [("input", note) for note in notes]
    if isinstance(from_training, list):
        found += [("training_data", printable(message)) for message in from_training]
    found += _identical(results, scores)
    if scores.examples >= FEW_EXAMPLES:
        found += [
            *_at_chance(results, scores),
            *_cancelling(results, scores),
            *_lost_diversity(results, scores),
        ]
    found += _about_the_data(results, scan)
    return [{"code": code, "message": message} for code, message in found]


def _at_chance(results: Results, scores: Scores) -> Found:
    constant = scores.constant_loss(scores.loss)
    useless = results.losses[scores.loss].members >= 0.98 * constant
    guess = scores.task.constant_guess
    if scores.task.has_classes:
        commonest = np.bincount(scores.labels).max() / scores.examples
        noise = 2 * np.sqrt(commonest * (1 - commonest) / scores.examples)
        inaccurate = 1 - results.losses["zero_one"].members <= commonest + noise
        # With rare classes, a member can rank well and still never beat the commonest class.
        useless = inaccurate & useless if scores.loss == "cross_entropy" else inaccurate
        # Class weights give up both accuracy and cross-entropy to find the rare classes.
        if useless.any():
            useless &= ~_tells_classes_apart(scores, lambda block: ~block.errors)
        if useless.any() and scores.loss == "cross_entropy":
            useless &= ~_tells_classes_apart(scores, lambda block: np.exp(block.true_logs))
    elif scores.task.has_probabilities and useless.any():
        useless &= ~_follows_labels(scores)
    if constant > 0 and useless.any():
        names = listed([results.members[index] for index in np.flatnonzero(useless)])
        message = (
            f"At chance, no better than always predicting {guess}: {names}. Check that "
            "training worked, and that rows and classes are in the labels' order."
        )
        yield "at_chance", message


def _tells_classes_apart(scores: Scores, hits: Callable[[Scores], np.ndarray]) -> np.ndarray:
    """[M] whether each member's recalls clearly sum to over 1, which ignoring the input cannot.

    `hits` gives [M, n]: whether a member names the true class, or the probability it gives it.
    """
    counts = np.bincount(scores.labels)
    sums, squares = np.zeros((2, scores.size, len(counts)))
    for _, block in scores.blocks():
        for member, own in enumerate(hits(block).astype(np.float64)):
            sums[member] += np.bincount(block.labels, own, len(counts))
            squares[member] += np.bincount(block.labels, own**2, len(counts))
    present = counts > 0
    counts = counts[present]
    recalls = sums[:, present] / counts
    variances = squares[:, present] / counts - recalls**2
    # The second term stands for the spread that a class of few examples cannot show.
    variance = ((variances + 0.25 / counts) / counts).sum(axis=1)
    return recalls.sum(axis=1) - 1 > np.maximum(2 * np.sqrt(variance), 0.05)


def _follows_labels(scores: Scores) -> np.ndarray:
    """[M] whether each member's probabilities clearly covary with several labels of 0 and 1."""
    shares = scores.labels.mean(axis=0)

    def moments(block: Scores) -> np.ndarray:
        true = np.exp(block.true_logs)
        probs = np.where(block.labels == 1, true, 1 - true)
        products = ((probs - shares) * (block.labels - shares)).mean(axis=2)
        return np.array([products.mean(axis=1), (products**2).mean(axis=1)])

    mean, square = scores.average(moments)
    return mean > 3 * np.sqrt(np.maximum(square - mean**2, 1e-24) / scores.examples)


def _identical(results: Results, scores: Scores) -> Found:
    def outputs(block: Scores) -> np.ndarray:
        return block.flat_logs if scores.loss == "cross_entropy" else block.features()

    scale = scores.average(lambda block: (outputs(block) ** 2).mean(axis=1))
    apart = scores.average(lambda block: pairwise_diversity(outputs(block)))
    same = (apart <= 1e-12 * scale) & (scale > 0)
    if scores.loss != "squared":
        same &= np.array(results.pairwise.disagreement) == 0
    if results.folds > 1:  # A user's own file stands in every fold.
        same &= np.array([origin.file is None for origin in results.origins])
    groups = sorted({tuple(np.flatnonzero(row)) for row in same if row.sum() > 1})
    if groups:
        names = "; ".join(listed([results.members[i] for i in group]) for group in groups[:5])
        message = (
            f"Identical predictions: {names}. A copy adds no diversity. Was a seed shared, or a "
            "file given twice?"
        )
        yield "identical_members", message


def _cancelling(results: Results, scores: Scores) -> Found:
    parts = results.losses[scores.loss]
    typical, whole = float(np.median(parts.members)), parts.ensemble
    cancels = typical > 2 * whole and typical > scores.constant_loss(scores.loss) / 2
    if scores.loss == "squared":
        # Even independent errors cannot cut the loss by more than a factor M.
        cancels = cancels or whole * scores.size < 0.7 * parts.member_mean
    else:
        # Overconfidence alone also raises the members' cross-entropy, so ask for mistakes too.
        metrics, errors = results.metrics.ensemble, results.losses[scores.task.error_loss]
        error = 1 - metrics["accuracy"] if "accuracy" in metrics else metrics["hamming_loss"]
        cancels = cancels and np.median(errors.members) > 1.5 * error + 0.05
    if cancels:
        message = (
            f"The members mostly cancel each other's errors: {units.name(scores.loss)} is "
            f"{units.text(scores.loss, typical)} for a typical member and "
            f"{units.text(scores.loss, whole)} together. Use none of them alone, and compare "
            "with members trained independently (objective.diversity=0)."
        )
        yield "cancelling_members", message


def _lost_diversity(results: Results, scores: Scores) -> Found:
    if results.train is None:
        return
    loss = scores.loss
    train, held_out = results.train.losses[loss], results.losses[scores.loss]
    if train.diversity > max(2 * held_out.diversity, 0.02 * held_out.member_mean):
        message = (
            f"Diversity is {units.text(loss, train.diversity)} on train but only "
            f"{units.text(loss, held_out.diversity)} on {results.split}: the members learned "
            "to differ on the training examples, and that does not carry over."
        )
        yield "diversity_does_not_carry_over", message


def _about_the_data(results: Results, scan: Scan) -> Found:
    scores = scan.scores
    if scan.zeros:
        message = (
            f"In {counted(scan.zeros, 'prediction')}, a member gave the true class probability "
            f"0. Cross-entropy would be infinite, so each counts as {ZERO_PROBABILITY:g}. Error "
            "rates and certificates do not depend on that."
        )
        yield "zero_probability", message
    if scan.rescaled:
        message = (
            f"Rescaled {counted(scan.rescaled, 'row')} of probabilities that summed to nearly, "
            "but not exactly, 1."
        )
        yield "rescaled", message
    absent = scores.task.unseen_names(scores.labels, results.names)
    if absent:
        has = "is of class" if scores.task.has_classes else "has the label"
        message = (
            f"No {results.split} example {has} {listed(absent)}, so these figures say nothing "
            "about how such examples fare."
        )
        if scores.loss == "zero_one":
            message += " Check that votes and labels are spelled alike."
        yield "missing_class", message
    if scores.examples < FEW_EXAMPLES:
        count = counted(scores.examples, f"{results.split} example")
        yield "few_examples", f"With only {count}, every figure is rough."
