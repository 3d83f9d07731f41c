"""Brings an MLflow run up to date with its folder. Doing so twice adds nothing."""

import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from analysis.io.redaction import redact
from analysis.io.run_folder import (
    ANALYSIS_FILE,
    BASELINES_FILE,
    BEST_CONFIG_FILE,
    BEST_DIR,
    COLUMNS_DIR,
    CONFIG_FILE,
    EXPLANATION_FILE,
    HISTORY_FILE,
    MODEL_DIR,
    POINTS_TABLE,
    PREDICTIONS_DIR,
    REPORT_FILE,
    RUN_FILE,
    SEEN_INPUTS_FILE,
    SWEEP_FILE,
    TRIALS_DIR,
    TRIALS_TABLE,
)
from analysis.sources.logged_models import LoggedModels
from analysis.sources.tracking import TEST_LOSS, analysis_metrics
from orchestrator.config.files import flatten, load_config, public_settings
from orchestrator.storage.run_folder import RunFolder
from orchestrator.tracking.dataset import dataset_input

ID_TAG = "ensemblage.id"
ARTIFACTS_TAG = "ensemblage.artifacts"
"""`pending` from a run's end until its files are all in the store, then `complete`."""
_STATUS = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
    "stopped": "KILLED",
}
_FILES = (
    ANALYSIS_FILE,
    BASELINES_FILE,
    BEST_CONFIG_FILE,
    EXPLANATION_FILE,
    HISTORY_FILE,
    POINTS_TABLE,
    REPORT_FILE,
    RUN_FILE,
    SEEN_INPUTS_FILE,
    SWEEP_FILE,
    TRIALS_TABLE,
)
_LONGEST_VALUE = 5000


class RunLog:
    """One run or sweep. A sweep's trials, in trials/*, become its children."""

    def __init__(self, client: Any, experiment: str, path: Path, parent: str | None = None) -> None:
        self._client, self._experiment, self._parent = client, experiment, parent
        self._folder = RunFolder(path)
        self._children: dict[Path, RunLog] = {}
        self._tags: dict[str, str] = {}
        self.run_id, self._status, self._epochs = "", "", 0
        self._config_pending = self._results_pending = False

    def sync(self, abandoned: bool = False, again: bool = False) -> None:
        """Logs all but the artifacts, which `upload_artifacts` sends afterwards.

        `abandoned`: nothing trains here any more. `again`: resend a finished run's files.
        """
        record = self._folder.record()
        if not record:
            return
        if not self.run_id:
            self._open(record)
        self._log_tags(record)
        self._log_history()
        for file in sorted(self._folder.path.glob(f"{TRIALS_DIR}/*/{RUN_FILE}")):
            if file not in self._children:
                self._children[file] = RunLog(
                    self._client, self._experiment, file.parent, self.run_id
                )
            self._children[file].sync(abandoned, again)
        status = _STATUS[record["status"]]
        if status == "RUNNING" and abandoned:
            status = "KILLED"
        if status == self._status and not again:
            return
        if status == "RUNNING":
            self._client.update_run(self.run_id, status=status)
        else:
            # The status comes last, and so vouches for the metrics.
            if record["status"] in ("finished", "stopped"):
                self._log_results(record)
            self._client.set_terminated(self.run_id, status)
        self._status = status

    def upload_artifacts(self) -> None:
        """Sends the files that are due. May run in another thread than `sync`."""
        if self._config_pending:
            self._upload_file(self._folder.path / CONFIG_FILE)
            self._config_pending = False
        if self._results_pending:
            self._upload_results()
            self._client.set_tag(self.run_id, ARTIFACTS_TAG, "complete")
            self._results_pending = False
        for child in list(self._children.values()):
            child.upload_artifacts()

    def _open(self, record: dict[str, Any]) -> None:
        from mlflow.entities import Param

        if not re.fullmatch(r"\w+", record["id"]):
            raise ValueError(f"the id in {self._folder.path / RUN_FILE} is damaged")
        query = f"tags.`{ID_TAG}` = '{record['id']}'"
        if found := self._client.search_runs([self._experiment], query, max_results=1):
            run = found[0]
        else:
            tags = {ID_TAG: record["id"]}
            if self._parent:
                tags["mlflow.parentRunId"] = self._parent
            run = self._client.create_run(self._experiment, tags=tags, run_name=record["name"])
        config = load_config(self._folder.path / CONFIG_FILE)
        settings = flatten(public_settings(config))
        # MLflow refuses to change a parameter; config.yaml shows those that a resume changed.
        params = {_key(key): _text(value) for key, value in settings.items()}
        new = [Param(key, value) for key, value in params.items() if key not in run.data.params]
        self._client.log_batch(run.info.run_id, params=new)
        if record.get("fingerprint"):  # A trial whose data did not load has none.
            dataset = dataset_input(config.data, record["fingerprint"])
            self._client.log_inputs(run.info.run_id, [dataset])
        self._epochs, self._status = int(run.data.metrics.get("epoch", 0)), run.info.status
        self._tags, self.run_id = dict(run.data.tags), run.info.run_id
        self._config_pending = True
        has_results = record["status"] in ("finished", "stopped")
        self._results_pending = has_results and self._tags.get(ARTIFACTS_TAG) == "pending"

    def _log_tags(self, record: dict[str, Any]) -> None:
        from mlflow.entities import RunTag

        state = {key: record.get(key) for key in ("status", "error", "workers", "restarts")}
        tags = {f"ensemblage.{key}": _text(value) for key, value in state.items()}
        tags |= {f"version.{name}": _text(v) for name, v in record.get("versions", {}).items()}
        changed = [RunTag(k, v) for k, v in tags.items() if self._tags.get(k, "null") != v]
        if changed:
            self._client.log_batch(self.run_id, tags=changed)
        self._tags |= tags

    def _log_history(self) -> None:
        from mlflow.entities import Metric

        epochs = self._folder.history(skip=self._epochs)
        metrics = [
            Metric(name, value, int(epoch["time"] * 1000), epoch["epoch"])
            for epoch in epochs
            for name, value in _curves(epoch, each_member=self._parent is None)
        ]
        if metrics:
            self._client.log_batch(self.run_id, metrics=metrics)
            self._epochs = epochs[-1]["epoch"]

    def _log_results(self, record: dict[str, Any]) -> None:
        from mlflow.entities import Metric, RunTag

        path, now = self._folder.path, int(time.time() * 1000)
        results = {f"timing/{name}": value for name, value in record.get("timing", {}).items()}
        results |= record.get("results", {})
        for name in results.keys() & {"final/test_loss", "winner/test_loss"}:
            results[TEST_LOSS] = results[name]
        if (path / ANALYSIS_FILE).exists():
            results |= analysis_metrics(json.loads((path / ANALYSIS_FILE).read_bytes()))
        metrics = [Metric(_key(name), value, now, 0) for name, value in results.items()]
        self._client.log_batch(
            self.run_id, metrics=metrics, tags=[RunTag(ARTIFACTS_TAG, "pending")]
        )
        self._results_pending = True

    def _upload_file(self, file: Path) -> None:
        if file.suffix == ".yaml":  # More people can read a store than a run's folder.
            self._client.log_text(self.run_id, redact(file.read_text("utf-8")), file.name)
        else:
            self._client.log_artifact(self.run_id, str(file))

    def _upload_results(self) -> None:
        path = self._folder.path
        for name in _FILES:
            if (path / name).exists():
                self._upload_file(path / name)
        for name in (PREDICTIONS_DIR, COLUMNS_DIR):
            if (path / name).is_dir():
                self._client.log_artifacts(self.run_id, str(path / name), name)
        # Of a sweep, only the winner's weights are worth their space.
        trained = path / BEST_DIR if (path / BEST_DIR).is_dir() else path
        if self._parent is None and (trained / MODEL_DIR).is_dir():
            self._log_model(trained)

    def _log_model(self, trained: Path) -> None:
        from orchestrator.tracking.mlflow_model import save_mlflow_model

        with tempfile.TemporaryDirectory() as scratch:
            save_mlflow_model(trained, Path(scratch, MODEL_DIR))
            LoggedModels(self._client, self.run_id).add(Path(scratch, MODEL_DIR))


def _curves(epoch: dict[str, Any], each_member: bool) -> Iterator[tuple[str, float]]:
    """A curve per member would cost a short trial a tenth of its time; history.jsonl has them."""
    for split in ("train", "validation"):
        losses = dict(epoch.get(split, {}))
        members = losses.pop("members", [])
        if each_member:
            losses |= {f"member_{index}": loss for index, loss in enumerate(members)}
        for name, value in losses.items():
            yield f"{split}/{name}", value
    yield "lr", epoch["lr"]
    # Last, since it tells a later sync where to go on.
    yield "epoch", epoch["epoch"]


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]|\.(?=[./]|$)|/(?=[./]|$)", "_", name)[:250]


def _text(value: Any) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
