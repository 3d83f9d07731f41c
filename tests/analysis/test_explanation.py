"""The explanations of models whose truth is known, without training any."""

import itertools

import numpy as np
import pytest

from analysis.explanation.input_drift import FALSE_ALARMS, DriftMeter
from analysis.explanation.model import ColumnModel
from analysis.explanation.result import Sample, explain_model
from analysis.explanation.shapley import contributions
from analysis.explanation.summary import DataSummary
from analysis.io.columns import UNSEEN, Column, Columns
from analysis.predictor import Predictor

NOTHING = Columns.of([], np.empty((0, 0)))


def numbers(values):
    return Columns.of([Column(f"x{j}") for j in range(values.shape[1])], values)


def model_of(functions, pool):
    def outputs(sources):
        rows = np.take_along_axis(pool, sources, axis=0)
        return np.array([function(rows) for function in functions])[:, :, None]

    return ColumnModel(Predictor.uniform("regression", len(functions)), outputs, pool.shape[1])


def explained(seed, slopes, rows=400):
    """The truth is 3 x0 + x1 and unit noise. Each member is linear, with its own slopes."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    y = x @ [3, 1, 0, 0] + rng.normal(size=rows)
    model = model_of([lambda x, own=own: x @ own for own in slopes], x)
    return explain_model(Sample(model, numbers(x), y[:, None], np.ones(rows)), "test", {0: "y"}, 1)


def test_intervals_cover_the_true_importance_and_zero_for_noise():
    slopes = [[3, 1, 0.2, 0]]  # The model has overfitted x2.
    runs = [explained(seed, slopes).importance for seed in range(200)]
    assert all([each.column for each in run[:2]] == ["x0", "x1"] for run in runs)
    loss = 1 + 0.2**2
    for column, slope in {"x0": 3, "x1": 1, "x2": 0, "x3": 0}.items():
        truth = np.sqrt(loss + 2 * slope**2) - np.sqrt(loss)
        found = [each for run in runs for each in run if each.column == column]
        assert np.mean([each.importance for each in found]) == pytest.approx(truth, abs=0.03)
        assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.9


def test_disagreement_goes_to_the_columns_whose_slopes_differ():
    found = explained(0, [[3, 1.1, 0.3, 0], [3, 0.9, -0.3, 0]], rows=20_000)
    fractions = {each.column: each.disagreement for each in found.importance}
    assert fractions == pytest.approx({"x0": 0, "x1": 0.1, "x2": 0.9, "x3": 0}, abs=0.02)


def test_an_effect_curve_has_the_slope_and_the_members_range():
    effects = explained(0, [[3, 1.5, 0, 0], [3, 0.5, 0, 0]]).effects
    assert [each.column for each in effects] == ["x0", "x1"]
    x, effect = np.array(effects[1].values), effects[1]
    np.testing.assert_allclose(np.diff(effect.mean), np.diff(x))
    np.testing.assert_allclose(np.subtract(effect.high, effect.low), np.abs(x), atol=1e-12)


def test_contributions_match_a_linear_truth():
    rng, slopes = np.random.default_rng(0), np.array([2.0, -1, 0, 0.5])
    train = rng.exponential(size=(1001, 4))
    background = DataSummary.fit(numbers(train), NOTHING, None).background
    assert not np.isin(background, train).any()
    pool = np.concatenate([train[:3], background])
    model = model_of([lambda x: x @ slopes + 7], pool)
    found, base = contributions(model, np.arange(3), np.arange(3, len(pool)))
    np.testing.assert_allclose(found[:, :, 0], slopes * (train[:3] - train.mean(0)), atol=1e-9)
    np.testing.assert_allclose(base, train.mean(0) @ slopes + 7)


def test_two_columns_share_their_interaction_as_exact_shapley_values_do():
    pool = np.array([[2.0, 3, 5], *[[0, 0, 0]] * 8])
    model = model_of([lambda x: x[:, 0] * x[:, 1] + x[:, 2]], pool)
    found, _ = contributions(model, np.array([0]), np.arange(1, 9))
    np.testing.assert_allclose(found[0, :, 0], [3, 3, 5])


COLUMNS = [
    Column("amount"),
    Column("count"),
    Column("shop", "category", ["a", "b", "c"]),
    Column("customer", "category", [str(code) for code in range(3000)]),
]


def shop_rows(rng, rows, known=None):
    amount = np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(size=rows))
    customer = rng.integers(3000, size=rows)
    if known is not None:
        customer = np.where(np.isin(customer, known), customer, UNSEEN)
    shop = rng.choice(3, rows, p=[0.6, 0.3, 0.1])
    return np.column_stack([amount, rng.poisson(1, rows), shop, customer])


def drift_of(train, new, time=None):
    meter = DriftMeter(DataSummary.fit(Columns.of(COLUMNS, train), NOTHING, time))
    for chunk in np.array_split(new, 3):
        meter.add(Columns.of(COLUMNS, chunk))
    return {each.column: each for each in meter.results()}


@pytest.mark.parametrize(("trained", "new"), list(itertools.product([60, 2000], [20, 2000])))
def test_clean_data_raises_false_alarms_no_more_often_than_stated(trained, new):
    rng, alarms = np.random.default_rng(0), []
    for _ in range(100):
        train = shop_rows(rng, trained)
        found = drift_of(train, shop_rows(rng, new, known=train[:, 3]))
        alarms.append(any(each.drifted for each in found.values()))
    assert np.mean(alarms) <= FALSE_ALARMS


@pytest.mark.parametrize(
    ("column", "rows", "value", "change"),
    [
        (0, slice(None, None, 12), np.nan, "(missing)"),
        (1, slice(None, None, 3), 9, "above "),
        (2, slice(None, None, 4), 2, "'c'"),
        (2, slice(None, None, 14), UNSEEN, "(rare or unseen)"),
        (3, slice(None, None, 3), 7, ""),
    ],
)
def test_a_planted_drift_is_found_in_its_column_alone(column, rows, value, change):
    rng = np.random.default_rng(0)
    train, new = shop_rows(rng, 30_000), shop_rows(rng, 5000)
    new[rows, column] = value
    found = drift_of(train, new)
    assert [name for name, each in found.items() if each.drifted] == [COLUMNS[column].name]
    assert found[COLUMNS[column].name].change.startswith(change)


def test_many_rows_do_not_flag_a_small_shift_or_the_passing_of_time():
    rng = np.random.default_rng(0)
    train, new = shop_rows(rng, 50_000), shop_rows(rng, 300_000)
    new[:, 0] *= 1.1
    new[:, 1] += 100
    found = drift_of(train, new, time="count")
    assert 0.02 < found["amount"].distance < 0.05 and found["count"].distance > 0.95
    assert not any(each.drifted for each in found.values())
