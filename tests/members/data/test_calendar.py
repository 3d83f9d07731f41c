"""The cycles of dates, the trend beyond training, and data.time as an input."""

import numpy as np
import pandas as pd
import pytest

from members.data.tabular.calendar import CYCLES

WHOLE = {"validation": 0, "test": 0}


def series(moments):
    count = np.arange(len(moments))
    return pd.DataFrame({"when": moments, "x": np.sin(count), "y": count / 7})


def dates(freq, count, **options):
    return pd.date_range("2020-01-06", periods=count, freq=freq, **options)


def features(data, cell):
    """By name, for the date column."""
    schema = data.preprocessor.encoder
    names = [name for cycle in schema.columns[0].cycles for name in CYCLES[cycle].features]
    (row,) = schema.transform(pd.DataFrame({"when": [cell], "x": 0}))
    return dict(zip(["trend", *names], row[schema.slices()[0]].tolist(), strict=True))


@pytest.mark.parametrize(
    ("moments", "calendar", "cycles"),
    [
        (dates("h", 30), "auto", []),
        (dates("h", 30), True, ["day", "week", "year"]),
        (dates("h", 100), "auto", ["day"]),
        (dates("6h", 100), "auto", ["day", "week"]),
        (dates("6h", 3000), "auto", ["day", "week", "year"]),
        (dates("6h", 3000), False, []),
        (dates("D", 730), "auto", ["week", "year"]),
        (dates("D", 730, tz="Europe/Oslo").tz_convert("UTC"), "auto", ["week", "year"]),
        (dates("W", 150), "auto", ["year"]),
        (dates("MS", 60), True, ["year"]),
        (dates("YS", 60), "auto", []),
    ],
)
def test_cycles_follow_the_resolution_and_the_span(load, moments, calendar, cycles):
    data = load(series(moments), target="y", calendar=calendar, **WHOLE)
    assert data.preprocessor.encoder.columns[0].cycles == cycles


def test_cycles_follow_the_clock_of_trainings_zone(load):
    data = load(series(dates("5h", 200, tz="America/New_York")), target="y", **WHOLE)
    for utc in ("2024-01-07 23:00Z", "2024-07-07 22:00Z"):  # Sundays at 18:00.
        found = features(data, utc)
        assert (found["hour_sin"], found["hour_cos"]) == pytest.approx((-1, 0), abs=1e-6)
        assert [day for day in CYCLES["week"].features if found[day]] == ["Sunday"]


def test_the_trend_stays_level_beyond_training_while_the_cycles_go_on(load):
    data = load(series(dates("D", 800)), target="y", **WHOLE)
    last, later, latest = (
        features(data, day) for day in ("2022-03-15", "2023-03-15", "9999-01-01")
    )
    assert last["trend"] == later["trend"] == latest["trend"] == pytest.approx(3**0.5, abs=0.01)
    assert features(data, "1900-01-01")["trend"] == pytest.approx(-last["trend"])
    assert later["season_sin"] == pytest.approx(last["season_sin"], abs=0.01)
    assert (last["Tuesday"], later["Wednesday"]) == (1, 1)


def test_the_trend_of_the_time_column_cannot_single_out_the_last_days(load):
    data = load(series(dates("h", 400)), target="y", time="when")
    train, test = (data.splits[name].features[:, 0] for name in ("train", "test"))
    levels, counts = np.unique(train, return_counts=True)
    assert counts.tolist() == [70] * 4 and set(test) == {levels[-1]}


def test_the_time_column_is_an_input_that_new_rows_may_lack(load):
    frame = series(dates("h", 200))
    data = load(frame, target="y", time="when")
    assert data.preprocessor.encoder.columns[0].cycles == ["day"]
    assert not data.preprocessor.prepare(frame).warnings
    without = data.preprocessor.prepare(frame[["x"]])
    (warning,) = without.warnings
    assert "'when' (data.time)" in warning and not without.doubts
    assert not without.split.features[:, 1:4].any()


@pytest.mark.parametrize("settings", [{"calendar": False}, {"drop": "when"}])
def test_the_time_column_can_stay_out(load, settings):
    data = load(series(dates("h", 200)), target="y", time="when", **settings)
    assert [column.name for column in data.preprocessor.encoder.columns] == ["x"]


@pytest.mark.parametrize("memory_gb", [None, 0])
def test_each_split_has_its_first_and_last_date(load, memory_gb):
    text = series(dates("D", 100).strftime("%d/%m/%Y")).to_csv(index=False)
    data = load(text, target="y", time="when", validation=0.2, test=0.1, memory_gb=memory_gb)
    assert data.provenance["test"].periods == {
        "train": ["2020-01-06", "2020-03-15"],
        "validation": ["2020-03-16", "2020-04-04"],
        "test": ["2020-04-05", "2020-04-14"],
    }
    assert any("test 2020-04-05 to 2020-04-14" in note for note in data.notes)
