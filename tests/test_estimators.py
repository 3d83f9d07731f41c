import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from torch import nn

import ensemblage
from ensemblage import EnsembleClassifier, EnsembleRegressor

SMALL = {
    "n_estimators": 2,
    "max_iter": 5,
    "model_args": {"width": 16, "depth": 1, "thresholds": 0},
    "random_state": 0,
}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Repeated rows fall into other batches and splits than one row with a weight."
    ),
}
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(np.arange(400) % 9, RNG.normal(size=400), np.nan),
        "shop": pd.Categorical(RNG.choice([10, 20, 30], 400)),
        "city": RNG.choice(["Köln", "Oslo", None], 400),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 99, 400), "D"),
    },
    index=RNG.permutation(400),
)
SIGNAL = (FRAME["size"].fillna(0) + 2 * (FRAME["shop"] == 20)).rename("spent")
BOUGHT = pd.Series(np.where(SIGNAL > 1, "yes", "no"), FRAME.index, name="bought")
X = RNG.normal(size=(120, 2))
Y = (X[:, 0] > 0).astype(int)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [EnsembleClassifier(**SMALL), EnsembleRegressor(**SMALL)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_columns_must_be_named_as_in_fit():
    check_dataframe_column_names_consistency("EnsembleRegressor", EnsembleRegressor(**SMALL))


def test_it_trains_what_train_does_and_leaves_no_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    fitted = EnsembleClassifier(max_iter=2, random_state=3).fit(FRAME, BOUGHT)

    assert list(tmp_path.iterdir()) == [] and capfd.readouterr() == ("", "")
    config = {"seed": 3, "data.split_seed": 3, "data.test": 0, "train.epochs": 2}
    run = ensemblage.train(config, {"tracking.uri": "none"}, data=(FRAME, BOUGHT), quiet=True)
    expected = ensemblage.predict(run, FRAME).filter(like="probability")
    np.testing.assert_array_equal(fitted.predict_proba(FRAME), expected)
    assert not hasattr(fitted, "analysis_")
    with pytest.raises(ValueError, match="test_fraction above 0"):
        fitted.predict_set(FRAME)


def test_columns_keep_their_types(capfd):
    fitted = EnsembleRegressor(**SMALL, verbose=True).fit(FRAME, SIGNAL)

    told = capfd.readouterr().err
    assert "Categories: 'shop', 'city'" in told and "Dates: 'day'" in told
    assert fitted.score(FRAME, SIGNAL) > 0.9
    in_polars = pl.from_pandas(FRAME.astype({"shop": int}))
    np.testing.assert_array_equal(fitted.predict(in_polars), fitted.predict(FRAME))


def test_a_dropped_column_is_a_warning():
    with pytest.warns(UserWarning, match="Dropped: 'name'"):
        EnsembleRegressor(**SMALL).fit(FRAME.assign(name=FRAME.index.map("n{}".format)), SIGNAL)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([True, False]),
        np.array([7, -1], np.int8),
        np.array([10.0, 9.0]),
        np.array(["NA", "007"], object),
        np.array(["a ", "a"]),
        np.array(["", "e\N{COMBINING ACUTE ACCENT}"]),
    ],
    ids=str,
)
def test_labels_come_back_as_they_were(labels):
    fitted = EnsembleClassifier(**SMALL).fit(X, labels[Y])

    predicted = fitted.predict(X)

    assert predicted.dtype == labels.dtype and np.mean(predicted == labels[Y]) > 0.85


def test_weights_count_and_a_weight_of_zero_removes_a_row():
    model, y = EnsembleClassifier(**SMALL), np.where(np.arange(120) < 20, -1, Y)
    removed = clone(model).fit(X[20:], y[20:], np.ones(100)).predict_proba(X)
    zeroed = clone(model).fit(X, y, y >= 0).predict_proba(X)
    coin = np.arange(120) % 2
    model.set_params(validation_fraction=0, max_iter=10, class_weight={1: 3})
    weighted = model.fit(X, coin, 1 + 2 * coin).predict_proba(X)

    np.testing.assert_array_equal(zeroed, np.c_[np.zeros(120), removed])
    assert weighted[:, 1].mean() == pytest.approx(0.9, abs=0.1)


def test_pipelines_and_searches():
    pipeline = make_pipeline(StandardScaler(), EnsembleClassifier(**SMALL))
    assert cross_val_score(pipeline, X, Y, cv=2).min() > 0.8

    grid = {"learning_rate": [1e-6, 0.1]}
    search = GridSearchCV(EnsembleRegressor(**SMALL), grid, cv=2).fit(FRAME, SIGNAL)
    assert search.best_params_ == {"learning_rate": 0.1}


def test_config_sets_other_keys_and_never_overrules_a_parameter():
    members = [{"model": "mlp", "count": 2}, {"model": "tabular"}]
    config = {"ensemble": {"members": members}, "train.epochs": 1, "objective.loss": "gaussian"}
    fitted = EnsembleRegressor(config=config).fit(X, X)
    assert (len(fitted.ensemble_.members), fitted.n_iter_) == (3, 1)
    assert fitted.predict(X).shape == X.shape

    for parameters, cause in [
        ({"max_iter": 2, "config": config}, "max_iter and config both set train.epochs"),
        ({"config": {"data": {"weight": 0}}}, "follows from sample_weight"),
        ({"config": {"train.epoch": 1}}, "train.epochs"),
        ({"class_weight": {"1": 2}}, "not in class_weight"),
    ]:
        with pytest.raises(ValueError, match=cause):
            EnsembleClassifier(**parameters).fit(X, Y)


def test_a_test_fraction_gives_intervals_that_survive_pickling_and_saving(tmp_path):
    fitted = EnsembleRegressor(**SMALL, test_fraction=0.3).fit(FRAME, SIGNAL)
    expected, losses = fitted.predict_interval(FRAME, 0.8), fitted.analysis_.losses
    fitted = pickle.loads(pickle.dumps(fitted))

    lower, upper = fitted.predict_interval(FRAME, 0.8).T

    assert SIGNAL.between(lower, upper).mean() == pytest.approx(0.8, abs=0.1)
    assert fitted.analysis_.losses == losses and "boosting" in fitted.analysis_.baselines
    fitted.save(tmp_path)
    saved = ensemblage.predict(tmp_path, FRAME, coverage=0.8)
    np.testing.assert_array_equal(saved[["lower", "upper"]], expected)
    with pytest.raises(ValueError, match="not an empty folder"):
        fitted.save(tmp_path)


def test_sets_of_a_model_of_ones_own():
    def network(in_features, outputs):
        return nn.Linear(in_features, outputs)

    model = EnsembleClassifier(2, model=network, max_iter=5, learning_rate=0.1, test_fraction=0.3)
    model.set_params(random_state=0, config={"train.baselines": False}).fit(FRAME, BOUGHT)

    covered = model.predict_set(FRAME, 0.8)[model.classes_ == BOUGHT.to_numpy()[:, None]]

    assert covered.mean() == pytest.approx(0.8, abs=0.1)


@pytest.mark.slow
def test_a_pickle_works_in_a_process_that_starts_no_ray_or_mlflow(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef make(in_features, outputs): return torch.nn.Linear(in_features, outputs)"
    )
    own = EnsembleClassifier(model=f"{tmp_path / 'net.py'}:make", max_iter=1).fit(X, Y)
    usual = EnsembleClassifier(**SMALL).fit(X, Y)
    (tmp_path / "net.py").unlink()
    script = """
import pickle, sys
sys.modules.update(ray=None, mlflow=None)
own, usual, x, y = pickle.load(sys.stdin.buffer)
found = [own.predict_proba(x), usual.predict_proba(x), usual.fit(x, y).predict_proba(x)]
pickle.dump(found, sys.stdout.buffer)
"""
    given = pickle.dumps((own, usual, X, Y))

    found = subprocess.check_output([sys.executable, "-c", script], input=given, cwd=tmp_path)

    expected = [each.predict_proba(X) for each in (own, usual, usual)]
    np.testing.assert_array_equal(pickle.loads(found), expected)


def test_a_y_of_several_columns_is_multi_label():
    y = pd.DataFrame({"high": SIGNAL > 1, "north": FRAME["city"] == "Oslo"})
    model = EnsembleClassifier(**SMALL | {"max_iter": 20}, test_fraction=0.2).fit(FRAME, y)
    assert model.ensemble_.names == ["high", "north"] and model.score(FRAME, y) > 0.8
    np.testing.assert_array_equal(model.predict(FRAME), model.predict_proba(FRAME) > 0.5)
    assert model.predict_set(FRAME, 0.8)[y.to_numpy()].mean() > 0.7
    with pytest.raises(ValueError, match="only 0 and 1"):
        model.fit(FRAME, y * 2)
    with pytest.raises(ValueError, match="class_weight"):
        model.set_params(class_weight="balanced").fit(FRAME, y)
