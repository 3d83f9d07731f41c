import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from analysis.io import memory
from analysis.io.errors import InputError
from analysis.io.table import MAX_COLUMNS
from members.data.tabular.categories import MAX_CATEGORIES
from members.data.targets import MAX_CLASSES


def kinds(data):
    return {column.name: column.kind for column in data.preprocessor.encoder.columns}


def test_columns_are_inferred_and_reported(load, people):
    people["customer_id"] = np.arange(60) * 7 + 1000
    people["remark"] = [f"called on day {n}" for n in range(60)]
    people["nothing"] = None
    people["member"] = people["age"] > 40
    people["joined"] = pd.date_range("2024-01-01", periods=60)
    data = load(people, target="bought")
    assert kinds(data) == {
        **dict.fromkeys(("age", "income", "change"), "number"),
        **dict.fromkeys(("city", "member"), "category"),
        "joined": "date",
    }
    (dropped,) = [note for note in data.notes if note.startswith("Dropped")]
    assert "'customer_id', 'remark' (IDs or free text); 'nothing' (empty)" in dropped
    assert (data.info.task, data.info.names) == ("classification", ["no", "yes"])


def test_rarer_column_types(load, people, tmp_path):
    people["band"] = pd.cut(people["age"], 3)
    people["weight"] = [f"{n}.5 kg" for n in range(60)]
    people["bought"] = people["bought"].str.encode("ascii")
    table = pa.Table.from_pandas(people.astype({"band": str}))
    table = table.append_column("blob", pa.array([b"\xff"] * 60, pa.large_binary()))
    pq.write_table(table.append_column("list", [[[1.5]] * 60]), tmp_path / "t.parquet")
    for source in (people, tmp_path / "t.parquet"):
        data = load(source, target="bought")
        assert data.preprocessor.encoder.columns[4].width == 3
        assert data.info.names == ["no", "yes"]
    assert "'blob', 'list' (neither" in " ".join(data.notes) and kinds(data)["weight"] == "number"


def test_big_endian_arrays(load):
    x, y = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20) % 2
    assert load((x.astype(">f8"), y.astype(">i4"))).fingerprint == load((x, y)).fingerprint


def test_keras_conventions_are_pointed_out(load):
    x, y = np.random.default_rng(0).random((20, 8, 8, 3)), np.eye(2)[np.arange(20) % 2]
    one_hot, channels = load((x, y)).warnings
    assert "one-hot" in one_hot and "channels last" in channels


def test_config_overrides_the_inference(load, people):
    people["id"] = np.arange(60) * 7
    data = load(people, target="bought", drop="city", categorical=[0], numeric="id")
    assert kinds(data) == {
        "age": "category",
        "income": "number",
        "change": "number",
        "id": "number",
    }


def test_scaling_is_fitted_on_train_alone(load, people, batch):
    before = load(people, target="income")
    train = before.splits["train"]
    np.testing.assert_allclose(batch(train)[:, 0].mean(), 0, atol=1e-6)
    np.testing.assert_allclose(batch(train)[:, 0].std(correction=0), 1, rtol=1e-6)
    assert before.info.target_mean == pytest.approx([people["income"][train.rows].mean()])

    held_out = people.index.difference(train.rows)
    people.loc[held_out, ["age", "income", "change", "city"]] = [999, 0.5, 50.0, "Lima"]
    after = load(people, target="income")
    assert after.preprocessor.to_json() == before.preprocessor.to_json()
    assert after.info == before.info
    assert after.fingerprint != before.fingerprint


def test_missing_values_are_filled_and_flagged(load, batch):
    frame = pd.DataFrame({"a": [1, None, 2, 9], "b": ["u", "v", None, "u"], "y": [0, 1, 0, 1]})
    data = load(frame, target="y", scaling="none", validation=0, test=0)
    expected = [[1, 0, 1, 0, 0], [2, 1, 0, 1, 0], [2, 0, 0, 0, 1], [9, 0, 1, 0, 0]]
    assert batch(data.splits["train"]).tolist() == expected


def test_long_tails_are_compressed_unless_scaling_is_standard(load, batch):
    frame = pd.DataFrame({"a": np.exp(np.linspace(0, 20, 200)), "y": np.arange(200) % 2})
    auto, standard = (load(frame, target="y", scaling=how) for how in ("auto", "standard"))
    assert batch(auto.splits["train"]).max() < 3 < batch(standard.splits["train"]).max()


@pytest.mark.parametrize(
    ("values", "task", "names"),
    [
        (["b", "a", "None"], "classification", ["None", "a", "b"]),
        ([True, False], "classification", [False, True]),
        ([-1, 1], "classification", [-1, 1]),
        ([2.0, 0.0, 1.0], "classification", [0, 1, 2]),
        (["007", "010"], "classification", ["007", "010"]),
        ([0.5, 1, 2], "regression", ["y"]),
        (list(range(100, 160)), "regression", ["y"]),
    ],
)
def test_task_and_labels(load, people, values, task, names):
    info = load(people.assign(y=np.resize(values, 60)), target="y").info
    assert (info.task, repr(info.names)) == (task, repr(names))


def test_ratings_need_a_declared_task(load, people):
    people["stars"] = np.resize([3, 4, 5], 60)
    with pytest.raises(InputError, match=r"classes or amounts\. Set data\.task"):
        load(people, target="stars")
    assert load(people, target="stars", task="classification").info.names == [3, 4, 5]


def test_several_targets_and_rows_without_one(load, people):
    data = load(people, target=["income", "change"], validation=0, test=0)
    complete = people.dropna()
    np.testing.assert_array_equal(data.splits["train"].rows, complete.index)
    np.testing.assert_array_equal(data.splits["train"].targets, complete[["income", "change"]])
    assert any("left out 3 rows without a target" in warning for warning in data.warnings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Set data.target"),
        ({"target": 9}, "position from 0 to 4"),
        ({"target": "bought", "drop": "cty"}, "data.drop.*Did you mean 'city'"),
        ({"target": "bought", "numeric": "city"}, "not a finite number"),
        ({"target": "bought", "drop": "age", "numeric": "age"}, "in both"),
        ({"target": "bought", "drop": [0, 1, 2, 3]}, "no input column"),
        ({"target": "bought", "task": "regression"}, "not a finite number"),
        ({"target": "income", "task": "classification"}, "amounts"),
        ({"target": ["city", "bought"], "task": "classification"}, "one column of labels"),
        ({"target": "bought", "augment": "flip"}, "only to images"),
    ],
)
def test_wrong_settings_name_the_cause(load, people, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(people, **settings)


def test_frame_and_series_pair_equals_the_table(load, people, batch):
    pair, table = load((people.iloc[:, :4], people["bought"])), load(people, target="bought")
    assert pair.fingerprint == table.fingerprint
    with pytest.raises(InputError, match="X holds the target"):
        load((people, people["bought"]))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_array_pair_with_either_shape_of_target(load, batch, shape):
    x = np.random.default_rng(0).normal(5, 3, (40, 3))
    data = load((torch.tensor(x), x.sum(1).reshape(shape)))
    train = data.splits["train"]
    np.testing.assert_array_equal(train.targets, x.sum(1, keepdims=True)[train.rows])
    own = x[train.rows]
    np.testing.assert_allclose(batch(train), (own - own.mean(0)) / own.std(0), atol=1e-6)


def test_npz_with_its_own_splits(load, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(50, 2, 5)), np.arange(50) % 3
    np.savez(tmp_path / "d.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    data = load(tmp_path / "d.npz")
    assert (data.info.input_shape, data.info.names) == ([2, 5], [0, 1, 2])
    np.testing.assert_array_equal(data.splits["test"].targets, y[40:])


def test_npz_of_pickles_is_refused(load, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(InputError, match="pickled"):
        load(tmp_path / "d.npz")


def test_limit_on_classes(load):
    labels = [f"c{n}" for n in range(MAX_CLASSES + 1)]
    with pytest.raises(InputError, match="25,001 classes; the limit is 25,000"):
        load(pd.DataFrame({"a": 1.0, "y": labels}), target="y")


def test_limit_on_categories(load):
    codes = [f"c{n}" for n in range(MAX_CATEGORIES + 1)] * 4
    frame = pd.DataFrame({"code": codes, "a": 1.5, "y": np.arange(len(codes)) % 2})
    whole = {"target": "y", "validation": 0, "test": 0}
    assert any("'code' (over 1,000 categories)" in note for note in load(frame, **whole).notes)
    with pytest.raises(InputError, match="1,001 categories; the limit is 1,000"):
        load(frame, categorical="code", **whole)


def test_limit_on_columns(load):
    line = ",".join(["1"] * (MAX_COLUMNS + 1)) + "\n"
    with pytest.raises(InputError, match="100,001 columns; the limit is 100,000"):
        load(line * 2, target=-1)


def test_limit_on_memory(load, people, tmp_path, monkeypatch):
    people.to_csv(tmp_path / "t.csv")
    people.to_parquet(tmp_path / "t.parquet")
    np.savez_compressed(tmp_path / "t.npz", x=np.zeros((60, 9)), y=np.arange(60) % 2)
    monkeypatch.setattr(memory, "machine_memory", lambda: 2000)
    for name in ("t.csv", "t.parquet", "t.npz"):
        with pytest.raises(InputError, match=f"Reading {name} needs .* half this machine's memory"):
            load(tmp_path / name, target=-1)


@pytest.mark.parametrize(
    ("file", "settings", "examples", "inputs", "names"),
    [
        ("adult-test.csv", {"target": -1}, 16_281, 14, ["<=50K.", ">50K."]),
        ("titanic.csv", {"target": "Survived"}, 891, 7, [0, 1]),
        ("california_housing.csv", {"target": 8}, 20_640, 9, ["median_house_value"]),
        ("winequality-white.csv", {"target": -1, "task": "regression"}, 4_898, 11, ["quality"]),
    ],
)
def test_real_tables(load, shared_data, file, settings, examples, inputs, names):
    data = load(shared_data / "tabular" / file, **settings)
    assert sum(map(len, data.splits.values())) == examples
    assert (len(kinds(data)), data.info.names) == (inputs, names)
