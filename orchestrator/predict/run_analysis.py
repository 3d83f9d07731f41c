"""What prediction takes from a run's analysis: the predictors and the calibration."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.errors import InputError
from analysis.io.run_folder import ANALYSIS_FILE
from analysis.io.temporary import TemporaryFolder
from analysis.origins import default_weights
from analysis.predictor import Predictor, named_predictor, stored_analysis
from members.specs import TaskName
from orchestrator.storage.fetching import download_predictions

if TYPE_CHECKING:
    from analysis.uncertainty.calibration import Calibration


class RunAnalysis:
    """Reads each thing once, when it is first asked for.

    Attributes:
        remote: The place and the tracking URI that the folder was downloaded from, if it was.
    """

    def __init__(self, folder: Path, task: TaskName, weights: list[float | None]) -> None:
        """`weights` are those that the model stores for its members."""
        self._folder, self._task, self._members = folder, task, len(weights)
        self._predictors = {"uniform": Predictor.uniform(task, len(weights))}
        fitted = default_weights(weights)
        if fitted is not None:
            self._predictors["weighted"] = Predictor(task, fitted)
        self.default_name = "uniform" if fitted is None else "weighted"
        self._positive: int | None = None
        self.remote: tuple[str, str | None] | None = None

    def predictor(self, wanted: str | Predictor | None) -> Predictor:
        wanted = self.default_name if wanted is None else wanted
        if isinstance(wanted, Predictor):
            return self._check_fits(wanted, "That predictor")
        if wanted not in self._predictors:
            # Only the threshold may be missing from an older analysis.
            opened = self._analysis() if wanted == "threshold" else stored_analysis(self._folder)
            with opened as analysis:
                found = named_predictor(analysis, wanted)
            self._predictors[wanted] = self._check_fits(found, f"The run's {ANALYSIS_FILE}")
        return self._predictors[wanted]

    @cached_property
    def calibration(self) -> "Calibration":
        from analysis.uncertainty.calibration import NOT_CALIBRATED, Calibration

        with self._analysis() as analysis:
            if analysis["calibration"] is None:
                raise InputError(NOT_CALIBRATED)
            self._check_fits(named_predictor(analysis, "uniform"), f"The run's {ANALYSIS_FILE}")
            return Calibration.from_json(analysis["calibration"])

    def positive(self, names: list[Any]) -> int:
        """The position of the class to find among two: the saved one, or else the second."""
        if self._positive is None:
            self._positive = 1
            if (self._folder / ANALYSIS_FILE).exists():
                with stored_analysis(self._folder) as analysis:
                    if analysis.get("threshold"):
                        self._positive = names.index(analysis["threshold"]["positive"])
        return self._positive

    @contextmanager
    def stored_predictions(self) -> Iterator[tuple[Path, str]]:
        """A folder with the predictions of the run that trained it, and their last split."""
        from analysis.sources.source import stored_splits
        from analysis.sweep.stored import run_or_winner

        with TemporaryFolder() as scratch:
            folder = self._folder
            if self.remote is not None:
                folder = download_predictions(self.remote[0], scratch, self.remote[1])
            folder = run_or_winner(folder)
            splits = stored_splits(folder)
            if not splits:
                raise InputError(
                    "This model has no stored predictions, so no calibration or evaluation can be "
                    "made. Use the folder of the run that trained it."
                )
            yield folder, splits[-1]

    def _check_fits(self, found: Predictor, origin: str) -> Predictor:
        if (found.task, len(found.weights)) != (self._task, self._members):
            raise InputError(
                f"{origin} is for {found.task} with {len(found.weights)} members, but this "
                f"ensemble does {self._task} with {self._members}."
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
