import math

import numpy as np
import pytest
from scipy.stats import binom

from analysis import decomposition
from analysis.bounds.direct import betting_bound, clopper_pearson
from analysis.bounds.kl import binary_kl, kl_from_uniform, kl_lower, kl_upper
from analysis.bounds.majority_vote import (
    VOTE_BOUNDS,
    JointErrors,
    optimal_weights,
    second_order,
    vote_bound,
)
from analysis.bounds.paper import PairLosses
from analysis.combining import floored
from tests.analysis.synthetic import classifiers, regressors


def some_errors(examples=2000):
    probs, labels = classifiers(5, examples, skill=3.0)
    return probs.argmax(axis=2) != labels


@pytest.mark.parametrize("q", [0.02, 0.5, 0.9])
def test_the_kl_inverses_land_just_outside_the_budget(q):
    low, high = kl_lower(q, 0.01), kl_upper(q, 0.01)
    assert low < q < high
    for end in (low, high):
        assert 0.01 <= binary_kl(q, end) < 0.01 + 1e-12


def test_the_kl_inverses_at_the_ends():
    assert kl_upper(0, 0.1) == pytest.approx(1 - math.exp(-0.1))
    assert kl_lower(1, 0.1) == pytest.approx(math.exp(-0.1))
    assert (kl_upper(1, 0.1), kl_lower(0, 0.1)) == (1, 0)
    assert kl_from_uniform(np.array([1.0, 0, 0, 0])) == pytest.approx(math.log(4))


@pytest.mark.parametrize(("errors", "examples"), [(0, 10), (3, 50), (353, 10_000)])
def test_clopper_pearson_inverts_the_binomial_tail(errors, examples):
    bound = clopper_pearson(errors, examples, 0.05)
    assert binom.cdf(errors, examples, bound) == pytest.approx(0.05)
    assert clopper_pearson(examples, examples, 0.05) == 1


def test_the_betting_bound_is_where_wealth_reaches_one_over_delta():
    losses = np.random.default_rng(0).beta(2, 8, 200) * 5
    mean = betting_bound(losses, 5, 0.05) / 5
    wealth = [np.prod(1 - s + s * (1 - losses / 5) / (1 - mean)) for s in 2.0 ** -np.arange(8)]
    assert np.mean(wealth) == pytest.approx(20, rel=1e-6)
    assert losses.mean() / 5 < mean < kl_upper(losses.mean() / 5, math.log(20) / 200)
    assert betting_bound(np.full(30, 5.0), 5, 0.05) == 5


@pytest.mark.parametrize("scale", [1e-4, 1, 3])
def test_the_betting_bound_on_its_grid_is_barely_above_the_exact_one(scale, monkeypatch):
    losses = np.random.default_rng(0).beta(2, 8, 20_000) * scale
    on_a_grid = betting_bound(losses, 1, 0.05)
    monkeypatch.setattr("analysis.bounds.direct._GRID_CELLS", len(losses))
    exact = betting_bound(losses, 1, 0.05)
    assert exact <= on_a_grid <= exact * (1 + 1e-6)
    monkeypatch.setattr("analysis.bounds.direct._GRID_CELLS", 2)
    assert betting_bound(losses, 1, 0.05) >= exact


@pytest.mark.parametrize(
    ("tandem", "examples", "published"), [(0.04278, 1902, 0.25256), (0.07619, 7329, 0.35727)]
)
def test_published_tandem_bounds(tandem, examples, published):
    assert second_order(0, tandem, 0, examples, 0.05) == pytest.approx(published, abs=3e-5)


def test_ccpbb_matches_its_definition_over_examples():
    errors, rho = some_errors(300), np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    n, cost = 300, 2 * kl_from_uniform(rho) + math.log(2 * 20 * 16 / 0.05)
    bounds = []
    for mu in np.arange(-10, 10) / 20:
        z, span = (errors[:, None] - mu) * (errors[None] - mu), max(1 - mu, 1 - 2 * mu)
        mean, variance = rho @ z.mean(axis=2) @ rho, rho @ z.var(axis=2, ddof=1) @ rho
        t, y = np.meshgrid(2 ** (-np.arange(2, 18) / 2), 2 ** (-np.arange(-2, 14) / 2))
        high = variance / (1 - t) + span**2 * cost / (2 * (n - 1) * t * (1 - t))
        bennett = np.minimum(high, span**2 / 4) * (np.exp(y * span) - y * span - 1) / (y * span**2)
        bounds.append((mean + bennett + cost / (y * n)).min() / (0.5 - mu) ** 2)
    assert vote_bound("ccpbb", JointErrors.of(errors), rho, 0.05) == pytest.approx(min(bounds))


def test_optimised_weights_beat_uniform_and_random_ones():
    joint = JointErrors.of(some_errors())
    rivals = [np.full(5, 0.2), *np.random.default_rng(0).dirichlet(np.full(5, 2), 15)]
    for name, rho in optimal_weights(joint, 0.05).items():
        best_rival = min(vote_bound(name, joint, rival, 0.05) for rival in rivals)
        assert vote_bound(name, joint, rho, 0.05) <= best_rival < 1, name


@pytest.mark.parametrize("name", VOTE_BOUNDS)
def test_vote_bounds_at_the_extremes(name):
    rho = np.full(3, 1 / 3)
    perfect, hopeless = (JointErrors.of(np.full((3, 5000), wrong)) for wrong in (False, True))
    assert 0 < vote_bound(name, perfect, rho, 0.05) < vote_bound(name, perfect, rho, 0.001) < 0.03
    assert vote_bound(name, hopeless, rho, 0.05) == 1


def test_the_papers_bound_for_squared_loss():
    values, truth = regressors()
    residuals, rho = np.clip(values, 0, 10) - truth, np.array([0.1, 0.2, 0.3, 0.4])
    budget = (2 * kl_from_uniform(rho) + math.log(2 * math.sqrt(300) / 0.05)) / 300
    loss = decomposition.squared(residuals, rho).ensemble
    expected = 100 * (1.25 * kl_upper((loss / 100 + 0.25) / 1.25, budget) - 0.25)
    assert PairLosses.squared(residuals, 10).bound(rho, 0.05) == pytest.approx(expected)


def test_the_papers_bound_for_cross_entropy():
    probs, labels = classifiers()
    logs = floored(np.log(probs[:, np.arange(300), labels]), 0.01, 3)
    rho, ceiling = np.array([0.1, 0.2, 0.3, 0.4]), math.log(100)
    budget = (2 * kl_from_uniform(rho) + math.log(2 * math.sqrt(300) / 0.05)) / 300
    expected = ceiling * kl_upper(decomposition.cross_entropy(logs, rho).bound / ceiling, budget)
    pairs = PairLosses.cross_entropy(logs, 0.01)
    assert pairs.bound(rho, 0.05) == pytest.approx(expected)
    assert pairs.bound(pairs.optimal_weights(0.05), 0.05) < expected
