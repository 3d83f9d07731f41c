import json

import numpy as np
import pytest

from analysis import analyze
from tests.analysis.synthetic import classifiers, regressors, run_folder, store


def warnings_of(source, labels=None, **options):
    result = analyze(source, labels=labels, **options)
    json.loads(result.to_json())  # Refuses NaN and infinity.
    return {each["code"]: each["message"] for each in result.warnings}


def ensemble_of(kind):
    outputs, labels = regressors() if kind == "values" else classifiers()
    return outputs.argmax(axis=2) if kind == "votes" else outputs, labels


@pytest.mark.parametrize("kind", ["probs", "votes", "values"])
def test_members_at_chance_and_copies_are_named_and_no_others(kind):
    outputs, labels = ensemble_of(kind)
    assert warnings_of(outputs, labels) == {}
    outputs[1], outputs[3] = outputs[1, ::-1].copy(), outputs[0]
    found = warnings_of(outputs, labels)
    assert set(found) == {"at_chance", "identical_members"}
    assert ": 'member 1'. " in found["at_chance"]
    assert ": 'member 0', 'member 3'. " in found["identical_members"]


def test_regressors_that_cancel_each_other():
    values, truth = regressors()
    offsets = 5 * np.random.default_rng(1).normal(size=values.shape)
    assert "cancelling_members" in warnings_of(values + offsets - offsets.mean(axis=0), truth)


def test_classifiers_that_cancel_each_other():
    labels = np.arange(300) % 3
    probs = np.stack([0.1 + 0.7 * np.eye(3)[labels]] * 3)
    for member in range(3):
        share = np.arange(300) // 100 == member
        probs[member, share] = np.array([0.001, 0.5, 0.499])[
            (np.arange(3) - labels[share, None]) % 3
        ]
    assert "cancelling_members" in warnings_of(probs, labels)


def test_diversity_that_stays_on_train(tmp_path):
    run_folder(tmp_path, targets=1)
    assert warnings_of(tmp_path) == {}
    values, truth = regressors(3)
    spread = truth + 3 * (values - values.mean(axis=0))
    store(tmp_path / "predictions/train.parquet", spread, truth, "values", split="train")
    assert set(warnings_of(tmp_path)) == {"diversity_does_not_carry_over"}


def test_a_true_class_probability_of_zero_is_handled_and_reported():
    probs, labels = classifiers()
    probs[0, 0] = np.eye(3)[(labels[0] + 1) % 3]
    probs[:, 1] = np.eye(3)[(labels[1] + 1) % 3]
    result = analyze(probs, labels=labels)
    expected = -np.log(np.maximum(probs[:, np.arange(300), labels], 1e-12)).mean()
    assert result.losses["cross_entropy"]["member_mean"] == pytest.approx(expected)
    assert result.metrics["ensemble"]["nll"] == pytest.approx(
        result.losses["cross_entropy"]["ensemble"]
    )
    assert "In 5 predictions" in warnings_of(probs, labels)["zero_probability"]


def test_rounded_rows_a_missing_class_and_few_examples():
    probs, labels = classifiers(examples=20)
    found = warnings_of(probs.round(2), labels % 2)
    assert {"rescaled", "missing_class", "few_examples"} <= set(found)


@pytest.mark.parametrize("examples", [1, 60])
@pytest.mark.parametrize("shift", [0, 1])
def test_perfect_and_hopeless_ensembles_stay_finite(examples, shift):
    labels = np.arange(examples) % 3
    probs = np.stack([np.eye(3)[(labels + shift) % 3]] * 2)
    assert ("zero_probability" in warnings_of(probs, labels)) == bool(shift)
    exact = np.stack([labels + shift] * 2).astype(float)
    assert analyze(exact, labels=labels, kind="values").losses["squared"]["bound"] == shift


def test_what_training_found_in_the_data_is_repeated(tmp_path):
    (run_folder(tmp_path) / "run.json").write_text(json.dumps({"warnings": ["Rows repeat."]}))
    assert warnings_of(tmp_path) == {"training_data": "Rows repeat."}


@pytest.mark.parametrize(("kind", "weight"), [("probs", 19), ("votes", 19), ("probs", 300)])
def test_members_trained_with_class_weights_are_not_at_chance(kind, weight):
    rng = np.random.default_rng(0)
    labels = (np.arange(2000) % 20 == 0).astype(int)
    feature = 1.5 * labels + rng.normal(size=(3, 2000))
    feature[2] = rng.permutation(feature[2])
    rare = 1 / (1 + np.exp(1.125 - 1.5 * feature) * 19 / weight)  # Bayes' rule, with the weight.
    probs = np.stack([1 - rare, rare], axis=2)
    found = warnings_of(probs if kind == "probs" else probs.argmax(axis=2), labels)
    assert ": 'member 2'. " in found["at_chance"]
