"""Boosted trees as members: fitted here or as the user's file, weighted, stored and served."""

import json
import shutil
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel

import ensemblage
from analysis.storage import read_predictions
from members.data.loading import load_data
from members.data.settings import DataSettings
from members.ensemble import TrainedEnsemble, join_models, member_outputs
from members.trees.columns import TreeColumns
from members.trees.member import TreeMember
from members.trees.stopping import Stopping
from orchestrator.training.trainer import Trainer

pytestmark = pytest.mark.slow
# The networks hardly train, so equal weights do harm.
WEAK = {
    "tracking.uri": "none",
    "data.target": "y",
    "ensemble": {"model": "tabular", "model_args": {"width": 8, "depth": 1}, "size": 2},
    "train.epochs": 1,
    "train.baselines": False,
}


def table(rows=800, seed=0, task="binary"):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=rows), "b c": rng.lognormal(size=rows)})
    frame["kind"] = rng.choice(list("pqr"), rows)
    signal = np.where(frame.kind == "p", -frame.a, frame.a) + 0.2 * rng.normal(size=rows)
    frame.loc[rng.random(rows) < 0.1, "b c"] = np.nan
    labels = {
        "binary": np.where(signal > 0, "yes", "no"),
        "classes": np.array(["low", "mid", "high"])[np.digitize(signal, [-0.5, 0.5])],
        "values": 100 + 10 * signal,
    }
    return frame.assign(y=labels[task])


def train(out, frame, given, **options):
    return ensemblage.train(WEAK, given, data=frame, out=out, quiet=True, **options)


def stored(run, split="test"):
    return read_predictions(f"{run.folder}/predictions/{split}.parquet")


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    out, given = tmp_path_factory.mktemp("trees") / "run", WEAK | {"train.baselines": True}
    given |= {"ensemble.folds": None}
    return ensemblage.train("tables", given, data=table(), out=out, quiet=True)


def test_trees_are_members_in_their_own_format(binary):
    names = ["tabular-0", "tabular-1", "lightgbm-2", "lightgbm-3"]
    model, test = ensemblage.load(binary), stored(binary)
    assert binary.analysis.members == list(model.members) == names
    np.testing.assert_allclose(model.outputs(table().iloc[test.rows]), test.outputs(), atol=1e-5)
    files = list(model.model_folder.glob("trees-*.txt"))
    assert [lightgbm.Booster(model_file=file).num_feature() for file in files] == [3, 3]
    assert len(binary.analysis.pairwise["diversity"]) == 4
    assert not (model.folder / "checkpoints/trees").exists()


def test_figures_and_guarantees_are_those_of_the_weighted_prediction(binary):
    analysis, rows = binary.analysis, table().iloc[stored(binary).rows]
    found = ensemblage.predict(binary, rows, coverage=0.9, uncertainty=True)
    assert sum(analysis.predictor().weights[2:]) > 0.9
    plain = ensemblage.predict(binary, rows, "uniform")
    losses = [
        -np.log(np.where(rows.y == "yes", each.probability_yes, each.probability_no)).mean()
        for each in (found, plain)
    ]
    assert losses[0] < 0.8 * losses[1]
    assert analysis.losses["cross_entropy"]["ensemble"] == pytest.approx(losses[0], rel=1e-4)
    assert analysis.metrics["ensemble"]["nll"] == pytest.approx(losses[0], rel=1e-4)
    lead = analysis.lead_certificate
    assert lead["predictor"] == analysis.default_predictor == "weighted"
    assert lead["observed"] == pytest.approx((found.prediction != rows.y).mean())
    probabilities = found[["probability_no", "probability_yes"]].to_numpy()
    entropy = -(probabilities * np.log(probabilities)).sum(axis=1)
    np.testing.assert_allclose(found.entropy, entropy, atol=1e-6)
    cut = ensemblage.predict(binary, rows, "threshold")
    above = found.probability_yes >= analysis.threshold["value"]
    assert list(cut.prediction == "yes") == list(above)
    assert "weighted average" in analysis.verdict["risk"]
    again = ensemblage.evaluate(binary, table(300, seed=1))
    assert again.predictor().weights == pytest.approx(analysis.predictor().weights)


def test_the_boosting_baseline_is_the_runs_best_lightgbm_on_validation(binary):
    on_validation = ensemblage.analyze(binary, "validation").losses["cross_entropy"]["members"]
    own = binary.analysis.losses["cross_entropy"]["members"][2 + np.argmin(on_validation[2:])]
    assert binary.analysis.baselines["boosting"]["loss"] == pytest.approx(own)


def test_a_damaged_file_of_trees_is_named(binary, tmp_path):
    copy = shutil.copytree(binary.folder, tmp_path / "run")
    file = next(copy.glob("model/trees-*"))
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(ValueError, match=f"{file.name} is truncated"):
        ensemblage.load(copy)


def test_joined_models_keep_their_trees_and_weights(binary, tmp_path):
    folder = ensemblage.load(binary).model_folder
    join_models({"a": folder, "b": folder}, [(0, 2), (0, 1), (1, 0), (1, 3)], tmp_path / "model")
    whole, joined = TrainedEnsemble.load(folder), TrainedEnsemble.load(tmp_path / "model")
    inputs = whole.preprocessor.prepare(table(5)).split.inputs(np.arange(5))
    found, expected = (member_outputs(each.modules, inputs, each.task) for each in (joined, whole))
    np.testing.assert_array_equal(found, expected[[2, 1, 0, 3]])
    assert joined.weights == [whole.weights[index] for index in (2, 1, 0, 3)]


def test_starting_from_a_run_fits_its_trees_again(binary, tmp_path):
    run = train(tmp_path / "run", table(seed=2), {}, start_from=binary.folder)
    assert run.analysis.members == binary.analysis.members


def test_each_fold_has_trees_that_never_saw_its_rows(tmp_path):
    frame = table(400, task="values")
    frame["y"] = np.random.default_rng(0).normal(size=400) + frame.y / 5
    run = train(tmp_path / "run", frame, {"ensemble.trees": "lightgbm", "ensemble.folds": 2})
    kinds = [name.partition("-")[0] for name in run.analysis.members]
    assert kinds == ["tabular", "tabular", "lightgbm"] * 2
    validation, folds = stored(run, "validation"), pd.read_parquet(tmp_path / "run/folds.parquet")
    outputs = ensemblage.load(run).outputs(frame.iloc[validation.rows]).reshape(2, 3, -1)
    positions = np.arange(len(folds))
    own, other = (outputs[fold, :, positions].T for fold in (folds.fold, 1 - folds.fold))
    np.testing.assert_allclose(validation.outputs()[:3, :, 0], own, rtol=1e-5)
    errors = [np.std(each[2] - validation.labels[:, 0]) for each in (own, other)]
    assert errors[0] > 1.1 * errors[1]
    found = ensemblage.predict(run, frame, coverage=0.8)
    np.testing.assert_allclose((found.lower + found.upper) / 2, found.prediction)


@pytest.mark.parametrize("library", ["lightgbm", "catboost"])
def test_of_two_members_only_the_second_follows_the_trend(tmp_path, library):
    days = pd.date_range("2024-01-01", periods=300)
    frame = table(300, task="values").assign(day=days)
    frame["y"] += np.arange(300)
    given = {"ensemble.trees": [library] * 2, "data.time": "day", "train.baselines": True}
    run = train(tmp_path / "run", frame, given)
    weeks_apart = frame.iloc[[0, 0]].assign(day=days[[0, 280]])
    first, second = np.diff(ensemblage.load(run).outputs(weeks_apart)[2:, :, 0]).ravel()
    assert first == 0 and second > 100
    assert run.analysis.predictor().weights[2] < 0.1
    losses = run.analysis.losses["squared"]["members"]
    assert run.analysis.baselines["boosting"]["loss"] < losses[2] / 2


def test_gaussian_trees_have_a_spread_for_each_target(tmp_path):
    frame = table(task="values").assign(z=lambda rows: 3 * rows.a)
    given = {"ensemble.trees": "lightgbm", "objective.loss": "gaussian", "data.target": ["y", "z"]}
    validation = stored(train(tmp_path / "run", frame, given), "validation")
    means, stds = np.split(validation.outputs()[2], 2, axis=1)
    errors = np.sqrt(np.mean((means - validation.labels) ** 2, axis=0))
    np.testing.assert_allclose(stds[0], errors, rtol=0.02)


def test_catboost_is_a_member_too(tmp_path):
    frame = table(300, task="classes")
    run = train(tmp_path / "run", frame, {"ensemble.trees": ["catboost"]})
    assert run.analysis.metrics["members"][2]["accuracy"] > 0.7
    outputs = ensemblage.load(run).outputs(frame.iloc[stored(run).rows])
    np.testing.assert_allclose(outputs, stored(run).outputs(), atol=1e-5)


def test_from_disk_trees_get_the_sample_that_fits(tmp_path):
    table(3000).to_parquet(tmp_path / "table.parquet")
    given = {"data.source": str(tmp_path / "table.parquet"), "data.memory_gb": 0}
    given |= {"data.cache": str(tmp_path / "cache"), "ensemble.trees": "lightgbm"}
    run = train(tmp_path / "run", None, given)
    origin = run.analysis.origins[2]
    assert 500 < origin["rows"] < origin["available"]
    assert f"had only {origin['rows']:,} of the" in run.analysis.verdict["trees"]
    assert run.analysis.metrics["ensemble"]["accuracy"] > 0.85


def test_a_resumed_run_keeps_the_trees_that_it_has(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "epochs", interrupt)
        train(tmp_path / "run", table(), {"ensemble.trees": "lightgbm"})
    monkeypatch.delattr(TreeMember, "fit")
    run = train(tmp_path / "run", table(), {"ensemble.trees": "lightgbm"}, resume=True)
    assert run.analysis.metrics["ensemble"]["accuracy"] > 0.85


def test_ray_tasks_give_the_same_trees(binary, tmp_path, ray_cluster):
    given = {"ensemble.trees": ["lightgbm", "lightgbm"], "cluster.workers": 1}
    run = train(tmp_path / "run", table(), given)
    np.testing.assert_allclose(stored(run).outputs()[2:], stored(binary).outputs()[2:], atol=1e-6)


def test_a_sweep_compares_and_joins_trials_with_trees(tmp_path, ray_cluster):
    given = {"sweep.space": {"ensemble.trees": [[], ["lightgbm"]]}, "sweep.seeds": 1}
    given |= {"objective.diversity": 0}
    sweep = ensemblage.sweep(WEAK, given, data=table(), out=tmp_path / "sweep", quiet=True)
    assert "lightgbm-2" in ensemblage.load(sweep).members
    fresh = table(200, seed=1)
    found = ensemblage.predict(tmp_path / "sweep/ensemble", fresh)
    assert (found.prediction == fresh.y).mean() > 0.85


def test_the_served_model_is_the_weighted_one(binary, tmp_path):
    import mlflow.pyfunc

    from orchestrator.tracking.mlflow_model import save_mlflow_model

    save_mlflow_model(Path(binary.folder), tmp_path / "served")
    rows = table(20, seed=1).drop(columns="y")
    found = mlflow.pyfunc.load_model(str(tmp_path / "served")).predict(rows)
    np.testing.assert_allclose(
        found.probability_yes, ensemblage.predict(binary, rows).probability_yes
    )
    assert "lightgbm==" in (tmp_path / "served/requirements.txt").read_text()


def users_model(library, frame, file):
    """Trained on other rows, on its own order of columns. Returns its predictions for a frame."""
    is_regression = frame.y.dtype.kind == "f"

    def inputs(rows):
        kind = "category" if library == "lightgbm" else object
        return rows[["kind", "b c", "a"]].astype({"kind": kind})

    if library == "lightgbm":
        kind = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
        model = kind(n_estimators=30, n_jobs=1, verbose=-1).fit(inputs(frame), frame.y)
        model.booster_.save_model(file)
    else:
        kind = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
        model = kind(30, thread_count=1, verbose=0, allow_writing_files=False)
        model.fit(inputs(frame), frame.y, cat_features=["kind"]).save_model(str(file))
    if is_regression:
        return lambda rows: pd.DataFrame({"y": model.predict(inputs(rows))})
    return lambda rows: pd.DataFrame(
        np.log(model.predict_proba(inputs(rows))), None, model.classes_
    )


@pytest.mark.parametrize(
    ("library", "task", "folds"),
    [("lightgbm", "classes", None), ("lightgbm", "values", 2), ("catboost", "binary", None)],
)
def test_a_users_file_predicts_as_in_its_library(tmp_path, library, task, folds):
    theirs, file, frame = table(seed=3, task=task), tmp_path / "mine.bin", table(400, task=task)
    theirs.loc[:100, "kind"] = "only theirs"
    expected = users_model(library, theirs, file)
    frame.to_csv(tmp_path / "table.csv", index=False)
    given = {"data.source": str(tmp_path / "table.csv"), "ensemble.folds": folds}
    run = train(tmp_path / "run", None, given | {"ensemble.trees": [file]})
    file.unlink()
    model = ensemblage.load(run)
    for split in ("validation", "test"):
        wanted = expected(frame.iloc[stored(run, split).rows])[model.names]
        np.testing.assert_allclose(stored(run, split).outputs()[2], wanted, atol=1e-4)
    with pytest.warns(UserWarning, match="only theirs"):
        outputs = model.outputs(theirs)
    np.testing.assert_allclose(outputs[2], expected(theirs)[model.names], atol=1e-4)
    assert run.analysis.certificates == {} and "evaluate" in run.analysis.certificates_withheld
    assert "identical_members" not in {each["code"] for each in run.analysis.warnings}
    if task == "binary":
        test, weights = stored(run), run.analysis.predictor().weights
        true = np.exp(test.outputs()[:, np.arange(test.examples), test.labels])
        interval = ttest_rel(-np.log(weights @ true), -np.log(true[2])).confidence_interval()
        found = run.analysis.against_trees["mine.bin"]["interval"]
        assert found == pytest.approx(list(interval), abs=1e-6)
        assert run.analysis.verdict["trees"].startswith("The networks")
        new = ensemblage.evaluate(run, table(300, seed=4))
        assert new.lead_certificate["examples"] == 300 and "mine.bin" in new.verdict["risk"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("task", "predicts one value, but this run predicts the classes"),
        ("column", "takes 'a', which the table lacks"),
        ("truncated", "is truncated"),
        ("pickle", "Pickles are not opened"),
        ("absent", "neither lightgbm, catboost nor a file"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, fault, message):
    file, frame = tmp_path / "mine.txt", table(100)
    users_model("lightgbm", table(100, task="values" if fault == "task" else "binary"), file)
    content = {"truncated": file.read_bytes()[:900], "pickle": b"\x80\x04"}
    file.write_bytes(content.get(fault, file.read_bytes()))
    if fault == "absent":
        file.unlink()
    frame = frame.drop(columns="a") if fault == "column" else frame
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", frame, {"ensemble.trees": [file]})


def test_trees_need_validation_and_are_absent_unless_asked_for(tmp_path):
    with pytest.raises(ValueError, match="validation examples"):
        train(tmp_path / "refused", table(), {"ensemble.trees": "lightgbm", "data.validation": 0})
    run = train(tmp_path / "run", table(), {})
    assert run.analysis.size == 2 and run.analysis.default_predictor == "uniform"
    assert json.loads((tmp_path / "run/model/model.json").read_text())["format"] == 2


def test_boosting_stops_when_gains_are_tiny_or_time_is_up():
    stopping = Stopping(patience=2)
    assert [stopping.goes_on(loss) for loss in (2, 1, 0.99999, 1.5)] == [True, True, True, False]
    assert stopping.best_round == 3 and not stopping.timed_out
    stopping = Stopping(patience=2, seconds=0)
    assert not stopping.goes_on(1.0) and stopping.timed_out and stopping.best_round == 1


def test_trees_get_one_column_for_each_category_and_the_weekday():
    when = pd.date_range("2024-01-01", periods=60)
    frame = table(60).assign(when=when)
    data = load_data(DataSettings(source="<memory>", target="y"), frame)
    train, columns = data.splits["train"], TreeColumns.of(data.preprocessor.encoder)
    matrix, rows = columns.read(train, np.arange(len(train))), frame.iloc[train.rows]
    assert columns.categorical == [3, 4]
    assert list(np.isnan(matrix[:, 1])) == list(rows["b c"].isna())
    assert list(matrix[:, 3]) == ["pqr".index(kind) + 1 for kind in rows.kind]
    assert list(matrix[:, 4]) == list(rows.when.dt.day_of_week + 1)
