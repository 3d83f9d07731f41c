"""The predictor and the calibration in the graph, as Predictor and Calibration compute them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from analysis.io.onnx_graph import Graph, Value
from analysis.predictor import Predictor
from analysis.tasks.distributions import class_scores
from analysis.uncertainty.calibration import Calibration
from analysis.uncertainty.scale import ErrorScale
from members.data.base import DataInfo

OUTPUTS = ("prediction", "probabilities", "lower", "upper", "set")
_TINY = 1e-60


def add_classes(graph: Graph, members: Value, predictor: Predictor, names: list[Any]) -> None:
    """`members` are [M, N, C] probabilities."""
    classes = len(names)
    if predictor.rule == "vote":
        members = members.op("ArgMax", axis=2).op("Equal", np.arange(classes)).cast(np.float64)
    pooled = _mean(members, predictor.weights)
    chosen = pooled.op("ArgMax", axis=1, keepdims=0)
    if predictor.threshold is not None:
        chosen = pooled.take(1).op("GreaterOrEqual", predictor.threshold).cast(np.int64)
    if predictor.temperature != 1:
        pooled = pooled.op("Pow", 1 / predictor.temperature)
        pooled = pooled / pooled.sum(1, keepdims=True)
    if predictor.floor:
        pooled = pooled * (1 - classes * predictor.floor) + predictor.floor
    labels = np.array(names, object if isinstance(names[0], str) else None)
    graph.output("prediction", graph.op("Gather", labels, chosen), labels.dtype)
    graph.output("probabilities", pooled, np.float64, classes)


def add_labels(graph: Graph, members: Value, predictor: Predictor, count: int) -> None:
    """`members` are [M, N, L] probabilities."""
    pooled = _mean(members, predictor.weights)
    chosen = pooled.op("Greater", 0.5)
    if predictor.thresholds is not None:
        chosen = pooled.op("GreaterOrEqual", predictor.thresholds)
    if predictor.temperature != 1:
        present = pooled.op("Pow", 1 / predictor.temperature)
        absent = (pooled.op("Neg") + 1).op("Max", 0).op("Pow", 1 / predictor.temperature)
        pooled = present / (present + absent)
    if predictor.floor:
        pooled = pooled * (1 - 2 * predictor.floor) + predictor.floor
    graph.output("prediction", chosen.cast(np.int64), np.int64, count)
    graph.output("probabilities", pooled, np.float64, count)


def add_sets(
    graph: Graph,
    members: Value,
    weights: np.ndarray,
    calibration: Calibration,
    coverage: float,
    quantiles: np.ndarray | None,
) -> None:
    """The classes' own [C] `quantiles` replace that of all examples together."""
    if quantiles is None:
        quantiles = np.array([calibration.errors[0].quantile(coverage)])
    scores = _mean(members, weights).op("Log").op("Neg")
    low, high = class_scores(np.array([0, -np.inf]))
    inside = scores.clip(low, high).op("LessOrEqual", quantiles)
    graph.output("set", inside, bool, calibration.scorer.classes)


def add_values(graph: Graph, members: Value, predictor: Predictor, info: DataInfo) -> None:
    """`members` are [M, N, D or 2D] in standardised units."""
    means = _means(members, info)
    if predictor.clip is not None:
        means = means.clip(*predictor.clip)
    _output_by_target(graph, "prediction", _mean(means, predictor.weights), info)


def add_intervals(
    graph: Graph,
    members: Value,
    weights: np.ndarray,
    calibration: Calibration,
    coverage: float,
    info: DataInfo,
) -> None:
    scorer, means = calibration.scorer, _means(members, info)
    center = _mean(means, weights)
    if scorer.kind == "gaussian":
        stds = members.take(np.arange(info.outputs) + info.outputs, axis=2) * info.target_scale
        variance = _mean(stds * stds, weights) + _variance(means, weights)
    else:
        fold = np.arange(scorer.fold_size)
        variance = _variance(means.take(fold, axis=0), weights[fold] / weights[fold].sum())
    spread = variance.op("Sqrt")
    margins = [
        _error_scale(scale, center.take([target]), spread.take([target])) * ranks.quantile(coverage)
        for target, (scale, ranks) in enumerate(zip(scorer.scales, calibration.errors, strict=True))
    ]
    margin = graph.concatenate(margins)
    _output_by_target(graph, "lower", center - margin, info)
    _output_by_target(graph, "upper", center + margin, info)


def _means(members: Value, info: DataInfo) -> Value:
    return members.take(np.arange(info.outputs), axis=2) * info.target_scale + info.target_mean


def _mean(members: Value, weights: Sequence[float] | np.ndarray) -> Value:
    return (members * np.reshape(weights, (-1, 1, 1))).sum(0)


def _variance(members: Value, weights: np.ndarray) -> Value:
    centred = members - _mean(members, weights)
    return _mean(centred * centred, weights)


def _error_scale(scale: ErrorScale, prediction: Value, spread: Value) -> Value:
    """[N, 1] from two of [N, 1]."""
    logs = spread * 0
    features = prediction, spread.op("Max", _TINY).op("Log")
    for feature, knots, values in zip(features, scale.knots, scale.values, strict=False):
        logs = logs + values[0]
        if len(knots) > 1:  # A piecewise linear function is a sum of ramps.
            ramps = ((feature - knots[:-1]) / np.diff(knots)).clip(0, 1)
            logs = logs + (ramps * np.diff(values)).sum(1, keepdims=True)
    size = logs.op("Exp") * scale.level
    if scale.relative:
        return size * spread
    return size * (spread / scale.spread_limit).op("Max", 1) if scale.spread_limit else size


def _output_by_target(graph: Graph, name: str, values: Value, info: DataInfo) -> None:
    if info.outputs == 1:
        graph.output(name, values.reshape(-1), np.float64)
    else:
        graph.output(name, values, np.float64, info.outputs)
