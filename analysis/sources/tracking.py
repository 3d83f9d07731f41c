"""MLflow's runs and registered models as sources."""

import json
import logging
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.errors import InputError
from analysis.io.mlflow_store import (
    MODEL_SCHEME,
    RUN_SCHEME,
    describe_error,
    import_mlflow,
    is_server,
    open_client,
    resolve_uri,
    sqlite_file,
)
from analysis.io.redaction import redact
from analysis.io.run_folder import (
    ANALYSIS_FILE,
    ANALYSIS_INPUTS,
    PREDICTIONS_DIR,
    REPORT_FILE,
    RUN_FILE,
    SWEEP_FILE,
    TRIAL_NAME,
    TRIALS_DIR,
    is_sweep,
)
from analysis.sources.logged_models import LoggedModels

if TYPE_CHECKING:
    from analysis.result import Analysis


TEST_LOSS = "test/loss"
"""The one metric that runs, trials and sweeps have in common."""


class _Stored:
    """Something in the given store, else in MLFLOW_TRACKING_URI, else in ./mlflow.db."""

    def __init__(self, name: str, tracking_uri: str | None) -> None:
        self._name, self.uri = name, resolve_uri(tracking_uri)
        _require_store(self.uri)
        import_mlflow()  # Before its logger is silenced, since the import sets the level.
        with self._explained("open"):
            self._client = open_client(self.uri)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        logger = logging.getLogger("mlflow")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each store and artifact plug-in raises its own kinds.
            cause = describe_error(error)
            if re.search("NewConnectionError|NameResolutionError", str(error)):
                cause = f"no server answers at {redact(self.uri)}."
            raise InputError(f"Cannot {action} {self._name}: {cause}") from error
        finally:
            logger.setLevel(level)


class RegisteredModel(_Stored):
    """The version that `models:/NAME/VERSION`, `models:/NAME/latest` or `models:/NAME@ALIAS` is."""

    def __init__(self, reference: str, tracking_uri: str | None = None) -> None:
        parts = re.fullmatch(rf"{MODEL_SCHEME}([^/]+)(?:/([0-9]+|latest)|@([\w-]+))/?", reference)
        if parts is None:
            raise InputError(f"{reference} should be models:/NAME/VERSION or models:/NAME@ALIAS.")
        super().__init__(reference, tracking_uri)
        name, number, alias = parts.groups()
        with self._explained("open"):
            if number == "latest":
                versions = self._client.get_registered_model(name).latest_versions
                if not versions:
                    raise InputError(f"The registered model '{name}' has no version yet.")
                self.version = max(versions, key=lambda each: int(each.version))
            elif alias:
                self.version = self._client.get_model_version_by_alias(name, alias)
            else:
                self.version = self._client.get_model_version(name, number)

    def download(self, into: Path) -> Path:
        """Fetches the MLflow model, and returns its folder."""
        name, number = self.version.name, self.version.version
        with self._explained("download"):
            source = self._client.get_model_version_download_uri(name, number)
            download = import_mlflow().artifacts.download_artifacts
            return Path(download(source, dst_path=str(into), tracking_uri=self.uri))


class TrackedRun(_Stored):
    """The run that `runs:/ID` names, or the one that a registered model came from."""

    def __init__(self, reference: str, tracking_uri: str | None = None) -> None:
        if reference.startswith(MODEL_SCHEME):
            self.run_id = RegisteredModel(reference, tracking_uri).version.run_id
            if not self.run_id:
                raise InputError(
                    f"{reference} names no run, and only a run has stored predictions. Register "
                    "the model from runs:/ID/model."
                )
        else:
            self.run_id = reference.removeprefix(RUN_SCHEME).strip("/")
        if not re.fullmatch(r"[\w-]+", self.run_id):
            raise InputError(f"{reference} should be runs:/ID, with nothing after the ID.")
        super().__init__(f"MLflow run {self.run_id}", tracking_uri)
        with self._explained("open"):
            self.run = self._client.get_run(self.run_id)
        self.models = LoggedModels(self._client, self.run_id)

    def download(self, scratch: Path) -> Path:
        """Fetches what an analysis reads into a new run folder under `scratch`."""
        folder = scratch / self.run_id
        folder.mkdir()
        with self._explained("download from"):
            self.fetch(ANALYSIS_INPUTS, folder)
            if is_sweep(folder):
                self._fetch_trials(folder / TRIALS_DIR)
                return folder
        if not (folder / PREDICTIONS_DIR).exists():
            raise InputError(f"MLflow run {self.run_id} has no predictions among its artifacts.")
        return folder

    def log(self, result: "Analysis") -> None:
        """Logs the figures as metrics, and the analysis and its report as artifacts."""
        results, now = result.to_dict(), int(time.time() * 1000)
        of_sweep = "trials" in results
        figures = {} if of_sweep else analysis_metrics(results)
        metrics = [
            import_mlflow().entities.Metric(key, value, now, 0) for key, value in figures.items()
        ]
        # Another split must not replace the analysis that holds the certified predictors.
        subfolder = None if result.split == "test" else f"analysis_{result.split}"
        with tempfile.TemporaryDirectory() as scratch:
            result.write_json(Path(scratch, SWEEP_FILE if of_sweep else ANALYSIS_FILE))
            result.write_report(Path(scratch, REPORT_FILE))
            with self._explained("log to"):
                self._client.log_artifacts(self.run_id, scratch, subfolder)
                self._client.log_batch(self.run_id, metrics)
                if subfolder is None and not of_sweep:
                    self.models.recalibrate(results)

    def fetch(self, names: Iterable[str], folder: Path, run_id: str | None = None) -> set[str]:
        """Downloads those of the named artifacts that exist, and returns the names of all."""
        run_id = run_id or self.run_id
        with self._explained("download from"):
            present = {each.path for each in self._client.list_artifacts(run_id)}
            for name in present.intersection(names):
                self._client.download_artifacts(run_id, name, str(folder))
        return present

    def _fetch_trials(self, trials: Path) -> None:
        query = f"tags.`mlflow.parentRunId` = '{self.run.info.run_id}'"
        page = self._client.search_runs([self.run.info.experiment_id], query)
        children = list(page)
        while page.token:
            page = self._client.search_runs(
                [self.run.info.experiment_id], query, page_token=page.token
            )
            children += page
        for child in children:
            if not (name := TRIAL_NAME.match(child.info.run_name)):
                continue
            folder, tags = trials / name.group(), child.data.tags
            folder.mkdir(parents=True, exist_ok=True)
            self.fetch(ANALYSIS_INPUTS, folder, child.info.run_id)
            if not (folder / RUN_FILE).exists():  # Only trials with predictions log theirs.
                failed = child.info.status == "FAILED"
                record: dict[str, Any] = {"status": "failed" if failed else "interrupted"}
                record["error"] = tags.get("ensemblage.error") if failed else None
                (folder / RUN_FILE).write_text(json.dumps(record))


def analysis_metrics(results: dict[str, Any]) -> dict[str, float]:
    """The figures of an analysis as MLflow metrics, such as analysis/test/zero_one/ensemble."""
    figures = results["losses"] | results["metrics"]["ensemble"]
    figures["certificates"] = results["certificates"]
    metrics = dict(_flatten(figures, f"analysis/{results['split']}"))
    if results["split"] == "test":
        metrics[TEST_LOSS] = results["losses"][results["loss"]]["ensemble"]
    return metrics


def _require_store(uri: str) -> None:
    """MLflow would create an empty database rather than say that there is none."""
    if (file := sqlite_file(uri)) is not None:
        location = str(file)
    elif "://" not in uri and not uri.startswith("file:") and not is_server(uri):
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
