"""Runs predictors over the examples, through the same code as `ensemblage predict`."""

from collections.abc import Collection
from dataclasses import replace

from analysis.predictions import Predictions
from analysis.predictor import Predictor
from analysis.scores import Scores, checked_chunks
from analysis.scratch import ExampleArrays
from analysis.tasks.base import Outcome


def evaluate(
    predictors: dict[str, Predictor],
    predictions: Predictions,
    scores: Scores,
    ranked: Collection[str] = (),
) -> dict[str, Outcome]:
    """Each predictor's outcome on every example, in one pass over the outputs.

    For the `ranked` predictors it includes what `Task.metrics` needs to rank the examples.
    """
    task = scores.task
    found = {each: ExampleArrays(scores.examples) for each in predictors.values()}
    averages = {each: outcome for each, outcome in found.items() if task.needs_outputs(each)}
    of_scores = [each for each in found if each not in averages]
    for part, block in scores.blocks():
        for each in of_scores:
            outcome = task.outcome_of_scores(each, block.predictions, block.true_logs, block.labels)
            found[each].fill(part, outcome)
    if averages:
        _fill_averages(averages, predictions, [predictors[name] for name in ranked])
    return {name: dict(found[each]) for name, each in predictors.items()}


def default_outcome(predictions: Predictions, scores: Scores) -> Outcome:
    return evaluate({"default": predictions.default}, predictions, scores)["default"]


def _fill_averages(
    outcomes: dict[Predictor, ExampleArrays], predictions: Predictions, ranked: list[Predictor]
) -> None:
    # A floor changes only the last step, so it shares the work of its unfloored predictor.
    sharing: dict[Predictor, list[Predictor]] = {}
    for each in outcomes:
        sharing.setdefault(replace(each, floor=0.0), []).append(each)
    task = predictions.task_class
    for part, outputs in checked_chunks(predictions):
        labels = predictions.labels[part]
        for unfloored, alike in sharing.items():
            variants = [(each.floor, each in ranked) for each in alike]
            found = task.outcomes_of_outputs(unfloored, outputs, labels, variants)
            for each, outcome in zip(alike, found, strict=True):
                outcomes[each].fill(part, outcome)
