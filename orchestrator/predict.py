"""Loads a trained ensemble, and applies it to new inputs."""

import math
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from analysis.io.errors import InputError
from analysis.io.run_folder import ANALYSIS_FILE, MODEL_DIR
from analysis.predictor import Combined, Predictor, named_predictor, stored_analysis
from members.data.base import Split
from members.data.input_range import InputRange
from members.data.preprocessing import Prepared
from members.ensemble import TrainedEnsemble
from members.models.building import move
from orchestrator.storage.fetching import download_predictions, download_run, find_run, is_remote
from orchestrator.storage.prediction_table import for_each_target, prediction_columns

if TYPE_CHECKING:
    from analysis.uncertainty.calibration import Calibration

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
        self.trained = TrainedEnsemble.load(folder / MODEL_DIR, models, trust_code)
        self.task, self.names = self.trained.task.info.task, self.trained.task.info.names
        modules = [move(module, self._device) for module in self.trained.modules]
        self._remote: tuple[str, str | None] | None = None
        self.members = dict(zip(self.trained.names, modules, strict=True))

    def predict(
        self,
        inputs: Any,
        predictor: str | Predictor = "uniform",
        *,
        keep: Sequence[str] = (),
        coverage: float | None = None,
        uncertainty: bool = False,
        abstain: float | None = None,
    ) -> pd.DataFrame:
        """One row per example: `prediction`, `probability_<label>` and `disagreement`.

        The last three options describe the equally weighted ensemble, whatever the predictor.

        Args:
            inputs: What the ensemble was trained on, with or without targets: a file or folder,
                a DataFrame, a dict for one row, an array, images or a Dataset.
            predictor: How to combine the members: a name from the run's analysis, such as
                "weighted", "subset", "vote" or "threshold", or `analysis.predictor(name)`.
            keep: Columns of the input to copy in front, such as an ID.
            coverage: Adds `lower` and `upper`, or `set`, which hold the truth this often.
            uncertainty: Adds `entropy` or `std`, `epistemic` and `novelty_p`.
            abstain: Adds `abstained`, which is true for about this fraction of ordinary inputs.
        """
        chosen = replace(self._predictor(predictor), gaussian=self.trained.task.kind == "gaussian")
        assessed = coverage is not None or uncertainty or abstain is not None
        if assessed:
            self.calibration.check(coverage, abstain)
        prepared = self._prepare(inputs)
        kept = prepared.kept([keep] if isinstance(keep, str) else keep)
        # Members without weight are not run at all, which is what a subset is for.
        used = np.flatnonzero(np.array(chosen.weights) + assessed)
        chosen = replace(chosen, weights=tuple(chosen.weights[index] for index in used))
        uses_inputs = assessed and self.calibration.uses_inputs
        distances = self.input_distances(prepared.split) if uses_inputs else None
        parts, extras = [], []
        for rows, outputs in self.batches(prepared.split, used=used):
            parts.append(chosen.combine(outputs))
            if assessed:
                own = None if distances is None else distances[rows]
                extras.append(self.calibration.assess(outputs, own, coverage, uncertainty, abstain))
        names = prediction_columns(self.task, self.names)
        columns = dict(zip(names, self._columns(parts), strict=True)) | self._extra_columns(extras)
        if clashes := [name for name in kept if name in columns]:
            raise InputError(f"Cannot keep {clashes[0]!r}: the output has a column of that name.")
        table = pd.DataFrame(kept | columns)
        if isinstance(inputs, pd.DataFrame):
            table.index = inputs.index
        return table

    def outputs(self, inputs: Any) -> np.ndarray:
        """[members, examples, classes or targets]: log-probabilities, or values in own units."""
        batches = self.batches(self._prepare(inputs).split)
        return np.concatenate([outputs for _, outputs in batches], axis=1)

    @cached_property
    def calibration(self) -> "Calibration":
        """What intervals, sets, novelty and abstention rest on, with the certificates."""
        from analysis.uncertainty.calibration import NOT_CALIBRATED, Calibration

        with self._analysis() as analysis:
            if analysis["calibration"] is None:
                raise InputError(NOT_CALIBRATED)
            self._check_fits(named_predictor(analysis, "uniform"), f"The run's {ANALYSIS_FILE}")
            return Calibration.from_json(analysis["calibration"])

    def __repr__(self) -> str:
        what = f"{len(self.names)} classes" if self.task == "classification" else self.names
        return f"Ensemble({len(self.members)} members, {self.task} of {what})"

    def _predictor(self, wanted: str | Predictor) -> Predictor:
        if wanted == "uniform":
            return Predictor.uniform(self.task, len(self.members))
        if isinstance(wanted, Predictor):
            return self._check_fits(wanted, "That predictor")
        # Only the threshold may be missing from an older analysis.
        with self._analysis() if wanted == "threshold" else stored_analysis(self._folder) as found:
            return self._check_fits(named_predictor(found, wanted), f"The run's {ANALYSIS_FILE}")

    def _check_fits(self, found: Predictor, origin: str) -> Predictor:
        if (found.task, len(found.weights)) != (self.task, len(self.members)):
            raise InputError(
                f"{origin} is for {found.task} with {len(found.weights)} members, but this "
                f"ensemble does {self.task} with {len(self.members)}."
            )
        return found

    @contextmanager
    def _analysis(self) -> Iterator[dict[str, Any]]:
        """The stored analysis, or a new one where that is absent or has no calibration yet."""
        if (self._folder / ANALYSIS_FILE).exists():
            with stored_analysis(self._folder) as stored:
                if "calibration" in stored:
                    yield stored
                    return
        yield self._new_analysis

    @cached_property
    def _new_analysis(self) -> dict[str, Any]:
        from analysis.api import analyze

        with self.stored_predictions() as (folder, split):
            return analyze(folder, split).to_dict()

    @contextmanager
    def stored_predictions(self) -> Iterator[tuple[Path, str]]:
        """A folder with the predictions of the run that trained it, and their last split."""
        from analysis.sources.source import stored_splits
        from analysis.sweep.stored import run_or_winner

        with tempfile.TemporaryDirectory() as scratch:
            folder = self._folder
            if self._remote is not None:
                folder = download_predictions(self._remote[0], Path(scratch), self._remote[1])
            if not (splits := stored_splits(folder := run_or_winner(folder))):
                raise InputError(
                    "This model has no stored predictions, so no calibration or evaluation can be "
                    "made. Use the folder of the run that trained it."
                )
            yield folder, splits[-1]

    @cached_property
    def _input_range(self) -> InputRange:
        return InputRange.load(self._folder / MODEL_DIR)

    def input_distances(self, split: Split) -> np.ndarray:
        return self._input_range.distances(split)

    def _prepare(self, inputs: Any) -> Prepared:
        prepared = self.trained.preprocessor.prepare(inputs)
        for warning in prepared.warnings:
            warnings.warn(warning, stacklevel=3)
        return prepared

    def batches(
        self, split: Split, examples: np.ndarray | None = None, used: Iterable[int] | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields some `examples` at a time, and the `used` members' outputs; by default all."""
        trained = self.trained
        if used is not None:
            trained = replace(trained, modules=[trained.modules[index] for index in used])
        width = max(_size(trained.task.info.input_shape), len(trained.modules) * len(self.names))
        size = min(max(_VALUES_PER_BATCH // width, 16), 4096)
        split = split.to(self._device)
        examples = np.arange(len(split)) if examples is None else examples
        for rows in np.split(examples, range(size, len(examples), size)):
            outputs = trained.outputs(split.inputs(rows))
            # Minus infinity is a probability of zero.
            broken = np.isnan(outputs) if self.task == "classification" else ~np.isfinite(outputs)
            if broken.any():
                raise InputError(
                    f"The model's output for example {rows[broken.any(axis=(0, 2))][0] + 1} is "
                    "not a number. Look for inputs that are missing or far out of range."
                )
            yield rows, outputs

    def _columns(self, parts: list[Combined]) -> list[Any]:
        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(part, field) for part in parts])

        if self.task == "regression":
            return [*joined("prediction").T, *joined("disagreement").T]
        labels = pd.Index(self.names).take(joined("prediction"))
        return [labels, *joined("probabilities").T, joined("disagreement")]

    def _extra_columns(self, parts: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name in parts[0] if parts else ():
            values = np.concatenate([part[name] for part in parts])
            if name == "set":
                columns[name] = [[self.names[i] for i in np.flatnonzero(row)] for row in values]
            elif values.ndim == 1:
                columns[name] = values
            else:
                columns |= zip(for_each_target(name, self.names), values.T, strict=True)
        return columns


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
        source: A run's folder or object-store URI, "runs:/ID", "models:/NAME/VERSION", or what
            `train` returned. A sweep gives its winner.
        models: The classes or factories that were defined in a notebook or script.
        device: Where the members run, such as "cuda".
        tracking_uri: The MLflow store of those two forms.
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
    ensemble._remote = place, tracking_uri
    # The analysis and the user's code are read on demand.
    weakref.finalize(ensemble, shutil.rmtree, scratch, ignore_errors=True)
    return ensemble


def predict(
    source: Source,
    inputs: Any,
    predictor: str | Predictor = "uniform",
    *,
    keep: Sequence[str] = (),
    coverage: float | None = None,
    uncertainty: bool = False,
    abstain: float | None = None,
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> pd.DataFrame:
    """Does what `ensemblage predict` does: `load`, then `Ensemble.predict`."""
    ensemble = load(
        source, models=models, device=device, tracking_uri=tracking_uri, trust_code=trust_code
    )
    return ensemble.predict(
        inputs, predictor, keep=keep, coverage=coverage, uncertainty=uncertainty, abstain=abstain
    )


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
