import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from analysis.io.errors import InputError
from members.data.preprocessing import Preprocessor

WHOLE = {"validation": 0, "test": 0}


def reloaded(data):
    return Preprocessor.from_json(json.loads(json.dumps(data.preprocessor.to_json())))


@pytest.fixture
def data(load, people):
    return load(people, target="bought", **WHOLE)


@pytest.mark.parametrize(
    "form",
    [
        lambda f: f,
        lambda f: f.iloc[:, ::-1].assign(extra="x"),
        lambda f: f.drop(columns="bought").rename(columns=str.upper),
        lambda f: f.astype(str),
        lambda f: f.convert_dtypes(),
        lambda f: f.to_dict("records"),
        lambda f: f.to_dict("list"),
        lambda f: f.to_numpy(),
    ],
)
def test_new_inputs_are_encoded_as_in_training(data, people, batch, form):
    assert batch(reloaded(data).prepare(form(people)).split).equal(batch(data.splits["train"]))


@pytest.mark.parametrize("row", [0, 3])
@pytest.mark.parametrize("header", [True, False])
def test_one_row(load, people, batch, tmp_path, row, header):
    style = {"index": False, "header": header, "sep": ";", "decimal": ","}
    data = load(people.to_csv(**style), target=-1, **WHOLE)
    one = people.drop(columns="bought")[row : row + 1]
    one.to_csv(tmp_path / "one.csv", **style)
    for raw in (tmp_path / "one.csv", one, one.iloc[0], one.iloc[0].to_dict()):
        found = batch(reloaded(data).prepare(raw).split)
        assert found.equal(data.splits["train"].inputs(np.array([row])))


def test_unseen_categories_and_blanks(data, people, batch):
    prepared = reloaded(data).prepare({"age": None, "income": "?", "city": "Lima", "change": None})
    (inputs,) = batch(prepared.split).tolist()
    assert inputs[0] == pytest.approx(
        (people["age"].median() - people["age"].mean()) / people["age"].std(ddof=0)
    )
    assert inputs[2:5] == [0, 0, 0] and inputs[6] == 1
    assert "'Lima'" in prepared.warnings[0]


def test_category_matches_in_another_case(data, people, batch):
    prepared = reloaded(data).prepare(people.assign(city=people["city"].str.upper() + "."))
    assert batch(prepared.split).equal(batch(data.splits["train"])) and not prepared.warnings


def test_missing_last_cell_without_a_header_shifts_no_column(load, people, tmp_path):
    style = {"index": False, "header": False}
    people = people[["bought", "age", "income", "change"]]
    data = load(people.to_csv(**style), target=0, **WHOLE)
    people[3:4].to_csv(tmp_path / "one.csv", **style)
    found = reloaded(data).prepare(tmp_path / "one.csv").split.inputs(np.array([0]))
    assert found.equal(data.splits["train"].inputs(np.array([3])))


@pytest.mark.parametrize("separator", [":", ","])
def test_declared_separator_is_remembered_but_not_required(
    load, people, batch, tmp_path, separator
):
    data = load(people.to_csv(sep=":", index=False), target="bought", separator=":", **WHOLE)
    people.to_csv(tmp_path / "new.csv", sep=separator, index=False)
    found = reloaded(data).prepare(tmp_path / "new.csv").split
    assert batch(found).equal(batch(data.splits["train"]))


def test_skipped_empty_rows_are_reported(data, tmp_path):
    text = 'age,income,city,change\n1,2,"Os\n\nlo",3\n1,2,Oslo,3\n,,,\n\n1,2,Oslo,3\n,,,\n\n'
    (tmp_path / "new.csv").write_text(text)
    prepared = reloaded(data).prepare(tmp_path / "new.csv")
    assert len(prepared.split) == 3 and "skipped 3 empty rows" in prepared.warnings[0]


def test_missing_column_is_named(data, people):
    with pytest.raises(InputError, match="lacks the columns 'age', 'city'"):
        reloaded(data).prepare(people.drop(columns=["age", "city"]))


def test_images_as_files_or_pixels(load, batch, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)
    data = load((pixels, [0, 1, 0, 1]), **WHOLE)
    expected, preprocessor = batch(data.splits["train"]), reloaded(data)
    files = [tmp_path / f"{index}.png" for index in range(4)]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file)
    for raw in (pixels, pixels.transpose(0, 3, 1, 2), tmp_path, files):
        assert batch(preprocessor.prepare(raw).split).equal(expected)
    for raw in (pixels[0], files[0], Image.open(files[0])):
        assert batch(preprocessor.prepare(raw).split).equal(expected[:1])
    with pytest.raises(InputError, match="uint8 pixels"):
        preprocessor.prepare(pixels.ravel())


def test_array_of_the_wrong_shape(load):
    data = load((np.random.default_rng(0).normal(size=(9, 3)), np.arange(9) % 2))
    with pytest.raises(InputError, match=r"shape \[3\], not \[4\]"):
        reloaded(data).prepare(np.zeros((2, 4)))


def test_newer_or_damaged_format(data):
    stored = data.preprocessor.to_json()
    with pytest.raises(InputError, match="Upgrade"):
        Preprocessor.from_json(stored | {"format": 99})
    with pytest.raises(InputError, match="damaged"):
        Preprocessor.from_json(stored | {"columns": 3})


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_sample_encodes_as_it_did(batch, version):
    file = Path(__file__).with_name(f"preprocessing_format_{version}.json")
    sample = json.loads(file.read_bytes())
    for stored, inputs, expected in sample.values():
        raw = np.array(inputs, np.float32) if stored["kind"] == "images" else inputs
        found = batch(Preprocessor.from_json(stored).prepare(raw).split)
        np.testing.assert_allclose(found, expected, atol=1e-6)
