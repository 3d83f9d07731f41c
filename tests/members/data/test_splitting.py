import numpy as np
import pandas as pd
import pytest

from analysis.io.errors import InputError


@pytest.fixture
def skewed():
    labels = np.repeat(["common", "rare", "single"], [899, 100, 1])
    return pd.DataFrame({"a": np.random.default_rng(0).normal(size=1000), "y": labels})


def rows(data):
    return {name: split.rows.tolist() for name, split in data.splits.items()}


@pytest.mark.parametrize("seed", range(3))
def test_splits_partition_the_rows_in_proportion(load, skewed, seed):
    data = load(skewed, target="y", validation=0.1, test=0.2, split_seed=seed)
    assert sorted(row for part in rows(data).values() for row in part) == list(range(1000))
    counts = {name: np.bincount(s.targets, minlength=3) for name, s in data.splits.items()}
    np.testing.assert_allclose(counts["validation"], [90, 10, 0], atol=1)
    np.testing.assert_allclose(counts["test"], [180, 20, 0], atol=1)
    assert counts["train"][2] == 1


def test_only_the_seed_and_its_own_share_choose_the_test_rows(load, skewed):
    first = rows(load(skewed, target="y"))
    assert rows(load(skewed, target="y")) == first
    assert rows(load(skewed, target="y", validation=0.3))["test"] == first["test"]
    assert rows(load(skewed, target="y", split_seed=1))["test"] != first["test"]


def test_groups_stay_whole_and_are_no_input(load, skewed):
    skewed["patient"] = np.arange(1000) % 37
    data = load(skewed, target="y", group="patient")
    groups = [set(skewed["patient"][part]) for part in rows(data).values()]
    assert all(groups) and sum(map(len, groups)) == 37
    assert data.grouped and data.info.input_shape == [1]


def test_limit_thins_each_split_in_proportion(load, skewed):
    data = load(skewed, target="y", limit=50)
    assert [len(split) for split in data.splits.values()] == [50, 50, 50]
    np.testing.assert_allclose(np.bincount(data.splits["train"].targets), [44, 5, 1], atol=1)


def test_a_file_per_split_matches_columns_by_name(load, people, tmp_path, batch):
    people[:40].to_csv(tmp_path / "train.csv", index=False)
    people[40:].iloc[:, ::-1].to_csv(tmp_path / "test.csv", index=False, sep=";", decimal=",")
    data = load(tmp_path / "train.csv", target="bought", test=tmp_path / "test.csv")
    assert [len(split) for split in data.splits.values()] == [34, 6, 20]
    assert batch(data.splits["test"]).equal(batch(data.preprocessor.prepare(people[40:]).split))
    assert load(tmp_path, target="bought").fingerprint == data.fingerprint


def test_a_position_means_the_same_column_in_every_split(load, people):
    reordered = people[40:][["bought", "age", "city", "change", "income"]]
    by_position = load({"train": people[:40], "test": reordered}, target=1)
    np.testing.assert_array_equal(by_position.splits["test"].targets[:, 0], people["income"][40:])


def test_a_class_missing_from_train_is_reported(load, people):
    test = people[40:].assign(bought=["maybe", *people["bought"][41:]])
    data = load({"train": people[:40], "test": test}, target="bought")
    assert data.info.names == ["maybe", "no", "yes"]
    assert "No training example is of class 'maybe'." in data.warnings


def test_labels_spelled_otherwise_in_the_test_file(load, people):
    test = people[40:].assign(bought=people["bought"] + ".")
    dotted, plain = (
        load({"train": people[:40], "test": t}, target=-1) for t in (test, people[40:])
    )
    assert dotted.fingerprint == plain.fingerprint
    test["bought"] = np.arange(20) % 2
    with pytest.raises(InputError, match="are unlike all training labels"):
        load({"train": people[:40], "test": test}, target="bought")


def test_held_out_copies_of_training_rows_are_reported(load, people):
    assert not load(people, target="bought").warnings
    data = load({"train": people[:40], "test": people[35:]}, target="bought", validation=0)
    assert data.warnings[0].startswith("5 of 25 test examples have the same inputs")


def test_a_few_repeats_are_marked_without_a_warning(load, people):
    data = load({"train": people[:40], "test": people[39:]}, target="bought", validation=0)
    assert not data.warnings and data.test_input_ids.tolist() == [-1, *range(1, 21)]


def test_repeats_of_validation_and_of_test_rows_are_marked(load, people):
    raw_splits = {"train": people[:40], "validation": people[40:50]}
    data = load(raw_splits | {"test": people.iloc[[55, 45, 0, 56, 55]]}, target="bought")
    assert data.test_input_ids.tolist() == [0, -1, -1, 3, 0]
    assert data.warnings[0].startswith("2 of 5 test examples have the same inputs as a training or")


def test_repeated_images_are_marked(load):
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(12) % 2
    raw_splits = {"train": (pixels[:10], labels[:10]), "test": (pixels[8:], labels[8:])}
    assert load(raw_splits, validation=0).test_input_ids.tolist() == [-1, -1, 2, 3]


def test_too_few_rows_or_groups(load, people):
    with pytest.raises(InputError, match="Too few examples"):
        load(people[:2], target="income")
    with pytest.raises(InputError, match="Too few groups"):
        load(people, target="income", group="bought")
