"""MLflow runs as sources."""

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
    RUN_SCHEME,
    describe_error,
    import_mlflow,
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

if TYPE_CHECKING:
    from analysis.result import Analysis


class TrackedRun:
    """The run that `runs:/ID` names, in the given store, MLFLOW_TRACKING_URI or ./mlflow.db."""

    def __init__(self, reference: str, tracking_uri: str | None = None) -> None:
        self.run_id = reference.removeprefix(RUN_SCHEME).strip("/")
        if not re.fullmatch(r"[\w-]+", self.run_id):
            raise InputError(f"{reference} should be runs:/ID, with nothing after the ID.")
        self.uri = resolve_uri(tracking_uri)
        _require_store(self.uri)
        import_mlflow()  # Before its logger is silenced, since the import sets the level.
        with self._explained("open"):
            self._client = open_client(self.uri)
            self.run = self._client.get_run(self.run_id)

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
            raise InputError(f"Cannot {action} MLflow run {self.run_id}: {cause}") from error
        finally:
            logger.setLevel(level)


def analysis_metrics(results: dict[str, Any]) -> dict[str, float]:
    """The figures of an analysis as MLflow metrics, such as analysis/test/zero_one/ensemble."""
    figures = results["losses"] | results["metrics"]["ensemble"]
    figures["certificates"] = results["certificates"]
    return dict(_flatten(figures, f"analysis/{results['split']}"))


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
