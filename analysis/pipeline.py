"""The steps of an analysis, in order."""

from dataclasses import replace
from typing import Any

import numpy as np

from analysis import certificates, decisions
from analysis.decomposition import pairwise_diversity
from analysis.findings import find_warnings
from analysis.intervals import paired
from analysis.metrics import measure, pairwise_disagreement
from analysis.options import Options
from analysis.outcomes import evaluate
from analysis.predictions import Predictions
from analysis.predictor import ANALYSIS_FORMAT, Predictor
from analysis.result import Analysis
from analysis.scores import Scores, scan
from analysis.sources.source import Source
from analysis.subsets import leave_one_out, size_curve, subset_losses
from analysis.verdict import verdict


def analyze_source(source: Source, options: Options) -> Analysis:
    predictions = source.predictions
    options.check(predictions)
    seen, fit = decisions.scan_and_set_aside(predictions, source.validation)
    scores, loss = seen.scores, seen.scores.loss

    predictors = _fixed_predictors(predictions)
    decided = None
    if fit is not None:
        learned, decided = decisions.learn(
            fit, predictors["uniform"], options.tolerance, options.delta
        )
        predictors |= learned
    withheld = certificates.reason_to_withhold(predictions, options)
    repeats = source.repeats if predictions.split == "test" else None
    claims = []
    if withheld is None:
        judged = None if fit is None else fit.judged
        claims = certificates.plan(scores, len(predictions.names), predictors, judged, options)
        if repeats is not None and repeats.are_many:
            unseen = certificates.for_unseen_inputs(claims[0], predictions.input_ids)
            claims = claims if unseen is None else [unseen, *claims]
        predictors |= {claim.predictor_name: claim.predictor for claim in claims}
    outcomes = evaluate(predictors, predictions, scores)
    issued = certificates.issue(claims, outcomes, scores, options.delta)

    losses_at = {}
    if fit is not None and decided is not None:
        decided["judged"] = decisions.judge(outcomes, fit.judged, loss)
        losses_at["weighted"] = scores.take(fit.judged).decompose(np.array(decided["weights"]))
    if (given := options.given_weights()) is not None:
        losses_at["given"] = scores.decompose(given)

    losses = scores.decompose(scores.uniform)
    diversity = pairwise_diversity(scores.features())
    regression = loss == "squared"
    disagreement = np.sqrt(2 * diversity) if regression else pairwise_disagreement(scores.answers)
    of_subsets = subset_losses(scores)
    best = scores.example_losses(np.array([losses[loss]["best_member"]["index"]]))
    facts: dict[str, Any] = {
        "format": ANALYSIS_FORMAT,
        "name": source.name,
        "task": predictions.task,
        "kind": predictions.kind,
        "split": predictions.split,
        "size": scores.size,
        "examples": scores.examples,
        "members": predictions.members,
        "names": predictions.names,
        "loss": loss,
        "losses": losses,
        "losses_at": losses_at,
        "against_best_member": paired(outcomes["uniform"][loss], best),
        "delta": options.delta,
        **certificates.summarise(issued, withheld, repeats),
        "predictors": {name: predictor.to_dict() for name, predictor in predictors.items()},
        "decisions": decided,
        "metrics": measure(seen, outcomes["uniform"], disagreement),
        "leave_one_out": leave_one_out(of_subsets, scores.size),
        "size_curve": size_curve(of_subsets, scores.size),
        "pairwise": {"diversity": diversity.tolist(), "disagreement": disagreement.tolist()},
        "train": _on_train(source, scores),
        "zero_probabilities": seen.zeros,
    }
    facts["warnings"] = find_warnings(facts, seen, source.notes, source.run.get("warnings"))
    facts["verdict"] = verdict(facts)
    return Analysis(facts, source.history, source.run)


def _fixed_predictors(predictions: Predictions) -> dict[str, Predictor]:
    uniform = Predictor.uniform(predictions.task, predictions.size)
    if predictions.task == "regression":
        return {"uniform": uniform}
    vote = replace(uniform, rule="vote")
    return {"uniform": vote} if predictions.kind == "votes" else {"uniform": uniform, "vote": vote}


def _on_train(source: Source, analysed: Scores) -> dict[str, Any] | None:
    """The decomposition on the training set, and the paper's expression built from it."""
    if source.predictions.split == "train":
        train, scores = source.predictions, analysed
    elif source.train is not None:
        train, scores = source.train, scan(source.train).scores
    else:
        return None
    losses = scores.decompose(scores.uniform)
    expression = None
    if train.weight_norms is not None and train.l2 is not None:
        # A Gaussian prior of variance 2 / (n * l2) makes 2 KL / n equal the L2 penalty.
        complexity = train.l2 / 2 * float(np.mean(train.weight_norms))
        if scores.loss == "squared":  # Training weighs L2 against standardised targets.
            complexity *= float(scores.labels.var(axis=0).mean())
        if np.isfinite(complexity):
            values = {
                name: each["bound"] + each["alpha"] * complexity for name, each in losses.items()
            }
            expression = {"complexity": complexity, "values": values, "is_guarantee": False}
    return {"examples": scores.examples, "losses": losses, "pac_bayes_expression": expression}
