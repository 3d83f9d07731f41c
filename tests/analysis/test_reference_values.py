"""Figures computed independently on eight published CIFAR-10 networks, at delta = 0.05."""

from itertools import combinations

import numpy as np
import pytest

from analysis import analyze
from analysis.posthoc.subsets import size_curve, subset_losses
from analysis.scores import scan
from analysis.sources.arrays import from_arrays


@pytest.fixture(scope="module")
def path(shared_data):
    return shared_data / "predictions" / "cifar10_8nets.npz"


@pytest.fixture(scope="module")
def result(path):
    return analyze(path)


@pytest.mark.parametrize(
    ("loss", "key", "expected"),
    [
        ("cross_entropy", "ensemble", 0.12256297),
        ("cross_entropy", "member_mean", 0.17886935),
        ("cross_entropy", "diversity", 0.00670322),
        ("cross_entropy", "diversity_tight", 0.01705566),
        ("cross_entropy", "bound", 0.17216613),
        ("zero_one", "ensemble", 0.0353),
        ("zero_one", "member_mean", 0.049425),
        ("zero_one", "diversity", 0.01940625),
        ("zero_one", "bound", 0.120075),
    ],
)
def test_decomposition(result, loss, key, expected):
    assert result.losses[loss][key] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("first_order", 0.11750859),
        ("tandem", 0.14997857),
        ("c_bound", 0.16883428),
        ("cctnd", 0.15010472),
        ("split_kl", 0.15129375),
        ("ccpbb", 0.15556177),
        ("test_set_vote", 0.03848744),
        ("test_set_average", 0.03827919),
    ],
)
def test_certificates_at_uniform_weights(result, name, expected):
    assert result.certificates[name]["uniform"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"), [("first_order", 0.099165), ("tandem", 0.145260), ("cctnd", 0.145228)]
)
def test_optimised_certificates(result, name, expected):
    assert result.certificates[name]["optimized"] == pytest.approx(expected, abs=1e-4)


def test_the_direct_certificate_leads_and_good_networks_raise_no_warning(result):
    assert (result.size, result.examples) == (8, 10_000)
    assert result.lead_certificate["name"] == "test_set_average"
    assert "3.83%" in result.verdict["risk"] and "3.85%" in result.verdict["risk"]
    assert result.warnings == []


def test_four_networks_forecast_the_loss_of_all_eight(path, result):
    with np.load(path) as stored:
        scores = scan(from_arrays(stored["probs"], stored["labels"])).scores
    truth, misses, unforecast = result.losses["cross_entropy"]["ensemble"], [], []
    for four in map(list, combinations(range(8), 4)):
        some = type(scores)(
            scores.task, scores.labels, scores.predictions[four], scores.true_logs[four]
        )
        curve = size_curve(subset_losses(some), 4)
        assert curve.forecast.sizes[0] == 8
        misses.append(abs(curve.forecast.loss[0] / truth - 1))
        unforecast.append(abs(curve.mean[-1] / truth - 1))
    print(f"Off by {np.mean(misses):.2%} on average; {np.mean(unforecast):.2%} with no forecast.")
    assert np.mean(misses) <= 0.03 < np.mean(unforecast)
