"""New inputs are read by what training decided, whatever their form and their neighbours."""

import datetime
import decimal
import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.source import TableSource
from analysis.io.table import from_frame
from members.data.preprocessing import Preprocessor

N = 120
COUNT = np.arange(N)
DAYS = pd.date_range("2024-01-01", periods=N)
LONG = 510_000_000_000_000_001


@pytest.fixture
def trained(load):
    """The stored preprocessing of a table with these cells in its column x."""

    def trained(cells, **settings):
        frame = pd.DataFrame({"x": cells, "other": np.sin(COUNT), "y": COUNT / 7})
        data = load(frame, target="y", validation=0, test=0, **settings)
        return Preprocessor.from_json(json.loads(json.dumps(data.preprocessor.to_json())))

    return trained


def prepared(preprocessor, cells):
    return preprocessor.prepare({"x": list(cells), "other": [0.0] * len(cells)})


def read(preprocessor, *cells):
    """What the cells are taken for. Few rows and many go different ways, and must agree."""
    column = preprocessor.encoder.columns[0]
    few, many = (prepared(preprocessor, cells * n).values[: len(cells), 0] for n in (1, 70))
    np.testing.assert_array_equal(few, many)
    return [column.label(value) for value in few]


TRAINED = {
    "booleans": COUNT % 2 == 1,
    "flags": COUNT % 2,
    "numbered": pd.Categorical(COUNT % 9),
    "rooms": np.resize(["1", "7", "9+"], N),
    "codes": np.resize(["007", "A12"], N),
    "alike codes": np.resize(["01", "001"], N),
    "long codes": pd.Categorical(COUNT % 3 * 2 + LONG),
    "masked": [f"{n % 30 * 31 + 21:03}xx" for n in COUNT],
    "amounts": COUNT / 4 + 5,
    "percent": [f"{n}%" for n in COUNT],
    "dollars": [f"${n * 99:,}.50" for n in COUNT],
    "german": [f"1.{n:03},5" for n in COUNT],
    "kilos": [f"{n} kg" for n in COUNT],
    "iso": DAYS.strftime("%Y-%m-%d"),
    "day first": DAYS.strftime("%d/%m/%Y"),
    "month first": DAYS.strftime("%m/%d/%Y"),
    "tokyo": DAYS.tz_localize("Asia/Tokyo"),
    "offset": DAYS.strftime("%Y-%m-%d 00:00-03:30"),
    "offsets": DAYS.tz_localize("Europe/Oslo").astype(str),
    "clock": [f"{n % 24:02}.{n % 4 * 15:02}.00" for n in COUNT],
}
UTC_MIDNIGHT = pd.Timestamp("2024-03-01", tz="UTC")


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("booleans", (True, 1, 1.0, "TRUE", "1", " 1.0", np.True_), "true"),
        ("flags", (True, 1, "TRUE", "1.0", decimal.Decimal(1)), 1),
        ("numbered", (7, 7.0, "7", "7.0", "7,00", decimal.Decimal("7.00")), "7"),
        ("numbered", (True, "true"), "1"),
        ("rooms", (7, 7.0, "7.0"), "7"),
        ("codes", ("007", 7, 7.0), "007"),
        ("codes", ("07", None, "NA"), None),
        ("long codes", (LONG, str(LONG), decimal.Decimal(LONG)), str(LONG)),
        ("masked", ("052xx", "052XX"), "052xx"),
        ("amounts", (1.234, "1.234", "$1.234", "1.2340"), 1.234),
        ("percent", ("20%", 0.2, "0.2"), 0.2),
        ("dollars", ("$1,234", "1,234", "USD 1234", 1234), 1234),
        ("german", ("1.234", "1.234,0", 1234), 1234),
        ("kilos", ("3 kg", "3kg", 3, "3"), 3),
        (
            "iso",
            ("2024-11-25", "25/11/2024", "11/25/24", "25 Nov 2024", "2024-11-25T00:00Z", 20241125),
            "2024-11-25",
        ),
        ("iso", ("9999-12-31", datetime.date(9999, 12, 31)), "9999-12-31"),
        ("iso", (datetime.datetime(1500, 1, 2, 15), "1500/1/2 3:00 PM"), "1500-01-02 15:00:00"),
        ("day first", ("02/11/2024", "2.11.2024", "2024-11-02"), "2024-11-02"),
        ("month first", ("02/11/2024", datetime.date(2024, 2, 11)), "2024-02-11"),
        (
            "tokyo",
            (
                UTC_MIDNIGHT,
                datetime.datetime(2024, 3, 1, 9),
                "2024-03-01 09:00",
                "2024-03-01T00:00Z",
            ),
            "2024-03-01 09:00:00",
        ),
        ("offset", (UTC_MIDNIGHT, "2024-02-29 20:30"), "2024-02-29 20:30:00"),
        ("clock", ("18.00.00", "18:00", "6:00 pm", datetime.time(18)), "18:00:00"),
    ],
)
def test_equal_values_are_equal_alone_and_together(trained, kind, cells, expected):
    preprocessor = trained(TRAINED[kind])
    assert [read(preprocessor, cell)[0] for cell in cells] == [expected] * len(cells)
    assert read(preprocessor, *cells) == [expected] * len(cells)
    assert not prepared(preprocessor, cells).doubts


@pytest.mark.parametrize(
    ("kind", "cells", "cause"),
    [
        ("amounts", ["20%"], "is in '%', and training had no unit"),
        ("amounts", ["1,234"], "may be 1234 or 1.234"),
        ("german", ["1.234", "1.5"], "may be 1.234 or 1234"),
        ("dollars", ["€5"], "is in '€'"),
        ("kilos", ["3", "4", "5 lb"], "is in 'lb'"),
        ("alike codes", [1], "any of several codes"),
        ("long codes", [float(LONG)], "may have lost digits"),
        ("iso", ["02/11/2024"], "did not tell which number is the day"),
        ("iso", ["02/11/2024", "11/25/2024"], "did not tell which number is the day"),
        ("iso", ["2024-13-01"], "not a date"),
        ("day first", ["11/25/2024"], "the day came first"),
        ("iso", ["2024-03-01 09:00+09:00"], "had no time zone"),
        ("iso", [UTC_MIDNIGHT.tz_convert("Asia/Tokyo")], "had no time zone"),
        ("offsets", ["2024-03-01 09:00"], "several offsets"),
        ("tokyo", ["2024-03-01 09:00 CST"], "not a date"),
    ],
)
def test_a_conflict_or_an_ambiguity_is_refused_by_name(trained, kind, cells, cause):
    with pytest.raises(InputError, match=f"column 'x' .*{cause}"):
        prepared(trained(TRAINED[kind]), cells)


@pytest.mark.parametrize(
    ("kind", "cells"), [("percent", [0.2, 20]), ("iso", ["25/11/2024", "02/11/2024"])]
)
def test_a_possible_misreading_is_a_doubt_about_its_rows(trained, kind, cells):
    found = prepared(trained(TRAINED[kind]), cells)
    (doubt,) = found.doubts
    assert "'x'" in doubt and found.warned_rows[doubt].tolist() == [1]


def test_masked_postcodes_are_categories(trained):
    assert trained(TRAINED["masked"]).encoder.columns[0].kind == "category"


def test_a_column_that_is_empty_in_every_chunk_is_named(trained):
    preprocessor = trained(TRAINED["amounts"])
    for cells, warnings in (([1, None, None], 0), ([None] * 3, 1)):
        said = Diagnostics()
        source = TableSource(from_frame(pa.table({"x": cells, "other": [0, 0, 0]})))
        for chunk in source.chunks(size=1):
            preprocessor.prepare(chunk, diagnostics=said)
        assert said.warnings == ["Column 'x' is wholly empty, unlike in training."] * warnings
        assert not said.doubts
    assert not prepared(trained([None, *COUNT[1:] / 3]), [None]).warnings


def test_long_decimals_are_kept_as_they_came(trained):
    ids = pa.array(map(decimal.Decimal, (LONG, LONG + 1)), pa.decimal128(38, 0))
    found = trained(COUNT / 3).prepare(pa.table({"x": [1, 2], "other": [0, 0], "id": ids}))
    assert list(map(int, found.kept(["id"])["id"].to_pylist())) == [LONG, LONG + 1]


def test_a_schema_from_a_sample_takes_in_all_training_rows(load):
    frame = pd.DataFrame({"n": COUNT / 3, "c": np.resize(["a", "c"], N), "d": DAYS, "y": 0.5})
    schema = load(frame, target="y").preprocessor.encoder
    rest = pd.DataFrame({"n": [None], "c": "b", "d": pd.Timestamp("2025-01-01")})
    number, category, date = schema.refitted([frame, rest]).columns
    assert number.flag_blanks and category.categories == ["a", "b", "c"]
    assert list(map(date.label, date.span)) == ["2024-01-01", "2025-01-01"]


def test_a_compiled_schema_pickles_without_its_lookups(trained):
    preprocessor = trained(TRAINED["rooms"])
    before = pickle.dumps(preprocessor)
    assert read(preprocessor, "7.0") == ["7"]
    assert len(pickle.dumps(preprocessor)) == len(before)


@pytest.mark.parametrize("as_file", [True, False])
def test_a_target_of_codes_is_never_silently_regression(load, as_file):
    def loaded(codes):
        frame = pd.DataFrame({"x": np.sin(COUNT), "y": np.resize(codes, N)})
        return load(frame.to_csv(index=False) if as_file else frame, target="y")

    assert loaded(["250.01", "038.9", "428.0"]).info.names == ["038.9", "250.01", "428.0"]
    with pytest.raises(InputError, match=r"'000.5', which may be a code .* Set data.task"):
        loaded([f"{n:03}.5" for n in COUNT])
    if not as_file:
        assert "If they are codes" in loaded(["250.01", "401.9", "428.0"]).warnings[0]
