import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from analysis import decomposition

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)


@st.composite
def ensembles(draw, elements, dtype=float):
    """[M, N] numbers, and M weights of which some may be zero."""
    size, examples = draw(st.integers(1, 6)), draw(st.integers(1, 8))
    weights = draw(arrays(float, size, elements=st.just(0.0) | st.floats(1e-6, 1)))
    weights[draw(st.integers(0, size - 1))] += 0.01
    return draw(arrays(dtype, (size, examples), elements=elements)), weights / weights.sum()


@quick
@given(ensembles(st.floats(-1e3, 1e3)))
def test_squared_loss_equals_member_loss_minus_diversity(ensemble):
    residuals, rho = ensemble
    parts = decomposition.squared(residuals, rho)
    assert parts.ensemble == pytest.approx(np.mean(np.average(residuals, 0, rho) ** 2), abs=1e-9)
    assert parts.ensemble == pytest.approx(parts.bound, abs=1e-12 * (1 + parts.member_mean))


@quick
@given(ensembles(st.floats(-2000, 0) | st.floats(-3, 0) | st.floats(-2e-3, 0)))
def test_cross_entropy_is_below_the_tight_bound_which_is_below_the_plain_one(ensemble):
    parts = decomposition.cross_entropy(*ensemble)
    rounding = 1e-12 * (1 + parts.member_mean)
    assert 0 <= parts.diversity <= parts.diversity_tight + rounding
    assert parts.diversity_tight <= parts.member_mean - parts.ensemble + rounding
    assert parts.ensemble <= parts.bound + rounding


@quick
@given(ensembles(st.integers(0, 3), int), st.integers(0, 3))
def test_the_votes_error_is_below_four_times_the_tandem_loss(ensemble, label):
    votes, rho = ensemble
    parts = decomposition.zero_one(votes, np.full(votes.shape[1], label), rho)
    assert parts.ensemble <= parts.bound + 1e-12
    assert parts.bound == pytest.approx(4 * np.mean((rho @ (votes != label)) ** 2), abs=1e-12)


@quick
@given(ensembles(st.floats(-10, 10)))
def test_both_pairwise_forms_give_the_diversity(ensemble):
    features, rho = ensemble
    parts = decomposition.squared(features, rho)
    covariance = np.atleast_2d(np.cov(features, bias=True))
    assert parts.mean_covariance == pytest.approx(rho @ covariance @ rho, abs=1e-9)
    for form in (
        parts.total_variance - parts.mean_covariance,
        rho @ decomposition.pairwise_diversity(features) @ rho,
    ):
        assert form == pytest.approx(parts.diversity, abs=1e-9)


def test_cross_entropy_by_hand():
    parts = decomposition.cross_entropy(np.log([[1.0], [0.5]]), np.array([0.5, 0.5]))
    assert parts.ensemble == pytest.approx(-math.log(0.75))
    assert parts.member_mean == pytest.approx(math.log(2) / 2)
    assert parts.diversity == pytest.approx(1 / 32)
    assert parts.diversity_tight == pytest.approx((16 * math.log(0.75) + 16 / 3) / 16)


@pytest.mark.parametrize("second", [0.99, 0.998, 0.9980001, 0.9999])
def test_the_tight_term_never_overshoots_near_agreement(second):
    parts = decomposition.cross_entropy(np.log([[1.0], [second]]), np.array([0.5, 0.5]))
    assert parts.diversity < parts.diversity_tight <= parts.member_mean - parts.ensemble


def test_a_member_without_weight_changes_nothing():
    logs = np.log([[0.2, 0.6], [0.4, 0.1], [0.99, 0.99]])
    with_it = decomposition.cross_entropy(logs, np.array([0.3, 0.7, 0.0]))
    without = decomposition.cross_entropy(logs[:2], np.array([0.3, 0.7]))
    assert with_it.diversity == pytest.approx(without.diversity)
    assert with_it.diversity_tight == pytest.approx(without.diversity_tight)


def test_a_tied_vote_goes_to_the_lowest_class():
    votes, rho = np.array([[2, 2], [1, 1]]), np.array([0.5, 0.5])
    assert decomposition.zero_one(votes, np.array([1, 1]), rho).ensemble == 0
    assert decomposition.zero_one(votes, np.array([2, 2]), rho).ensemble == 1


@pytest.mark.parametrize(
    ("residuals", "beaten"),
    [([[1.0], [-1.0]], True), ([[0.1], [3.0]], False), ([[0.3], [0.3]], False)],
)
def test_the_corollary_says_whether_the_best_member_is_beaten(residuals, beaten):
    best = decomposition.squared(np.array(residuals), np.full(2, 0.5)).to_dict()["best_member"]
    assert best["beaten"] == best["beaten_by_bound"] == beaten
