"""Gaussian `tabular` members in two folds, with a large category and their calibration."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemblage
from analysis.storage import read_predictions


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "f1a988a", tmp_path / "samples"))


def test_the_model_predicts_its_stored_values():
    rows = pd.read_csv("table.csv")[:20]
    found = ensemblage.predict("tabular", rows, coverage=0.8, uncertainty=True, abstain=0.1)
    stored = pd.read_csv("predictions.csv")
    pd.testing.assert_frame_equal(found[stored.columns], stored, atol=1e-4, check_dtype=False)


def test_the_interrupted_run_resumes_to_the_finished_one():
    ensemblage.train("run.yaml", out="interrupted_run", resume=True, quiet=True)
    found, stored = (
        read_predictions(f"{run}/predictions/test.parquet").outputs()
        for run in ("interrupted_run", "tabular")
    )
    np.testing.assert_allclose(found, stored, atol=1e-3, rtol=0)
