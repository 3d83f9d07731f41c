"""Runs on a table with dates, truth values, percentages, categories, copies and rare classes.

`table` has saved costs and a positive class, `folds` a saved range, and `ordered` has data.time.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemblage
from analysis.storage import read_predictions

RUNS = ["table", "folds", "ordered"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # new.csv has unseen categories.


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "12750eb", tmp_path / "samples"))
    monkeypatch.setattr(sys, "path", list(sys.path))


def assert_same(found, expected):
    if "set" in found:
        found = found.assign(set=[str(list(each)) for each in found["set"]])
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, check_dtype=False)


def by_predictor(run):
    stored = pd.read_csv(f"expected/{run}.csv").drop(columns="row").groupby("predictor")
    return {name: rows.drop(columns="predictor").reset_index(drop=True) for name, rows in stored}


@pytest.mark.parametrize("run", RUNS)
def test_every_predictor_gives_its_stored_values(run):
    ensemble = ensemblage.load(run)
    for predictor, expected in by_predictor(run).items():
        assert_same(ensemble.predict("new.csv", predictor), expected)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("read", [str, pd.read_csv])
def test_intervals_sets_and_novelty_are_the_stored_ones(run, read):
    found = ensemblage.predict(run, read("new.csv"), coverage=0.8, uncertainty=True, abstain=0.1)
    assert_same(found, pd.read_csv(f"expected/{run}_calibrated.csv"))


@pytest.mark.parametrize("run", RUNS)
def test_a_run_is_analysed_with_its_stored_figures(run):
    then, now = json.loads(Path(run, "analysis.json").read_text()), ensemblage.analyze(run)
    assert set(then) <= set(now.to_dict())
    assert set(then["baselines"]) == set(now.baselines)
    for loss, figures in then["losses"].items():
        assert now.losses[loss]["ensemble"] == pytest.approx(figures["ensemble"])


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_run_still_knows_its_data(run, capsys):
    ensemblage.train(run, resume=True)
    assert "already trained" in capsys.readouterr().err


@pytest.mark.parametrize("run", RUNS)
def test_a_run_is_evaluated_and_started_from(run):
    assert ensemblage.evaluate(run, "table.csv").examples == 200
    settings = {"train.epochs": 1, "train.baselines": False, "tracking.uri": "none"}
    assert ensemblage.train(settings, start_from=run, out="next", quiet=True).analysis.size >= 2


def test_the_mlflow_model_predicts_its_stored_values():
    from mlflow.pyfunc import load_model

    served, inputs = load_model("mlflow_model"), pd.read_csv("new.csv")
    for predictor in ("uniform", "threshold"):
        expected = by_predictor("table")[predictor]
        assert_same(served.predict(inputs, params={"predictor": predictor}), expected)
        assert_same(ensemblage.predict("mlflow_model", inputs, predictor), expected)


@pytest.mark.parametrize("config", ["run.yaml", "interrupted_run"])
def test_a_run_cut_within_an_epoch_resumes_with_the_same_rows_and_batches(config, capsys):
    ensemblage.train(config, out="interrupted_run", resume=True)
    assert "Continuing from step 7." in capsys.readouterr().err
    for split in ("train", "validation", "test"):
        found = read_predictions(f"interrupted_run/predictions/{split}.parquet")
        stored = read_predictions(f"resumed/{split}.parquet")
        np.testing.assert_array_equal(found.rows, stored.rows)
        np.testing.assert_allclose(found.outputs(), stored.outputs(), atol=1e-3, rtol=0)
