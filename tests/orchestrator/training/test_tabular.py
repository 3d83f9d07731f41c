"""The default member for tables, cross-validation bagging, sample weights and baselines."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

import ensemblage
from analysis.storage import read_predictions
from orchestrator.config.files import dump_config, load_config
from orchestrator.lifecycle import load_and_tell
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import open_folder
from orchestrator.sweep.space import Space
from orchestrator.training.defaults import load_for
from orchestrator.training.spec import make_spec

SMALL = {"model": "tabular", "model_args": {"width": 16, "depth": 2}, "size": 2}
QUIET = {"tracking.uri": "none", "data.target": "y"}


def table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.lognormal(size=rows)})
    frame["c"] = rng.choice(list("pqr"), rows)
    return frame.assign(y=np.where((frame.a > 0.3) ^ (frame.c == "p"), "yes", "no"))


@pytest.fixture
def tabular(fit):
    return lambda given=None, data=None: fit(
        {"ensemble": SMALL, "data": {"target": "y", "limit": None}} | (given or {}),
        table() if data is None else data,
    )


@pytest.mark.slow
def test_the_default_learns_sharp_edges_and_reports_its_baselines(tmp_path):
    frame = table(1000)
    run = ensemblage.train(QUIET, data=frame, out=tmp_path / "run", quiet=True)
    config = load_config(tmp_path / "run/config.yaml")
    assert (config.ensemble.model, config.train.optimizer) == ("tabular", "adamw")
    assert config.train.patience and run.analysis.size == 4
    assert run.analysis.metrics["ensemble"]["accuracy"] > 0.98

    stored = read_predictions(tmp_path / "run/baselines.parquet")
    right = stored.outputs().argmax(2) == stored.labels
    accuracy = dict(zip(stored.members, right.mean(1), strict=True))
    assert accuracy["constant"] < 0.6 and accuracy["linear"] < 0.85 and accuracy["boosting"] > 0.97

    fresh = table(200, seed=1)
    assert (ensemblage.predict(run, fresh).prediction == fresh.y).mean() > 0.97


@pytest.mark.parametrize(
    ("given", "prefers"),
    [
        ({"train.epochs": 3, "train.batch_size": 8, "objective.diversity": 1}, True),
        ({"ensemble.members": [{"count": 2}]}, True),
        ({"ensemble.model": "tabular", "train.lr": 0.1, "train.weight_decay": 0.1}, True),
        ({"ensemble.model_args.hidden": [3]}, False),
        ({"ensemble.weights": "start.pt"}, False),
        ({"train.lr": 5e-3}, False),
        ({"train.schedule": "cosine"}, False),
        ({"objective.l2": 0}, False),
        ({"ensemble.members": [{"count": 2}, {"lr": 0.1}]}, False),
    ],
)
def test_a_config_that_tunes_the_mlp_still_means_it_once_stored(tmp_path, given, prefers):
    config = load_config({"data.source": "digits"}, given)
    (tmp_path / "config.yaml").write_text(dump_config(config))
    again = load_config(tmp_path / "config.yaml")
    assert config.prefers_tabular is again.prefers_tabular is prefers
    assert config.open_keys() == again.open_keys()


def test_beside_another_model_each_kind_keeps_its_own_optimiser(fit):
    folder = fit({"ensemble.members": [{"model": "tabular"}, {"model": "mlp"}]})
    config = load_config(folder.path / "config.yaml")
    assert [(kind.optimizer, kind.l2) for kind in config.ensemble.members] == [
        ("adamw", 0),
        (None, None),
    ]
    assert (config.train.optimizer, config.train.patience) == ("adam", None)


def test_fused_members_equal_unfused_ones(tabular, outputs):
    fused, plain = tabular(), tabular({"ensemble.fuse": False})
    np.testing.assert_allclose(outputs(fused), outputs(plain), atol=1e-4, rtol=0)


@pytest.mark.parametrize("folds", [None, 2])
def test_a_resumed_run_is_the_same_run(tabular, outputs, tmp_path, folds):
    whole = tabular({"train.epochs": 4, "ensemble.folds": folds})
    config = load_config(whole.path / "config.yaml", {"checkpoint.every": 0})
    data = load_and_tell(config, table(), Reporter())
    with open_folder(tmp_path / "in parts", resume=True) as folder:
        first = Run(config, data, folder, Reporter()).epochs()
        next(first), next(first), first.close()
        assert [e["epoch"] for e in Run(config, data, folder, Reporter()).epochs()] == [3, 4]
    np.testing.assert_array_equal(outputs(folder), outputs(whole))


def test_folds_on_two_workers_equal_one_process(tabular, outputs, ray_cluster):
    given = {"ensemble.folds": 3, "objective.diversity": 1, "train.epochs": 1}
    here, there = tabular(given), tabular(given | {"cluster.workers": 2})
    for split in ("validation", "test"):
        np.testing.assert_allclose(outputs(there, split), outputs(here, split), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", [SMALL, {"model": "mlp", "size": 2}], ids=["tabular", "mlp"])
def test_a_folds_members_ignore_its_held_out_labels(fit, model):
    given = {"ensemble": model | {"folds": 3}, "objective.diversity": 1, "train.patience": None}
    given["data.target"] = "y"
    splits = {"train": table(150), "validation": table(45, 1), "test": table(30, 2)}
    before = fit(given, splits)
    held_out = pd.read_parquet(before.path / "folds.parquet").fold.to_numpy() == 0
    for frame, rows in ((splits["train"], held_out[:150]), (splits["validation"], held_out[150:])):
        frame.loc[rows, "y"] = frame.y[rows].map({"yes": "no", "no": "yes"})
    after = fit(given, splits)

    files = [f"model/member-{index}.safetensors" for index in range(6)]
    same = [(before.path / f).read_bytes() == (after.path / f).read_bytes() for f in files]
    assert same == [True, True, False, False, False, False]


def test_validation_holds_each_rows_own_fold(tabular, outputs):
    folder = tabular({"ensemble.folds": 3, "train.patience": None})
    folds = pd.read_parquet(folder.path / "folds.parquet").fold.to_numpy()
    of_all, out_of_fold = outputs(folder, "train"), outputs(folder, "validation")
    assert of_all.shape == (6, 340, 2)
    for fold in range(3):
        own = of_all[2 * fold : 2 * fold + 2, folds == fold]
        np.testing.assert_array_equal(out_of_fold[:, folds == fold], np.tile(own, (3, 1, 1)))
    labels = read_predictions(folder.path / "predictions/validation.parquet").labels
    loss = -np.log(np.exp(out_of_fold).mean(0)[np.arange(340), labels]).mean()
    assert folder.history()[-1]["validation"]["ensemble"] == pytest.approx(loss, rel=1e-5)


def test_folds_join_the_splits_of_images(fit, outputs):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 4, 4, 3), dtype=np.uint8)
    folder = fit({"ensemble": {"size": 1, "folds": 2}}, (pixels, np.arange(60) % 2))
    rows = pd.read_parquet(folder.path / "predictions/train.parquet").row
    assert len(rows) == 51
    found = ensemblage.load(folder.path).outputs(pixels[rows])
    np.testing.assert_allclose(found, outputs(folder, "train"), atol=1e-5)


def test_a_weight_of_two_counts_as_two_rows(fit):
    frame = table(40)[["a", "y"]]
    given = {"data": {"target": "y", "scaling": "none", "validation": 0, "test": 0}}
    given |= {"ensemble.model": "mlp", "train": {"optimizer": "sgd", "batch_size": 99, "lr": 0.5}}
    weighted = fit(given | {"data.weight": "w"}, frame.assign(w=[2] * 10 + [1] * 25 + [0] * 5))
    repeated = fit(given, pd.concat([frame[:35], frame[:10]]))
    first, second = (
        safetensors.torch.load_file(f.path / "model/member-0.safetensors")
        for f in (weighted, repeated)
    )
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-6)


@pytest.mark.slow
def test_a_column_of_thousands_of_categories_is_used(tmp_path):
    rng = np.random.default_rng(0)
    shops, effects = rng.integers(1500, size=12_000), rng.normal(size=1500)
    frame = pd.DataFrame({"shop": [f"s{n}" for n in shops], "a": rng.normal(size=12_000)})
    frame["y"] = effects[shops] + 0.1 * rng.normal(size=12_000)
    given = QUIET | {"ensemble": SMALL, "train.epochs": 8}
    run = ensemblage.train(given, data=frame, out=tmp_path / "run", quiet=True)
    assert run.analysis.metrics["ensemble"]["rmse"] < 0.5
    stored = read_predictions(tmp_path / "run/baselines.parquet")
    assert np.square(stored.outputs()[-1] - stored.labels).mean() < 0.5


def test_a_run_that_ends_far_from_its_best_epoch_names_the_key(tmp_path, capsys):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(100, 20)), rng.integers(2, size=100)
    given = {"tracking.uri": "none", "ensemble.model": "mlp", "train.baselines": False}
    ensemblage.train(given, data=noise, out=tmp_path / "run")
    assert "train.patience" in capsys.readouterr().err
    assert not (tmp_path / "run/baselines.parquet").exists()


@pytest.mark.parametrize(
    ("given", "first"),
    [
        ({"ensemble.members": [{"model": "tabular", "optimizer": "adam"}]}, ("adam", 0.08)),
        ({"ensemble.members": [{"model": "tabular", "optimizer": "adamw"}, {}]}, ("adamw", 0.08)),
        ({"ensemble.model": "tabular", "train.warmup_epochs": 500}, ("adamw", 0.08)),
        (
            {"ensemble.model": "mlp", "sweep.space": {"ensemble.model": ["tabular"]}},
            ("adamw", 0.08),
        ),
    ],
)
def test_resolved_defaults_reach_the_member_and_load_again(tmp_path, given, first):
    config = load_config({"data": {"source": "digits", "limit": 100}}, given)
    if config.sweep.space:
        config = Space(config).config_at({"ensemble.model": "tabular"})
    spec, resolved = make_spec(config, load_for(config))
    optimizer = spec.members[0].config.optimizer
    assert (optimizer.name, optimizer.lr, optimizer.l2) == (*first, 0)
    (tmp_path / "config.yaml").write_text(dump_config(resolved))
    assert load_config(tmp_path / "config.yaml").model_dump() == resolved.model_dump()


def test_a_stored_config_keeps_a_sweeps_settings_without_a_space():
    assert "budget: 600" in dump_config(load_config({"data.source": "digits", "sweep.budget": 600}))


def test_large_categories_match_other_spellings_and_warn_of_unseen_ones(tabular):
    frame = table(600).assign(city=[f"City {n % 150}" for n in range(600)])
    ensemble = ensemblage.load(tabular(data=frame).path)
    rows = frame[:20]
    shouted = ensemble.outputs(rows.assign(city=rows.city.str.upper()))
    np.testing.assert_array_equal(shouted, ensemble.outputs(rows))
    with pytest.warns(UserWarning, match="'city' were rare or unseen"):
        ensemble.predict(rows.assign(city="Atlantis"))


def test_starting_weights_leave_an_output_layer_of_another_size_fresh(tabular, outputs):
    weights = tabular().path / "model/member-0.safetensors"
    three = table().assign(y=lambda frame: frame.c)
    assert outputs(tabular({"ensemble.weights": str(weights)}, three)).shape[2] == 3
