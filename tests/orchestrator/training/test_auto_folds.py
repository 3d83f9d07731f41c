"""`ensemble.folds=auto`, as in the config `tables`: folds for small tables, and none for others."""

import numpy as np
import pandas as pd
import pytest

import ensemblage
from orchestrator.config.files import load_config
from orchestrator.config.resuming import check_continues, with_stored_choices
from orchestrator.training.defaults import load_for, resolve

GIVEN = {"data.source": "<memory>", "data.target": "y", "tracking.uri": "none"}
BRIEF = {
    "ensemble": {"model": "tabular", "model_args": {"width": 8, "depth": 1}, "trees": "lightgbm"},
    "train": {"epochs": 1, "baselines": False},
}


def table(rows=200, classes=2):
    x = np.random.default_rng(0).normal(size=rows)
    labels = [f"c{each}" for each in x.argsort().argsort() * classes // rows]
    return pd.DataFrame({"x": x, "shop": np.arange(rows) % 20, "y": labels})


def resolved(given, frame):
    config = load_config("tables", GIVEN | given)
    data = load_for(config, frame)
    chosen = resolve(config, data)
    assert chosen.ensemble.fold_count == data.fold_count
    return chosen


@pytest.mark.parametrize(
    ("given", "rows", "classes", "folds", "size"),
    [
        ({}, 200, 2, 5, 2),
        ({"ensemble.size": 4}, 200, 2, 5, 4),
        ({"ensemble.members": [{"model": "mlp", "count": 3}]}, 200, 2, 5, 3),
        ({"train.time_limit": 60}, 200, 2, 5, 2),
        ({"ensemble.folds": 3}, 200, 2, 3, 4),
        ({"ensemble.folds": None}, 200, 2, None, 4),
        ({}, 24_000, 2, None, 4),
        ({}, 6_000, 30, None, 4),
        ({}, 50, 2, None, 4),
        ({"data.time": "x"}, 200, 2, None, 4),
        ({"data.group": "shop"}, 200, 2, None, 4),
        ({"data.validation": 0}, 200, 2, None, 4),
        ({"data.test": 0}, 200, 2, None, 4),
        ({"cluster.workers": 10}, 200, 2, 5, 2),
        ({"ensemble.size": 256}, 200, 2, None, 256),
        ({"train.time_limit": 30}, 200, 2, None, 4),
    ],
)
def test_the_table_decides(given, rows, classes, folds, size):
    chosen = resolved(given, table(rows, classes)).ensemble
    assert (chosen.folds, chosen.size) == (folds, size)


def test_the_users_own_validation_rows_are_never_trained_on(tmp_path):
    table().to_csv(tmp_path / "held_out.csv", index=False)
    chosen = resolved({"data.validation": str(tmp_path / "held_out.csv")}, table())
    assert chosen.ensemble.folds is None
    assert resolved({}, {"train": table(), "validation": table(60)}).ensemble.folds is None


def test_workers_without_a_member_are_refused_once_the_folds_are_known():
    with pytest.raises(ValueError, match=r"cluster.workers=5 exceeds ensemble.size=4,"):
        resolved({"cluster.workers": 5}, table(50))


@pytest.mark.parametrize("began_with", [{}, {"ensemble.folds": None}])
def test_a_resumed_run_keeps_its_folds(began_with):
    stored = resolved(began_with, table())
    config = with_stored_choices(load_config("tables", GIVEN), stored)
    resumed = resolve(config, load_for(config, table()))
    check_continues(resumed, stored, same_data=True)
    assert resumed.ensemble == stored.ensemble


def test_the_size_stays_open_in_a_config_that_is_sent_on():
    assert "size" not in load_config("tables").model_dump()["ensemble"]


@pytest.mark.slow
def test_a_run_that_starts_from_another_takes_its_folds_whatever_the_table(tmp_path):
    def train(name, given, **options):
        given = GIVEN | BRIEF | given
        return ensemblage.train("tables", given, data=table(), out=tmp_path / name, **options)

    first = train("first", {"ensemble.folds": 2, "ensemble.size": 3})
    assert [file.name for file in (tmp_path / "first/columns").iterdir()] == ["test.parquet"]
    second = train("second", {"train.refit": True}, start_from=first.folder)
    assert (second.analysis.folds, len(ensemblage.load(second).members)) == (2, 8)


@pytest.mark.slow
def test_a_sweep_joins_its_trials_fold_by_fold(tmp_path, ray_cluster):
    given = {"sweep.space": {"objective.diversity": [0, 0.5]}, "sweep.seeds": 1}
    sweep = ensemblage.sweep("tables", GIVEN | BRIEF | given, data=table(), out=tmp_path)
    assert len(ensemblage.load(sweep).members) == 15
    joined = ensemblage.analyze(tmp_path / "ensemble")
    assert joined.folds == load_config(tmp_path / "best.yaml").ensemble.folds == 5
    assert (ensemblage.predict(tmp_path / "ensemble", table()).prediction == table().y).mean() > 0.9
