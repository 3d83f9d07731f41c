"""Runs with baselines, with folds, and in time order."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_rel
from sklearn.metrics import log_loss

from analysis import analyze
from analysis.origins import Origin
from analysis.storage import read_predictions, write_predictions
from orchestrator.cli.summary import print_analysis
from tests.analysis.synthetic import classifiers, regressors, run_folder, store


def with_baselines(folder, skill):
    """A run whose boosting gives the true class this probability."""
    run_folder(folder, counts=(200, 60, 400))
    labels = read_predictions(folder / "predictions/test.parquet").labels
    boosting = np.where(np.eye(3)[labels], skill, (1 - skill) / 2)
    logs = np.log([np.full((400, 3), 1 / 3), boosting])
    store(folder / "baselines.parquet", logs, labels, "log_probs", members=["constant", "boosting"])
    return folder


def test_each_baseline_gets_its_loss_and_a_paired_interval(tmp_path, capsys):
    result = analyze(with_baselines(tmp_path, 0.5))
    test = read_predictions(tmp_path / "predictions/test.parquet")
    probs = np.exp(test.outputs()).mean(axis=0)
    losses = -np.log(probs[np.arange(400), test.labels])
    constant, boosting = result.baselines.values()
    assert (constant["loss"], boosting["loss"]) == pytest.approx(np.log([3, 2]))
    assert boosting["metrics"]["accuracy"] == 1
    gap = log_loss(test.labels, probs) - np.log(2)
    assert boosting["difference"]["mean"] == pytest.approx(gap, abs=1e-6)
    interval = ttest_rel(losses, np.full(400, np.log(2))).confidence_interval()
    assert boosting["difference"]["interval"] == pytest.approx(list(interval), abs=1e-6)
    assert result.verdict["baselines"].startswith("The ensemble beats")
    print_analysis(result, brief=True)
    assert "gradient boosting" in capsys.readouterr().out
    assert "gradient boosting" in result.write_report(tmp_path / "r.html").read_text()
    assert analyze(tmp_path.as_uri()).baselines == result.baselines
    assert analyze(tmp_path, "validation").baselines == {}


def test_the_verdict_says_when_boosting_wins(tmp_path):
    sentence = analyze(with_baselines(tmp_path, 0.95)).verdict["baselines"]
    assert sentence.startswith("Gradient boosting beats the ensemble by more than noise")


def test_regression_baselines_are_shown_in_the_targets_units(tmp_path):
    values, truth = regressors(3, 100, 1, seed=2)
    run_folder(tmp_path, targets=1)
    store(tmp_path / "baselines.parquet", truth[None] + 3, truth, "values", members=["linear"])
    result = analyze(tmp_path)
    assert result.baselines["linear"]["loss"] == pytest.approx(9)
    own = np.sqrt(np.mean((values.mean(axis=0) - truth) ** 2))
    assert f"{own:.4f}" in result.verdict["baselines"] and "3.0000" in result.verdict["baselines"]


@pytest.mark.parametrize("fault", ["other rows", "damaged"])
def test_unusable_baselines_cost_a_warning_and_not_the_analysis(tmp_path, fault):
    file = run_folder(tmp_path) / "baselines.parquet"
    store(file, *classifiers(1, 100, seed=9), members=["linear"])
    if fault == "damaged":
        file.write_bytes(file.read_bytes()[:200])
    result = analyze(tmp_path)
    assert result.baselines == {} and "baselines" not in result.verdict
    assert "baselines.parquet" in result.warnings[0]["message"]


def test_rows_in_time_order_are_not_certified(tmp_path):
    result = analyze(run_folder(tmp_path, ordered=True))
    assert result.certificates == {} and "time order" in result.verdict["risk"]


def test_out_of_fold_predictions_count_as_those_of_one_fold(tmp_path):
    run_folder(tmp_path, size=6)
    probs, labels = classifiers(2, 200)
    probs[1] = probs[1, ::-1]  # The second member of each fold is useless.
    path = tmp_path / "predictions/validation.parquet"
    store(path, np.tile(probs, (3, 1, 1)), labels, split="validation")
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "folds": 3}))
    result = analyze(tmp_path)
    assert result.decisions["subset"]["members"] == [0, 2, 4]
    assert result.decisions["weights"] == pytest.approx(result.decisions["weights"][:2] * 3)
    assert "out-of-fold" in result.verdict["members"]
    assert result.train["pac_bayes_expression"] is None
    result.write_report(tmp_path / "r.html")

    out_of_fold = analyze(tmp_path, "validation")
    assert out_of_fold.size == 2
    assert "identical_members" not in {each["code"] for each in out_of_fold.warnings}
    assert out_of_fold.predictor("subset").weights == pytest.approx([1 / 3, 0] * 3)


@pytest.mark.parametrize(
    ("sampled", "begins"),
    [("boosting", "The ensemble has"), ("constant", "The ensemble beats gradient boosting")],
)
def test_no_win_is_claimed_over_a_baseline_that_had_a_sample(tmp_path, sampled, begins):
    file = with_baselines(tmp_path, 0.5) / "baselines.parquet"
    stored = read_predictions(file)
    origins = [Origin.trained_on(n, 50 if n == sampled else 200, 200) for n in stored.members]
    write_predictions(file, replace(stored, origins=origins))
    result = analyze(tmp_path)
    sentence = result.verdict["baselines"]
    assert sentence.startswith(begins) and "best baseline" not in sentence
    assert "had only 50 of the 200 training rows" in sentence
    assert result.baselines[sampled]["origin"]["rows"] == 50
