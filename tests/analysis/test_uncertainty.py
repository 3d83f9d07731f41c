"""Intervals, sets, novelty, abstention and the threshold, against populations with known truth."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_expit, log_softmax
from scipy.stats import binom, spearmanr
from sklearn import metrics

from analysis import analyze
from analysis.io.errors import InputError
from analysis.predictor import stored_analysis
from analysis.uncertainty.calibration import Calibration
from analysis.uncertainty.ranks import RankedScores
from tests.analysis.synthetic import classifiers, gaussians, regressors, run_folder, store

TRIALS, DELTA, TEST_ROWS = 60, 0.3, 99


def binary(examples, seed, trained_on=False):
    """Two members' log-probabilities. On their training rows they are too right and too alike."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(-0.5, 1.5, examples)
    labels = (rng.logistic(signal) > 0).astype(int)
    own = rng.normal(size=(2, examples)) * (0.3 if trained_on else 0.6)
    logits = signal + own + trained_on * 1.5 * (2 * labels - 1)
    return {"log_probs": log_expit(np.stack([-logits, logits], axis=2)), "labels": labels}


def values(examples, seed, trained_on=False):
    """Three members' values. The noise grows with the target, which lies in [-10, 30]."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, 10, examples)
    labels = centres + (0.1 + centres / 2) * rng.uniform(-1, 1, examples)
    shared = (centres + labels) / 2 if trained_on else centres
    outputs = shared + rng.normal(size=(3, examples)) * (0.05 if trained_on else 0.1)
    return {"values": outputs, "labels": labels}


def broken_promises(draw, trained_on):
    """The promises whose true rates, over many test sets, are beyond what chance explains."""
    population = draw(10_000, 0)
    outputs, labels = population.values()
    options = {"delta": DELTA} | ({"target_range": (-10, 30)} if draw is values else {})
    misses, failures = {"coverage": [], "false alarms": []}, {}
    for trial in range(TRIALS // 3 if trained_on else TRIALS):
        test, validation = draw(TEST_ROWS, (1, trial), trained_on), draw(60, (2, trial))
        result = analyze(test, validation=validation, **options)
        found = result.assess(outputs, coverage=0.9, uncertainty=True, abstain=0.1)
        misses["false alarms"].append(np.mean(found["novelty_p"] <= 0.1))
        if draw is values:
            covered = (found["lower"][:, 0] <= labels) & (labels <= found["upper"][:, 0])
            losses = (outputs.mean(axis=0) - labels) ** 2
        else:
            covered = found["set"][np.arange(len(labels)), labels]
            losses = result.predictor().combine(outputs).prediction != labels
            chosen = result.predictor("threshold").combine(outputs).prediction
            for name, true in (("precision", labels[chosen == 1]), ("recall", chosen[labels == 1])):
                failed = true.mean() < result.threshold[name]["at_least"]
                failures.setdefault(name, []).append(failed)
        misses["coverage"].append(1 - covered.mean())
        failed = losses[~found["abstained"]].mean() > result.uncertainty["abstention"]["bound"]
        failures.setdefault("abstention", []).append(failed)
    # With 99 test rows, a miss rate is Beta(10, 90): 0.1 on average, give or take 0.03.
    broken = {k for k, x in misses.items() if abs(np.mean(x) - 0.1) > 3.5 * 0.03 / len(x) ** 0.5}
    return broken | {k for k, x in failures.items() if sum(x) > binom.ppf(0.999, len(x), DELTA)}


@pytest.mark.parametrize("draw", [binary, values])
@pytest.mark.slow
def test_every_promise_holds_at_its_rate(draw):
    assert broken_promises(draw, trained_on=False) == set()


@pytest.mark.slow
def test_the_same_check_catches_calibrating_on_training_rows():
    conformal = {"coverage", "false alarms"}
    assert broken_promises(values, trained_on=True) == conformal
    certified = {"abstention", "precision", "recall"}
    assert broken_promises(binary, trained_on=True) == conformal | certified


@pytest.mark.parametrize("examples", [1, 9, 19, 400, 50_000])
def test_quantiles_and_p_values_are_exact_or_a_little_safer(examples):
    rng = np.random.default_rng(0)
    scores = np.sort(rng.permutation(examples) + 1.0)
    ranked = RankedScores.of(rng.permutation(scores))
    assert len(ranked.values) < 900
    for percent in (50, 90, 95, 99):
        rank = -(-(examples + 1) * percent // 100)
        exact = scores[rank - 1] if rank <= examples else math.inf
        slack = (examples > 400) * 0.01 * (examples - rank)
        assert exact <= ranked.quantile(percent / 100) <= (exact + slack) * 1.0002
    new = np.append(scores[:: 1 + examples // 500], [0, 2 * examples])
    exact = (1 + (scores >= new[:, None]).sum(axis=1)) / (examples + 1)
    most = exact if examples <= 400 else 1.011 * exact + 2e-4
    assert np.all((exact <= ranked.p_values(new)) & (ranked.p_values(new) <= most))


def widths(result, outputs):
    found = result.assess(outputs, coverage=0.9)
    return (found["upper"] - found["lower"])[:, 0]


def test_widths_adapt_only_where_that_helps():
    result = analyze(values(2000, 1), validation=values(2000, 2))
    outputs, labels = values(20_000, 3).values()
    found = result.assess(outputs, coverage=0.9, uncertainty=True)
    covered = (found["lower"][:, 0] <= labels) & (labels <= found["upper"][:, 0])
    for quarter in np.array_split(outputs.mean(axis=0).argsort(), 4):
        assert 0.87 < covered[quarter].mean() < 0.93
    errors = outputs.mean(axis=0) - labels
    assert np.mean((errors / found["std"][:, 0]) ** 2) == pytest.approx(1, abs=0.15)

    rng = np.random.default_rng(0)
    outputs = rng.uniform(0, 10, 3000) + rng.normal(0, 0.01, (4, 3000))
    steady = analyze(outputs, labels=rng.normal(outputs.mean(axis=0)))
    assert np.quantile(widths(steady, outputs), [0, 0.99]) == pytest.approx(2 * 1.645, rel=0.05)
    assert steady.calibration["scorer"]["scales"][0]["knots"] == []


def test_gaussian_members_give_their_own_std_and_each_target_its_coverage():
    outputs, truth = gaussians(examples=6000, targets=2)
    result = analyze(outputs[:, :2000], labels=truth[:2000], kind="gaussian")
    found = result.assess(outputs[:, 2000:], coverage=0.9, uncertainty=True)
    covered = (found["lower"] <= truth[2000:]) & (truth[2000:] <= found["upper"])
    assert covered.mean(axis=0) == pytest.approx([0.9, 0.9], abs=0.025)
    means, stds = np.split(outputs[:, 2000:], 2, axis=2)
    np.testing.assert_allclose(found["std"] ** 2, (stds**2).mean(axis=0) + means.var(axis=0))


def test_novelty_follows_the_mutual_information_and_notices_extreme_outputs():
    probs, labels = classifiers(examples=1000)
    result, new = analyze(probs, labels=labels), np.log(classifiers(seed=1)[0])
    found = result.assess(new, uncertainty=True)
    assert spearmanr(found["epistemic"], found["novelty_p"]).statistic < -0.999
    saturated = log_softmax(np.tile([500.0, 0, 0], (4, 1, 1)), axis=2)
    found = result.assess(saturated, uncertainty=True, abstain=0.01)
    assert found["entropy"] < 1e-9 and found["novelty_p"] == 1 / 801 and found["abstained"]
    with pytest.raises(InputError, match="log-probabilities"):
        result.assess(probs, uncertainty=True)


def test_votes_and_exact_zeros_are_calibrated_too():
    probs, labels = classifiers(size=9, examples=3000, skill=1.5)
    names, votes = np.array(["ant", "bee", "cat"]), probs.argmax(axis=2)
    with np.errstate(divide="ignore"):
        cases = {"votes": names[votes], "log_probs": np.log(np.eye(3)[votes])}
    for kind, outputs in cases.items():
        known = {kind: outputs[:, :1000], "labels": names[labels[:1000]], "classes": names}
        result = analyze(known)
        found = result.assess(outputs[:, 1000:], coverage=0.9, uncertainty=True, abstain=0.2)
        assert found["set"][np.arange(2000), labels[1000:]].mean() > 0.88
        assert (found["novelty_p"] <= 0.1).mean() < 0.12 and found["abstained"].mean() < 0.25
        json.loads(result.to_json())


def test_what_cannot_be_promised_is_refused_or_said(tmp_path):
    outputs, truth = regressors(examples=8)
    few = analyze(outputs, labels=truth)
    assert few.verdict["coverage"].startswith("No 90% intervals")
    with pytest.raises(InputError, match=r"at least 9 test examples .* at most 0\.888"):
        few.assess(outputs, coverage=0.9)
    with pytest.raises(InputError, match="validation split"):
        few.assess(outputs, abstain=0.1)
    folder = run_folder(tmp_path, size=4, targets=1, ordered=True)
    for split in ("train", "validation"):
        with pytest.raises(InputError, match="test split"):
            analyze(folder, split).assess(outputs, coverage=0.9)
    ordered = analyze(folder, target_range=(0, 10))
    assert "not guaranteed" in ordered.verdict["coverage"]
    assert ordered.uncertainty["abstention"]["bound"] is None
    with pytest.warns(UserWarning, match="time order"):
        ordered.assess(outputs, coverage=0.9)


def test_copies_of_training_rows_do_not_narrow_the_intervals(tmp_path):
    outputs, truth = regressors(examples=1000)
    honest = widths(analyze(outputs, labels=truth), outputs).mean()
    ids = np.where(np.arange(1000) < 600, -1, np.arange(1000))
    outputs[:, :600] += truth[:600] - outputs[:, :600].mean(axis=0)
    result = analyze(store(tmp_path / "t.parquet", outputs, truth, "values", input_ids=ids))
    assert widths(result, outputs).mean() > 0.9 * honest


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("goal", ["f1", "balanced_accuracy", "accuracy", (1, 4)])
def test_the_threshold_is_the_best_on_validation(goal, positive):
    validation = binary(60, 0)
    option = {"metric": goal} if isinstance(goal, str) else {"costs": goal}
    result = analyze(binary(50, 1), validation=validation, positive=positive, **option)
    truth = validation["labels"] == positive
    probs = np.exp(validation["log_probs"]).mean(axis=0)[:, positive]

    def score(chosen):
        if isinstance(goal, str):
            return getattr(metrics, f"{goal}_score")(truth, chosen)
        return -np.sum(goal[0] * (chosen & ~truth) + goal[1] * (truth & ~chosen))

    chosen = result.predictor("threshold").combine(validation["log_probs"]).prediction == positive
    np.testing.assert_array_equal(chosen, probs >= result.threshold["value"])
    assert score(chosen) == pytest.approx(max(score(probs >= cut) for cut in [*probs, 2]))


@pytest.mark.parametrize("classes", [2, 4])
def test_class_metrics_match_scikit_learn(classes):
    probs, labels = classifiers(1, 400, classes, skill=1)
    probs = np.round(probs, 1) + 0.01  # Ties must count half.
    probs /= probs.sum(axis=2, keepdims=True)
    found, probs = analyze(probs, labels=labels).metrics, probs[0]
    predicted, truth = probs.argmax(axis=1), np.eye(classes)[labels]
    ranked = (truth[:, 1], probs[:, 1]) if classes == 2 else (truth, probs)
    own = found["ensemble"]
    assert own["roc_auc"] == pytest.approx(metrics.roc_auc_score(*ranked), abs=1e-3)
    assert own["average_precision"] == pytest.approx(
        metrics.average_precision_score(*ranked), abs=1e-3
    )
    assert own["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    assert found["confusion"] == metrics.confusion_matrix(labels, predicted).tolist()
    by_class = [found["classes"][key] for key in ("precision", "recall", "f1", "examples")]
    np.testing.assert_allclose(by_class, metrics.precision_recall_fscore_support(labels, predicted))


def test_r2_matches_scikit_learn():
    outputs, truth = regressors(targets=2)
    expected = metrics.r2_score(truth, outputs.mean(axis=0))
    assert analyze(outputs, labels=truth).metrics["ensemble"]["r2"] == pytest.approx(expected)


def test_a_stored_calibration_of_format_1_gives_the_same_intervals():
    with stored_analysis(Path(__file__).parent / "samples/calibration_1") as stored:
        calibration = Calibration.from_json(stored["calibration"])
    outputs = np.array([[1.0, 9.0, 5.0], [1.1, 9.1, 5.1], [0.9, 8.9, 4.9]])[:, :, None]
    found = calibration.assess(outputs, np.array([0, 0, 3.0]), 0.9, True, 0.1)
    assert (found["upper"] - found["lower"])[:, 0] == pytest.approx(
        [0.94227, 9.01162, 4.35584], rel=1e-4
    )
    assert found["novelty_p"][2] == 1 / 21 and found["abstained"][[0, 2]].tolist() == [False, True]
