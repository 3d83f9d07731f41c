"""Which certificates are issued, for whom and on what."""

import numpy as np
import pytest

from analysis import analyze
from analysis.bounds.direct import clopper_pearson
from analysis.io.errors import InputError
from analysis.storage import PredictionWriter
from tests.analysis.synthetic import classifiers, regressors, run_folder, store


@pytest.fixture(scope="module")
def ensemble():
    return classifiers()


@pytest.fixture(scope="module")
def result(ensemble):
    return analyze(ensemble[0], labels=ensemble[1], weights=[4, 3, 2, 1])


def test_each_certificate_observes_the_predictor_that_it_names(result, ensemble):
    probs, labels = ensemble
    whole = [each for each in result.certificate_details if each["examples"] == 300]
    assert len(whole) > 20
    for each in whole:
        predictor = result.predictor(each["predictor"])
        combined = predictor.combine(np.log(probs))
        losses = combined.prediction != labels
        if each["loss"] == "cross_entropy":
            losses = -combined.log_probabilities[np.arange(300), labels]
        assert each["observed"] == pytest.approx(losses.mean())
        assert each["observed"] < each["bound"] <= each["simultaneous_bound"]
        assert each["covers"].startswith(predictor.rule) and each["confidence"] == 0.95


def test_vote_bounds_never_cover_an_average(result):
    for each in result.certificate_details:
        if each["loss"] == "zero_one" and each["name"] != "test_set_average":
            assert result.predictor(each["predictor"]).rule == "vote"


def test_learned_predictors_are_certified_without_the_examples_they_saw(result):
    for each in result.certificate_details:
        learned = each["variant"] in ("weighted", "subset", "calibrated")
        assert each["examples"] == (240 if learned else 300)


def test_changing_the_certifying_examples_changes_nothing_that_was_learned(ensemble, result):
    probs, labels = ensemble
    rest = np.random.default_rng(0).permutation(300)[60:]
    altered = labels.copy()
    altered[rest] = (labels[rest] + 1) % 3
    other = analyze(probs, labels=altered)
    for name in ("weighted", "subset", "calibrated"):
        assert other.predictors[name] == result.predictors[name]


def test_given_weights_get_only_bounds_that_hold_for_all_weights(result):
    given = {name for name, bounds in result.certificates.items() if "given" in bounds}
    assert "tandem" in given and not any(name.startswith("test_set") for name in given)
    members = result.losses["cross_entropy"]["members"]
    mean = result.losses_at["given"]["cross_entropy"]["member_mean"]
    assert mean == pytest.approx(np.average(members, weights=[4, 3, 2, 1]))


def test_the_best_of_several_pays_the_union_bound(result):
    best = result.best_certificate
    rivals = sum(each["loss"] == "zero_one" for each in result.certificate_details)
    errors = round(best["observed"] * best["examples"])
    assert best["chosen_among"] == rivals
    assert best["bound"] == pytest.approx(clopper_pearson(errors, best["examples"], 0.05 / rivals))


@pytest.mark.parametrize("split", ["train", "validation"])
def test_no_certificate_on_examples_that_trained_or_chose(tmp_path, ensemble, split):
    stored = store(tmp_path / "p.parquet", *ensemble, split=split)
    for result in (
        analyze(run_folder(tmp_path), split),
        analyze(stored),
        analyze(ensemble[0], split, labels=ensemble[1]),
    ):
        assert (result.split, result.certificates, result.lead_certificate) == (split, {}, None)
        assert split in result.verdict["risk"]


def test_no_certificate_on_grouped_rows(tmp_path):
    result = analyze(run_folder(tmp_path, grouped=True))
    assert result.certificates == {} and "groups" in result.certificates_withheld


def test_squared_loss_is_certified_only_with_a_range_from_the_user():
    values, truth = regressors()
    assert "--range" in analyze(values, labels=truth).certificates_withheld
    lead = analyze(values, labels=truth, target_range=(0, 10)).lead_certificate
    assert lead["observed"] == pytest.approx(np.mean((values.clip(0, 10).mean(0) - truth) ** 2))
    assert lead["observed"] < lead["bound"]
    with pytest.raises(InputError, match="outside --range"):
        analyze(values, labels=truth, target_range=(0, 5))


def test_too_few_examples_for_pac_bayes_leave_the_direct_certificates():
    probs, labels = classifiers(examples=7)
    assert all(name.startswith("test_set") for name in analyze(probs, labels=labels).certificates)


def test_the_training_expression_is_marked_as_no_guarantee(tmp_path):
    train = analyze(run_folder(tmp_path, weight_norms=[40, 50, 60], l2=0.002)).train
    expression, parts = train["pac_bayes_expression"], train["losses"]["cross_entropy"]
    assert expression["is_guarantee"] is False
    expected = parts["member_mean"] - parts["diversity"] + 0.001 * 50
    assert expression["values"]["cross_entropy"] == pytest.approx(expected)


def test_a_validation_set_leaves_every_test_example_to_certify(ensemble):
    probs, labels = classifiers(seed=1)
    validation = {"probs": probs, "labels": labels}
    result = analyze(ensemble[0], labels=ensemble[1], validation=validation)
    assert result.decisions["fitted_on"] == "validation" and result.warnings == []
    assert {each["examples"] for each in result.certificate_details} == {300}


@pytest.mark.parametrize("part", [slice(None), slice(None, None, -1), slice(100, 140)])
def test_a_validation_set_taken_from_the_test_set_is_refused(ensemble, part):
    probs, labels = ensemble
    with pytest.raises(InputError, match="among those being analysed"):
        analyze(probs, labels=labels, validation={"probs": probs[:, part], "labels": labels[part]})


def test_a_partial_overlap_is_reported(ensemble):
    probs, labels = ensemble
    validation = {"probs": probs[:, :120], "labels": labels[:120]}
    result = analyze(probs[:, 100:], labels=labels[100:], validation=validation)
    assert result.warnings[0]["message"].startswith("20 validation and test examples")


def test_votes_that_coincide_by_chance_are_no_overlap():
    (probs, labels), (more, truth) = classifiers(8), classifiers(8, seed=1)
    validation = {"votes": more.argmax(axis=2), "labels": truth}
    assert analyze(probs.argmax(axis=2), labels=labels, validation=validation).warnings == []


def test_rows_that_are_not_held_out_get_no_guarantee(tmp_path):
    file, probs = tmp_path / "test.parquet", np.random.default_rng(0).dirichlet([1, 1], (2, 100))
    about = {"kind": "probs", "members": "ab", "names": [0, 1], "split": "test"}
    with PredictionWriter(file, not_held_out="An earlier run trained on them.", **about) as writer:
        writer.write(np.arange(100), np.arange(100) % 2, probs)
    result = analyze(file)
    assert result.verdict["risk"] == "No certificate: an earlier run trained on them."
    assert (result.certificates, result.threshold["recall"]["at_least"]) == ({}, None)
    assert result.calibration["no_guarantee"] == result.certificates_withheld
