"""How `tabular` members train, by the task and the table's size (docs/tables.md)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.io.errors import InputError
from members.data.loading import Data
from members.models.tabular import CATEGORY_DIM, Sample, takes_many_values
from members.task import Task, make_task

MIN_GAIN = 0.001
"""A smaller gain on validation is not worth further epochs."""
_SAMPLE_ROWS = 4096
_PATIENT_STEPS = 500
# On later rows, a loss that has not fallen in an epoch of so many rows does not fall again.
_LONG_EPOCH = 64_000
# From so many rows, classes do better in a few epochs of wider members, which need no dropout.
# In time order they gain nothing.
_ROWS_FOR_WIDTH = 50_000
WIDER: dict[str, Any] = {"width": 160, "dropout": 0.0}
# Wider tables gain too little from periodic embeddings for what these cost.
_MOST_EMBEDDED_NUMBERS = 128


@dataclass(frozen=True)
class TabularDefaults:
    batch_size: int
    steps: int
    patience: int
    """The most epochs to wait for a gain, when training for `steps`."""
    suits_wider: bool
    """Whether the model_args WIDER do better, in half the `steps`."""
    lr: float
    weight_decay: float
    model_args: dict[str, Any]
    factors: dict[str, tuple[float, float]]
    """As in OptimizerSpec."""

    @classmethod
    def of(cls, data: Data) -> "TabularDefaults":
        rows, classes = len(data.splits["train"]), make_task(data.info).has_probabilities
        numbers = _numbers(data, _features(data, _shuffled(data)[:_SAMPLE_ROWS]))
        inputs = math.prod(data.info.input_shape) + CATEGORY_DIM * len(data.info.embedded)
        # Few rows for each input call for more regularisation and smoother functions.
        load = min(100 * inputs / rows, 2.0)
        detail = min(1.0, 0.3 / load)
        per_epoch = max(1, rows // (max(8, min(256, rows // 8)) if rows < 100_000 else 512))
        periodic = len(numbers) <= min(_MOST_EMBEDDED_NUMBERS, rows / 64)
        ordered = data.provenance["train"].ordered
        return cls(
            batch_size=math.ceil(rows / per_epoch),  # So that the last batch is nearly full too.
            steps=min(80 * per_epoch, round(1000 * max(1.0, rows / 8000) ** 0.65)),
            patience=1
            if ordered and rows >= _LONG_EPOCH
            else math.ceil(_PATIENT_STEPS / per_epoch),
            suits_wider=classes and rows >= _ROWS_FOR_WIDTH and not ordered,
            lr=0.08 if classes else 0.1,
            weight_decay=round((0.15 if classes else 0.06) * load, 6),
            model_args={
                "dropout": round((0.27 if classes else 0.12) * load**0.25, 4),
                "periodic_gain": round((0.7 if classes else 1.5) * detail, 4),
                "numbers": numbers if periodic else [],
                "embedded": data.info.embedded,
            },
            factors={
                "bias": (0.1, 0.0),
                "scale": (2.0, 0.3),
                "periodic": ((0.1 if classes else 0.5) * detail, 1.0),
                "frequency": (0.1, 1.0),
                "phase": (0.1, 1.0),
                "category": (0.01, 1.0),
            },
        )


def draw_samples(data: Data, task: Task, folds: int) -> list[Sample]:
    """One for each fold, from the examples that its members train on."""
    train, samples = data.splits["train"], []
    order = _shuffled(data)
    if train.weights is not None:
        order = order[train.weights[order] > 0]
    for fold in range(folds):
        rows = (order if data.folds is None else order[data.folds[order] != fold])[:_SAMPLE_ROWS]
        if not len(rows):
            raise InputError(f"Every example outside fold {fold} has a data.weight of 0.")
        features = _features(data, rows)
        indicators = np.zeros(features.shape[1], bool)
        if (columns := data.feature_columns) is not None:
            # A column of two features is a number with its flag, or a category of two values.
            has_number = np.bincount(columns, takes_many_values(features)) > 0
            indicators = ((np.bincount(columns) > 2) | has_number)[columns]
        targets = task.targets(train.targets[rows])
        samples.append(Sample(features, targets, indicators, task.initial_bias(targets)))
    return samples


def _shuffled(data: Data) -> np.ndarray:
    """The training rows in random order; of those that lie so on disk, only the first."""
    train = data.splits["train"]
    rows = min(len(train), 256 * _SAMPLE_ROWS) if train.is_shuffled else len(train)
    return np.random.RandomState(0).permutation(rows)


def _features(data: Data, rows: np.ndarray) -> np.ndarray:
    return np.asarray(data.splits["train"].inputs(rows), np.float32).reshape(len(rows), -1)


def _numbers(data: Data, features: np.ndarray) -> list[int]:
    codes = {position for position, _ in data.info.embedded}
    return [at for at in np.flatnonzero(takes_many_values(features)).tolist() if at not in codes]
