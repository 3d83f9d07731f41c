import numpy as np
import pytest
from scipy import stats

from analysis.intervals import over_seeds, paired, unpaired


def test_the_interval_over_seeds_is_students():
    values = [0.41, 0.47, 0.44]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert over_seeds(values)["interval"] == pytest.approx(list(expected))
    assert over_seeds([0.41]) == {"mean": 0.41, "interval": None}


def test_with_one_seed_it_is_the_paired_t_interval():
    ours, theirs = np.random.default_rng(0).random((2, 1, 40))
    expected = stats.ttest_rel(ours[0], theirs[0]).confidence_interval()
    assert paired(ours, theirs).interval == pytest.approx(list(expected))


def test_repeating_a_seed_adds_no_certainty():
    ours, theirs = np.random.default_rng(0).random((2, 1, 40))
    repeated = paired(ours.repeat(5, axis=0), theirs.repeat(5, axis=0))
    assert repeated.interval == pytest.approx(paired(ours, theirs).interval)


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("luck_of_training", [0, 0.1, 0.3, 0.6, 3])
@pytest.mark.parametrize("luck_of_examples", [0, 1])
@pytest.mark.slow
def test_the_interval_covers_the_true_difference(seeds, luck_of_training, luck_of_examples):
    rng, repeats, covered = np.random.default_rng(seeds), 600, 0
    for _ in range(repeats):
        gaps = luck_of_training * rng.normal(size=(seeds, 1)) + rng.normal(size=(seeds, 100))
        gaps += luck_of_examples * rng.normal(size=100)
        low, high = paired(gaps, np.zeros_like(gaps)).interval
        covered += low <= 0 <= high
    # Three standard errors of the simulation below 95%.
    assert covered / repeats >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / repeats)


def test_two_samples_of_one_size_and_spread_get_students_margin():
    first = np.random.default_rng(0).random(40)
    low, high = unpaired(first + 1, first).interval
    assert (low + high) / 2 == pytest.approx(1)
    assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 39) * first.std(ddof=1) / 20**0.5)


@pytest.mark.parametrize("loss", [lambda u: u < 0.03, lambda u: np.log(u) ** 2])
def test_a_small_sample_of_rare_large_losses_seldom_shows_a_false_change(loss):
    draws = loss(np.random.default_rng(0).random((600, 530)))
    assert np.mean([unpaired(row[:30], row[30:]).sign != 0 for row in draws]) <= 0.05
