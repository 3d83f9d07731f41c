"""`train.time_limit`, on a clock that only the steps move, and `train.refit`."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import ensemblage
from orchestrator.config.files import load_config
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import open_folder
from orchestrator.sweep.space import Space
from orchestrator.training import planner, worker_group
from orchestrator.training.defaults import load_for
from orchestrator.training.step_plan import StepPlan
from orchestrator.training.worker import Worker

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 4))
LEARNABLE, NOISE = (X, np.sin(2 * X[:, 0]) * X[:, 1]), (X, RNG.normal(size=400))
CONFIG = {
    "data": {"source": "<memory>", "validation": 0.25, "test": 0.25},
    "ensemble": {"size": 2, "model": "mlp"},
    "train": {"batch_size": 20, "schedule": "linear", "epochs": 10, "lr": 0.01},
    "checkpoint": {"every": 0, "keep": 1000},
}
STEPS = 100


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """Trains with a limit, where `cost(step)` gives each step's seconds and a call takes five."""
    clock, train = SimpleNamespace(now=0.0, cost=None), Worker.train

    def ticking(self, start, stop):
        clock.now += sum(map(clock.cost, range(start, stop)))
        return train(self, start, stop)

    monkeypatch.setattr(Worker, "train", ticking)
    monkeypatch.setattr(worker_group.Pace, "stop", lambda _, start, last: min(start + 5, last))
    monkeypatch.setattr(planner, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def timed(name, seconds, data=LEARNABLE, cost=lambda _: 100.0, may_extend=False):
        clock.now, clock.cost, config = 0.0, cost, load_config(CONFIG)
        with open_folder(tmp_path / name, resume=True) as folder:
            run = Run(config, load_for(config, data), folder, Reporter())
            run.limit = seconds and planner.TimeLimit(seconds, seconds, may_extend)
            list(run.epochs())
        return folder, clock.now

    return timed


def test_a_schedule_that_fits_is_the_one_without_a_limit(timed, outputs):
    limited, free = timed("limited", 1e6)[0], timed("free", None)[0]
    np.testing.assert_array_equal(outputs(limited), outputs(free))


@pytest.mark.parametrize("later", [100, 50, 200])
def test_a_compressed_schedule_ends_at_the_limit_even_if_the_speed_changes(timed, later):
    folder, seconds = timed("run", 4_750, cost=lambda step: 100 if step < 20 else later)
    last = folder.history()[-1]
    assert seconds == pytest.approx(4_750, rel=0.06)
    assert last["step"] == folder.record()["steps"] < STEPS
    assert last["lr"] / CONFIG["train"]["lr"] < 5 / last["step"]
    assert "validation" in last


def test_time_is_used_only_while_the_loss_falls(timed):
    short, (long, seconds) = timed("short", None)[0], timed("long", 40_000, may_extend=True)
    assert seconds == pytest.approx(40_000, rel=0.05)
    losses = [run.history()[-1]["validation"]["ensemble"] for run in (short, long)]
    assert losses[1] < 0.8 * losses[0]
    assert timed("noise", 40_000, NOISE, may_extend=True)[0].record()["steps"] == STEPS


@pytest.mark.parametrize(("seconds", "cut"), [(4_750, 25), (30_000, 50), (30_000, 155)])
def test_a_resume_takes_the_same_steps_on_a_faster_machine(timed, outputs, tmp_path, seconds, cut):
    whole = timed("whole", seconds, may_extend=True)[0]
    copy = shutil.copytree(whole.path, tmp_path / "cut")
    for checkpoint in (copy / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > cut:
            shutil.rmtree(checkpoint)
    (copy / "run.json").write_text(json.dumps(whole.record() | {"status": "interrupted"}))
    resumed = timed("cut", seconds, cost=lambda _: 1.0, may_extend=True)[0]
    assert resumed.record()["steps"] == whole.record()["steps"]
    np.testing.assert_array_equal(outputs(resumed), outputs(whole))


def test_a_new_budget_leaves_the_rate_where_it_is():
    plan = StepPlan(100, 100, 100).with_budget(50, step=10)
    assert [plan.position_at(step) for step in (10, 30, 50)] == [10, 55, 100]
    assert plan.with_budget(1_000, step=30).position_at(30) == 55


def test_a_limit_that_has_already_passed_still_gives_a_model(tmp_path, capsys):
    config = {"data.source": "diabetes", "tracking.uri": "none", "ensemble.trees": ["lightgbm"]}
    run = ensemblage.train(config | {"train.time_limit": 0.01}, out=tmp_path / "run")
    assert "over train.time_limit=0.01" in capsys.readouterr().err
    assert run.analysis.size == 5


def test_workers_on_ray_follow_the_plan(fit, outputs, ray_cluster):
    given = {"train": {"time_limit": 0.001, "epochs": 10_000, "schedule": "linear"}}
    folder = fit(given | {"cluster.workers": 2})
    assert folder.history()[-1]["step"] == folder.record()["steps"] < 10_000
    assert np.isfinite(outputs(folder)).all()


def shops():
    """A shop opens within the last rows, and sells far more than the others."""
    days = pd.date_range("2024-01-01", periods=400)
    shop = np.where((np.arange(400) > 350) & (X[:, 1] > 0), "new", np.where(X[:, 2] > 0, "a", "b"))
    return pd.DataFrame(
        {"day": days, "shop": shop, "x": X[:, 0], "y": X[:, 0] + 9 * (shop == "new")}
    )


def test_a_refit_knows_the_latest_rows_and_has_the_first_fits_figures(tmp_path, monkeypatch):
    table, new = shops(), shops().query("shop == 'new'")
    config = {"data": {"target": "y", "time": "day"}, "tracking.uri": "none"}
    config |= {"ensemble": {"size": 2, "trees": ["lightgbm"]}, "train.epochs": 8}
    config |= {"train.baselines": False}
    first = ensemblage.train(config, data=table, out=tmp_path / "first", quiet=True)

    def cut(*_):
        raise KeyboardInterrupt

    again = {"overrides": {"train.refit": True}, "data": table, "out": tmp_path / "refit"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("orchestrator.training.refit.adopt_model", cut)
        ensemblage.train(config, **again, quiet=True)
    assert json.loads((tmp_path / "refit/run.json").read_text())["status"] == "interrupted"
    refit = ensemblage.train(config, **again, resume=True, quiet=True)

    assert np.abs(ensemblage.predict(refit, new).prediction - new.y).mean() < 2
    assert first.analysis.losses["squared"]["ensemble"] > 20
    assert refit.analysis.losses == first.analysis.losses
    assert "trained again on all rows" in refit.analysis.verdict["risk"]
    assert not (tmp_path / "refit/refit").exists()


@pytest.mark.parametrize("folds", [None, 2])
def test_a_refit_joins_splits_that_came_apart_and_has_no_certificate(tmp_path, folds):
    labels = (X[:, 0] > 0).astype(int)
    data = {"train": (X[:200], labels[:200]), "test": (X[200:300], labels[200:300])}
    config = {"ensemble": {"size": 1, "folds": folds}, "tracking.uri": "none"}
    config["train"] = {"epochs": 2, "refit": True, "baselines": False}
    run = ensemblage.train(config, data=data, out=tmp_path / "run", quiet=True)
    assert json.loads((tmp_path / "run/run.json").read_text())["refit"]["examples"] == 300
    assert not run.analysis.certificates
    assert ensemblage.evaluate(run, data["test"]).repeats["seen"] == 100
    assert ensemblage.evaluate(run, (X[300:], labels[300:])).certificates


def test_a_sweep_refuses_a_refit():
    with pytest.raises(ValueError, match=r"best\.yaml train\.refit=true"):
        Space(load_config({"data.source": "digits", "train.refit": True}))
