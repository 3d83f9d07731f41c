"""Certificates where test rows repeat other rows, or where a constant would do better."""

import json

import numpy as np
import pytest

from analysis import analyze
from analysis.bounds.direct import betting_bound, clopper_pearson
from analysis.io.errors import InputError
from analysis.report.summary import every_table
from analysis.storage import read_predictions
from tests.analysis.synthetic import classifiers, regressors, store

PROBS, LABELS = classifiers(examples=600, skill=1.5)
WRONG = PROBS.mean(axis=0).argmax(axis=1) != LABELS


def marked(folder, seen, rows=range(200)):
    """The analysis of these rows, of which those below `seen` repeat training rows."""
    rows = np.array(rows)
    ids = np.where(rows < seen, -1, rows)
    return analyze(store(folder / "test.parquet", PROBS[:, rows], LABELS[rows], input_ids=ids))


def unmarked(folder, test, counted=0, probs=PROBS):
    """A run without input ids. Rows 0 to 299 are train, and 300 to 399 validation."""
    rng = np.random.default_rng(0)
    for split, rows in (("train", range(300)), ("validation", range(300, 400)), ("test", test)):
        logs = np.log(probs[:, rows])
        logs += 2e-7 * rng.normal(size=logs.shape)  # As between batches.
        path = folder / "predictions" / f"{split}.parquet"
        store(path, logs.astype(np.float32), LABELS[rows], "log_probs", split=split)
    warning = f"{counted} of {len(test)} test examples have the same inputs as a training example."
    record = {"format": 1, "fingerprint": "", "warnings": [warning] if counted else []}
    (folder / "run.json").write_text(json.dumps(record))
    return folder


def test_over_five_percent_of_repeats_change_the_lead_and_no_other_certificate(tmp_path):
    few, many = marked(tmp_path, 10), marked(tmp_path, 11)
    assert few.lead_certificate["name"] == "test_set_average"
    assert "repeat" not in repr(few)
    bound = clopper_pearson(WRONG[11:200].sum(), 189, 0.05)
    assert many.certificates == few.certificates | {"test_set_unseen": {"uniform": bound}}
    assert (many.lead_certificate["bound"], many.lead_certificate["examples"]) == (bound, 189)
    assert many.best_certificate["name"] == "test_set_unseen"
    assert f"{bound:.2%} of new data with unseen inputs" in many.verdict["risk"]
    assert "11 of 200 test examples repeat" in many.verdict["risk"]
    assert many.calibration["unseen_only"] and many.calibration["examples"] < 160
    assert "error rate, on unseen inputs" in many.write_report(tmp_path / "r.html").read_text()


def test_too_few_unseen_inputs_withhold_the_lead(tmp_path):
    result = marked(tmp_path, 195)
    assert result.lead_certificate is None and result.best_certificate is None
    assert result.verdict["risk"].startswith("No certificate: 195 of 200 test examples repeat")
    assert "test_set_average" in result.certificates
    assert "others are too low" in every_table(result.results)["direct_certificates"].note


def test_copies_within_the_test_split_add_no_certainty(tmp_path):
    result = marked(tmp_path, 0, [*range(50)] * 4)
    assert result.lead_certificate["bound"] == clopper_pearson(WRONG[:50].sum(), 50, 0.05)
    assert "150 of 200 test examples repeat the inputs of another" in result.verdict["risk"]


def test_a_frequent_unseen_input_keeps_its_weight(tmp_path):
    rows = [*range(100), *[WRONG.argmax()] * 100]
    bound = clopper_pearson(WRONG[:100].sum() + 100, 200, 0.05)
    assert marked(tmp_path, 0, rows).lead_certificate["bound"] == bound


def test_regression_is_certified_on_unseen_inputs(tmp_path):
    values, truth = regressors()
    ids = np.where(np.arange(300) < 100, -1, np.arange(300))
    path = store(tmp_path / "test.parquet", values, truth, "values", input_ids=ids)
    losses = (values.clip(0, 10).mean(axis=0) - truth)[100:, 0] ** 2
    lead = analyze(path, target_range=(0, 10)).lead_certificate
    assert lead["bound"] == pytest.approx(betting_bound(losses, 100, 0.05))
    assert "100 of 300 test examples repeat" in analyze(path).verdict["risk"]


@pytest.mark.parametrize("counted", [0, 20])
def test_a_run_without_input_ids_is_matched_by_outputs(tmp_path, counted):
    result = analyze(unmarked(tmp_path, [*range(280, 600), 599], counted))
    assert result.repeats == {"examples": 321, "seen": 120, "duplicates": 1, "found_by": "outputs"}
    assert result.lead_certificate["bound"] >= clopper_pearson(WRONG[400:].sum(), 200, 0.05)
    assert result.lead_certificate["examples"] == 201


def test_counted_repeats_that_cannot_be_found_withhold_the_lead(tmp_path):
    result = analyze(unmarked(tmp_path, range(400, 600), counted=50))
    assert result.lead_certificate is None
    assert "50 of 200 test examples repeat" in result.verdict["risk"]


@pytest.mark.parametrize("share", [0, 1e-4, 1])
def test_different_inputs_with_close_outputs_are_no_repeats(tmp_path, share):
    probs = share * PROBS + (1 - share) / 3
    result = analyze(unmarked(tmp_path, range(400, 600), probs=probs))
    assert result.lead_certificate["name"] == "test_set_average"


def test_input_ids_follow_their_rows_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("analysis.storage.ROW_GROUP_BYTES", 2000)
    path = store(tmp_path / "test.parquet", PROBS, LABELS, input_ids=np.arange(600))
    assert read_predictions(path).input_ids.tolist() == [*range(600)]
    for count in (599, 601):
        with pytest.raises(InputError, match="input_ids"):
            store(path, PROBS, LABELS, input_ids=np.arange(count))


def test_a_certificate_that_a_constant_beats_is_flagged():
    assert "constant" not in analyze(PROBS, labels=LABELS).verdict["risk"]
    labels = (np.arange(200) < 6).astype(int)
    votes = np.stack([np.arange(200) < 2] * 2).astype(int)
    risk = analyze(votes, labels=labels).verdict["risk"]
    assert "always predicting the commonest class has error rate 3.00%" in risk
    values, truth = regressors()
    for high, flagged in ((10, False), (100, True)):
        risk = analyze(values, labels=truth, target_range=(0, high)).verdict["risk"]
        assert ("always predicting the mean" in risk) == flagged
