import numpy as np
import pytest
from scipy.stats import entropy, ttest_rel

from analysis import analyze, predictions
from analysis.intervals import paired
from analysis.reliability import calibration_error
from tests.analysis.synthetic import classifiers, regressors


def test_classification_metrics_match_their_definitions():
    probs, labels = classifiers()
    metrics, votes = analyze(probs, labels=labels).metrics, probs.argmax(axis=2)
    for found, p in ((metrics["ensemble"], probs.mean(axis=0)), (metrics["members"][2], probs[2])):
        correct = p.argmax(axis=1) == labels
        assert found["accuracy"] == correct.mean()
        assert found["nll"] == pytest.approx(-np.log(p[np.arange(300), labels]).mean())
        assert found["brier"] == pytest.approx(((p - np.eye(3)[labels]) ** 2).sum(axis=1).mean())
        assert found["ece"] == pytest.approx(calibration_error(p.max(axis=1), correct))
    apart = (votes[:, None] != votes[None]).mean() * 4 / 3
    assert metrics["ensemble"]["disagreement"] == pytest.approx(apart)
    assert metrics["uncertainty"]["total"] == pytest.approx(entropy(probs.mean(0), axis=1).mean())
    assert metrics["uncertainty"]["aleatoric"] == pytest.approx(entropy(probs, axis=2).mean())


def test_regression_metrics_match_their_definitions():
    values, truth = regressors(targets=2)
    metrics, squares = analyze(values, labels=truth).metrics, (values.mean(axis=0) - truth) ** 2
    assert metrics["ensemble"]["rmse"] == pytest.approx(squares.mean() ** 0.5)
    assert metrics["ensemble"]["rmse_per_target"] == pytest.approx(squares.mean(axis=0) ** 0.5)
    assert metrics["members"][1]["mae"] == pytest.approx(np.abs(values[1] - truth).mean())
    assert metrics["uncertainty"]["epistemic"] == pytest.approx(values.var(axis=0).mean())
    groups = metrics["error_by_spread"]
    assert groups["spread"] == sorted(groups["spread"])
    assert np.mean(np.square(groups["rmse"])) == pytest.approx(squares.mean())


def test_calibration_error_by_hand():
    confidence, correct = np.array([0.9, 0.9, 0.5, 1.0]), np.array([True, False, True, True])
    assert calibration_error(confidence, correct) == pytest.approx((2 * 0.4 + 0.5) / 4)


def test_the_paired_interval_is_students():
    first, second = np.random.default_rng(0).random((2, 20))
    expected = ttest_rel(first, second).confidence_interval()
    assert paired(first, second).interval == pytest.approx(list(expected))


def test_results_do_not_depend_on_the_chunk_size(monkeypatch):
    probs, labels = classifiers()
    whole = analyze(probs, labels=labels).to_dict()
    monkeypatch.setattr(predictions, "CHUNK_VALUES", 200)
    assert analyze(probs, labels=labels).to_dict() == whole
