"""The parts of training from disk: the store, the shuffle and the order of batches."""

import errno
import json
import multiprocessing
import os
import pickle
import signal

import numpy as np
import pytest
from typer.testing import CliRunner

from analysis.io.errors import InputError
from members.data import block_sampler, stored_split
from members.data.block_sampler import BlockSampler
from members.data.store import cached_store, pickled_stores
from members.data.stored_split import OneHotLayout, Shuffle
from orchestrator.cli.app import app

VALUES = np.arange(6_000.0).reshape(-1, 3)


def fill(writer):
    writer.create("made", VALUES.shape, VALUES.dtype)[:] = VALUES
    for part in np.array_split(VALUES, 3):
        writer.append("appended", part)
    return {"said": 1}


def stored(cache, fill=fill, identity="one"):
    return cached_store(cache, identity, "table.parquet", fill)


def folders(cache):
    return [path for path in (cache / "stores").iterdir() if path.is_dir()]


def test_a_store_is_written_once_for_each_identity(tmp_path):
    store, was_there = stored(tmp_path)

    assert not was_there and store.about == {"said": 1}
    np.testing.assert_array_equal(store["made"], VALUES)
    np.testing.assert_array_equal(store["appended"], VALUES)
    assert stored(tmp_path, fill=None)[1]
    assert not stored(tmp_path, identity="other")[1]


def test_its_arrays_pickle_as_their_address(tmp_path):
    store, _ = stored(tmp_path)
    part = store["made"].rows(100, 1_900).rows(5, 1_700)

    with pickled_stores() as found:
        packed = pickle.dumps(part)

    assert len(packed) < 1_000 and list(found) == [store.folder]
    np.testing.assert_array_equal(pickle.loads(packed), VALUES[105:1_800])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(part[::2])), VALUES[105:1_800:2])
    assert json.dumps(part.max()) == "5399.0"


def test_a_killed_encoding_is_not_taken_for_a_finished_one(tmp_path):
    def dying(writer):
        writer.create("made", VALUES.shape, VALUES.dtype)
        os.kill(os.getpid(), signal.SIGKILL)

    for identity in ("one", "abandoned"):
        process = multiprocessing.get_context("fork").Process(
            target=stored, args=(tmp_path, dying, identity)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL and len(folders(tmp_path)) == 1

    store, was_there = stored(tmp_path)

    assert not was_there and folders(tmp_path) == [store.folder]
    np.testing.assert_array_equal(store["made"], VALUES)


@pytest.mark.parametrize("damage", ["cut", "changed", "missing"])
def test_a_damaged_store_is_written_anew(tmp_path, damage):
    file = stored(tmp_path)[0].folder / "made"
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[:-8] if damage == "cut" else content[:-1] + b"!")

    store, was_there = stored(tmp_path)

    assert not was_there
    np.testing.assert_array_equal(store["made"], VALUES)


def test_too_little_disk_is_refused_and_leaves_nothing(tmp_path):
    def filling_up(writer):
        fill(writer)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match=r"needs 5,000,000\.0 GB in .* free\. Set data\.cache"):
        stored(tmp_path, lambda writer: writer.require(5 * 10**15))
    with pytest.raises(InputError, match="its disk is full"):
        stored(tmp_path, filling_up)
    assert folders(tmp_path) == []


def test_the_command_lists_and_clears_only_what_is_ours(tmp_path):
    stored(tmp_path)
    own = tmp_path / "stores" / "mine"
    own.mkdir()

    listing = CliRunner().invoke(app, ["cache", str(tmp_path)]).output
    assert "0.1 MB" in listing and "table.parquet" in listing and len(folders(tmp_path)) == 2
    assert "Freed 0.1 MB" in CliRunner().invoke(app, ["cache", str(tmp_path), "--clear"]).output
    assert folders(tmp_path) == [own]


@pytest.mark.parametrize("spans", [[], [(0, 9)], [(0, 2), (2, 5)], [(1, 3), (6, 9)]])
def test_categories_expand_to_what_they_were(spans):
    rng, layout = np.random.default_rng(0), OneHotLayout(9, spans)
    features = rng.normal(size=(50, 9)).astype(np.float32)
    for start, stop in spans:  # The last code is an unknown category.
        features[:, start:stop] = rng.integers(start, stop + 1, (50, 1)) == np.arange(start, stop)

    np.testing.assert_array_equal(layout.expand(*layout.compact(features)), features)


@pytest.mark.parametrize("rows", [1, 999, 1_000, 10_007])
def test_the_shuffle_spreads_sorted_and_periodic_rows(monkeypatch, rows):
    monkeypatch.setattr(stored_split, "_SHARD_ROWS", 1_000)
    shuffle, written = Shuffle(rows, seed=0), np.full(rows, -1)
    for chunk in np.array_split(np.arange(rows), 7):
        written[shuffle.places(chunk)] = chunk
    shuffle.finish([written], lambda _: None)

    np.testing.assert_array_equal(np.sort(written), np.arange(rows))
    for block in written[: rows // 200 * 200].reshape(-1, 200):
        assert abs(block.mean() / rows - 0.5) < 0.08
        assert len(set(block % 11)) == 11  # As many as there are shards.


@pytest.mark.parametrize(("rows", "batch_size"), [(1_000, 32), (961, 32), (1_003, 300), (5, 8)])
def test_blocks_visit_every_row_once_whatever_step_comes_first(monkeypatch, rows, batch_size):
    monkeypatch.setattr(block_sampler, "BLOCK_ROWS", 16)
    monkeypatch.setattr(block_sampler, "WINDOW_BLOCKS", 5)
    sampler, resumed = (BlockSampler(rows, batch_size, epochs=2, seed=3) for _ in range(2))

    batches = [sampler.rows(step) for step in range(sampler.total_steps)]

    first, second = np.concatenate(batches).reshape(2, rows)
    assert sorted(first) == sorted(second) == list(range(rows))
    assert list(first) != list(second) and len(set(first[:64] // 16)) <= 5
    for step in np.random.default_rng(0).permutation(sampler.total_steps):
        np.testing.assert_array_equal(resumed.rows(step), batches[step])
