"""Saved options, logged models and saved files change only when asked to, and then whole."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemblage
from analysis.api import analyze_run
from analysis.ensemble_analysis import EnsembleAnalysis

RELEASED = Path(__file__).parents[1] / "released" / "12750eb"
QUICK = {"train.epochs": 1, "train.baselines": False, "tracking.uri": "none"}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """`table` was saved with the costs 1 and 4 of missing "good", and `folds` with a range."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "runs"))


def goal(analysis):
    return [analysis.threshold[key] for key in ("positive", "metric", "costs")]


def test_costs_and_the_positive_class_stand_until_others_are_given():
    used = ensemblage.load("table").run_analysis.predictor("threshold")
    found = ensemblage.evaluate("table", "table.csv")
    assert (goal(found), found.predictor("threshold")) == (["good", "cost", [1, 4]], used)

    analyze_run("table", report=False, tolerance=0.5)
    later = ensemblage.train(QUICK, start_from="table", out="later", quiet=True).analysis
    assert goal(later) == goal(found)
    assert later.decisions["subset"]["tolerance"] == 0.5
    assert goal(ensemblage.analyze("later", metric="f1")) == ["good", "f1", None]


def test_a_range_stands_until_a_target_leaves_it():
    table = pd.read_csv("table.csv")
    assert ensemblage.evaluate("folds", table).predictor("uniform_clipped").clip == (0, 120)
    beyond = ensemblage.evaluate("folds", table.assign(**{"yield": table["yield"] + 100}))
    assert not beyond.certificates
    assert "saved target_range cannot be kept" in json.dumps(beyond.warnings)


def saved_files():
    return {name: Path("table", name).read_text() for name in ("analysis.json", "report.html")}


def test_a_save_that_fills_the_disk_changes_nothing(monkeypatch):
    def full(self, path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("table/report.html").write_text("old")
    before, names = saved_files(), sorted(os.listdir("table"))
    monkeypatch.setattr(EnsembleAnalysis, "write_report", full)
    with pytest.raises(ValueError, match="Cannot write to table: No space left"):
        analyze_run("table", costs=(9, 1))
    assert (saved_files(), sorted(os.listdir("table"))) == (before, names)


def test_a_save_that_dies_between_its_files_is_completed_by_the_next_command(monkeypatch):
    Path("table/report.html").write_text("old")
    monkeypatch.setattr(EnsembleAnalysis, "write_report", lambda _, path: path.write_text("new"))
    replace = Path.replace

    def dies_at_the_report(self, target):
        return os._exit(9) if Path(target) == Path("table/report.html") else replace(self, target)

    child = os.fork()
    if not child:
        try:
            Path.replace = dies_at_the_report
            analyze_run("table", costs=(9, 1))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert ensemblage.analyze("table").threshold["costs"] == [9, 1]
    assert saved_files()["report.html"] == "new"


@pytest.mark.slow
def test_a_new_calibration_is_logged_as_a_new_model(tmp_path, request):
    import mlflow

    from orchestrator.tracking.run_log import RunLog
    from orchestrator.tracking.store import open_store
    from orchestrator.tracking.target import TrackingTarget

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    # Opening a store sets MLFLOW_TRACKING_URI, which later tests would inherit.
    request.addfinalizer(lambda: mlflow.set_tracking_uri(None))
    log = RunLog(*open_store(TrackingTarget(uri, "trees"), verbose=True), Path("table"))

    def upload():
        log.sync(again=True)
        log.upload_artifacts()
        return sorted(file.parent.name for file in tmp_path.glob("mlartifacts/**/MLmodel"))

    def threshold(name):
        ensemble = ensemblage.load(f"runs:/{log.run_id}/{name}", tracking_uri=uri)
        return ensemble.run_analysis.predictor("threshold").threshold

    first = analyze_run("table", report=False).predictor("threshold").threshold
    assert upload() == upload() == ["model"]
    second = analyze_run("table", report=False, costs=(9, 1)).predictor("threshold").threshold
    assert upload() == ["model", "model-2"]
    assert not np.isclose(first, second)
    assert [threshold(name) for name in ("model", "model-2", "")] == [first, second, second]

    old = ensemblage.evaluate(f"runs:/{log.run_id}/model", "table.csv", tracking_uri=uri)
    assert old.threshold["costs"] == [1, 4]
    ensemblage.analyze(f"runs:/{log.run_id}", costs=(1, 4), tracking_uri=uri)
    assert [threshold(name) for name in ("model-2", "model-3")] == [second, first]
