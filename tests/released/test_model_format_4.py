"""A multi-label model of a column of tags, with its thresholds and calibration."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import ensemblage


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    stored = Path(__file__).parent / "model_format_4"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "samples"))


def test_the_model_predicts_its_stored_labels_and_sets():
    found = ensemblage.predict("run", pd.read_csv("table.csv")[:20], "threshold", coverage=0.8)
    found["set"] = found["set"].map(";".join)
    stored = pd.read_csv("predictions.csv", keep_default_na=False)
    pd.testing.assert_frame_equal(found[stored.columns], stored, atol=1e-4, check_dtype=False)


def test_its_predictions_give_the_stored_figures():
    stored = json.loads(Path("run/analysis.json").read_text())["metrics"]["ensemble"]
    found = ensemblage.analyze("run").to_dict()["metrics"]["ensemble"]
    assert {name: found[name] for name in stored} == pytest.approx(stored)
