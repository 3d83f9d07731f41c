"""Large categories, and the keys weight, time and unlabelled."""

import json

import numpy as np
import pandas as pd
import pytest

from analysis.io.errors import InputError
from members.data.loading import load_data
from members.data.preprocessing import Preprocessor
from members.data.settings import MEMORY, DataSettings

WHOLE = {"validation": 0, "test": 0}


def embedded(frame, **settings):
    return load_data(
        DataSettings(source=MEMORY, target="y", **WHOLE, **settings), frame, embed=True
    )


def test_a_large_category_becomes_one_code(batch):
    shops = [*(f"s{n:05}" for n in np.arange(100_000) // 2), "once", None]
    data = embedded(
        pd.DataFrame({"size": np.resize(["S", "L"], len(shops)), "shop": shops, "y": 0.5})
    )
    assert (data.info.input_shape, data.info.embedded) == ([3], [[2, 50_001]])
    assert data.feature_columns.tolist() == [0, 0, 1]
    np.testing.assert_array_equal(
        batch(data.splits["train"])[:, 2], [*np.arange(100_000) // 2 + 1, 0, 0]
    )
    stored = Preprocessor.from_json(json.loads(json.dumps(data.preprocessor.to_json())))
    new = stored.prepare({"size": ["S"] * 3, "shop": ["s49999", "new", None]})
    assert (batch(new.split)[:, 2].tolist(), new.warnings) == ([50_000, 0, 0], [])


@pytest.mark.parametrize(
    ("pairs", "declared", "codes"), [(60, [], 61), (40, [], None), (40, "id", 41)]
)
def test_a_large_category_is_ids_only_if_few_rows_share_a_value(pairs, declared, codes):
    frame = pd.DataFrame({"id": [*range(300 - pairs), *range(pairs)], "x": 1.5, "y": 0.5})
    assert embedded(frame, categorical=declared).info.embedded == ([[0, codes]] if codes else [])


def test_weights_and_groups_follow_their_rows(load, people, tmp_path):
    people["w"] = np.arange(60) / 4
    settings = {"target": "bought", "weight": "w", "group": "age"}
    data = load(people, **settings)
    for split in data.splits.values():
        np.testing.assert_array_equal(split.weights, split.rows / 4)
        np.testing.assert_array_equal(split.groups.astype(int), people["age"][split.rows])
    assert "w" not in [column.name for column in data.preprocessor.encoder.columns]
    assert load(people.assign(w=1), **settings).fingerprint != data.fingerprint
    assert (
        load({"train": people, "test": people.drop(columns="w")}, **settings).splits["test"].weights
        is None
    )
    np.savez(tmp_path / "d.npz", x=people[["age"]], y=people["income"], w=people["w"])
    assert load(tmp_path / "d.npz", weight="w", **WHOLE).splits["train"].weights[-1] == 59 / 4


@pytest.mark.parametrize(
    ("key", "values", "cause"),
    [
        ("weight", [-1] + [1] * 59, "row 1: column 'c' holds '-1', but data.weight needs"),
        ("weight", [1, None] * 30, "row 2: .* data.weight needs"),
        ("weight", 0, "has the weight 0"),
        ("time", ["2024-01-01", None] * 30, "row 2: .* data.time needs a value"),
        ("time", "soon", r"'soon', which is not a finite number\. Correct it\.$"),
        ("time", [1, 2] * 30, "Too few times"),
    ],
)
def test_unusable_weights_and_times_are_named(load, people, key, values, cause):
    with pytest.raises(InputError, match=cause):
        load(people.assign(c=values), target="bought", **{key: "c"})


@pytest.mark.parametrize("form", [None, "%d/%m/%Y", "%Y%m%d"])
def test_the_latest_rows_are_held_out(load, people, form):
    day = np.random.default_rng(0).permutation(60) // 3
    moments = pd.Timestamp("2023-12-20") + pd.to_timedelta(day, unit="D")
    people["when"] = moments.strftime(form) if form else moments
    data = load(people, target="bought", time="when", validation=0.21, test=0.11)
    days = [sorted(set(day[split.rows])) for split in data.splits.values()]
    assert days == [list(range(14)), [14, 15, 16, 17], [18, 19]]
    assert data.provenance["test"].ordered and not data.warnings and data.info.input_shape == [8]
    overlapping = load({"train": people[:40], "test": people[40:]}, target="bought", time="when")
    assert "Not every test example is later than those of train" in overlapping.warnings[0]


def test_time_and_group_exclude_each_other():
    with pytest.raises(ValueError, match="set only one"):
        DataSettings(source=MEMORY, time="a", group="b")


def test_unlabelled_inputs_are_encoded_like_train_and_count_as_seen(load, people, batch, tmp_path):
    plain = load(people, target="bought")
    test = plain.splits["test"]
    extra = people.iloc[test.rows[:2]]
    extra.to_csv(tmp_path / "u.csv", index=False)
    by_key = load({"train": people, "unlabelled": extra.drop(columns="bought")}, target="bought")
    for data in (by_key, load(people, target="bought", unlabelled=tmp_path / "u.csv")):
        assert batch(data.unlabelled).equal(batch(test)[:2])
        assert (data.provenance["test"].input_ids < 0).tolist() == [True] * 2 + [False] * 7
        assert data.fingerprint == by_key.fingerprint != plain.fingerprint
    shuffled = load(people, target="bought", unlabelled="shuffled")
    assert (shuffled.unlabelled, shuffled.fingerprint) == (None, plain.fingerprint)


def test_unlabelled_images_are_augmented(load, batch):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3), dtype=np.uint8)
    data = load({"train": (pixels, [0, 1] * 4), "unlabelled": pixels}, augment="crop", **WHOLE)
    assert batch(data.unlabelled, 1).equal(batch(data.splits["train"], 1))
