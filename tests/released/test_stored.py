"""What released versions stored still opens. Add a folder of samples; never rewrite one.

Each folder is named after the commit that wrote it. Only its paths were made relative.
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


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "5b2c1d0", tmp_path / "samples"))
    monkeypatch.setattr(sys, "path", list(sys.path))


def outputs(file):
    return read_predictions(file).outputs()


@pytest.mark.parametrize(("run", "inputs"), [("own_code", "table.csv"), ("images", "pictures")])
def test_a_run_predicts_its_stored_values(samples, run, inputs):
    stored = f"{run}/predictions/test.parquet"
    found = ensemblage.load(run).outputs(inputs)[:, pd.read_parquet(stored)["row"]]
    np.testing.assert_allclose(found, outputs(stored), atol=1e-5, rtol=0)


@pytest.mark.parametrize("run", ["own_code", "images"])
def test_a_run_is_analysed_as_it_was(samples, run):
    then, now = json.loads(Path(run, "analysis.json").read_text()), ensemblage.analyze(run)
    assert set(then) <= set(now.to_dict())
    for key, bounds in then["certificates"].items():
        assert now.certificates[key] == pytest.approx(bounds, rel=1e-3)
    for key, value in then["metrics"]["ensemble"].items():
        assert now.metrics["ensemble"][key] == pytest.approx(value)


def test_a_finished_image_run_still_knows_its_data(samples):
    assert ensemblage.train("images", resume=True, quiet=True).analysis.size == 2


@pytest.mark.parametrize("predictor", ["uniform", "calibrated"])
def test_an_mlflow_model_predicts_its_stored_values(samples, predictor):
    from mlflow.pyfunc import load_model

    table = pd.read_csv("table.csv").drop(columns="kind")
    stored = pd.read_csv("mlflow_model_predictions.csv", index_col=["predictor", "row"])
    expected = stored.loc[predictor].reset_index(drop=True)
    served = load_model("mlflow_model").predict(table, params={"predictor": predictor})
    for found in (served, ensemblage.predict("mlflow_model", table, predictor)):
        pd.testing.assert_frame_equal(found, expected, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("config", ["run.yaml", "interrupted_run"])
def test_an_interrupted_run_that_names_no_model_resumes(samples, config, capsys):
    ensemblage.train(config, out="interrupted_run", resume=True)
    assert "Continuing from step 2." in capsys.readouterr().err
    found = outputs("interrupted_run/predictions/test.parquet")
    np.testing.assert_allclose(found, outputs("resumed/run.parquet"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("config", ["sweep.yaml", "interrupted_sweep"])
def test_an_interrupted_sweep_that_names_no_model_resumes(samples, ray_cluster, config):
    ensemblage.sweep(config, out="interrupted_sweep", resume=True, quiet=True)
    for trial in ("p000-s0", "p001-s0", "p002-s0"):
        found = outputs(f"interrupted_sweep/trials/{trial}/predictions/test.parquet")
        np.testing.assert_allclose(found, outputs(f"resumed/{trial}.parquet"), atol=1e-4, rtol=0)
