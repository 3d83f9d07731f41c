"""Tables that go to the store: the same examples as in memory, and what changes for large ones."""

import io
import os
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from analysis.io.errors import InputError
from members.data import block_sampler, choosing, stored_split
from members.data.disk import encoding, pieces, survey
from members.data.folds import with_folds
from members.data.loading import load_data
from members.data.settings import MEMORY, DataSettings

SPLITS = ("train", "validation", "test")
ROWS = 3_000


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROWS)
    return pd.DataFrame(
        {
            "count": np.arange(ROWS),
            "x": x,
            "city": rng.choice(["Oslo", "Lima", "Pune", None], ROWS),
            "gaps": np.where(rng.random(ROWS) < 0.1, np.nan, rng.lognormal(size=ROWS)),
            "shop": [f"shop {n}" for n in rng.integers(150, size=ROWS)],
            "day": np.datetime64("2020-01-01") + rng.integers(700, size=ROWS),
            "weight": rng.random(ROWS),
            "amount": np.where(rng.random(ROWS) < 0.02, np.nan, 3 * x + rng.normal(size=ROWS)),
            "label": np.array(["a", "b", "c"])[np.arange(ROWS) * 3 // ROWS],
        }
    )


@pytest.fixture
def file(frame, tmp_path):
    frame.to_parquet(tmp_path / "table.parquet", row_group_size=700)
    return tmp_path / "table.parquet"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(pieces, "_READER_ROWS", 1_000)

    def load(source, memory_gb=0, options=None, **keys):
        is_path = isinstance(source, os.PathLike)
        keys = {"target": "label", "drop": ["amount"], "cache": tmp_path / "cache"} | keys
        settings = DataSettings(source=source if is_path else MEMORY, memory_gb=memory_gb, **keys)
        return load_data(settings, None if is_path else source, **options or {})

    return load


@pytest.fixture
def large(monkeypatch):
    """Makes the table count as one that no sample, sort or window holds."""
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 500)
    monkeypatch.setattr(encoding, "_TRAINING_VALUES", 700)
    monkeypatch.setattr(choosing, "STRETCH_ROWS", 800)
    monkeypatch.setattr(stored_split, "_SHARD_ROWS", 300)
    monkeypatch.setattr(block_sampler, "BLOCK_ROWS", 8)


def assert_same(disk, memory):
    assert disk.splits["train"].is_on_disk and not memory.splits["train"].is_on_disk
    assert disk.info == memory.info
    assert disk.preprocessor.to_json() == memory.preprocessor.to_json()
    assert disk.fingerprint == f"disk-{memory.fingerprint}"
    assert disk.warnings == memory.warnings
    np.testing.assert_array_equal(disk.seen_inputs, memory.seen_inputs)
    for name in SPLITS:
        np.testing.assert_array_equal(disk.splits[name].features, memory.splits[name].features)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"group": "shop", "weight": "weight"},
        {"time": "day", "limit": 400},
        {"target": "amount", "drop": [], "test": 0, "options": {"embed": True}},
        {"target": [1, -2], "drop": []},
    ],
    ids=str,
)
def test_a_small_table_gives_the_examples_that_it_gives_in_memory(load, file, keys):
    assert_same(load(file, **keys), load(file, memory_gb=1, **keys))


def test_so_do_text_frames_folders_and_files_by_split(load, frame, tmp_path):
    frame.to_csv(tmp_path / "table.csv", sep=";", decimal=",", index=False)
    frame.to_parquet(tmp_path / "parts", partition_cols=["label"])
    frame.iloc[::7, ::-1].drop(columns="weight").to_csv(tmp_path / "new.csv", index=False)
    held_out = {"validation": tmp_path / "new.csv", "weight": "weight"}

    for source, keys in [(frame, {}), (tmp_path / "parts", {}), (tmp_path / "table.csv", held_out)]:
        disk, memory = load(source, **keys), load(source, memory_gb=1, **keys)
        assert_same(disk, memory)
    pools = [with_folds(data, 3, 0) for data in (disk, memory)]
    np.testing.assert_array_equal(*(data.splits["train"].weights for data in pools))
    np.testing.assert_array_equal(*(data.splits["train"].features for data in pools))


def test_wide_categories_send_a_small_file_to_disk(load, frame):
    data = load(frame[["shop", "x", "amount", "label"]], memory_gb=0.001)

    features = data.splits["train"].features
    assert features.shape[1] == 151 and features.codes.nbytes == 2 * len(features)


@pytest.mark.usefixtures("large")
def test_a_large_sorted_table_is_shuffled_and_keeps_its_rows_whole(load, frame, tmp_path):
    frame = frame.copy()
    frame.loc[1_234, "label"] = "rare"
    frame.loc[range(5, 60, 5), "city"] = [f"town {n}" for n in range(11)]
    frame.loc[2_000:2_400, "label"] = None

    data = load(frame, weight="weight")

    train = data.splits["train"]
    assert data.info.names == ["a", "b", "c", "rare"]
    columns = {column.name: column for column in data.preprocessor.encoder.columns}
    assert "count" not in columns
    assert columns["city"].width == frame.city[train.rows].nunique(dropna=False)
    assert any("left out 401 rows" in warning for warning in data.warnings)
    rows = np.concatenate([split.rows for split in data.splits.values()])
    assert sorted(rows) == list(frame.index[frame.label.notna()])
    assert train.is_shuffled and all(
        len(set(part)) > 2 for part in np.array_split(train.targets, 30)
    )
    for name, split in data.splits.items():
        own = frame.iloc[split.rows]
        assert [data.info.names[target] for target in split.targets] == list(own.label)
        np.testing.assert_array_equal(split.weights, own.weight)
        np.testing.assert_array_equal(split.features, data.preprocessor.prepare(own).split.features)
        decoded = data.preprocessor.encoder.decode(own)
        np.testing.assert_array_equal(split.values, decoded[: len(split.values)])
        assert len(split.values) == len(split) or 700 <= len(split.values) < 1_000
        share = 0.7 if name == "train" else 0.15
        assert np.sum(own.label == "a") == pytest.approx(1_000 * share, abs=4)
    assert len(pickle.dumps(data.splits)) < 10_000


@pytest.mark.usefixtures("large")
def test_a_large_table_splits_by_whole_groups_and_by_time(load, file, frame):
    by_group, by_time = load(file, group="shop"), load(file, time="day")

    shops = [set(frame.shop[by_group.splits[name].rows]) for name in SPLITS]
    assert sum(map(len, shops)) == 150
    assert shops[2] != set(frame.shop[load(file, group="shop", split_seed=1).splits["test"].rows])
    days = [frame.day[by_time.splits[name].rows] for name in SPLITS]
    assert days[0].max() < days[1].min() and days[1].max() < days[2].min()
    for data in (by_group, by_time):
        assert len(data.splits["test"]) == pytest.approx(0.15 * ROWS, rel=0.15)
    pooled = with_folds(by_group, 4, 0)
    folds = pd.Series(pooled.folds).groupby(frame.shop[pooled.splits["train"].rows].to_numpy())
    assert folds.nunique().max() == 1


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("row", [3, 2_999])
def test_a_bad_cell_is_named_by_its_row_in_the_file(load, frame, tmp_path, row):
    frame = frame.astype({"x": str})
    frame.loc[row, "x"] = "oops"

    with pytest.raises(InputError, match=f"row {row + 1}: column 'x' holds 'oops'"):
        load(frame, test=0, validation=0)
    assert not [path for path in (tmp_path / "cache" / "stores").iterdir() if path.is_dir()]


def test_the_images_of_a_large_parquet_file_are_mapped(load, tmp_path):
    def png(level):
        content = io.BytesIO()
        Image.new("L", (4, 4 + level % 3), level % 256).save(content, "png")
        return {"bytes": content.getvalue(), "path": None}

    file = tmp_path / "images.parquet"
    pd.DataFrame({"image": map(png, range(600)), "label": np.arange(600) % 2}).to_parquet(file)

    disk, memory = (load(file, memory_gb, drop=[]) for memory_gb in (0, 1))

    assert disk.fingerprint == memory.fingerprint
    images, _ = disk.splits["train"].undecoded
    assert len(pickle.dumps(images)) < 1_000 < len(images.content)
    rows = np.arange(len(memory.splits["train"]))
    assert disk.splits["train"].inputs(rows).equal(memory.splits["train"].inputs(rows))


def test_the_store_is_reused_until_the_file_or_the_settings_change(load, file, frame):
    def reused(data):
        return any("encoded earlier" in note for note in data.notes)

    first, again = load(file), load(file, loader_workers=2)
    assert not reused(first) and reused(again) and again.notes[:-2] == first.notes[:-2]
    assert not reused(load(file, split_seed=1))
    shutil.copy2(file, file.with_name("before"))
    frame.assign(x=frame.x[::-1].to_numpy()).to_parquet(file, row_group_size=700)
    shutil.copystat(file.with_name("before"), file)
    assert load(file).fingerprint != first.fingerprint
    assert not reused(load(frame[:2_000])) and reused(load(frame[:2_000]))
    assert not reused(load(frame[:2_000].assign(x=frame.x + 1)))


@pytest.mark.usefixtures("large")
def test_a_run_resumes_the_way_that_it_began(load, file):
    disk, memory = load(file), load(file, memory_gb=1)

    for began, memory_gb in [(disk, 1), (memory, 0)]:
        resumed = load(file, memory_gb, {"resumes": began.fingerprint})
        assert resumed.fingerprint == began.fingerprint
