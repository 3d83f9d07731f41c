"""The models among an MLflow run's artifacts: model, model-2, and so on. None ever changes."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from analysis.io.run_folder import ANALYSIS_FILE, MODEL_DIR, MODEL_FILE
from analysis.io.temporary import TemporaryFolder

INSIDE_MLFLOW_MODEL = "artifacts/run"
"""Where an MLflow model keeps model/ and analysis.json."""
MODEL_NAME = re.compile(rf"{MODEL_DIR}(?:-([0-9]+))?")
MODEL_TAG = "ensemblage.model"
_MANIFEST = "MLmodel"
_DESCRIPTIONS = (f"{MODEL_DIR}/{MODEL_FILE}", ANALYSIS_FILE)
_PREDICTION_READS = ("format", "predictors", "default_predictor", "calibration", "options")


def served_analysis(analysis: dict[str, Any]) -> str:
    """What prediction reads of an analysis, as JSON. The rest grows with the pairs of members."""
    needed = {key: analysis[key] for key in _PREDICTION_READS if key in analysis}
    return json.dumps(needed, separators=(",", ":"), default=str)


class LoggedModels:
    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._run_id = client, run_id

    def newest(self) -> str | None:
        """The name of the last one whose upload was finished."""
        names = [name for name in self._list(None) if MODEL_NAME.fullmatch(name)]
        for name in sorted(names, key=_number, reverse=True):
            if f"{name}/{_MANIFEST}" in self._list(name):
                return name
        return None

    def add(self, model: Path) -> None:
        """Logs an MLflow model's folder, unless the newest predicts the same."""
        name = self.newest()
        own = {file: _read(model / INSIDE_MLFLOW_MODEL / file) for file in _DESCRIPTIONS}
        if name is None or _identity(self._descriptions(name)) != _identity(own):
            name = MODEL_DIR if name is None else f"{MODEL_DIR}-{_number(name) + 1}"
            # The manifest goes last, so that nobody can load or register half a model.
            with TemporaryFolder() as aside:
                manifest = shutil.move(model / _MANIFEST, aside)
                self._client.log_artifacts(self._run_id, str(model), name)
                self._client.log_artifact(self._run_id, str(manifest), name)
        self._client.set_tag(self._run_id, MODEL_TAG, name)

    def recalibrate(self, analysis: dict[str, Any]) -> None:
        """Logs the newest model again with this analysis, if it then predicts differently."""
        name, served = self.newest(), served_analysis(analysis)
        if name is None:
            return
        logged = self._descriptions(name)
        renewed = logged | {ANALYSIS_FILE: json.loads(served)}
        # A model runs its own copy of the code, which may not read a later version's analysis.
        can_read = logged[ANALYSIS_FILE].keys() == renewed[ANALYSIS_FILE].keys()
        if can_read and _identity(logged) != _identity(renewed):
            with TemporaryFolder() as scratch:
                model = Path(self._client.download_artifacts(self._run_id, name, str(scratch)))
                (model / INSIDE_MLFLOW_MODEL / ANALYSIS_FILE).write_text(served)
                self.add(model)

    def _descriptions(self, name: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with TemporaryFolder() as scratch:
            for file in _DESCRIPTIONS:
                place = f"{name}/{INSIDE_MLFLOW_MODEL}/{file}"
                found[file] = {}
                if place in self._list(place.rpartition("/")[0]):
                    copy = self._client.download_artifacts(self._run_id, place, str(scratch))
                    found[file] = _read(Path(copy))
        return found

    def _list(self, folder: str | None) -> set[str]:
        return {each.path for each in self._client.list_artifacts(self._run_id, folder)}


def _number(name: str) -> int:
    return int(name.partition("-")[2] or 1)


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _identity(descriptions: dict[str, Any]) -> list[Any]:
    """What decides a model's predictions. Other weights would have another calibration."""
    model, analysis = (descriptions[file] for file in _DESCRIPTIONS)
    return [model, analysis.get("predictors"), analysis.get("calibration")]
