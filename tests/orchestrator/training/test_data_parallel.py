"""Members that train on several workers, each with a shard of the batch."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from members.data.batches import BatchLoader, BatchSampler, Shard
from members.data.loading import load_data
from members.data.settings import MEMORY, DataSettings
from orchestrator.config.files import load_config
from orchestrator.run import Run
from orchestrator.storage.run_folder import RunFolder
from orchestrator.training.defaults import load_for
from tests.orchestrator.cluster.project import Notes

FOUR_WORKERS = {"workers": 4, "workers_per_member": 2, "cpus_per_worker": 0.5}
EVERY_EPOCH = {"checkpoint": {"every": 0, "keep": 99}}


def resumed(folder, step, cluster, place):
    """A copy of a finished run, trained again from the checkpoint of that step."""
    copy = RunFolder(shutil.copytree(folder.path, place))
    for later in (place / "checkpoints").iterdir():
        if int(later.name[5:]) > step:
            shutil.rmtree(later)
    copy.update(status="interrupted")
    config, said = load_config(place / "config.yaml", {"cluster": cluster}), Notes()
    list(Run(config, load_for(config), copy, said).epochs())
    assert f"Continuing from step {step}." in said.notes
    return copy, said


def test_two_members_on_four_workers_equal_one_process_and_swap_checkpoints(
    fit, outputs, ray_cluster, tmp_path
):
    given = {"ensemble.size": 2, "train": {"epochs": 3, "batch_size": 66, "clip": 1.0}}
    here = fit(given | EVERY_EPOCH)  # Its last batch has 2 rows, which leaves a shard none.

    there, said = resumed(here, 1, FOUR_WORKERS, tmp_path / "there")
    back, _ = resumed(there, 8, {"workers": 0, "workers_per_member": 1}, tmp_path / "back")

    assert [worker["members"] for worker in there.record()["workers"]] == [[0], [0], [1], [1]]
    assert said.warnings == []
    for run in (there, back):
        np.testing.assert_allclose(outputs(run), outputs(here), atol=1e-5, rtol=0)
    for split in ("train", "validation"):
        expected, found = (run.history()[-1][split] for run in (here, there))
        assert found.pop("members") == pytest.approx(expected.pop("members"), abs=1e-5)
        assert found == pytest.approx(expected, abs=1e-5)


class Routed(nn.Module):
    """Few batches use `rare`, and fewer shards. None uses `spare`."""

    def __init__(self, in_features, outputs):
        super().__init__()
        self.usual, self.rare, self.spare = (nn.Linear(in_features, outputs) for _ in range(3))

    def forward(self, x):
        odd = x[:, :1] > 1.5
        return self.usual(x) + odd * self.rare(x) if odd.any() else self.usual(x)


def disagreement(outputs):
    return outputs.exp().var(0).sum(-1)


def test_the_collective_shards_folds_weights_unlabelled_rows_and_an_own_measure(
    fit, outputs, ray_cluster
):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(90, 3)), columns=list("abc"))
    table = table.assign(target=table.to_numpy().argmax(1), weight=rng.uniform(size=90))
    given = {
        "data": {"weight": "weight", "unlabelled": "shuffled"},
        "ensemble": {"folds": 2, "members": [{"model": "mlp"}, {"model": Routed}]},
        "objective.measure": disagreement,
        "train": {"batch_size": 9, "optimizer": "sgd", "lr": 0.05},
    }
    there = fit(given | {"cluster": FOUR_WORKERS | {"exchange": "collective"}}, table)
    here = fit(given, table)
    for split in ("validation", "test"):
        np.testing.assert_allclose(outputs(there, split), outputs(here, split), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shards", [2, 3, 8])
def test_shards_make_up_the_augmented_batch(shards):
    pixels = np.random.default_rng(0).integers(0, 256, (13, 4, 4, 3), dtype=np.uint8)
    settings = DataSettings(source=MEMORY, augment=["crop", "flip"], validation=0, test=0)
    split = load_data(settings, (pixels, np.arange(13) % 2)).splits["train"]

    def batches(shard):
        loader = BatchLoader(split, split.targets, torch.device("cpu"), shard=shard)
        return list(loader.training(BatchSampler(13, 10, 1, 0), 0, 2))

    by_shard = [batches(Shard(rank, shards)) for rank in range(shards)]
    for whole, *parts in zip(batches(Shard()), *by_shard, strict=True):
        assert torch.equal(torch.cat([p.inputs[: len(p.rows)] for p in parts]), whole.inputs)
        assert sum(float(part.weights.sum()) for part in parts) == pytest.approx(1)
        assert min(len(part.inputs) for part in parts) >= 2


def test_a_warning_says_what_bypasses_tls(ray_cluster, monkeypatch):
    from orchestrator.cluster.worker_group import ray_workers
    from orchestrator.training.spec import make_spec

    config, said = load_config({"data.source": "digits", "cluster": FOUR_WORKERS}), Notes()
    spec, _ = make_spec(config, load_for(config))
    monkeypatch.setenv("RAY_USE_TLS", "1")
    ray_workers(spec, config.cluster, said)
    assert [warning[:40] for warning in said.warnings] == [
        "Scores and gradients bypass Ray and its "
    ]
