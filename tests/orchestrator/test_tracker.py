"""The logging process outlives what happens around it."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from members.references import OUR_PACKAGES
from orchestrator.errors import RunError
from orchestrator.tracking.target import TrackingTarget
from orchestrator.tracking.tracker import MlflowUploader

ROOT = Path(__file__).parents[2]
REMOVES_ITS_OWN_FOLDER = """
import shutil, sys
from pathlib import Path
from orchestrator.storage.run_folder import RunFolder
from orchestrator.tracking.target import TrackingTarget
from orchestrator.tracking.tracker import MlflowUploader

copy, run, uri = sys.argv[1:]
uploader = MlflowUploader(RunFolder(Path(run)), TrackingTarget(uri, "jobs"), verbose=False)
shutil.rmtree(Path(copy, "orchestrator", "tracking"))
shutil.rmtree(Path(copy, "analysis"))
print(uploader.finish()["run_id"])
"""


@pytest.fixture
def store(tmp_path):
    return TrackingTarget(f"sqlite:///{tmp_path}/mlflow.db", "jobs")


@pytest.mark.slow
def test_a_killed_logging_process_is_replaced(fit, store):
    folder, before = fit(), set(psutil.Process().children())
    uploader = MlflowUploader(folder, store, verbose=False)
    [process] = set(psutil.Process().children()) - before
    process.kill()

    run_id = uploader.finish()["run_id"]

    assert folder.record()["mlflow"]["run_id"] == run_id
    assert MlflowClient(store.uri).get_run(run_id).info.status == "FINISHED"


def test_one_that_cannot_start_names_the_cause(fit, store, tmp_path, monkeypatch):
    folder = fit()
    (tmp_path / "filelock.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RunError, match=r"died twice \(ImportError: a broken installation\)"):
        MlflowUploader(folder, store, verbose=False).finish()


@pytest.mark.slow
def test_logging_goes_on_while_ray_unpacks_the_jobs_folder_anew(fit, store, tmp_path, monkeypatch):
    copy = tmp_path / "job"
    for package in OUR_PACKAGES:
        shutil.copytree(ROOT / package, copy / package)
    command = [sys.executable, "-c", REMOVES_ITS_OWN_FOLDER, copy, fit().path, store.uri]
    monkeypatch.chdir(copy)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", '{"runtime_env": {"working_dir": "gcs://a"}}')

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert MlflowClient(store.uri).get_run(done.stdout.strip()).info.status == "FINISHED"
