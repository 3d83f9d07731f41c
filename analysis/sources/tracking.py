"""MLflow runs as sources. No other module of this package imports MLflow."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.errors import InputError
from analysis.io.redaction import redact
from analysis.io.run_folder import SWEEP_FILE, TRIAL_NAME, is_sweep
from analysis.io.sqlite_uris import sqlite_file, sqlite_uri
from analysis.predictor import ANALYSIS_FILE
from analysis.sources.source import SIDE_FILES

if TYPE_CHECKING:
    from analysis.result import Analysis

SCHEME = "runs:/"
DEFAULT_URI = "sqlite:///mlflow.db"


class TrackedRun:
    """The run that `runs:/ID` names, in the given store, MLFLOW_TRACKING_URI or ./mlflow.db."""

    def __init__(self, reference: str, tracking_uri: str | None = None) -> None:
        self.run_id = reference.removeprefix(SCHEME).strip("/")
        if not re.fullmatch(r"[\w-]+", self.run_id):
            raise InputError(f"{reference} should be runs:/ID, with nothing after the ID.")
        self.uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI
        _require_store(self.uri)
        if (file := sqlite_file(self.uri)) is not None:
            # MLflow keeps a store open by its URI, also after the working folder changes.
            self.uri = sqlite_uri(file.resolve(), self.uri.partition("?")[2])
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "1")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        # MLflow's default would retry an unreachable server for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        from mlflow import MlflowClient

        with self._explained("open"):
            self.client = MlflowClient(self.uri)
            self.run = self.client.get_run(self.run_id)

    def download(self, scratch: Path) -> Path:
        """Fetches what an analysis reads into a new run folder under `scratch`."""
        folder = scratch / self.run_id
        folder.mkdir()
        with self._explained("download from"):
            self._fetch(self.run_id, folder)
            if is_sweep(folder):
                self._fetch_trials(folder / "trials")
                return folder
        if not (folder / "predictions").exists():
            raise InputError(f"MLflow run {self.run_id} has no predictions among its artifacts.")
        return folder

    def log(self, result: "Analysis") -> None:
        """Logs the figures as metrics, and the analysis and its report as artifacts."""
        from mlflow.entities import Metric
        from mlflow.utils.time import get_current_time_millis

        facts, now = result.to_dict(), get_current_time_millis()
        of_sweep = "trials" in facts
        figures = {} if of_sweep else analysis_metrics(facts)
        metrics = [Metric(key, value, now, 0) for key, value in figures.items()]
        # Another split must not replace the analysis that holds the certified predictors.
        subfolder = None if result.split == "test" else f"analysis_{result.split}"
        with tempfile.TemporaryDirectory() as scratch:
            result.write_json(Path(scratch, SWEEP_FILE if of_sweep else ANALYSIS_FILE))
            result.write_report(Path(scratch, "report.html"))
            with self._explained("log to"):
                self.client.log_artifacts(self.run_id, scratch, subfolder)
                self.client.log_batch(self.run_id, metrics)

    def _fetch(self, run_id: str, folder: Path) -> None:
        present = {each.path for each in self.client.list_artifacts(run_id)}
        for name in present & {"predictions", *SIDE_FILES}:
            self.client.download_artifacts(run_id, name, str(folder))

    def _fetch_trials(self, trials: Path) -> None:
        query = f"tags.`mlflow.parentRunId` = '{self.run.info.run_id}'"
        page = self.client.search_runs([self.run.info.experiment_id], query)
        children = list(page)
        while page.token:
            page = self.client.search_runs(
                [self.run.info.experiment_id], query, page_token=page.token
            )
            children += page
        for child in children:
            if not (name := TRIAL_NAME.match(child.info.run_name)):
                continue
            folder, tags = trials / name.group(), child.data.tags
            folder.mkdir(parents=True, exist_ok=True)
            self._fetch(child.info.run_id, folder)
            if not (folder / "run.json").exists():  # Only trials with predictions log theirs.
                failed = child.info.status == "FAILED"
                record: dict[str, Any] = {"status": "failed" if failed else "interrupted"}
                record["error"] = tags.get("ensemblage.error") if failed else None
                (folder / "run.json").write_text(json.dumps(record))

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        logger = logging.getLogger("mlflow")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        except Exception as error:  # Each store and artifact plug-in raises its own kinds.
            cause = " ".join(str(error).split())
            if "NewConnectionError" in cause or "NameResolutionError" in cause:
                cause = f"no server answers at {self.uri}."
            cause = redact(cause)[:300]
            raise InputError(f"Cannot {action} MLflow run {self.run_id}: {cause}") from error
        finally:
            logger.setLevel(level)


def analysis_metrics(facts: dict[str, Any]) -> dict[str, float]:
    """The figures of an analysis as MLflow metrics, such as analysis/test/zero_one/ensemble."""
    figures = facts["losses"] | facts["metrics"]["ensemble"]
    figures["certificates"] = facts["certificates"]
    return dict(_flatten(figures, f"analysis/{facts['split']}"))


def _require_store(uri: str) -> None:
    """MLflow would create an empty database rather than say that there is none."""
    if (file := sqlite_file(uri)) is not None:
        location = str(file)
    elif "://" not in uri and not uri.startswith(("databricks", "file:")):
        location = uri
    else:
        return
    if not Path(location).exists():
        raise InputError(
            f"There is no MLflow store at {redact(uri)}. Name yours with --tracking-uri or "
            "MLFLOW_TRACKING_URI."
        )


def _flatten(figures: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in figures.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}/{key}")
        elif isinstance(value, float):
            yield f"{prefix}/{key}", value
