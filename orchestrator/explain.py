"""Which columns drive a trained model, on held-out rows or on new labelled ones."""

import os
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.explanation.result import Explanation, Sample, explain_model
from analysis.io.columns import read_columns
from analysis.io.errors import InputError
from analysis.io.run_folder import CONFIG_FILE, FOLDS_FILE, predictions_file, read_record
from analysis.predictions import Predictions
from analysis.storage import read_predictions
from members.data.labelled import LabelledInput, open_labelled
from members.data.settings import MEMORY, DataSettings
from orchestrator.config.files import load_config
from orchestrator.predict import Ensemble, Models, load
from orchestrator.predict.label_file import read_label_file
from orchestrator.predict.samples import sample_of_input, sample_of_stored

ROWS = 4_000
_ROWS_FOR_BACKBONES = 400


def explain(
    source: str | os.PathLike[str],
    data: Any = None,
    *,
    labels: Any = None,
    rows: int | None = None,
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> pd.DataFrame:
    """The permutation importance of each input column, with the most important first.

    Args:
        source: A run, as for `load`. The last four arguments are those of `load` too.
        data: Labelled rows, as for `evaluate`. By default the run's own held-out rows.
        labels: The targets, as an array or a file, where `data` has none.
        rows: The size of the sample that is taken: by default 4,000, or 400 with a backbone.

    Returns:
        `column`; `importance`, the rise in log loss or RMSE when it is shuffled, with a 95%
        interval from `low` to `high`; and `disagreement`, the fraction of the variance between
        members that depends on it. `attrs["effects"]` holds the top columns' effect curves.

    Raises:
        ValueError: The run or the data are wrong; the message names the cause.
    """
    ensemble = load(
        source, models=models, device=device, tracking_uri=tracking_uri, trust_code=trust_code
    )
    found = explain_ensemble(ensemble, data, labels, rows)
    table = pd.DataFrame(map(asdict, found.importance))
    table.attrs["effects"] = list(map(asdict, found.effects))
    return table


def explain_ensemble(
    ensemble: Ensemble, data: Any = None, labels: Any = None, rows: int | None = None
) -> Explanation:
    if ensemble.input_columns is None and not ensemble.trained.preprocessor.input_columns():
        raise InputError("explain needs a model with columns: of a table, or of rows of numbers.")
    if rows is None:
        rows = _ROWS_FOR_BACKBONES if ensemble.input_columns is None else ROWS
    if type(rows) is not int or rows < 2:
        raise InputError(f"--rows {rows!r} must be a whole number from 2.")
    if data is None and labels is not None:
        raise InputError("--labels needs the rows that they belong to.")
    with ensemble.stored_predictions() as (folder, split):
        settings = load_config(folder / CONFIG_FILE).data
        if data is None and "refit" in read_record(folder):
            return _of_first_fit(folder)
        if data is None:
            sample = _held_out(ensemble, folder, split, settings, rows)
        else:
            if isinstance(labels, str | os.PathLike):
                labels = read_label_file(labels)
            opened = _open(ensemble, settings, data, labels)
            sample = sample_of_input(ensemble, opened, np.arange(len(opened.rows)), rows)
            split = "new"
            for warning in opened.said.warnings:
                warnings.warn(warning, stacklevel=3)
    shown = dict(enumerate(ensemble.names))
    if ensemble.has_classes and len(shown) == 2:
        positive = ensemble.run_analysis.positive(ensemble.names)
        shown = {positive: shown[positive]}
    return explain_model(sample, split, shown, rows)


def _of_first_fit(folder: Path) -> Explanation:
    about = "The final model trained on all of this run's rows (train.refit)."
    stored = Explanation.read(folder, notes=[])
    if stored is None:
        raise InputError(f"{about} Give a labelled FILE.")
    warnings.warn(f"{about} This explains the first fit; a FILE would explain it.", stacklevel=4)
    return stored


def _held_out(
    ensemble: Ensemble, folder: Path, split: str, settings: DataSettings, rows: int
) -> Sample:
    stored = read_predictions(predictions_file(folder, split))
    if split == "train" or (split == "validation" and (folder / FOLDS_FILE).exists()):
        raise InputError("The members trained on all of this run's rows. Give a labelled FILE.")
    columns = read_columns(folder, split)
    if columns is not None and not ensemble.trained.needs_table:
        return sample_of_stored(ensemble, columns, stored, rows)
    opened, places = _read_again(ensemble, settings, stored)
    return sample_of_input(ensemble, opened, places, rows, stored.example_weights())


def _read_again(
    ensemble: Ensemble, settings: DataSettings, stored: Predictions
) -> tuple[LabelledInput, np.ndarray]:
    """The run's own source, and the places of the stored rows among its labelled ones."""
    remedy = "This run does not store its held-out rows. Give a labelled FILE."
    place = settings.places().get(stored.split, settings.source)
    if place == MEMORY:
        raise InputError(remedy)
    try:
        opened = _open(ensemble, settings, place, None)
    except InputError as error:
        raise InputError(f"{remedy} ({error})") from None
    places = np.searchsorted(opened.rows, stored.rows).clip(max=len(opened.rows) - 1)
    same_rows = np.array_equal(opened.rows[places], stored.rows)
    if not same_rows or not np.allclose(opened.targets[places], stored.labels):
        raise InputError(f"{remedy} Its source has changed since.")
    return opened, places


def _open(ensemble: Ensemble, settings: DataSettings, data: Any, labels: Any) -> LabelledInput:
    trained = ensemble.trained
    return open_labelled(
        trained.preprocessor, trained.task.info, settings, data, labels, ensemble.chunk_rows
    )
