import numpy as np
import pandas as pd
import pytest
from PIL import Image

from analysis.io.errors import InputError
from members.data.encoder import hash_rows
from members.data.splitting import split_rows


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
    assert counts["validation"][2] == 0


def test_a_test_row_finds_its_class_in_training_as_often_as_a_new_row():
    rng, on_test, on_new = np.random.default_rng(0), [], []
    for seed in range(60):
        labels, new = rng.integers(500, size=(2, 500))
        drawn = split_rows(labels, None, {"validation": 0.15, "test": 0.15}, seed)
        assert [len(drawn[name]) for name in ("train", "validation", "test")] == [350, 75, 75]
        on_test.append(np.isin(labels[drawn["test"]], labels[drawn["train"]]).mean())
        on_new.append(np.isin(new, labels[drawn["train"]]).mean())
    assert np.mean(on_test) == pytest.approx(np.mean(on_new), abs=0.025)


def test_without_a_class_of_one_row_the_split_is_the_released_one():
    labels, fractions = np.repeat(np.arange(4), [200, 30, 3, 2]), {"validation": 0.1, "test": 0.2}
    now, before = (split_rows(labels, None, fractions, 0, keep_rare=old) for old in (False, True))
    assert all(np.array_equal(now[name], before[name]) for name in before)


def test_a_limit_does_not_favour_rare_test_classes(load):
    labels = np.array(["common"] * 800 + [f"rare {number}" for number in range(200)])
    table = pd.DataFrame({"a": np.arange(1000.0), "y": labels})
    test = load({"train": table, "test": table}, target="y", limit=200).splits["test"]
    assert (test.rows >= 800).mean() == pytest.approx(0.2, abs=0.08)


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
    assert data.provenance["test"].grouped and data.info.input_shape == [1]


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
    assert not data.warnings and data.provenance["test"].input_ids.tolist() == [-1, *range(1, 21)]


def test_repeats_of_validation_and_of_test_rows_are_marked(load, people):
    raw_splits = {"train": people[:40], "validation": people[40:50]}
    data = load(raw_splits | {"test": people.iloc[[55, 45, 0, 56, 55]]}, target="bought")
    assert data.provenance["test"].input_ids.tolist() == [0, -1, -1, 3, 0]
    assert data.warnings[0].startswith("2 of 5 test examples have the same inputs as a training or")


def test_repeated_images_are_marked(load):
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(12) % 2
    raw_splits = {"train": (pixels[:10], labels[:10]), "test": (pixels[8:], labels[8:])}
    assert load(raw_splits, validation=0).provenance["test"].input_ids.tolist() == [-1, -1, 2, 3]


@pytest.mark.parametrize("memory_gb", [None, 1e-9])
def test_an_image_is_the_same_input_as_a_file_and_as_an_array(load, tmp_path, memory_gb):
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    labels = np.array(["a", "b"] * 6)
    for number in range(10):
        (tmp_path / labels[number]).mkdir(exist_ok=True)
        Image.fromarray(pixels[number]).save(tmp_path / labels[number] / f"{number}.png")
    files = load(tmp_path, validation=0, test=0, memory_gb=memory_gb)
    array = files.preprocessor.prepare(pixels[8:]).split
    found = np.isin(files.preprocessor.encoder.identities(array), files.seen_inputs)
    assert found.tolist() == [True, True, False, False]


def test_row_hashes_are_stable_and_tell_rows_apart():
    rows = np.array([[0.0, 1.0], [-0.0, 1.0], [1.0, 0.0]], np.float32)
    first, same, other = hash_rows(rows).tolist()
    assert first == same != other
    assert first == 7580904230167692800  # Runs store them.
    bits = np.unpackbits(np.arange(2**16, dtype="u2").view("u1")).reshape(-1, 16)
    assert len(np.unique(hash_rows(bits.astype(np.float32)))) == 2**16


def test_too_few_rows_or_groups(load, people):
    with pytest.raises(InputError, match="Too few examples"):
        load(people[:2], target="income")
    with pytest.raises(InputError, match="Too few groups"):
        load(people, target="income", group="bought")
