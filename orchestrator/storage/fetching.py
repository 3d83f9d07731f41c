"""Finds the trained model behind a folder, an object-store URI, `runs:/ID` or `models:/...`."""

import os
import shutil
from pathlib import Path

from analysis.io.atomic import finish_replacing
from analysis.io.errors import InputError
from analysis.io.mlflow_store import MODEL_SCHEME, RUN_SCHEME, in_mlflow
from analysis.io.run_folder import (
    ANALYSIS_FILE,
    BEST_DIR,
    MODEL_DIR,
    MODEL_FILE,
    RUN_FILE,
    TRIALS_TABLE,
)
from analysis.sources.logged_models import INSIDE_MLFLOW_MODEL, MODEL_NAME, MODEL_TAG

_DESCRIPTION = f"{MODEL_DIR}/{MODEL_FILE}"
# A run, a sweep's winner, and an MLflow model.
_PLACES = ("", f"{BEST_DIR}/", f"{INSIDE_MLFLOW_MODEL}/")


def is_remote(source: str) -> bool:
    return in_mlflow(source) or "://" in source


def find_run(source: str) -> Path:
    """The local folder that holds model/ and analysis.json."""
    folder = Path(source).expanduser()
    if not os.path.exists(folder):
        raise InputError(f"There is no run at {source}.")
    for place in _PLACES:
        if (folder / place / _DESCRIPTION).is_file():
            finish_replacing(folder / place)
            return folder / place
    if folder.name == MODEL_DIR and (folder / MODEL_FILE).is_file():
        return folder.parent
    if (folder / RUN_FILE).is_file():
        raise InputError(f"{source} holds no trained model yet. Finish it with --resume.")
    raise InputError(
        f"{source} is not a run folder. Name the --out of `ensemblage train` or `sweep`."
    )


def download_run(source: str, into: Path, tracking_uri: str | None) -> Path:
    """Like find_run, after fetching the model and nothing else into an empty folder."""
    if source.startswith(RUN_SCHEME):
        return _from_mlflow(*_run_and_model(source), into, tracking_uri)
    if source.startswith(MODEL_SCHEME):
        return _from_registry(source, into, tracking_uri)
    return _from_uri(source, into)


def download_predictions(source: str, into: Path, tracking_uri: str | None) -> Path:
    """Fetches what an analysis reads of the same run, and returns its folder."""
    from analysis.sources import object_store
    from analysis.sources.tracking import TrackedRun

    if not in_mlflow(source):
        return object_store.download_run(source, into)
    return TrackedRun(_run_and_model(source)[0], tracking_uri).download(into)


def _run_and_model(source: str) -> tuple[str, str | None]:
    """Splits off the name of a run's model, as in runs:/ID/model-2, if there is one."""
    run, _, name = source.rstrip("/").rpartition("/")
    if source.startswith(RUN_SCHEME) and MODEL_NAME.fullmatch(name):
        return run, name
    return source, None


def _from_mlflow(source: str, model: str | None, into: Path, tracking_uri: str | None) -> Path:
    from analysis.sources.tracking import TrackedRun

    run = TrackedRun(source, tracking_uri)
    name = model or run.run.data.tags.get(MODEL_TAG, MODEL_DIR)
    present = run.fetch((name, ANALYSIS_FILE), into)
    if model and model not in present and MODEL_DIR in present:
        raise InputError(f"MLflow run {run.run_id} has no {model}.")
    folder = into / name / INSIDE_MLFLOW_MODEL
    if not (folder / _DESCRIPTION).is_file():
        parent = run.run.data.tags.get("mlflow.parentRunId")
        remedy = f"Its sweep, runs:/{parent}, has the winner's." if parent else "Did it finish?"
        raise InputError(f"MLflow run {run.run_id} holds no trained model. {remedy}")
    # `analyze runs:/ID` renews the run's own analysis. That of a sweep is about its trials.
    if model is None and ANALYSIS_FILE in present and TRIALS_TABLE not in present:
        shutil.copyfile(into / ANALYSIS_FILE, folder / ANALYSIS_FILE)
    return folder


def _from_registry(source: str, into: Path, tracking_uri: str | None) -> Path:
    """The version's own files: unlike its run's, its predictors never change."""
    from analysis.sources.tracking import RegisteredModel

    folder = RegisteredModel(source, tracking_uri).download(into) / INSIDE_MLFLOW_MODEL
    if not (folder / _DESCRIPTION).is_file():
        raise InputError(f"{source} is not a model that Ensemblage logged.")
    return folder


def _from_uri(uri: str, into: Path) -> Path:
    from analysis.io.remote_folder import RemoteFolder

    remote = RemoteFolder(uri)
    for place in _PLACES:
        if remote.files(place + _DESCRIPTION):
            remote.download(remote.files(place + MODEL_DIR, place + ANALYSIS_FILE), into)
            return into / place
    raise InputError(f"There is no trained model at {remote.uri}. Did the run finish?")
