import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics

from analysis import analyze
from analysis.bounds.direct import betting_bound
from analysis.drift import measure_drift
from analysis.explanation.model import OutputReader
from analysis.io.errors import InputError
from analysis.predictor import Predictor, named_predictor, stored_analysis
from analysis.provenance import Provenance
from analysis.sources.arrays import from_arrays
from analysis.storage import read_predictions
from analysis.sweep.ensemble import _loss
from analysis.sweep.metrics import split_metrics
from analysis.tasks.multilabel import risk_control_scores
from analysis.uncertainty.calibration import Calibration
from analysis.uncertainty.ranks import RankedScores
from tests.analysis.synthetic import store, taggers

LOGITS, LABELS = taggers(examples=600)
PROBS = expit(LOGITS)
VALIDATION = dict(zip(("multilabel", "labels"), taggers(seed=1), strict=True))
RHO = np.array([0.4, 0.3, 0.2, 0.1])
# Written once by the first version with several labels. Never regenerate it.
SAMPLE = Path(__file__).parent / "samples" / "multilabel_1"


@pytest.fixture(scope="module")
def result():
    return analyze({"multilabel": LOGITS, "labels": LABELS}, validation=VALIDATION, weights=RHO)


def missed(sets, labels):
    """The mean share of an example's true labels that its set lacks."""
    tagged = labels.any(axis=1)
    return ((labels == 1) & ~sets)[tagged].sum(axis=1).dot(1 / labels[tagged].sum(1)) / tagged.sum()


def test_the_decomposition_is_the_mean_of_each_labels_own(result):
    true = np.where(LABELS == 1, PROBS, 1 - PROBS)
    features = true / (np.sqrt(2) * true.max(axis=0))
    mean = np.tensordot(RHO, features, 1)
    found = result.losses_at["given"]["cross_entropy"]
    assert found["ensemble"] == pytest.approx(-np.log(np.tensordot(RHO, true, 1)).mean())
    assert found["members"] == pytest.approx(-np.log(true).mean(axis=(1, 2)))
    assert found["diversity"] == pytest.approx(np.tensordot(RHO, (features - mean) ** 2, 1).mean())
    assert found["ensemble"] <= found["bound_tight"] <= found["bound"]

    by_label = result.metrics["labels"]
    assert by_label["diversity"] == pytest.approx(features.var(axis=0).mean(axis=0))
    assert by_label["member_mean"] == pytest.approx(-np.log(true).mean(axis=(0, 1)))
    wrong = ((LOGITS > 0) != LABELS).mean(axis=0)
    assert result.losses["hamming"]["bound"] == pytest.approx(4 * (wrong**2).mean())
    without = [-np.log(np.delete(true, each, 0).mean(axis=0)).mean() for each in range(4)]
    whole = result.losses["cross_entropy"]["ensemble"]
    assert result.leave_one_out == pytest.approx(np.array(without) - whole)


def test_metrics_match_scikit_learn(result):
    mean = PROBS.mean(axis=0)
    own, by_label = result.metrics["ensemble"], result.metrics["labels"]
    expected = {
        "nll": [metrics.log_loss(*pair) for pair in zip(LABELS.T, mean.T, strict=True)],
        "roc_auc": metrics.roc_auc_score(LABELS, mean, average=None),
        "average_precision": metrics.average_precision_score(LABELS, mean, average=None),
        "f1": metrics.f1_score(LABELS, mean > 0.5, average=None),
    }
    for name, values in expected.items():
        assert by_label[name] == pytest.approx(values)
        assert own[name] == pytest.approx(np.mean(values))
    assert own["micro_f1"] == pytest.approx(metrics.f1_score(LABELS, mean > 0.5, average="micro"))
    assert own["hamming_loss"] == pytest.approx(metrics.hamming_loss(LABELS, mean > 0.5))
    assert own["exact_match"] == pytest.approx(metrics.accuracy_score(LABELS, mean > 0.5))
    member = result.metrics["members"][2]
    assert member["hamming_loss"] == pytest.approx(metrics.hamming_loss(LABELS, LOGITS[2] > 0))


def test_a_predictor_follows_its_formula():
    cuts = (0.1, 0.3, 0.5, 0.7, 0.9)
    predictor = Predictor("multilabel", RHO, temperature=2, floor=0.01, thresholds=cuts)
    combined = Predictor(**json.loads(json.dumps(predictor.to_dict()))).combine(LOGITS)
    mean = np.tensordot(RHO, PROBS, 1)
    np.testing.assert_allclose(combined.probabilities, 0.98 * expit(logit(mean) / 2) + 0.01)
    np.testing.assert_array_equal(combined.prediction, mean >= cuts)
    losses = OutputReader(Predictor("multilabel", RHO)).losses(LOGITS, LABELS)
    assert losses.mean() == pytest.approx(metrics.log_loss(LABELS.ravel(), mean.ravel()))


def test_thresholds_are_the_best_on_validation(result):
    mean, labels = expit(VALIDATION["multilabel"]).mean(axis=0), VALIDATION["labels"]
    predictor = result.predictor("threshold")
    for probs, truth, cut in zip(mean.T, labels.T, predictor.thresholds, strict=True):
        precision, recall, _ = metrics.precision_recall_curve(truth, probs)
        best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
        assert metrics.f1_score(truth, probs >= cut) == pytest.approx(best)
    predicted, found = predictor.combine(LOGITS).prediction, result.label_thresholds
    assert found["metrics"]["f1"] == pytest.approx(
        metrics.f1_score(LABELS, predicted, average="macro")
    )
    recalls = [each["recall"]["observed"] for each in found["labels"]]
    assert recalls == pytest.approx(metrics.recall_score(LABELS, predicted, average=None))


def test_weights_and_temperature_undo_what_was_planted():
    logits, labels = taggers(3, 3000)
    logits[2] = np.random.default_rng(0).normal(size=labels.shape)
    assert analyze(logits, labels=labels, kind="multilabel").decisions["weights"][2] < 0.2
    sure, plain = (analyze(k * logits[:1], labels=labels, kind="logits") for k in (3, 1))
    ratio = sure.decisions["temperature"] / plain.decisions["temperature"]
    assert ratio == pytest.approx(3, rel=0.05)


def test_the_cut_is_the_least_that_risk_control_allows():
    rng = np.random.default_rng(0)
    scores = np.where(LABELS[:99] == 1, rng.exponential(size=(99, 5)), np.nan)
    tagged = scores[LABELS[:99].any(axis=1)]
    count = len(tagged)
    for level in (0.5, 0.8, 0.95):
        allowed = np.floor((count + 1) * (1 - level)) - 1
        least = min(
            cut
            for cut in tagged[~np.isnan(tagged)]
            if ((tagged > cut).sum(axis=1) / (tagged > 0).sum(axis=1)).sum() <= allowed + 1e-9
        )
        found = RankedScores.of(risk_control_scores(scores)).quantile(level)
        assert found == pytest.approx(least, rel=2e-4)


def test_tag_sets_keep_their_level_and_the_certificate_holds():
    new_logits, new_labels = taggers(2, 3000, seed=1000)
    truth = ((expit(new_logits).mean(axis=0) > 0.5) != new_labels).mean()
    misses, bounds = [], []
    for seed in range(40):
        logits, labels = taggers(2, 150, seed=seed)
        found = analyze(logits, labels=labels, kind="multilabel", delta=0.2)
        misses.append(missed(found.assess(new_logits, coverage=0.8)["set"], new_labels))
        bounds.append(found.lead_certificate["bound"])
    error = np.std(misses) / np.sqrt(len(misses))
    assert 0.2 - 0.04 < np.mean(misses) < 0.2 + 2 * error
    assert np.mean(np.array(bounds) < truth) <= 0.2 and np.mean(bounds) < truth + 0.06


def test_per_class_covers_each_label(result):
    logits, labels = taggers(examples=5000, seed=7)
    recalls = {
        per: metrics.recall_score(
            labels, result.assess(logits, coverage=0.9, per=per)["set"], average=None
        )
        for per in (None, "class")
    }
    assert recalls[None].min() < 0.75 < 0.85 < recalls["class"].min()
    measured = [each["coverage"]["mean"] for each in result.class_coverage]
    assert measured == pytest.approx(recalls[None], abs=0.1)
    assert "of label '4'" in result.verdict["segments"]


def test_only_a_member_that_ignores_the_input_is_at_chance():
    logits = np.stack([LOGITS[0], 10 * LOGITS[1], LOGITS[2, ::-1]])
    warning = analyze(logits, labels=LABELS, kind="multilabel").warnings[0]
    assert warning["code"] == "at_chance" and ": 'member 2'. " in warning["message"]


def test_new_examples_are_measured_with_the_stored_sets(result):
    logits, labels = taggers(seed=5)
    new, stored = (
        from_arrays(*each, "multilabel") for each in ((logits, labels), (LOGITS, LABELS))
    )
    drift, _ = measure_drift(new, stored, result.results.calibration, 0.9)
    change, sets = drift.changes["coverage"], result.assess(logits, coverage=0.9)["set"]
    assert change.reference + change.mean == pytest.approx(1 - missed(sets, labels))
    assert drift.changes["error"].reference == result.metrics["ensemble"]["hamming_loss"]


def test_an_example_counts_once_whatever_its_labels(result):
    lead = result.lead_certificate
    shares = ((PROBS.mean(axis=0) > 0.5) != LABELS).mean(axis=1)
    assert (lead["name"], lead["examples"]) == ("test_set_hamming", 600)
    assert lead["bound"] == pytest.approx(betting_bound(shares, 1, 0.05))
    repeated = analyze(np.tile(LOGITS, 3), labels=np.tile(LABELS, 3), kind="multilabel")
    for name in ("test_set_hamming", "test_set_cross_entropy", "pac_bayes_cross_entropy"):
        bound = result.certificates[name]["uniform"]
        assert repeated.certificates[name]["uniform"] == pytest.approx(bound)


def test_provenance_decides_the_guarantees(result):
    def analysed(rows, **provenance):
        predictions = from_arrays(LOGITS[:, rows], LABELS[rows], "multilabel")
        predictions = replace(predictions, provenance=Provenance(**provenance))
        return analyze(predictions, validation=VALIDATION)

    rows = np.tile(np.arange(600), 4)
    copies = analysed(rows, input_ids=rows)
    assert copies.lead_certificate["bound"] == pytest.approx(result.lead_certificate["bound"])
    assert copies.calibration["errors"] == result.calibration["errors"]

    grouped = analysed(np.arange(600), grouped=True)
    assert grouped.lead_certificate is None and "not guaranteed" in grouped.verdict["coverage"]
    assert grouped.label_thresholds["labels"][0]["recall"]["at_least"] is None

    new = analysed(np.arange(600), new_classes=(0,))
    assert list(new.certificates) == ["test_set_hamming"]
    assert "out of reach" in new.verdict["coverage"]


def test_every_form_of_import_agrees(result, tmp_path):
    names = list("abcde")
    for member, probs in enumerate(PROBS):
        pd.DataFrame(probs, columns=names).to_csv(tmp_path / f"m{member}.csv", index=False)
    pd.DataFrame(LABELS, columns=names)[names[::-1]].to_csv(tmp_path / "labels.csv", index=False)
    from_files = analyze(tmp_path)
    assert (from_files.task, from_files.names) == ("multilabel", names)
    stored = store(tmp_path / "p.parquet", LOGITS, LABELS, "multilabel")
    np.testing.assert_array_equal(read_predictions(stored).labels, LABELS)
    others = [
        analyze({kind: outputs, "labels": LABELS == 1})
        for kind, outputs in (("logits", LOGITS), ("log_probs", np.log(PROBS)))
    ]
    for each in (from_files, analyze(stored), *others):
        assert each.metrics["ensemble"] == pytest.approx(result.metrics["ensemble"])


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({"multilabel": PROBS}, {}, "--kind probs"),
        ({"probs": LOGITS}, {}, "--kind logits"),
        ({"multilabel": LOGITS, "labels": LABELS / 2}, {}, "0 or 1, but .* is 0.5"),
        ({"multilabel": LOGITS, "labels": LABELS[:, 1:]}, {}, "labels have 4"),
        ({"multilabel": np.where(LOGITS > 5, np.nan, LOGITS)}, {}, "is NaN"),
        ({"multilabel": LOGITS}, {"positive": 1}, "--positive .* multilabel"),
        ({"multilabel": LOGITS}, {"target_range": (0, 1)}, "--range .* multilabel"),
    ],
)
def test_what_does_not_fit_is_refused(arrays, options, cause):
    with pytest.raises(InputError, match=cause):
        analyze({"labels": LABELS} | arrays, **options)


def test_predictors_and_files_refuse_what_labels_cannot_take(tmp_path):
    with pytest.raises(InputError, match="multilabel does not have"):
        Predictor("multilabel", RHO, rule="vote")
    with pytest.raises(InputError, match="1 threshold for 5 labels"):
        Predictor("multilabel", RHO, thresholds=(0.5,)).combine(LOGITS)
    named = {"multilabel": LOGITS, "labels": LABELS, "classes": list("abcde")}
    with pytest.raises(InputError, match="labels in another order"):
        analyze(named, validation=VALIDATION | {"classes": list("badce")})
    with pytest.raises(InputError, match="class_weights"):
        store(tmp_path / "p.parquet", LOGITS, LABELS, "multilabel", class_weights=np.ones(5))


@pytest.mark.parametrize("present", [0, 1, 4])
def test_absent_labels_and_certain_members_leave_valid_results(tmp_path, present):
    labels = LABELS * (np.arange(5) < present)
    probs = np.where(LOGITS > 3, 1, np.where(LOGITS < -3, 0, PROBS))
    found = analyze({"probs": probs, "labels": labels})
    assert json.loads(found.to_json())["metrics"]["labels"]["roc_auc"][4] is None
    assert found.predictor("threshold").thresholds[4] == 0.5
    assert {"missing_class", "zero_probability"} <= {each["code"] for each in found.warnings}
    if not present:
        with pytest.raises(InputError, match="that have a label"):
            found.assess(LOGITS, coverage=0.9)


def test_runs_are_compared_and_reported(tmp_path):
    names, weights = ["<script>", *"bcde"], np.linspace(0.5, 1.5, 600)
    for run, members in (("first", slice(0, 2)), ("second", slice(2, 4))):
        file = tmp_path / run / "predictions" / "test.parquet"
        store(file, LOGITS[members], LABELS, "multilabel", names=names, sample_weights=weights)
    constant = np.zeros((1, 600, 5)) + logit(LABELS.mean(axis=0))
    file = tmp_path / "first" / "baselines.parquet"
    store(file, constant, LABELS, "multilabel", names=names, members=["constant"])
    found = analyze([tmp_path / "first", tmp_path / "second"], by="b")
    wrong = [((half.mean(axis=0) > 0.5) != LABELS).mean() for half in (PROBS[:2], PROBS[2:])]
    error = found.runs["first"]["against"]["second"]["error"]
    assert error["mean"] == pytest.approx(wrong[0] - wrong[1])
    assert [each["examples"] for each in found.segments["b"]] == np.bincount(LABELS[:, 1]).tolist()
    shares = ((PROBS.mean(axis=0) > 0.5) != LABELS).mean(axis=1)
    weighted = found.example_weighted["metrics"]["hamming_loss"]
    assert weighted == pytest.approx(np.average(shares, weights=weights))
    assert "beats the best baseline" in found.verdict["baselines"]
    page = found.write_report(tmp_path / "report.html").read_text()
    for words in ("Hamming loss", "tag sets", "A threshold for each label", "&lt;script&gt;"):
        assert words in page
    assert "<script>" not in page


def test_a_sweep_joins_trials_label_by_label(result):
    halves = [
        split_metrics(from_arrays(each, LABELS, "multilabel")) for each in np.split(LOGITS, [1])
    ]
    assert _loss(halves) == pytest.approx(result.metrics["ensemble"]["nll"])
    assert halves[0].figures["hamming_loss"] == pytest.approx(((LOGITS[0] > 0) != LABELS).mean())


def test_the_stored_sample_still_opens():
    stored = read_predictions(SAMPLE / "test.parquet")
    assert (stored.task, stored.names) == ("multilabel", ["refund", "urgent", "spam"])
    with stored_analysis(SAMPLE) as analysis:
        calibration = Calibration.from_json(analysis["calibration"])
        predictor = named_predictor(analysis, "threshold")
    logits = np.array([[[2.0, -0.5, -6.0]], [[1.0, -0.3, -5.0]]])
    assert calibration.assess(logits, None, 0.9, False, None)["set"].tolist() == [
        [True, True, False]
    ]
    assert predictor.thresholds == pytest.approx([0.5825, 0.1881, 0.2408], abs=1e-4)
    assert analyze(stored).losses["cross_entropy"]["ensemble"] == pytest.approx(0.4969127)
