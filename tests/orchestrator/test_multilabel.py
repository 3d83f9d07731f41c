"""One run on a column of tags, with trees: every way to use it gives the same answer."""

import json
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import ensemblage
from analysis.storage import read_predictions

pytestmark = pytest.mark.slow
NAMES = ["late", "refund", "urgent"]
CONFIG = {
    "tracking.uri": "none",
    "data": {"task": "multilabel", "target": "tags", "tag_separator": ";"},
    "ensemble": {"model": "tabular", "model_args": {"width": 8, "depth": 1}, "size": 2},
    "train.epochs": 5,
}


def tickets(rows, seed):
    """The table, and its [N, L] labels."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"days": rng.normal(size=rows), "plan": rng.choice(["basic", "plus"], rows)}
    ).assign(amount=rng.normal(size=rows), noise=rng.normal(size=rows))
    odds = np.stack([3 * frame.days, 3 * frame.amount - 1, 4 * (frame.plan == "plus") - 2], 1)
    labels = rng.random(odds.shape) < expit(odds)
    return frame.assign(tags=[";".join(np.array(NAMES)[row]) for row in labels]), labels


TABLE, TRUTH = tickets(900, seed=0)
NEW, NEW_TRUTH = tickets(300, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("multilabel") / "run"
    ensemblage.train(CONFIG, {"ensemble.trees": "lightgbm"}, data=TABLE, out=out, quiet=True)
    return out


def columns(frame, name):
    return frame[[f"{name}_{label}" for label in NAMES]].to_numpy()


def as_flags(sets):
    return np.array([[name in list(tags) for name in NAMES] for tags in sets])


def test_predict_gives_the_stored_members_weighted_mean(run):
    stored = read_predictions(run / "predictions/test.parquet")
    assert json.loads((run / "model/model.json").read_text())["format"] == 4
    assert (stored.kind, stored.names) == ("multilabel", NAMES)
    np.testing.assert_array_equal(stored.labels, TRUTH[stored.rows])
    expected = np.tensordot(stored.default.weights, expit(stored.outputs()), 1)
    found = ensemblage.predict(run, TABLE.iloc[stored.rows])
    np.testing.assert_allclose(columns(found, "probability"), expected, atol=1e-5)
    np.testing.assert_array_equal(columns(found, "prediction"), expected > 0.5)


def test_the_baselines_learn_each_label(run):
    stored = read_predictions(run / "baselines.parquet")
    losses = [log_loss(stored.labels.ravel(), expit(own).ravel()) for own in stored.outputs()]
    assert stored.members == ["constant", "linear", "boosting"]
    assert max(losses[1:]) < 0.75 * losses[0]


@pytest.mark.filterwarnings("ignore:.*empty cell")
def test_evaluate_scores_what_predict_gives(run, tmp_path):
    probabilities = columns(ensemblage.predict(run, NEW), "probability")
    expected = log_loss(NEW_TRUTH.ravel(), probabilities.ravel())
    flags = pd.DataFrame(NEW_TRUTH.astype(int), columns=NAMES)
    flags[NAMES[::-1]].to_csv(tmp_path / "labels.csv", index=False)
    for rows, labels in ((NEW, None), (NEW.drop(columns="tags"), tmp_path / "labels.csv")):
        found = ensemblage.evaluate(run, rows, labels=labels).to_dict()
        assert found["metrics"]["ensemble"]["nll"] == pytest.approx(expected, rel=1e-5)


def test_the_served_model_answers_as_predict_does(run, tmp_path, monkeypatch):
    from mlflow.pyfunc import load_model
    from mlflow.pyfunc.scoring_server import invocations

    from orchestrator.tracking.mlflow_model import save_mlflow_model

    monkeypatch.setattr(sys, "path", list(sys.path))
    save_mlflow_model(run, tmp_path / "model")
    model, rows = load_model(str(tmp_path / "model")), NEW[:20].drop(columns="tags")
    body = json.dumps({"dataframe_records": rows.to_dict("records"), "params": {"coverage": 0.9}})
    reply = invocations(body, "application/json", model, model.metadata.get_input_schema())
    found = pd.DataFrame(json.loads(reply.response)["predictions"])
    expected = ensemblage.predict(run, rows, coverage=0.9)
    np.testing.assert_array_equal(as_flags(found.pop("set")), as_flags(expected.pop("set")))
    pd.testing.assert_frame_equal(found, expected)
    assert model.metadata.get_output_schema().input_names() == list(expected.columns)


def test_the_exported_file_answers_as_predict_does(run, tmp_path):
    import onnxruntime

    predictor = replace(ensemblage.load(run).run_analysis.predictor("threshold"), temperature=1.3)
    file = ensemblage.export(run, tmp_path / "model.onnx", predictor, coverage=0.9).files[0]
    feed = {name: NEW[name].to_numpy() for name in ("days", "amount", "noise")}
    feed["plan"] = NEW.plan.to_numpy(object)
    session = onnxruntime.InferenceSession(file)
    labels, probabilities, sets = session.run(["prediction", "probabilities", "set"], feed)
    expected = ensemblage.predict(run, NEW, predictor, coverage=0.9)
    np.testing.assert_allclose(probabilities, columns(expected, "probability"), atol=1e-5)
    np.testing.assert_array_equal(labels, columns(expected, "prediction"))
    np.testing.assert_array_equal(sets, as_flags(expected["set"]))


def test_explanations_find_each_label_s_column(run):
    assert ensemblage.explain(run).column.iloc[-1] == "noise"
    reasons = ensemblage.predict(run, NEW[:50], reasons=1)
    leading = [reasons[f"reason_1_{name}"].mode()[0] for name in NAMES]
    assert leading == ["days", "amount", "plan"]
    drift = ensemblage.drift(run, NEW.assign(days=NEW.days + 3)).set_index("column").drifted
    assert drift["days"] and not drift["amount"]


def test_a_model_file_of_trees_is_refused(run, tmp_path):
    file = next((run / "model").glob("trees-*.txt"))
    with pytest.raises(ValueError, match="multilabel takes no model file"):
        ensemblage.train(CONFIG, {"ensemble.trees": str(file)}, data=TABLE, out=tmp_path / "run")
