"""The steps of an analysis, in order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from analysis.bounds import certificates
from analysis.bounds.held_out import HeldOut
from analysis.comparison import compare_baselines, compare_runs, compare_trees
from analysis.diagnostics import find_warnings
from analysis.drift import Drift
from analysis.ensemble_analysis import EnsembleAnalysis
from analysis.intervals import paired
from analysis.io.progress import progress
from analysis.metrics import measure, member_differences
from analysis.options import Options
from analysis.outcomes import evaluate
from analysis.posthoc import fitting
from analysis.posthoc.subsets import leave_one_out, size_curve, subset_losses
from analysis.posthoc.threshold import fit_thresholds, judge_thresholds
from analysis.saved_options import options_to_save, with_saved_options
from analysis.schema import Pairwise, Results, TrainingExpression, TrainResults
from analysis.scores import Scores, scan
from analysis.segments.api import asked_columns, class_coverage, worse_segments
from analysis.segments.figures import ByExample
from analysis.sources.source import Source
from analysis.uncertainty.calibrating import calibrate
from analysis.weighted import mean_own_loss, weighted_figures

# The calls of `advance`, and what follows the last.
_STEPS = 7


def analyze_source(
    source: Source, options: Options, drift: Drift | None = None, covered: np.ndarray | None = None
) -> EnsembleAnalysis:
    """`covered` says which of [N, D] new truths the run's own calibration covers."""
    with progress("Analysing", _STEPS, "steps") as advance:
        return _analyze(source, options, drift, covered, advance)


def _analyze(
    source: Source,
    options: Options,
    drift: Drift | None,
    covered: np.ndarray | None,
    advance: Callable[[int], None],
) -> EnsembleAnalysis:
    predictions = source.predictions
    if options.not_independent:
        predictions = replace(predictions, provenance=predictions.provenance.dependent())
    options.check(predictions)
    options, unkept = with_saved_options(options, source.run.get("options"), predictions)
    asked = asked_columns(options.by, predictions, source.columns, source.other_columns)
    seen, fit = fitting.scan_and_set_aside(predictions, source.validation)
    scores, task, loss = seen.scores, seen.scores.task, seen.scores.loss
    advance(1)

    default = predictions.default_name
    predictors = {"uniform": predictions.uniform, default: predictions.default}
    if "vote" in task.rules[1:]:
        predictors["vote"] = replace(predictions.uniform, rule="vote")
    decided = None
    if fit is not None:
        learned, decided = fitting.fit(fit, predictions, options.subset_tolerance, options.delta)
        predictors |= learned
    positive = options.positive_class(predictions.names)
    if fit is not None:
        predictors |= fit_thresholds(fit.scores, predictions, options)
    withheld = certificates.reason_to_withhold(predictions, options)
    claims = []
    if withheld is None:
        held_out = None if fit is None else fit.held_out
        claims = certificates.plan(
            scores.of_means, task.classes(predictions.names), predictors, held_out, options, default
        )
        claims = certificates.allowed(claims, predictions.provenance)
        predictors |= {claim.predictor_name: claim.predictor for claim in claims}
    advance(1)
    outcomes = evaluate(predictors, predictions, scores, ranked=[default])
    advance(1)
    issued = certificates.issue(claims, outcomes, scores, options.delta)

    rows = np.arange(scores.examples) if fit is None else fit.held_out
    sample = HeldOut.of(predictions, rows)
    threshold = label_thresholds = None
    if "threshold" in predictors:
        threshold, label_thresholds = judge_thresholds(
            predictors["threshold"], outcomes["threshold"], predictions, sample, options
        )
    calibration = uncertainty = None
    if predictions.split != "train":
        outcome = outcomes.get(f"{default}_clipped", outcomes[default])
        fit_on = None if fit is None else fit.examples
        calibration, uncertainty, recalibrated = calibrate(
            predictions, fit_on, sample, outcome, options, source.train, source.columns
        )
        covered = recalibrated if covered is None else covered
    advance(1)
    by_example = ByExample(predictions, scores, outcomes[default], covered, positive)

    losses_at = {}
    if fit is not None and decided is not None:
        decided = replace(decided, judged=fitting.evaluate(outcomes, fit.held_out, task))
        losses_at["weighted"] = scores.take(fit.held_out).decompose(np.array(decided.weights))
    if (given := options.given_weights()) is not None:
        losses_at["given"] = scores.decompose(given)

    rho = np.array(predictors[default].weights)
    losses = scores.decompose(rho)
    diversity, disagreement = scores.pairwise_diversity(), member_differences(scores)
    advance(1)
    of_subsets = subset_losses(scores)
    best = scores.example_losses(np.array([losses[loss].best]))
    trained = scores.size * (source.folds if predictions.split == "validation" else 1)
    metrics = measure(seen, outcomes[default], rho, disagreement, predictions.names, positive)
    advance(1)
    results = Results(
        name=source.name,
        task=task,
        kind=predictions.kind,
        split=predictions.split,
        size=scores.size,
        examples=scores.examples,
        members=predictions.members,
        origins=[predictions.origin(member) for member in range(scores.size)],
        folds=source.folds,
        names=predictions.names,
        target=predictions.target,
        periods=predictions.provenance.periods,
        loss=loss,
        losses=losses,
        losses_at=losses_at,
        against_best_member=paired(outcomes[default][loss], best),
        against_trees=compare_trees(predictions, scores, outcomes[default]),
        delta=options.delta,
        certificates=certificates.summarise(issued, withheld, predictions),
        predictors={
            name: replace(each.repeated(trained), gaussian=task.of_means != task)
            for name, each in predictors.items()
        },
        default_predictor=default,
        decisions=decided,
        metrics=metrics,
        baselines=compare_baselines(source.baselines, outcomes[default], positive),
        runs=compare_runs(source.runs, predictions, scores, outcomes[default], positive),
        leave_one_out=leave_one_out(of_subsets, scores.size),
        size_curve=size_curve(of_subsets, scores.size, losses[loss].least),
        pairwise=Pairwise(diversity.tolist(), disagreement.tolist()),
        train=_on_train(source, scores),
        zero_probabilities=seen.zeros,
        threshold=threshold,
        label_thresholds=label_thresholds,
        uncertainty=uncertainty,
        calibration=calibration,
        drift=drift,
        options=options_to_save(options, predictions.names),
        example_weighted=weighted_figures(predictions, scores, outcomes[default], source.baselines),
        own_loss=mean_own_loss(predictions),
        positive=positive,
        segments={column.name: by_example.by(column, values) for column, values in asked},
        worse_segments=worse_segments(source.columns, by_example, sample),
        class_coverage=class_coverage(predictions, by_example),
    )
    warnings = find_warnings(results, seen, source.notes + unkept, source.run.get("warnings"))
    return EnsembleAnalysis(results, warnings, source)


def _on_train(source: Source, analysed: Scores) -> TrainResults | None:
    """The decomposition on the training set, and the paper's expression built from it."""
    if source.predictions.split == "train":
        train, scores = source.predictions, analysed
    elif source.train is not None:
        train, scores = source.train, scan(source.train).scores
    else:
        return None
    losses = scores.decompose(np.array(train.default.weights))
    expression = None
    # With folds, a member trained on only some of these examples; a density has no least loss.
    applies = source.folds == 1 and scores.task.least_loss == 0
    if applies and train.weight_norms is not None and train.l2 is not None:
        # A Gaussian prior of variance 2 / (n * l2) makes 2 KL / n equal the L2 penalty.
        complexity = train.l2 / 2 * float(np.mean(train.weight_norms))
        if scores.loss == "squared":  # Training weighs L2 against standardised targets.
            complexity *= float(scores.labels.var(axis=0).mean())
        if np.isfinite(complexity):
            values = {name: each.bound + each.alpha * complexity for name, each in losses.items()}
            expression = TrainingExpression(complexity, values)
    return TrainResults(scores.examples, losses, expression)
