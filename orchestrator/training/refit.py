"""What `train.refit` needs: all rows as one training split, and the first fit's length."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from analysis.io.run_folder import MODEL_DIR, predictions_file
from analysis.storage import read_predictions
from members.data.arrays import ArraySplit
from members.data.base import SPLITS
from members.data.folds import join_splits, with_folds
from members.data.loading import Data
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.training.defaults import load_for

REFITTED = (
    "the final model was trained again on all rows (train.refit). All figures and the calibration "
    "come from the first fit, which held these rows out. To certify it, evaluate it on new data."
)


@dataclass(frozen=True)
class FirstFit:
    """What a refit cannot choose, as it has no validation: the trees' rounds and weights."""

    tree_rounds: list[list[int]]
    weights: tuple[float, ...]

    @classmethod
    def read(cls, folder: Path, record: dict[str, Any]) -> Self:
        weights = read_predictions(predictions_file(folder, "train")).default.weights
        return cls(record.get("tree_rounds", []), weights)


def before_refit(data: Data, config: Config) -> Data:
    """The first fit's data, with the record that its held-out rows will train the final model."""
    if config.data.places().keys() & {"validation", "test"} and data.splits["train"].is_on_disk:
        raise ConfigError(
            "train.refit cannot join held-out files to a table on disk. Put all rows in "
            "data.source, or raise data.memory_gb."
        )
    provenance = {
        name: replace(each, not_held_out=each.not_held_out or REFITTED)
        for name, each in data.provenance.items()
    }
    seen = data.seen_inputs
    if seen is not None:
        seen = np.union1d(seen, data.identities["test"])
    return replace(data, provenance=provenance, seen_inputs=seen)


def refit_config(first: Config, record: dict[str, Any]) -> Config:
    """From the first fit's resolved config and run.json: as many epochs as it kept."""
    config = first.model_copy(deep=True)
    train, epochs = config.train, record["best_epoch"] or record["epochs"]
    train.warmup_epochs = math.floor(100 * train.warmup_epochs * epochs / train.epochs) / 100
    train.epochs, train.patience, train.refit = epochs, None, False
    for name in {"validation", "test"} - config.data.places().keys():
        setattr(config.data, name, 0.0)
    return config


def all_rows(config: Config, first: Data, source: Any, tell: Callable[[str], None]) -> Data:
    """Loads the data again, so that the preprocessing also knows the latest dates and categories.

    Splits that came apart, in files or in the source, are encoded by it and then joined.
    """
    folds, data = config.ensemble.fold_count, load_for(config, source, tell=tell)
    if data.info.names != first.info.names or _rows(data) != _rows(first):
        data = first
    pool = data.splits["train"]
    for name in ("test",) if data.folds is not None else ("validation", "test"):
        pool = join_splits(pool, data.splits[name])
    none = ArraySplit(np.zeros((0, 1), np.float32))
    none.targets, none.rows = pool.targets[:0], pool.rows[:0]
    data = replace(data, splits={"train": pool, "validation": none, "test": none}, folds=None)
    return data if folds == 1 else with_folds(data, folds, config.data.split_seed)


def adopt_model(refit: Path, folder: Path) -> None:
    """Puts the refit's model in the place of the first fit's, and deletes the rest of it."""
    shutil.rmtree(folder / MODEL_DIR)
    (refit / MODEL_DIR).rename(folder / MODEL_DIR)
    shutil.rmtree(refit)


def _rows(data: Data) -> int:
    names = ("train", "test") if data.folds is not None else SPLITS
    return sum(len(data.splits[name]) for name in names)
