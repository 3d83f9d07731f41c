"""A trained ensemble as users hold it, and loading one."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from analysis.io.temporary import TemporaryFolder
from analysis.predictor import Predictor
from members.data.preprocessing import Prepared
from orchestrator.predict.chunks import ChunkPredictor, Request
from orchestrator.predict.model import LoadedModel, Models
from orchestrator.predict.run_analysis import RunAnalysis
from orchestrator.predict.streaming import Execution, predict_all
from orchestrator.storage.fetching import download_run, find_run, is_remote

if TYPE_CHECKING:
    from analysis.uncertainty.calibration import Calibration

Source = str | os.PathLike[str]


class Ensemble(LoadedModel):
    """A trained ensemble with its preprocessing, as `load` returns it.

    Attributes:
        task: "classification", "regression" or "multilabel".
        names: The class labels, or the names of the targets or labels.
        members: The members' torch modules by name, in evaluation mode.
    """

    def __init__(
        self, folder: Path, models: Models = (), device: str = "cpu", trust_code: bool = True
    ) -> None:
        super().__init__(folder, models, device, trust_code)
        self.run_analysis = RunAnalysis(self.folder, self.task, self.trained.weights)

    def predict(
        self,
        inputs: Any,
        predictor: str | Predictor | None = None,
        *,
        keep: Sequence[str] = (),
        coverage: float | None = None,
        uncertainty: bool = False,
        abstain: float | None = None,
        per: str | None = None,
        reasons: int | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        workers: int | None = None,
        address: str | None = None,
    ) -> Any:
        """One row per example: `prediction`, `probability_<label>` and `disagreement`.

        A multi-label model has `prediction_<label>`, which is 0 or 1, in place of `prediction`.
        `coverage`, `uncertainty` and `abstain` describe the default predictor, whichever is
        asked for.

        Args:
            inputs: What the ensemble was trained on, with or without targets: a file or folder,
                a DataFrame, a dict for one row, an array, images, or a Dataset of torch or Ray.
            predictor: How to combine the members: a name from the run's analysis, such as
                "weighted", "subset", "vote" or "threshold", or `analysis.predictor(name)`. By
                default "weighted" for a run with trees, and otherwise "uniform".
            keep: Columns of the input to copy in front, such as an ID.
            coverage: Adds `lower` and `upper`, or `set`, which hold the truth this often. A set
                of tags holds this fraction of a row's true ones, on average.
            uncertainty: Adds `entropy` or `std`, `epistemic` and `novelty_p`.
            abstain: Adds `abstained`, which is true for about this fraction of ordinary inputs.
            per: "class" or an input column: the coverage then holds in each class or segment.
            reasons: Adds `base_value`, and `reason_1`, `contribution_1`, ... for so many columns.
            out: A .csv, .tsv or .parquet file, or a folder for Parquet parts, here or at a URI.
                The rows go there as they are predicted, so that memory stays constant.
            resume: Finishes the folder `out`.
            workers: Predicts in so many processes, on Ray Data.
            address: The Ray cluster of the workers; by default one that is running, or a new one.

        Returns:
            A DataFrame, or a `ray.data.Dataset` for one. With `out`, a record with the `rows`.
        """
        request = Request(
            predictor=predictor,
            keep=keep,
            coverage=coverage,
            uncertainty=uncertainty,
            abstain=abstain,
            per=per,
            reasons=reasons,
        )
        execution = Execution(out, resume, workers, address, str(self.device))
        return self.run(inputs, request, execution)

    def run(self, inputs: Any, request: Request, execution: Execution) -> Any:
        """`predict`, with its options in two records."""
        execution.check(inputs)
        predictor = ChunkPredictor(self, self.run_analysis, request)
        if "ray.data" in sys.modules and isinstance(inputs, sys.modules["ray.data"].Dataset):
            from orchestrator.predict.ray_dataset import predict_dataset

            return predict_dataset(predictor, inputs, execution)
        found = predict_all(predictor, inputs, execution)
        if isinstance(inputs, pd.DataFrame) and isinstance(found, pd.DataFrame):
            found.index = inputs.index
        return found

    def outputs(self, inputs: Any) -> np.ndarray:
        """[members, examples, names]: log-probabilities, labels' logits, or values in own units."""
        prepared = self._prepare(inputs)
        batches = self.batches(prepared.split, table=prepared.columns)
        return np.concatenate([outputs for _, outputs in batches], axis=1)

    @property
    def calibration(self) -> "Calibration":
        """What intervals, sets, novelty and abstention rest on, with the certificates."""
        return self.run_analysis.calibration

    def stored_predictions(self) -> AbstractContextManager[tuple[Path, str]]:
        """A folder with the predictions of the run that trained it, and their last split."""
        return self.run_analysis.stored_predictions()

    def __repr__(self) -> str:
        what = f"{len(self.names)} classes" if self.has_classes else self.names
        return f"Ensemble({len(self.members)} members, {self.task} of {what})"

    def _prepare(self, inputs: Any) -> Prepared:
        prepared = self.trained.preprocessor.prepare(inputs)
        for warning in prepared.warnings:
            warnings.warn(warning, stacklevel=3)
        return prepared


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
    scratch = TemporaryFolder()
    try:
        folder = download_run(place, scratch.path, tracking_uri)
        ensemble = Ensemble(folder, models, device, trust_code)
    except BaseException:
        scratch.remove()
        raise
    ensemble.run_analysis.remote = place, tracking_uri
    # The analysis and the user's code are read on demand.
    scratch.lend_to(ensemble)
    return ensemble
