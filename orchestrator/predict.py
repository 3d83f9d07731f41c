"""Loads a trained ensemble, and applies it to new inputs."""

import math
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from analysis.io.errors import InputError
from analysis.io.run_folder import ANALYSIS_FILE, MODEL_DIR
from analysis.predictor import Combined, Predictor, load_predictor
from members.data.base import Split
from members.data.preprocessing import Prepared
from members.ensemble import TrainedEnsemble
from members.models.building import move
from orchestrator.storage.fetching import download_run, find_run, is_remote
from orchestrator.storage.prediction_table import answer_columns

Source = str | os.PathLike[str]
Models = Iterable[Callable[..., Any]]

_VALUES_PER_BATCH = 1 << 20


class Ensemble:
    """A trained ensemble with its preprocessing, as `load` returns it.

    Attributes:
        task: "classification" or "regression".
        names: The class labels, or the names of the targets.
        members: The members' torch modules by name, in evaluation mode.
    """

    def __init__(
        self, folder: Path, models: Models = (), device: str = "cpu", trust_code: bool = True
    ) -> None:
        self._folder, self._device = folder.resolve(), _usable_device(device)
        self._trained = TrainedEnsemble.load(folder / MODEL_DIR, models, trust_code)
        self.task, self.names = self._trained.task.info.task, self._trained.task.info.names
        modules = [move(module, self._device) for module in self._trained.modules]
        self.members = dict(zip(self._trained.names, modules, strict=True))

    def predict(
        self, inputs: Any, predictor: str | Predictor = "uniform", *, keep: Sequence[str] = ()
    ) -> pd.DataFrame:
        """One row per example: `prediction`, `probability_<label>` and `disagreement`.

        Args:
            inputs: What the ensemble was trained on, with or without targets: a file or folder,
                a DataFrame, a dict for one row, an array, images or a Dataset.
            predictor: How to combine the members: a name from the run's analysis, such as
                "weighted", "calibrated", "subset" or "vote", or `analysis.predictor(name)`.
            keep: Columns of the input to copy in front, such as an ID.
        """
        chosen = replace(self._predictor(predictor), gaussian=self._trained.task.kind == "gaussian")
        prepared = self._prepare(inputs)
        columns = answer_columns(self.task, self.names)
        kept = prepared.kept([keep] if isinstance(keep, str) else keep)
        if clashes := [name for name in kept if name in columns]:
            raise InputError(f"Cannot keep {clashes[0]!r}: the output has a column of that name.")
        # Members without weight are not run at all, which is what a subset is for.
        used = np.flatnonzero(chosen.weights)
        chosen = replace(chosen, weights=tuple(chosen.weights[index] for index in used))
        parts = [chosen.combine(outputs) for outputs in self._batches(prepared.split, used)]
        table = pd.DataFrame(kept | dict(zip(columns, self._columns(parts), strict=True)))
        if isinstance(inputs, pd.DataFrame):
            table.index = inputs.index
        return table

    def outputs(self, inputs: Any) -> np.ndarray:
        """[members, examples, classes or targets]: log-probabilities, or values in own units."""
        batches = self._batches(self._prepare(inputs).split, range(len(self.members)))
        return np.concatenate(list(batches), axis=1)

    def __repr__(self) -> str:
        what = f"{len(self.names)} classes" if self.task == "classification" else self.names
        return f"Ensemble({len(self.members)} members, {self.task} of {what})"

    def _predictor(self, wanted: str | Predictor) -> Predictor:
        if wanted == "uniform":
            return Predictor.uniform(self.task, len(self.members))
        found = wanted if isinstance(wanted, Predictor) else load_predictor(self._folder, wanted)
        if (found.task, len(found.weights)) != (self.task, len(self.members)):
            origin = "That predictor" if found is wanted else f"The run's {ANALYSIS_FILE}"
            raise InputError(
                f"{origin} is for {found.task} with {len(found.weights)} members, but this "
                f"ensemble does {self.task} with {len(self.members)}."
            )
        return found

    def _prepare(self, inputs: Any) -> Prepared:
        prepared = self._trained.preprocessor.prepare(inputs)
        for warning in prepared.warnings:
            warnings.warn(warning, stacklevel=3)
        return prepared

    def _batches(self, split: Split, used: Iterable[int]) -> Iterator[np.ndarray]:
        trained = replace(self._trained, modules=[self._trained.modules[index] for index in used])
        width = max(_size(trained.task.info.input_shape), len(trained.modules) * len(self.names))
        size = min(max(_VALUES_PER_BATCH // width, 16), 4096)
        split = split.to(self._device)
        for start in range(0, len(split), size):
            rows = np.arange(start, min(start + size, len(split)))
            outputs = trained.outputs(split.inputs(rows))
            # Minus infinity is a probability of zero.
            broken = np.isnan(outputs) if self.task == "classification" else ~np.isfinite(outputs)
            if broken.any():
                raise InputError(
                    f"The model's output for example {rows[broken.any(axis=(0, 2))][0] + 1} is "
                    "not a number. Look for inputs that are missing or far out of range."
                )
            yield outputs

    def _columns(self, parts: list[Combined]) -> list[Any]:
        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(part, field) for part in parts])

        if self.task == "regression":
            return [*joined("prediction").T, *joined("disagreement").T]
        labels = pd.Index(self.names).take(joined("prediction"))
        return [labels, *joined("probabilities").T, joined("disagreement")]


def load(
    source: Source,
    *,
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> Ensemble:
    """Loads a trained ensemble. If it has models of your own, this runs their stored code.

    Args:
        source: A run's folder or object-store URI, "runs:/ID", or what `train` returned.
            A sweep gives its winner.
        models: The classes or factories that were defined in a notebook or script.
        device: Where the members run, such as "cuda".
        tracking_uri: The MLflow store of a "runs:/ID" source.
        trust_code: False refuses a run with any model but Ensemblage's and torchvision's.

    Raises:
        ValueError: There is no usable model; the message names the cause.
    """
    place = os.fspath(source)
    if not is_remote(place):
        return Ensemble(find_run(place), models, device, trust_code)
    scratch = Path(tempfile.mkdtemp(prefix="ensemblage-"))
    try:
        ensemble = Ensemble(download_run(place, scratch, tracking_uri), models, device, trust_code)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    # The analysis and the user's code are read on demand.
    weakref.finalize(ensemble, shutil.rmtree, scratch, ignore_errors=True)
    return ensemble


def predict(
    source: Source,
    inputs: Any,
    predictor: str | Predictor = "uniform",
    *,
    keep: Sequence[str] = (),
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> pd.DataFrame:
    """Does what `ensemblage predict` does: `load`, then `Ensemble.predict`."""
    ensemble = load(
        source, models=models, device=device, tracking_uri=tracking_uri, trust_code=trust_code
    )
    return ensemble.predict(inputs, predictor, keep=keep)


def _usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise InputError(f"Cannot use the device {name!r}: {cause}.") from None


def _size(shape: Any) -> int:
    """The numbers in one example, whose shape may be a list or dict of shapes."""
    parts = list(shape.values()) if isinstance(shape, dict) else shape
    return math.prod(parts) if all(type(n) is int for n in parts) else sum(map(_size, parts))
