"""The analysis of a run with weights has weighted figures, and says what the others count."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, log_loss

import ensemblage


def test_weighted_figures_equal_scikit_learns_in_train_and_evaluate(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 2))
    frame = pd.DataFrame({"a": x[:, 0], "y": (x.sum(1) > 0).astype(int), "w": np.arange(400) % 3})
    config = {"data": {"target": "y", "weight": "w"}, "objective.class_weights": {1: 3.0}}
    config |= {"ensemble": {"size": 2, "model": "mlp"}, "train.epochs": 2, "tracking.uri": "none"}
    run = ensemblage.train(config, data=frame, out=tmp_path / "run", quiet=True)
    test = frame.iloc[pd.read_parquet(tmp_path / "run/predictions/test.parquet").row]
    predicted, weights = ensemblage.predict(run, test), test.w * np.where(test.y, 3, 1)
    accuracy = accuracy_score(test.y, predicted.prediction, sample_weight=weights)
    loss = log_loss(test.y, predicted.probability_1, sample_weight=weights)

    for analysis in (run.analysis, ensemblage.evaluate(run, test)):
        found = analysis.example_weighted
        assert found["metrics"]["accuracy"] == pytest.approx(accuracy)
        assert found["losses"]["cross_entropy"]["ensemble"] == pytest.approx(loss, rel=1e-5)
        assert "count every example once" in analysis.verdict["weights"]
    assert run.analysis.example_weighted["baselines"].keys() == run.analysis.baselines.keys()
    without = ensemblage.evaluate(run, test.drop(columns="w"))
    assert without.example_weighted["by"] == ["objective.class_weights"]
    assert "lack the column 'w'" in str(without.warnings)
