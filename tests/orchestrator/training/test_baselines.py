"""The baselines train on every row, or say that they did not."""

import numpy as np
import pandas as pd
import pytest

import ensemblage
from analysis.storage import read_predictions
from orchestrator.config.files import load_config
from orchestrator.training import baselines
from orchestrator.training.defaults import load_for

pytestmark = pytest.mark.slow
SHORT = {"tracking.uri": "none", "ensemble.size": 1, "train.epochs": 1}


def wide_table():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 30))
    return inputs, inputs[:, :3].argmax(axis=1)


@pytest.mark.parametrize("folds", [None, 2])
def test_they_have_all_rows(tmp_path, folds):
    given = SHORT | {"ensemble.folds": folds}
    run = ensemblage.train(given, data=wide_table(), out=tmp_path / "run", quiet=True)
    found = run.analysis.baselines
    assert found["boosting"]["origin"] == {"kind": "lightgbm"}
    assert found["linear"]["origin"] == {"kind": "linear"}
    assert min(found[name]["metrics"]["accuracy"] for name in ("linear", "boosting")) > 0.8


def test_beyond_their_budget_the_report_counts_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_BOOSTING_WORK", 150 * 18 * 3)
    run = ensemblage.train(SHORT, data=wide_table(), out=tmp_path / "run", quiet=True)
    sentence = "gradient boosting had only 150 of the 420 training rows"
    assert sentence in run.analysis.verdict["baselines"]
    assert sentence in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_boosting_learns_from_many_rare_categories(tmp_path, task):
    rng = np.random.default_rng(0)
    shops, kinds = rng.integers(300, size=2400), rng.integers(3, size=300)
    frame = pd.DataFrame({"shop": [f"s{n}" for n in shops], "a": rng.normal(size=2400)})
    frame["y"] = np.array(["ash", "elm", "oak"])[kinds[shops]]
    given = {"source": "<memory>", "target": "y", "task": task}
    given |= {"tag_separator": ";"} if task == "multilabel" else {}
    baselines.write_baselines(load_for(load_config({"data": given}), frame), tmp_path)
    stored = read_predictions(tmp_path / "baselines.parquet")
    truth = stored.labels.argmax(axis=1) if task == "multilabel" else stored.labels
    assert np.mean(stored.outputs()[-1].argmax(axis=1) == truth) > 0.95
