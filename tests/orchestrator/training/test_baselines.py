"""The baselines train on every row, or say that they did not."""

import numpy as np
import pytest

import ensemblage
from orchestrator.training import baselines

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
