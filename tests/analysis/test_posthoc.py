from itertools import combinations

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from analysis import analyze
from analysis.posthoc.fitting import fit_temperature, fit_weights
from analysis.posthoc.subsets import smallest_subset, subset_losses
from analysis.scores import scan
from analysis.sources.arrays import from_arrays
from tests.analysis.synthetic import classifiers, regressors, taggers


def scores_of(kind, size=4):
    outputs, labels = regressors(size, targets=2) if kind == "values" else classifiers(size)
    outputs = outputs.argmax(axis=2) if kind == "votes" else outputs
    return scan(from_arrays(outputs, labels, kind)).scores


@pytest.mark.parametrize("kind", ["probs", "votes", "values"])
def test_the_fast_subset_losses_match_the_decomposition(kind):
    scores = scores_of(kind)
    for members in (list(each) for count in (1, 2, 3, 4) for each in combinations(range(4), count)):
        mask = np.isin(range(4), members)
        expected = scores.decompose(mask / mask.sum())[scores.loss].ensemble
        assert subset_losses(scores)(mask[None])[0] == pytest.approx(expected)
        assert scores.example_losses(np.array(members)).mean() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["values", "multilabel"])
def test_weighted_examples_with_several_targets_count_as_repeated_ones(kind):
    outputs, labels = regressors(targets=3) if kind == "values" else taggers()
    counts = np.arange(len(labels)) % 3
    rows = np.repeat(np.arange(len(labels)), counts)
    weighted = fit_weights(scan(from_arrays(outputs, labels, kind)).scores, 0.05, counts)
    repeated = fit_weights(scan(from_arrays(outputs[:, rows], labels[rows], kind)).scores, 0.05)
    np.testing.assert_allclose(weighted, repeated, atol=1e-3)


def test_a_subset_far_below_the_best_member_does_not_underflow():
    logits = np.array([[[0.0, 0.0]], [[-2000.0, 0.0]]])
    losses = subset_losses(scan(from_arrays(logits, [0], "logits")).scores)
    assert losses(np.array([[False, True]]))[0] == pytest.approx(2000)


@pytest.mark.parametrize("kind", ["probs", "values"])
def test_a_harmful_member_loses_its_weight_and_its_place(kind):
    outputs, labels = regressors(examples=1500) if kind == "values" else classifiers(examples=1500)
    outputs[2] = outputs[2, ::-1]
    result = analyze(outputs, labels=labels, kind=kind)
    decided = result.decisions
    assert decided["weights"][2] < 0.05 and sum(decided["weights"]) == pytest.approx(1)
    assert 2 not in decided["subset"]["members"]
    assert np.argmin(result.leave_one_out) == np.argmin(decided["leave_one_out"]) == 2
    assert decided["judged"]["weighted"]["change"]["interval"][1] < 0


@pytest.mark.parametrize("copies", [2, 8])
def test_the_subset_keeps_one_of_each_set_of_copies(copies):
    values, truth = regressors(2)
    values[1] = 2 * truth - values[0] + 0.1
    scores = scan(from_arrays(np.repeat(values, copies, axis=0), truth)).scores
    chosen, _ = smallest_subset(scores, subset_losses(scores), 0.0)
    assert chosen[:copies].sum() == chosen[copies:].sum() == 1


def test_a_subset_that_passes_only_by_luck_is_not_chosen():
    values, truth = regressors(8, examples=40)
    scores = scan(from_arrays(values, truth)).scores
    losses = subset_losses(scores)
    pairs = np.array([np.isin(range(8), pair) for pair in combinations(range(8), 2)])
    assert losses(pairs).min() < losses(np.ones((1, 8), bool))[0]
    assert smallest_subset(scores, losses, 0.01)[0].sum() > 2
    assert smallest_subset(scores, losses, 5)[0].sum() == 1


def test_the_temperature_undoes_a_known_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 4))
    labels = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    assert fit_temperature(log_softmax(3 * logits, axis=1), labels) == pytest.approx(3, rel=0.05)
    assert fit_temperature(log_softmax(logits[:30], axis=1), logits[:30].argmax(axis=1)) > 0.1


def test_the_forecast_finds_the_loss_of_members_not_yet_seen():
    values, truth = regressors(32, examples=4000)
    forecast = analyze(values[:4], labels=truth).size_curve["forecast"]
    assert forecast["sizes"] == [8, 16, 32]
    assert forecast["loss"][2] == pytest.approx(np.mean((values.mean(0) - truth) ** 2), rel=0.02)
    assert forecast["limit"] == pytest.approx(1, abs=0.06)  # The noise that the members share.


def test_one_member_has_no_diversity_and_no_forecast():
    probs, labels = classifiers(1)
    result = analyze(probs, labels=labels)
    assert result.losses["cross_entropy"]["diversity"] == 0
    assert result.size_curve["forecast"] is None and result.leave_one_out is None


def test_dependent_examples_move_the_weights_no_more_than_those_they_are_worth():
    outputs, labels = regressors()
    rows = np.tile(np.arange(len(labels)), 100)
    once = fit_weights(scan(from_arrays(outputs, labels, "values")).scores, 0.05)
    copies = scan(from_arrays(outputs[:, rows], labels[rows], "values")).scores
    np.testing.assert_allclose(fit_weights(copies, 0.05, worth=len(labels)), once, atol=1e-4)
    assert np.abs(fit_weights(copies, 0.05) - once).max() > 1e-3
