import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from members.diversity import diversity, diversity_gradient

MEASURES = ["variance", "tight", "gap"]
log_probabilities = arrays(
    float, array_shapes(min_dims=2, max_dims=2, max_side=6), elements=st.floats(-2000, 0)
)


def test_measures_by_hand():
    scores = np.log([[1.0], [0.5]])
    tight_factor = np.log(0.75) / 0.25**2 + 1 / (0.75 * 0.25)
    assert diversity(scores, "variance") == pytest.approx(0.0625 / 2)
    assert diversity(scores, "tight") == pytest.approx(0.0625 * tight_factor)
    assert diversity(scores, "gap") == pytest.approx(np.log(0.75) - np.log(0.5) / 2)
    assert diversity(np.array([[1.0], [3.0]]), "squared") == 1


@settings(derandomize=True, deadline=None)
@given(log_probabilities)
def test_measures_are_finite_and_ordered_however_small_the_probabilities(scores):
    variance, tight, gap = (diversity(scores, measure) for measure in MEASURES)
    assert (variance >= 0).all()
    assert (variance <= tight + 1e-12).all()
    assert (tight <= gap + 1e-12).all()
    for measure in MEASURES:
        assert np.isfinite(diversity_gradient(scores, measure)).all()


@pytest.mark.parametrize("term", [*MEASURES, "squared"])
def test_torch_gives_what_numpy_gives(term):
    scores = -np.random.default_rng(0).exponential(size=(5, 9)).astype(np.float32)
    found = diversity_gradient(torch.from_numpy(scores), term, torch)
    np.testing.assert_allclose(found, diversity_gradient(scores, term), rtol=1e-6)


@pytest.mark.parametrize("term", [*MEASURES, "squared"])
def test_members_that_agree_have_no_diversity(term):
    scores = np.full((3, 4), -0.7)
    np.testing.assert_allclose(diversity(scores, term), 0, atol=1e-15)
    np.testing.assert_allclose(diversity_gradient(scores, term), 0, atol=1e-15)
