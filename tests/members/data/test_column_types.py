"""What a column is taken for, and that each remedy in a message works."""

import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

from analysis.io.errors import InputError
from members.data.loading import load_data
from members.data.preprocessing import Preprocessor
from members.data.settings import MEMORY, DataSettings

RAW = {"target": "y", "scaling": "none", "validation": 0, "test": 0}
N = 60
COUNT = np.arange(N)


def table(x, y=COUNT / 7, name="x"):
    return pd.DataFrame({name: x, "other": np.sin(COUNT), "y": y})


def kinds(data):
    return {column.name: column.kind for column in data.preprocessor.encoder.columns}


@pytest.fixture(params=["file", "frame"])
def load_as(request, load):
    def load_as(frame, **settings):
        source = frame.to_csv(index=False) if request.param == "file" else frame
        return load(source, **RAW | settings)

    return load_as


DAYS = pd.date_range("2024-01-01", periods=N)
VALUES = {
    "unit": ([f"{n * 19 + 800} CC" for n in COUNT], "number", COUNT * 19 + 800),
    "repeated unit": ([f"{n % 3},5m²" for n in COUNT], "number", COUNT % 3 + 0.5),
    "compact date and time": (DAYS.strftime("%Y%m%dT120000"), "date", COUNT + 19723.5),
    "compact date": (DAYS.strftime("%Y%m%d").astype(int), "date", COUNT + 19723),
    "eight digits": (COUNT + 20240100, "number", COUNT + 20240100),
    "clock": ([f"{n % 24}:30" for n in COUNT], "time", COUNT % 24 + 0.5),
    "am and pm": ([f"{n % 11 + 1}:15 PM" for n in COUNT], "time", COUNT % 11 + 13.25),
    "time objects": ((DAYS + pd.Timedelta(hours=6)).time, "time", [6] * N),
}


@pytest.mark.parametrize("form", VALUES)
def test_spelled_values_become_numbers(load_as, batch, form):
    cells, kind, expected = VALUES[form]
    data = load_as(table(cells))
    assert (kinds(data)["x"], data.warnings) == (kind, [])
    stored = Preprocessor.from_json(json.loads(json.dumps(data.preprocessor.to_json())))
    for split in (data.splits["train"], stored.prepare(table(cells)).split):
        np.testing.assert_array_equal(batch(split)[:, 0], np.float32(expected))


def test_another_unit_than_in_training_is_refused(load_as):
    preprocessor = load_as(table([f"{n} kg" for n in COUNT])).preprocessor
    assert not preprocessor.prepare({"x": 3, "other": 0}).warnings
    with pytest.raises(InputError, match="'x' is in 'lb', and training had 'kg'"):
        preprocessor.prepare({"x": "3 lb", "other": 0})


@pytest.mark.parametrize(
    ("spell", "warning"),
    [
        (lambda n: f"{'$€'[n % 2]}{n}", "'x' mixes '$', '€'"),
        (lambda n: f"{n}{'%' * (n % 2)}", "'x' mixes percentages and plain numbers"),
        (lambda n: f"{n} {('kg', 'lb')[n % 2]}", "'x' mixes the units 'kg', 'lb'"),
        (lambda n: f"25/03/{40 + n}", "'x' has two-digit years"),
    ],
)
def test_a_column_that_means_several_things_is_named(load_as, spell, warning):
    assert warning in load_as(table(list(map(spell, COUNT)))).warnings[0]


@pytest.mark.parametrize("source", ["pandas", "polars", "parquet"])
def test_a_declared_category_is_believed(load, tmp_path, source):
    frame = table(pd.Categorical(COUNT % 3 * 100 + 1), pd.Categorical(COUNT % 4 + 0.5))
    frame.to_parquet(tmp_path / "t.parquet")
    polars = pl.from_pandas(frame.astype(str)).cast({"x": pl.Categorical, "y": pl.Categorical})
    data = load({"pandas": frame, "polars": polars}.get(source, tmp_path / "t.parquet"), **RAW)
    assert (kinds(data)["x"], data.info.task, data.info.outputs) == (
        "category",
        "classification",
        4,
    )


def test_codes_with_leading_zeros_are_categories(load_as, batch):
    codes = np.resize(["01001", "00601", "94000"], N)
    data = load_as(table(codes, codes))
    assert (kinds(data)["x"], data.info.names) == ("category", ["00601", "01001", "94000"])
    as_pandas_reads_them = data.preprocessor.prepare(table(codes.astype(int)))
    assert batch(as_pandas_reads_them.split).equal(batch(data.splits["train"]))


@pytest.mark.parametrize("name", ["", "index"])
@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (COUNT + 1970, "number"),
        (COUNT % 7 * 13, "number"),
        (COUNT, None),
        (np.random.default_rng(0).permutation(3 * N)[:N], None),
    ],
)
def test_a_column_is_an_index_by_its_values(load_as, name, cells, kind):
    assert kinds(load_as(table(cells, name=name))).get(name or "Unnamed: 0") == kind


def test_a_class_called_na_is_named_and_can_be_kept(load_as):
    frame = table(["NA", *COUNT[1:] / 3], np.resize(["NA", "EU", "APAC"], N))
    assert re.search("'NA' counts as missing.*data.categorical", load_as(frame).warnings[0])
    assert load_as(frame, categorical="y").info.names == ["APAC", "EU", "NA"]


def remedies(message):
    """The settings that a message about the column x or the target offers."""
    if listed := re.search(r"data\.missing to (\[.*?\])", message):
        yield {"missing": json.loads(listed[1])}
    for key in re.findall(r"data\.(categorical|numeric|drop)\b", message):
        yield {key: ["x"]}
    if "data.task to classification" in message:
        yield {"task": "classification"}


@pytest.mark.parametrize(
    ("frame", "offered"),
    [
        (table([np.inf, -np.inf, *COUNT[2:] / 3]), ["missing", "categorical"]),
        (table(["12o", *map(str, COUNT[1:] / 3)]), ["missing", "categorical"]),
        (table(["?!", "NA", *map(str, COUNT[2:] / 3)]), ["missing", "categorical"]),
        (table(["soon", *DAYS[1:].strftime("%Y-%m-%d")]), ["missing", "drop"]),
        (table([f"0{n % 9 + 1}/02/2024" for n in COUNT]), ["drop"]),
        (table(COUNT, [np.inf, *COUNT[1:] / 3]), ["missing"]),
        (table(COUNT, ["high", *map(str, COUNT[1:] % 3 / 2)]), ["missing", "task"]),
        (pd.DataFrame({"x": [np.inf, *np.arange(2000) / 3], "y": 0.5}), ["missing"]),
    ],
)
def test_each_remedy_for_a_refusal_works(load_as, frame, offered):
    with pytest.raises(InputError) as caught:
        load_as(frame)
    found = list(remedies(str(caught.value)))
    assert [key for remedy in found for key in remedy] == offered
    for remedy in found:
        assert len(load_as(frame, **remedy).splits["train"]) >= len(frame) - 1


@pytest.mark.parametrize(
    ("cells", "offered"),
    [
        (COUNT, ["numeric"]),
        ([f"{n:05}" for n in COUNT], ["numeric"]),
        ([f"name {n}" for n in COUNT], ["categorical"]),
        ([f"name {n}" for n in range(2000)], []),
    ],
)
def test_each_remedy_for_a_dropped_column_works(load_as, cells, offered):
    frame = pd.DataFrame({"x": cells, "other": 1.5, "y": 0.5})
    (note,) = [note for note in load_as(frame).notes if note.startswith("Dropped")]
    assert [key for remedy in remedies(note) for key in remedy] == offered
    assert all("x" in kinds(load_as(frame, **remedy)) for remedy in remedies(note))


@pytest.mark.parametrize("form", ["unit", "compact date and time", "clock"])
def test_data_numeric_takes_whatever_can_be_a_number(load_as, form):
    assert kinds(load_as(table(VALUES[form][0]), numeric="x"))["x"] == VALUES[form][1]


def test_prediction_offers_no_key_of_the_config(load_as):
    with pytest.raises(InputError, match=r"'x12', which is not a finite number\. Correct it\.$"):
        load_as(table(COUNT / 3)).preprocessor.prepare({"x": "x12", "other": 0})


def test_a_run_that_began_with_the_older_rules_goes_on_with_them():
    frame = table(np.resize(["01001", "00601", "94000"], N)).assign(
        size=[f"{n % 5} kg" for n in COUNT]
    )
    settings = DataSettings(source=MEMORY, target="y")
    resumed = load_data(
        settings, frame, resumes="9060a3a33b2b18f0490fd113c957cb67c43874471756f31a7fbfb2e6430dd806"
    )
    assert kinds(resumed) == {"x": "number", "other": "number", "size": "category"}
    assert kinds(load_data(settings, frame)) == {
        "x": "category",
        "other": "number",
        "size": "number",
    }
