"""Draws test sets from a finite population, on which every predictor's true risk is known."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import binom

from analysis import analyze
from analysis.bounds.direct import betting_bound, clopper_pearson
from analysis.bounds.kl import kl_from_uniform
from analysis.bounds.majority_vote import MOMENT_BOUNDS
from analysis.bounds.paper import PairLosses
from analysis.predictor import Predictor
from tests.analysis.synthetic import classifiers, regressors

# A large delta lets few trials tell a valid bound from an invalid one.
DELTA, TRIALS, EXAMPLES, POPULATION = 0.2, 100, 150, 2000


def fails_too_often(failures):
    """Clopper-Pearson is nearly exact, so allow for the simulation's own luck (p < 0.001)."""
    return failures > binom.isf(0.001, TRIALS, DELTA)


def count_failures(certify, outputs, labels):
    """`certify` takes a sample, and yields (name, predictor, loss, bound)."""
    rng, failures, risks = np.random.default_rng(0), Counter(), {}
    for _ in range(TRIALS):
        drawn = rng.integers(POPULATION, size=EXAMPLES)
        for name, predictor, loss, bound in certify(outputs[:, drawn], labels[drawn]):
            if (predictor, loss) not in risks:
                risks[predictor, loss] = true_risk(predictor, loss, outputs, labels)
            failures[name] += risks[predictor, loss] > bound
    print({name: int(count) for name, count in failures.items()})
    return failures


def true_risk(predictor, loss, outputs, labels):
    combined = predictor.combine(outputs)
    if loss == "squared":
        return np.mean((combined.prediction - labels) ** 2)
    if loss == "zero_one":
        return np.mean(combined.prediction != labels)
    return -combined.log_probabilities[np.arange(len(labels)), labels].mean()


def issued(**options):
    def certify(outputs, labels):
        result = analyze(outputs, labels=labels, delta=DELTA, **options)
        named = {f"{each['name']}/{each['variant']}": each for each in result.certificate_details}
        for name, each in (named | {"best": result.best_certificate}).items():
            yield name, result.predictor(each["predictor"]), each["loss"], each["bound"]

    return certify


@pytest.fixture(scope="module")
def population():
    probs, labels = classifiers(4, POPULATION, skill=2.8)
    return np.log(probs), labels


@pytest.mark.slow
def test_classification_certificates_fail_no_more_often_than_delta(population):
    failures = count_failures(issued(kind="log_probs"), *population)
    assert len(failures) == 23
    assert {"test_set_average/weighted", "tandem/optimized", "best"} < set(failures)
    assert failures["test_set_average/uniform"] > 0  # The simulation can see a failure.
    assert not any(map(fails_too_often, failures.values())), failures


@pytest.mark.slow
def test_regression_certificates_fail_no_more_often_than_delta():
    certify = issued(kind="values", target_range=(0, 10))
    failures = count_failures(certify, *regressors(4, POPULATION))
    assert len(failures) == 6 and "test_set_squared/weighted" in failures
    assert not any(map(fails_too_often, failures.values())), failures


def test_the_simulation_catches_weights_learned_on_the_certifying_examples(population):
    candidates = np.random.default_rng(1).dirichlet(np.ones(4), 100)

    def certify(outputs, labels):
        wrong = np.tensordot(candidates, np.exp(outputs), 1).argmax(axis=2) != labels
        fifth = EXAMPLES // 5
        for name, fit, judged in (
            ("shortcut", wrong, wrong),
            ("split", wrong[:, :fifth], wrong[:, fifth:]),
        ):
            best = fit.sum(axis=1).argmin()
            predictor = replace(Predictor.uniform("classification", 4), weights=candidates[best])
            bound = clopper_pearson(judged[best].sum(), judged.shape[1], DELTA)
            yield name, predictor, "zero_one", bound

    failures = count_failures(certify, *population)
    assert fails_too_often(failures["shortcut"]) and not fails_too_often(failures["split"])


@pytest.mark.parametrize("examples", [10, EXAMPLES])
def test_the_exact_failure_chance_of_clopper_pearson_is_at_most_delta(examples):
    counts = np.arange(examples + 1)
    bounds = np.array([clopper_pearson(errors, examples, DELTA) for errors in counts])
    risks = np.linspace(0.001, 0.999, 500)[:, None]
    chances = (binom.pmf(counts, examples, risks) * (risks > bounds)).sum(axis=1)
    assert 0.9 * DELTA < chances.max() <= DELTA


def mean_inverse_delta(bound, risk, members=1, examples=20):
    """The exact mean of 1 / (the least delta at which `bound(errors, delta)` is below `risk`).

    At most 1 means coverage at every delta, by Markov's inequality. The proofs of these bounds
    promise that much, and leave it far less slack than they leave the count of failures.
    `errors` are those of the best of `members` that err independently at the rate `risk`.
    """
    at_least = binom.sf(np.arange(-1, examples + 1), examples, risk) ** members
    total = 0.0
    for count, chance in enumerate(-np.diff(at_least)):
        errors = (np.arange(examples) < count).astype(float)

        def margin(log_delta, errors=errors):
            return bound(errors, np.exp(log_delta)) - risk

        if margin(5) < 0:
            total += chance * np.exp(-brentq(margin, -300, 5, xtol=1e-5))
    return total


def test_the_betting_bound_covers_at_every_delta_and_a_tighter_one_does_not():
    def scaled(factor):
        return lambda errors, delta: factor * betting_bound(3 * errors, 3, delta) / 3

    for risk in (0.1, 0.6):
        assert mean_inverse_delta(scaled(1), risk) == pytest.approx(1, abs=0.002)
        assert mean_inverse_delta(scaled(0.98), risk) > 1.01


def pac_bayes(name, members, factor=1):
    """The bound on the error rate of one of `members`, which has all the weight."""
    rho = np.eye(members)[0]

    def bound(errors, delta):
        pairs = np.full((members, members), errors.mean())
        if name == "pair_loss":
            return factor * PairLosses(pairs, 0, 1, len(errors)).bound(rho, delta)
        # Uncapped, and without the factor that leads from a member's error to the vote's.
        moments = errors.mean(), errors.mean(), kl_from_uniform(rho), len(errors), delta
        return factor * MOMENT_BOUNDS[name](*moments) / {"first_order": 2, "tandem": 4}[name]

    return bound


@pytest.mark.parametrize("name", ["first_order", "tandem", "pair_loss"])
def test_pac_bayes_bounds_cover_at_every_delta_and_tighter_ones_do_not(name):
    for risk in (0.1, 0.5, 0.9):
        for members in (1, 8):
            assert mean_inverse_delta(pac_bayes(name, members), risk, members) <= 1
    assert mean_inverse_delta(pac_bayes(name, 1, factor=0.98), 0.9) > 1
    without_kl = pac_bayes(name, 1)
    assert mean_inverse_delta(without_kl, 0.5, members=8) > 1
