"""Whole runs on a table in the store."""

import json

import numpy as np
import pandas as pd
import pytest

import ensemblage
from analysis.storage import read_predictions
from members.data import block_sampler
from orchestrator.training import spec

SMALL = {
    "data.target": "label",
    "ensemble.size": 2,
    "train.epochs": 2,
    "train.batch_size": 64,
    "cluster.device": "cpu",
    "tracking.uri": "none",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLAGE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, kind = rng.normal(size=(2, 1_500)), rng.choice(["p", "q", "r"], 1_500)
    label = np.where(x[0] + (kind == "p") > 0.3, "yes", "no")
    columns = {"a": x[0], "b": x[1], "kind": kind, "weight": rng.random(1_500), "label": label}
    return pd.DataFrame(columns).sort_values("label", ignore_index=True)


def test_a_small_table_trains_exactly_as_in_memory(fit, outputs, frame):
    keys = {"data.target": "label", "data.weight": "weight", "data.limit": None}
    keys |= {"ensemble.folds": 2, "ensemble.size": 2, "objective.class_weights": "balanced"}

    memory, disk = (fit(keys | {"data.memory_gb": size}, frame) for size in (1, 0))

    assert disk.record()["fingerprint"] != memory.record()["fingerprint"]
    for split in ("train", "validation", "test"):
        np.testing.assert_array_equal(outputs(disk, split), outputs(memory, split))
    ranges = [(run.path / "model/input_range.json").read_text() for run in (disk, memory)]
    assert ranges[0] == ranges[1]


@pytest.mark.slow
def test_a_shuffled_table_trains_stores_a_sample_and_is_started_from(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(block_sampler, "BLOCK_ROWS", 4)
    monkeypatch.setattr(spec, "_STORED_FROM_DISK", 200)
    frame.to_parquet(tmp_path / "table.parquet")
    keys = SMALL | {"data.source": tmp_path / "table.parquet", "data.memory_gb": 0}

    run = ensemblage.train(
        keys, {"train.epochs": 8, "ensemble.trees": ["lightgbm"]}, out=tmp_path / "run", quiet=True
    )
    later = ensemblage.train(
        {"train.epochs": 1, "ensemble.trees": [], "train.analysed_rows": 2_000},
        start_from=run,
        out=tmp_path / "on",
        quiet=True,
    )

    for each in (run, later):
        assert each.analysis.to_dict()["metrics"]["ensemble"]["accuracy"] > 0.9
        assert "test_set_average" in each.analysis.to_dict()["certificates"]
    assert len(run.analysis.to_dict()["baselines"]) == 3
    train = read_predictions(tmp_path / "run/predictions/train.parquet")
    assert train.examples == 175
    assert read_predictions(tmp_path / "on/predictions/train.parquet").examples == 1_050
    again = ensemblage.load(run).outputs(frame.iloc[train.rows])
    np.testing.assert_allclose(train.outputs(), again, atol=1e-5)


def test_a_ray_dataset_gives_the_rows_of_its_frame(ray_cluster, frame, tmp_path):
    import ray.data

    from orchestrator.config.files import load_config
    from orchestrator.training.defaults import load_for

    dataset = ray.data.from_pandas([frame[:700], frame[700:]])
    config = load_config({"data.source": "<memory>"}, SMALL | {"data.memory_gb": 0})

    first, again = load_for(config, dataset), load_for(config, {"train": dataset})
    config.data.memory_gb = 1

    assert first.fingerprint == f"disk-{load_for(config, frame).fingerprint}"
    assert load_for(config, dataset).fingerprint == load_for(config, frame).fingerprint
    assert any("encoded earlier" in note for note in again.notes)
    assert len([path for path in (tmp_path / "cache/stores").iterdir() if path.is_dir()]) == 1


def test_the_trials_of_a_sweep_share_one_store(ray_cluster, frame, tmp_path):
    frame.to_parquet(tmp_path / "table.parquet")
    keys = SMALL | {"data.source": tmp_path / "table.parquet", "data.memory_gb": 0}
    keys |= {"sweep.space": {"objective.diversity": [0, 0.5]}, "cluster.cpus_per_worker": 1}

    ensemblage.sweep(keys, out=tmp_path / "sweep", quiet=True)

    records = [json.loads(file.read_text()) for file in tmp_path.glob("sweep/trials/*/run.json")]
    assert [(each["status"], each["fingerprint"][:5]) for each in records] == [
        ("finished", "disk-")
    ] * 2
    assert len(list(tmp_path.glob("cache/stores/*/store.json"))) == 1
