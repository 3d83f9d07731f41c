"""Kills a sweep of a user's own model at a chosen trial, and resumes it."""

import json
import subprocess
import sys
import time
from collections import Counter

import pandas as pd
import psutil

from analysis import analyze

MODEL = """
import os, pathlib, signal, time
from torch import nn

HERE = pathlib.Path(__file__).parent

class Net(nn.Linear):
    def __init__(self, in_features, outputs, fate):
        super().__init__(in_features, outputs)
        self.fate = fate

    def forward(self, x):
        if self.training and self.fate == "waits" and not (HERE / "waiting").exists():
            (HERE / "waiting").touch()
            time.sleep(600)
        if self.training and self.fate == "raises":
            raise ZeroDivisionError("my own bug")
        return super().forward(x)
"""
CONFIG = """
data: {source: diabetes}
ensemble: {size: 2, model: "net.py:Net", fuse: false}
train: {epochs: 3}
cluster: {device: cpu}
sweep:
  concurrency: 1
  space: {ensemble.model_args.fate: [trains, waits, raises], objective.diversity: [0]}
  seeds: 1
"""


def test_a_killed_sweep_repeats_no_trial_and_no_mlflow_run(tmp_path, ensemblage_command):
    (tmp_path / "net.py").write_text(MODEL)
    (tmp_path / "sweep.yaml").write_text(CONFIG)
    command = [sys.executable, "-m", "ensemblage", "sweep", "sweep.yaml", "--out", "out"]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as first:
        deadline = time.monotonic() + 300
        while not (tmp_path / "waiting").exists():
            assert first.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        first.kill()
    finished = tmp_path / "out/trials/p000-s0"
    assert json.loads((finished / "run.json").read_text())["status"] == "finished"
    written = {file: file.stat().st_mtime_ns for file in finished.rglob("*")}

    resumed = ensemblage_command("sweep", "out", "--resume")

    assert resumed.returncode == 0, resumed.stderr
    assert written == {file: file.stat().st_mtime_ns for file in finished.rglob("*")}
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert list(trials.status) == ["finished", "finished", "failed"]
    assert "my own bug" in (tmp_path / "out/trials/p002-s0/traceback.txt").read_text()
    assert list((tmp_path / "out/best/model/code").rglob("net.py"))

    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("ensemblage").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = sorted((run for run in runs if run is not parent), key=lambda run: run.info.run_name)
    assert parent.info.status == "FINISHED"
    assert Counter(run.data.tags["mlflow.parentRunId"] for run in children) == {
        parent.info.run_id: 3
    }
    assert [run.info.status for run in children] == ["FINISHED", "FINISHED", "FAILED"]
    assert "my own bug" in children[2].data.tags["ensemblage.error"]
    assert children[1].data.params["ensemble.model_args.fate"] == "waits"
    curve = client.get_metric_history(children[1].info.run_id, "validation/ensemble")
    assert [point.step for point in curve] == [1, 2, 3]

    rebuilt = analyze(f"runs:/{parent.info.run_id}", tracking_uri=uri)
    assert rebuilt.verdict == json.loads((tmp_path / "out/sweep.json").read_text())["verdict"]
    assert list(rebuilt.trials_table().status) == list(trials.status)
