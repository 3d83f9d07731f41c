"""Whole sweeps, on the Ray that the tests share."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemblage
from analysis.storage import read_predictions

SMALL = {
    "ensemble": {"size": 2, "model_args": {"hidden": [8]}},
    "train": {"epochs": 4, "batch_size": 32},
    "cluster": {"device": "cpu", "cpus_per_worker": 1},
    "tracking.uri": "none",
}
# A rate of 1e30 diverges, and the space leaves the control out.
GRID = SMALL | {
    "sweep": {
        "space": {"train.lr": [1e-4, 1e30, 0.03], "objective.diversity": [0.5]},
        "seeds": 2,
        "concurrency": 2,
    }
}
# An epoch is 4 steps of 2 members, so the process dies as the third epoch begins.
DYING_MODEL = """
import os, pathlib, time
from torch import nn

class Net(nn.Linear):
    calls = 0

    def __init__(self, in_features, outputs, marker, driver):
        super().__init__(in_features, outputs)
        self.marker, self.driver = pathlib.Path(marker), driver

    def forward(self, x):
        Net.calls += self.training and len(x) == 32 and os.getpid() != self.driver
        if Net.calls > 16 and not self.marker.exists():
            while not list(self.marker.parent.glob("s/trials/*/checkpoints/step-000000008")):
                time.sleep(0.01)  # Another thread writes it.
            self.marker.write_text(str(os.getpid()))
            DEATH
        return super().forward(x)
"""


def examples(test_sign=1):
    rng, parts = np.random.default_rng(0), {}
    for split in ("train", "validation", "test"):
        inputs = rng.normal(size=(128, 4)).astype(np.float32)
        parts[split] = inputs, (test_sign if split == "test" else 1) * inputs.sum(axis=1)
    return parts


def wait_until_all_is_free():
    import ray

    def held():
        free = ray.available_resources()
        return {
            k: v
            for k, v in ray.cluster_resources().items()
            if k in ("CPU", "memory") and free.get(k) != v
        }

    deadline = time.monotonic() + 30
    while held() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not held()
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.fixture(scope="module")
def grid(ray_cluster, tmp_path_factory):
    return ensemblage.sweep(GRID, data=examples(), out=tmp_path_factory.mktemp("grid"), quiet=True)


def test_a_diverging_trial_is_recorded_and_the_sweep_goes_on(grid):
    trials = pd.read_parquet(f"{grid.folder}/trials.parquet")
    diverged = trials["train.lr"] == 1e30
    assert list(trials.status[diverged]) == ["failed"] * 2
    assert trials.error[diverged].str.contains("NaN or infinite").all()
    assert list(trials.status[~diverged]) == ["finished"] * 6


def test_the_control_is_run_although_the_space_omits_it(grid):
    controls = grid.analysis.trials_table().query("`objective.diversity` == 0")
    assert list(controls["train.lr"]) == [0.03] * 2
    assert list(controls.epochs) == [4] * 2


def test_actors_are_reused_and_then_freed(grid):
    names = grid.analysis.trials_table().trial
    records = [json.loads(Path(grid, "trials", name, "run.json").read_text()) for name in names[:6]]
    assert len({record["workers"][0]["pid"] for record in records}) <= 2
    wait_until_all_is_free()


def test_tunes_own_tools_show_the_configs_and_metrics(grid):
    from ray import tune

    (experiment,) = Path(grid, "tune").iterdir()
    results = tune.ResultGrid(tune.ExperimentAnalysis(experiment))
    ours = grid.analysis.trials_table().set_index("trial")
    theirs = results.get_dataframe().set_index("config/trial").loc[ours.index]
    for key in ("train.lr", "objective.diversity", "seed"):
        assert list(theirs[f"config/{key}"]) == list(ours[key])
    assert list(theirs.status) == list(ours.status)
    np.testing.assert_allclose(theirs.validation_loss, ours.validation_loss)
    assert not [column for column in theirs if "test" in column]
    best = results.get_best_result("validation_loss", "min")
    assert best.config["trial"] == ours.validation_loss.idxmin()
    assert json.loads(Path(best.path, "params.json").read_text()) == best.config
    assert pd.read_csv(Path(best.path, "progress.csv")).epoch.iloc[-1] == 4


def test_best_yaml_trains_the_winner_again_and_predict_uses_it(grid, tmp_path):
    data = examples()
    again = ensemblage.train(f"{grid.folder}/best.yaml", data=data, out=tmp_path / "a", quiet=True)
    stored, repeated = (
        read_predictions(f"{folder}/predictions/test.parquet").outputs()
        for folder in (f"{grid.folder}/best", again.folder)
    )
    np.testing.assert_array_equal(stored, repeated)
    predicted = ensemblage.predict(grid, data["test"][0])
    np.testing.assert_allclose(predicted.iloc[:, 0], stored.mean(axis=0)[:, 0], atol=1e-5)


def test_changing_the_test_labels_cannot_change_the_winner(grid, tmp_path):
    flipped = ensemblage.sweep(GRID, data=examples(test_sign=-1), out=tmp_path, quiet=True).analysis
    points = flipped.points_table().set_index("point")
    assert points["train.lr"][points.test_loss.idxmin()] == 1e-4  # Test now prefers the worst.
    assert (flipped.winner, flipped.best_trial) == (grid.analysis.winner, grid.analysis.best_trial)


def test_a_resume_refuses_another_space(grid):
    other = {"sweep.space.train.lr": [0.1]}
    with pytest.raises(ValueError, match="Cannot resume: the sweep's space"):
        ensemblage.sweep(GRID, other, data=examples(), out=grid.folder, resume=True, quiet=True)


def test_a_two_worker_trial_stopped_by_asha_frees_all_it_held(ray_cluster, tmp_path):
    space = {"objective.diversity": [0, -1000]}
    sweep = {"space": space, "asha": True, "grace": 2, "concurrency": 1}
    overrides = {"sweep": sweep, "cluster.workers": 2, "train.lr": 0.03}

    result = ensemblage.sweep(SMALL, overrides, data=examples(), out=tmp_path, quiet=True)

    trials = result.analysis.trials_table()
    assert (list(trials.status), list(trials.epochs)) == (["finished", "stopped"], [4, 2])
    assert trials.test_loss.notna().all()
    stopped = json.loads((tmp_path / "trials/p001-s0/run.json").read_text())
    assert len({worker["pid"] for worker in stopped["workers"]}) == 2
    assert stopped["server"]
    wait_until_all_is_free()


@pytest.mark.parametrize("death", ["os._exit(1)", "raise RuntimeError('CUDA error: unknown')"])
def test_a_dead_trial_restarts_from_its_checkpoint(ray_cluster, tmp_path, death):
    marker = tmp_path / "died"
    (tmp_path / "dying.py").write_text(DYING_MODEL.replace("DEATH", death))
    model = {"model": f"{tmp_path}/dying.py:Net", "fuse": False, "size": 2}
    config = SMALL | {
        "ensemble": model | {"model_args": {"marker": str(marker), "driver": os.getpid()}}
    }
    overrides = {"sweep.space": {"objective.diversity": [0]}, "checkpoint.every": 0}

    result = ensemblage.sweep(config, overrides, data=examples(), out=tmp_path / "s", quiet=True)

    trial = tmp_path / "s/trials/p000-s0"
    record = json.loads((trial / "run.json").read_text())
    assert record["workers"][0]["pid"] != int(marker.read_text())
    epochs = [json.loads(line) for line in (trial / "history.jsonl").read_text().splitlines()]
    assert [line["time"] < marker.stat().st_mtime for line in epochs] == [True, True, False, False]
    alone = {"objective.diversity": 0}
    calm = ensemblage.train(config, alone, data=examples(), out=tmp_path / "calm", quiet=True)
    np.testing.assert_array_equal(
        *(ensemblage.predict(run, examples()["test"][0]) for run in (result, calm))
    )


def test_a_spent_budget_saves_the_running_trial_and_still_runs_the_control(ray_cluster, tmp_path):
    space = {"train.epochs": [50, 1_000_000, 5], "objective.diversity": [0.5]}
    overrides = {"sweep": {"space": space, "budget": 1e-3, "concurrency": 2}}

    result = ensemblage.sweep(SMALL, overrides, data=examples(), out=tmp_path, quiet=True)

    statuses = dict(result.analysis.trials_table()[["trial", "status"]].to_numpy())
    assert statuses == {"p000-s0": "finished", "p001-s0": "interrupted", "p003-s0": "finished"}
    assert result.analysis.control == 3
    assert list(tmp_path.glob("trials/p001-s0/checkpoints/*/manifest.json"))
    wait_until_all_is_free()


def test_optuna_suggests_more_points_after_a_resume(ray_cluster, tmp_path):
    space = {"train.lr": {"low": 1e-3, "high": 0.1, "log": True}, "objective.diversity": [0]}
    config = SMALL | {"sweep": {"space": space, "search": "optuna", "concurrency": 1}}
    arguments = {"data": examples(), "out": tmp_path.as_uri(), "quiet": True}

    before = ensemblage.sweep(config, {"sweep.samples": 2}, **arguments).analysis
    after = ensemblage.sweep(config, {"sweep.samples": 3}, resume=True, **arguments).analysis

    trials = after.trials_table()
    assert after.trials[:2] == before.trials
    assert (list(trials.status), trials["train.lr"].nunique()) == (["finished"] * 3, 3)
    assert [len(list(each.glob("p*/params.json"))) for each in sorted(tmp_path.glob("tune/*"))] == [
        2,
        1,
    ]


def test_a_trial_on_another_node_keeps_its_home_folder_up_to_date(ray_cluster, tmp_path):
    import ray

    from analysis.io.atomic import atomic_write
    from orchestrator.cluster.driver_sync import DriverFolder
    from orchestrator.storage.remote_sync import RemoteSync

    home, away = tmp_path / "home", tmp_path / "away"
    atomic_write(home / "run.json", b"running")
    atomic_write(home / "checkpoints/step-1/manifest.json", b"old")
    store = DriverFolder(home, ray.get_runtime_context().get_node_id(), timeout=120)

    sync = RemoteSync(store, away)
    (away / "checkpoints/step-1").rename(away / "checkpoints/step-2")
    atomic_write(away / "run.json", b"finished")
    sync.push()

    found = {str(f.relative_to(home)): f.read_bytes() for f in home.rglob("*") if f.is_file()}
    assert found == {"run.json": b"finished", "checkpoints/step-2/manifest.json": b"old"}


def test_what_a_killed_trial_had_reserved_is_freed(ray_cluster):
    import ray

    from orchestrator.sweep.placement import TrialResources, freeing_workers

    with freeing_workers(TrialResources(2, 1, 0)):
        assert ray.util.placement_group([{"CPU": 1}] * 2).wait(60)
    wait_until_all_is_free()


def test_the_ensemble_of_trials_is_a_run_that_predicts_what_was_analysed(ray_cluster, tmp_path):
    space = {"ensemble.size": [1, 2], "data.scaling": ["standard", "none"]}
    config = SMALL | {"sweep": {"space": space, "seeds": 2}, "objective.diversity": 0}
    overrides = {"ensemble.folds": 2, "train.lr": 0.2}
    result = ensemblage.sweep(config, overrides, data=examples(), out=tmp_path, quiet=True).analysis
    found, (inputs, targets) = result.ensemble, examples()["test"]
    assert (len(found["trials"]) > 1, found["candidates"]) == (True, 4)

    ensemble, stored = (
        ensemblage.load(tmp_path / "ensemble"),
        ensemblage.analyze(tmp_path / "ensemble"),
    )
    assert (list(ensemble.members), stored.size) == (stored.members, found["size"])
    np.testing.assert_allclose(
        ensemble.outputs(inputs),
        read_predictions(tmp_path / "ensemble/predictions/test.parquet").outputs(),
        atol=1e-5,
    )
    predicted = ensemble.predict(inputs, coverage=0.9, uncertainty=True, abstain=0.1)
    assert np.mean((predicted.prediction - targets) ** 2) == pytest.approx(
        found["figures"]["test_loss"], rel=1e-4
    )
    assert predicted.eval("lower <= @targets <= upper").mean() == pytest.approx(0.9, abs=0.02)
    out_of_fold = ensemblage.analyze(tmp_path / "ensemble", "validation").losses["squared"]
    assert out_of_fold["ensemble"] == pytest.approx(found["figures"]["validation_loss"])

    compared = ensemblage.analyze([tmp_path, tmp_path / "ensemble"]).runs["ensemble"]["against"]
    assert compared[tmp_path.name]["loss"]["mean"] == pytest.approx(
        found["against_winner"]["loss"]["mean"]
    )


def test_the_users_own_terms_are_swept_against_ours(ray_cluster, tmp_path):
    (terms := tmp_path / "terms.py").write_text(
        "def spread(scores): return scores.var(0, correction=0)\n"
        "def absolute(outputs, targets): return (outputs - targets).abs()\n"
    )
    space = {"objective.measure": ["tight", f"{terms}:spread"]}
    space["objective.loss"] = ["auto", f"{terms}:absolute"]
    config = SMALL | {"sweep.space": space, "objective.diversity": 0.5}
    result = ensemblage.sweep(config, data=examples(), out=tmp_path / "s", quiet=True).analysis
    ours, ours_absolute, own, own_absolute = result.trials_table().test_loss[:4]
    assert (own, own_absolute) == pytest.approx((ours, ours_absolute), rel=1e-4)
    assert ours != pytest.approx(ours_absolute, rel=1e-4)
    assert "terms.py:spread" in result._repr_html_()
    assert tmp_path.name not in result._repr_html_()
