"""Stores in odd places, and stores that work only in part."""

import json
import os
import queue

import pytest
from mlflow import MlflowClient

import ensemblage
from analysis.api import analyze_run
from members.data.settings import DataSettings
from orchestrator.config.files import dump_config, load_config
from orchestrator.config.schema import TrackingSettings
from orchestrator.errors import RunError
from orchestrator.tracking.dataset import dataset_input
from orchestrator.tracking.target import TrackingTarget, find_target
from orchestrator.tracking.tracker import MlflowUploader


@pytest.mark.slow
def test_the_default_store_stays_in_an_oddly_named_folder(fit, tmp_path, monkeypatch):
    folder, home = fit(), tmp_path / "projects" / "why? 100% #1 My%20Größe"
    analyze_run(folder.path, report=False)
    home.mkdir(parents=True)
    monkeypatch.chdir(home)
    target = find_target(TrackingSettings())

    run_id = MlflowUploader(folder, target, verbose=False).finish()["run_id"]

    assert ensemblage.analyze(f"runs:/{run_id}").split == "test"
    assert len(ensemblage.load(f"runs:/{run_id}").members) == 4
    assert os.listdir(home.parent) == [home.name]
    assert set(os.listdir(home)) - {"mlflow.db.lock"} == {"mlflow.db", "mlartifacts"}
    [served] = (home / "mlartifacts").rglob("model/artifacts/run/analysis.json")
    whole = json.loads((folder.path / "analysis.json").read_text())
    needed = ("options", "format", "predictors", "default_predictor", "calibration")
    assert json.loads(served.read_text()) == {key: whole[key] for key in needed}
    monkeypatch.chdir(tmp_path)
    resumed = find_target(TrackingSettings()).continuing(folder.record())
    assert resumed.database == home / "mlflow.db"


@pytest.mark.slow
def test_metrics_and_status_are_logged_while_artifacts_cannot_be(fit, tmp_path):
    folder, store = fit(), TrackingTarget(f"sqlite:///{tmp_path}/mlflow.db", "jobs")
    config = folder.path / "config.yaml"
    secret = "source_args: {url: 'mysql://me:hunter2@db/x'}"
    config.write_text(config.read_text().replace("source_args: {}", secret))
    blocked, client = tmp_path / "artifacts", MlflowClient(store.uri)
    blocked.touch()
    client.create_experiment("jobs", blocked.as_uri())

    with pytest.raises(RunError, match="has its metrics and status, but not its artifacts"):
        MlflowUploader(folder, store, verbose=False).finish()

    run = client.get_run(folder.record()["mlflow"]["run_id"])
    assert (run.info.status, run.data.metrics["epoch"]) == ("FINISHED", 2)
    assert run.data.tags["ensemblage.artifacts"] == "pending"
    assert run.data.params["data.source_args.url"] == "mysql://me@db/x"

    blocked.unlink()
    MlflowUploader(folder, store, verbose=False).finish()

    assert client.get_run(run.info.run_id).data.tags["ensemblage.artifacts"] == "complete"
    assert {"model", "predictions"} <= {a.path for a in client.list_artifacts(run.info.run_id)}
    assert "'mysql://me@db/x'" in next(blocked.rglob("config.yaml")).read_text()


@pytest.mark.slow
def test_a_missing_package_is_named_while_the_run_goes_on(fit, tmp_path, monkeypatch):
    folder, store = fit(), TrackingTarget(f"sqlite:///{tmp_path}/mlflow.db", "jobs")
    MlflowClient(store.uri).create_experiment("jobs", "s3://bucket/artifacts")
    (tmp_path / "boto3.py").write_text("raise ModuleNotFoundError('none', name='boto3')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    warnings = queue.Queue()
    uploader = MlflowUploader(folder, store, verbose=False, warn=warnings.put)
    uploader.begin()
    try:
        warning = warnings.get(timeout=120)
    finally:
        with pytest.raises(RunError, match="boto3 is not installed"):
            uploader.finish()

    assert warning.endswith("takes no artifacts: the package boto3 is not installed.")
    assert warnings.empty()


def test_a_recorded_error_holds_no_password(tmp_path):
    from orchestrator.storage.run_folder import RunFolder

    RunFolder(tmp_path).update(error="OSError: no answer from s3://key:se/cret@bucket/x")
    assert RunFolder(tmp_path).record()["error"] == "OSError: no answer from s3://key@bucket/x"


@pytest.mark.parametrize(
    ("source", "name", "kind"),
    [
        ("/data/t.csv", "t.csv", "local"),
        ("s3://key:secret@bucket/t.csv?region=x", "t.csv", "s3"),
        ("/code/data.py:rows", "data.py:rows", "code"),
        ("digits", "digits", "code"),
    ],
)
def test_mlflow_can_read_the_logged_dataset_back(source, name, kind):
    from mlflow.data import get_source

    dataset = dataset_input(DataSettings(source=source), "f" * 64).dataset

    assert (dataset.name, dataset.source_type) == (name, kind)
    assert "secret" not in dataset.source and name in get_source(dataset).to_json()


def test_the_experiment_of_the_environment_is_stored_and_gives_way_to_the_config(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    assert "experiment: team" in dump_config(load_config("quickstart"))
    config = load_config("quickstart", {"tracking.experiment": "mine"})
    assert find_target(config.tracking).experiment == "mine"
