"""A packed sweep ends as an unpacked one does, also through a kill and a resume."""

import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemblage
from analysis.io.run_folder import read_history, read_record
from analysis.storage import read_predictions
from tests.packing import VALUES

# A rate of 1e30 diverges, and ASHA stops some of the rest.
CONFIG = {
    "ensemble": {"model": "mlp", "model_args": {"hidden": [8], "dropout": 0.1}},
    "train": {"epochs": 60, "batch_size": 64, "baselines": False},
    "cluster": {"device": "cpu", "cpus_per_worker": 1},
    "tracking.uri": "none",
    "sweep": {
        "space": {
            "ensemble.size": [3, 1],
            "train.lr": [0.01, 1e-4, 1e30],
            "objective.diversity": [0.7, 0],
        },
        "asha": True,
        "grace": 3,
        "concurrency": 1,
    },
}


def sweep(out, overrides=None, resume=False):
    return ensemblage.sweep(CONFIG, overrides, data=VALUES, out=out, resume=resume, quiet=True)


def pids(folder):
    return {read_record(trial)["workers"][0]["pid"] for trial in Path(folder).glob("trials/*")}


def assert_same(result, expected):
    ours, theirs = (each.analysis.trials_table() for each in (result, expected))
    columns = [name for name in theirs if name not in ("seconds", "error")]
    pd.testing.assert_frame_equal(ours[columns], theirs[columns], atol=1e-5)
    assert result.analysis.winner == expected.analysis.winner
    for name in theirs.trial[theirs.status != "failed"]:
        folders = [Path(each, "trials", name) for each in (result, expected)]
        outputs = [read_predictions(f / "predictions/test.parquet").outputs() for f in folders]
        np.testing.assert_allclose(*outputs, atol=1e-5)
        curves = [[line["validation"]["ensemble"] for line in read_history(f)] for f in folders]
        np.testing.assert_allclose(*curves, atol=1e-5)


@pytest.fixture(scope="module")
def unpacked(ray_cluster, tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("unpacked"), {"sweep.pack": 1})


def test_packed_trials_are_pruned_diverge_and_end_as_unpacked_ones(unpacked, tmp_path):
    from ray import tune

    packed = sweep(tmp_path)

    assert_same(packed, unpacked)
    ours = packed.analysis.trials_table().set_index("trial")
    assert set(ours.status) == {"finished", "stopped", "failed"}
    began = [read_history(tmp_path / "trials" / name)[0]["time"] for name in ours.index[:4]]
    assert max(began) < read_history(tmp_path / "trials/p000-s0")[1]["time"]
    (experiment,) = (tmp_path / "tune").iterdir()
    results = tune.ResultGrid(tune.ExperimentAnalysis(experiment))
    # A control that ASHA had stopped shows again.
    rows = results.get_dataframe().sort_values("epoch")
    theirs = rows.groupby("config/trial").tail(1).set_index("config/trial")
    assert list(theirs.status[ours.index]) == list(ours.status)
    np.testing.assert_allclose(theirs.validation_loss[ours.index], ours.validation_loss)
    for result in results:
        assert json.loads(Path(result.path, "params.json").read_text()) == result.config


def test_a_pack_goes_on_after_a_kill_and_resumes_with_another_size(unpacked, tmp_path):
    first, killed, over = tmp_path / "trials/p000-s0", [], threading.Event()

    def happens(condition):
        while not over.wait(0.005):
            if condition():
                return True
        return False

    def kill_and_then_interrupt():
        if happens(lambda: (first / "history.jsonl").exists() and len(read_history(first)) > 5):
            killed.extend(pids(tmp_path))
            os.kill(killed[0], signal.SIGKILL)
        if happens(lambda: read_record(first)["workers"][0]["pid"] != killed[0]):
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=kill_and_then_interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            sweep(tmp_path, {"checkpoint.every": 0})
    finally:
        over.set()
    assert (len(killed), read_record(first)["status"]) == (1, "interrupted")
    before = read_history(first)

    resumed = sweep(tmp_path, {"sweep.pack": 2}, resume=True)

    assert read_history(first)[: len(before)] == before
    assert_same(resumed, unpacked)
