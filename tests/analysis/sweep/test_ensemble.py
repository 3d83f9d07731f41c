import json

import numpy as np
import pytest
from scipy import stats

from analysis import analyze
from analysis.storage import read_predictions


def points(*errors):
    return [{"objective.diversity": n / 10, "errors": each} for n, each in enumerate(errors)]


def losses(folder, trials, split):
    parts = [read_predictions(folder / f"trials/{t}/predictions/{split}.parquet") for t in trials]
    mean, labels = np.concatenate([each.outputs() for each in parts]).mean(0), parts[0].labels
    if labels.ndim == 2:
        return ((mean - labels) ** 2).mean(axis=1)
    return -np.log(mean[np.arange(len(labels)), labels])


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_each_step_adds_the_trial_that_helps_most_on_validation(stored_sweep, task):
    folder = stored_sweep(points((1, 1), (1.02, 1), (3, 0.1)), task=task)
    result = analyze(folder)
    chosen, trials = result.ensemble["trials"], list(result.trials_table().trial)

    expected = [result.best_trial]
    while True:
        options = [expected] + [[*expected, name] for name in trials if name not in expected]
        best = min(options, key=lambda option: losses(folder, option, "validation").mean())
        if best == expected:
            break
        expected = best
    assert chosen == expected
    assert len(chosen) > 1 and not any(name.startswith("p002") for name in chosen)

    pair = losses(folder, chosen, "test"), losses(folder, chosen[:1], "test")
    interval = stats.ttest_rel(*pair).confidence_interval()
    assert result.ensemble["against_winner"]["loss"]["interval"] == pytest.approx(list(interval))
    assert result.ensemble["figures"]["test_loss"] == pytest.approx(pair[0].mean())
    assert result.verdict["ensemble"].startswith("Yes." if interval.high < 0 else "Not measurably.")


def test_test_can_contradict_validation(stored_sweep):
    result = analyze(stored_sweep(points((1, 1), (-1.1, 5)), seeds=1))
    assert result.verdict["ensemble"].startswith("No. The ensemble of 2 trials (6 members)")


def test_trials_with_other_preprocessing_stay_out(stored_sweep):
    folder = stored_sweep(points((1, 1), (-1.1, -1)), seeds=1)
    record = json.loads((folder / "run.json").read_text())
    record["sweep"]["other_preprocessing"] = ["p001-s0"]
    (folder / "run.json").write_text(json.dumps(record))
    result = analyze(folder)
    assert result.ensemble["trials"] == ["p000-s0"]
    assert "leaves out 1 trial with other preprocessing" in result.verdict["ensemble"]


def test_without_a_test_split_it_claims_no_gain(stored_sweep):
    result = analyze(stored_sweep(points((1,), (-1.1,)), seeds=1, splits=["validation"]))
    assert result.verdict["ensemble"].startswith("Unknown")
