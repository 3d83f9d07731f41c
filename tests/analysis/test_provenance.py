"""What the provenance record lets certificates, intervals, sets and abstention claim."""

import json

import numpy as np
import pytest

from analysis import analyze
from analysis.provenance import Provenance
from analysis.storage import PredictionWriter
from analysis.uncertainty.ranks import RankedScores
from tests.analysis.synthetic import classifiers, regressors, run_folder, store

PROBS, LABELS = classifiers(examples=400)


def test_imported_predictions_state_their_assumption_and_can_withdraw_it(tmp_path):
    assert "assumes that the rows are independent" in analyze(PROBS, labels=LABELS).verdict["risk"]
    result = analyze(PROBS, labels=LABELS, not_independent=True)
    assert result.lead_certificate is None and result.certificates == {}
    with pytest.warns(UserWarning, match="not independent"):
        result.assess(np.log(PROBS), coverage=0.9)
    (run_folder(tmp_path) / "run.json").write_text(json.dumps({"fingerprint": "trained here"}))
    assert analyze(tmp_path).certificates_assume == []


def test_copies_give_the_intervals_of_their_originals(tmp_path):
    values, truth = regressors(examples=30)
    validation = dict(zip(("values", "labels"), regressors(seed=1), strict=True))

    def analysed(rows):
        path = store(tmp_path / "t.parquet", values[:, rows], truth[rows], "values", input_ids=rows)
        return analyze(path, validation=validation)

    once, copied = analysed(np.arange(30)), analysed(np.tile(np.arange(30), 10))
    assert copied.calibration["examples"] == 30
    found, expected = (
        each.assess(values, coverage=0.9, uncertainty=True) for each in (copied, once)
    )
    for name in ("lower", "upper", "novelty_p"):
        np.testing.assert_array_equal(found[name], expected[name])
    with pytest.raises(ValueError, match="there are 30"):
        copied.assess(values, coverage=0.99)


def test_a_frequent_input_keeps_its_weight_in_the_quantile():
    distinct = np.arange(1.0, 100)
    ranked = RankedScores.of(np.append(distinct, [99.0] * 100), distinct=distinct)
    assert ranked.examples == 99 and ranked.quantile(0.6) == pytest.approx(99, rel=1e-3)


def test_copies_of_the_fifth_that_fits_do_not_judge_it(tmp_path):
    rows = np.tile(np.arange(100), 4)
    result = analyze(store(tmp_path / "t.parquet", PROBS[:, rows], LABELS[rows], input_ids=rows))
    assert result.decisions["fitted_examples"] == 80 and result.calibration["examples"] == 80


def test_no_set_covers_a_class_that_training_lacks(tmp_path):
    provenance = Provenance(new_classes=(2,))
    result = analyze(store(tmp_path / "t.parquet", PROBS, LABELS, provenance=provenance))
    assert {each["loss"] for each in result.certificate_details} == {"zero_one"}
    assert max(each["observed"] for each in result.uncertainty["coverage"]) < 0.75
    assert "out of reach" in result.write_report(tmp_path / "report.html").read_text()
    with pytest.warns(UserWarning, match="--coverage 0.9 is out of reach: about 3.%"):
        assert result.assess(np.log(PROBS), coverage=0.9)["set"].all()


def test_a_released_split_that_kept_rare_classes_from_test_is_not_certified(tmp_path):
    labels = np.append(np.arange(3, 43), LABELS[40:])
    outputs = classifiers(size=2, examples=400, classes=43)[0]
    about = {"kind": "probs", "members": ["a", "b"], "names": range(43)}
    for split, rows in (("train", np.arange(300)), ("test", np.arange(300, 400))):
        with PredictionWriter(
            tmp_path / f"predictions/{split}.parquet", split=split, **about
        ) as out:
            out.write(rows, labels[rows], outputs[:, rows])
    (tmp_path / "run.json").write_text(json.dumps({"fingerprint": "trained here"}))
    assert analyze(tmp_path).certificates_withheld.startswith("40 classes have one example each")


def test_abstaining_warns_where_scores_tie():
    values, truth = regressors(size=1)
    with pytest.warns(UserWarning, match="abstains on 0 of"):
        analyze(values, labels=truth).assess(values, abstain=0.2)
