"""The steps of an analysis, in order."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.bounds import certificates
from analysis.decomposition import pairwise_diversity
from analysis.diagnostics import find_warnings
from analysis.intervals import paired
from analysis.io.atomic import write_text
from analysis.io.text import counted
from analysis.metrics import measure, pairwise_disagreement
from analysis.options import Options
from analysis.outcomes import evaluate
from analysis.posthoc import fitting
from analysis.posthoc.subsets import leave_one_out, size_curve, subset_losses
from analysis.predictions import Predictions
from analysis.predictor import ANALYSIS_FORMAT, Predictor
from analysis.report.verdict import headline, verdict
from analysis.result import Analysis
from analysis.scores import Scores, scan
from analysis.sources.source import Source


class EnsembleAnalysis(Analysis):
    def __init__(
        self, facts: dict[str, Any], history: list[dict[str, Any]], run: dict[str, Any]
    ) -> None:
        super().__init__(facts)
        self._history, self._run = history, run

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        """Writes one self-contained HTML page."""
        from analysis.report.ensemble import report_page  # Matplotlib is slow to import.

        return write_text(path, report_page(self._json, self._history, self._run))

    def __repr__(self) -> str:
        facts = self._json
        lines = [f"Analysis of {counted(facts['size'], 'member')}. {headline(facts)}."]
        lines += facts["verdict"].values()
        lines += [f"Warning: {warning['message']}" for warning in facts["warnings"]]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from analysis.report.page import render
        from analysis.report.tables import decomposition

        facts = self._json
        return render(
            "notebook.html", facts=facts, headline=headline(facts), table=decomposition(facts)
        )


def analyze_source(source: Source, options: Options) -> EnsembleAnalysis:
    predictions = source.predictions
    options.check(predictions)
    seen, fit = fitting.scan_and_set_aside(predictions, source.validation)
    scores, loss = seen.scores, seen.scores.loss

    predictors = _fixed_predictors(predictions)
    decided = None
    if fit is not None:
        learned, decided = fitting.learn(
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
        decided["judged"] = fitting.judge(outcomes, fit.judged, loss)
        losses_at["weighted"] = _decompose(scores.take(fit.judged), np.array(decided["weights"]))
    if (given := options.given_weights()) is not None:
        losses_at["given"] = _decompose(scores, given)

    losses = _decompose(scores, scores.uniform)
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
        "against_best_member": paired(outcomes["uniform"][loss], best).to_dict(),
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
    return EnsembleAnalysis(facts, source.history, source.run)


def _decompose(scores: Scores, rho: np.ndarray) -> dict[str, Any]:
    return {loss: each.to_dict() for loss, each in scores.decompose(rho).items()}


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
    losses = _decompose(scores, scores.uniform)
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
