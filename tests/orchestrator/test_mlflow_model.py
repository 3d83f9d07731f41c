import json
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
import torch

import ensemblage
from analysis.api import analyze_run
from analysis.io.errors import InputError
from analysis.storage import read_predictions

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 3)), np.arange(60) % 2
PEOPLE = pd.DataFrame(
    {
        "name": [f"person {n}" for n in range(60)],
        "age": RNG.integers(18, 80, 60),
        "score": np.where(np.arange(60) % 3, X[:, 0], np.nan),
        "city": RNG.choice(["Köln", "Oslo", None], 60),
        "bought": np.take(["no", "yes"], Y),
    }
)
PIXELS = RNG.integers(0, 256, (60, 6, 5, 3), dtype=np.uint8)
OWN_MODEL = """
import sklearn
import torch

class Net(torch.nn.Linear):
    def __init__(self, outputs):
        super().__init__(3, outputs)

    def forward(self, x, gain):
        return super().forward(x) * gain
"""


@pytest.fixture
def saved(tmp_path):
    from orchestrator.tracking.mlflow_model import save_mlflow_model

    def saved(run):
        save_mlflow_model(run, tmp_path / "model")
        return tmp_path / "model"

    return saved


@pytest.fixture
def pyfunc(monkeypatch):
    from mlflow.pyfunc import load_model

    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda model: load_model(str(model))


@pytest.fixture
def serve(tmp_path):
    """Starts `mlflow models serve` on loopback, and returns a function that posts to it."""
    servers, session = [], requests.Session()
    session.trust_env = False

    def serve(model):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        words = ["models", "serve", "-m", model, "--env-manager", "local", "--port", str(port)]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        server = subprocess.Popen(
            [sys.executable, "-m", "mlflow", *words, "--host", "127.0.0.1"],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            start_new_session=True,
        )
        servers.append(server)
        deadline = time.monotonic() + 180
        while server.poll() is None and time.monotonic() < deadline:
            try:
                session.get(f"http://127.0.0.1:{port}/ping", timeout=30)
            except requests.ConnectionError:
                time.sleep(0.2)
            else:
                url = f"http://127.0.0.1:{port}/invocations"
                return lambda **body: session.post(url, timeout=60, **body)
        pytest.fail("the model server did not start")

    yield serve
    for server in servers:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def stored_probabilities(run):
    test = read_predictions(run / "predictions" / "test.parquet")
    return test.rows, np.exp(test.outputs()).mean(axis=0)


def test_server_answers_with_the_stored_predictions(fit, saved, serve, tmp_path):
    run = fit({"data.target": "bought"}, PEOPLE).path
    analyze_run(run, report=False)
    rows, expected = stored_probabilities(run)
    test = PEOPLE.iloc[rows].reset_index(drop=True)
    records = json.loads(test.to_json(orient="records"))
    (tmp_path / "members.py").write_text("raise SystemExit('a file of the user')")
    post = serve(saved(run))

    def answer(**request):
        response = post(**request)
        assert response.status_code == 200, response.text
        return pd.DataFrame(response.json()["predictions"])

    for count, request in [
        (None, {"json": {"dataframe_records": records}}),
        (None, {"json": {"inputs": records}}),
        (None, {"json": {"dataframe_split": json.loads(test.to_json(orient="split"))}}),
        (
            None,
            {
                "data": test.to_parquet(),
                "headers": {"Content-Type": "application/vnd.apache.parquet"},
            },
        ),
        (1, {"json": {"dataframe_records": records[:1]}}),
        (1, {"json": {"inputs": {key: records[0][key] for key in ("age", "score", "city")}}}),
    ]:
        table = answer(**request)
        np.testing.assert_allclose(table.filter(like="probability"), expected[:count], atol=1e-6)
    weighted = answer(json={"dataframe_records": records, "params": {"predictor": "weighted"}})
    pd.testing.assert_frame_equal(weighted, ensemblage.predict(run, test, "weighted"), atol=1e-6)
    params = {"predictor": "threshold", "coverage": 0.8, "uncertainty": True, "abstain": 0.2}
    assessed = answer(json={"dataframe_records": records, "params": params})
    pd.testing.assert_frame_equal(assessed, ensemblage.predict(run, test, **params), atol=1e-6)
    assert {"set", "novelty_p", "abstained"} < set(assessed)

    for cause, body in {
        "missing inputs ['age'": {"dataframe_records": [{"city": "Oslo"}]},
        "'age' holds 'old'": {"dataframe_records": [records[0] | {"age": "old"}]},
        "no predictor 'best'": {"dataframe_records": records, "params": {"predictor": "best"}},
        "needs at least 99": {"dataframe_records": records, "params": {"coverage": 0.99}},
    }.items():
        response = post(json=body)
        assert response.status_code == 400 and cause in response.json()["message"]


@pytest.mark.parametrize(
    ("data", "target", "inputs"),
    [
        (PEOPLE, "bought", PEOPLE),
        (PEOPLE, "age", PEOPLE.convert_dtypes()),
        (PEOPLE.set_axis(range(5), axis=1), -1, PEOPLE.set_axis(range(5), axis=1)),
        (PEOPLE.set_axis(range(5), axis=1), 1, PEOPLE.set_axis(list("01234"), axis=1)),
        ((X.astype(np.float32), X[:, :2]), None, X.astype(np.float32)),
        ((PIXELS, Y), None, PIXELS[:, :4]),
        ((PIXELS[..., 0], Y == 1), None, PIXELS[:1, ..., 0]),
    ],
    ids=["table", "regression", "no header", "target inside", "array", "colour", "grey"],
)
def test_pyfunc_equals_predict_and_keeps_to_its_signature(fit, saved, pyfunc, data, target, inputs):
    from mlflow.models import infer_signature

    run = fit({"data.target": target}, data).path
    model = pyfunc(saved(run))
    table = model.predict(inputs)
    pd.testing.assert_frame_equal(table, ensemblage.predict(run, inputs))
    assert model.metadata.get_output_schema() == infer_signature(table).inputs
    assert len(model.predict(model.input_example)) == 1
    needed = (run.parent / "model" / "requirements.txt").read_text()
    assert ("torchvision" in needed) == (np.ndim(inputs) > 2)


def test_the_input_example_is_made_up_and_valid_for_each_kind_of_column(fit, saved, pyfunc):
    days = pd.date_range("2024-01-01", periods=60)
    frame = PEOPLE.assign(day=days, at="13:30", mass=PEOPLE["age"].map("{} kg".format))
    model = pyfunc(saved(fit({"data.target": "bought", "data.test": 0}, frame).path))

    [example] = model.input_example.to_dict("records")

    assert list(example) == ["age", "score", "city", "day", "at", "mass"]
    assert (example["at"], example["mass"]) == ("13:30", example["age"])
    assert pd.Timestamp(example["day"]) in days
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(model.predict(model.input_example)) == 1


def test_the_model_runs_on_the_device_that_mlflows_variable_names(fit, saved, pyfunc, monkeypatch):
    monkeypatch.setenv("MLFLOW_DEFAULT_PREDICTION_DEVICE", "meta")
    served = pyfunc(saved(fit().path)).unwrap_python_model()
    assert all(p.is_meta for each in served.ensemble.members.values() for p in each.parameters())


@pytest.mark.slow
def test_model_runs_without_ensemblage_ray_torchvision_or_the_users_file(fit, saved, tmp_path):
    table_run = fit({"data.target": "bought", "ensemble.model": "tabular"}, PEOPLE).path
    saved(table_run).rename(tmp_path / "table")
    (tmp_path / "net.py").write_text(OWN_MODEL)
    items = [{"x": x, "gain": torch.ones(1), "label": y} for x, y in zip(X, Y, strict=True)]
    run = fit({"ensemble.model": f"{tmp_path / 'net.py'}:Net"}, items).path
    (tmp_path / "net.py").unlink()
    model, (rows, expected) = saved(run), stored_probabilities(run)
    script = f"""
import sys, mlflow.pyfunc, numpy as np
sys.modules.update(ensemblage=None, ray=None, torchvision=None, sklearn=None)
tabular = mlflow.pyfunc.load_model("table")
assert tabular.predict(tabular.input_example)["prediction"][0] in ("no", "yes")
del sys.modules["sklearn"]
x = np.float32({X[rows].tolist()})
table = mlflow.pyfunc.load_model("model").predict({{"x": x, "gain": np.ones_like(x[:, :1])}})
assert "ensemblage.zip" in sys.modules["members"].__file__
print(table.filter(like="probability").to_numpy().tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-6)
    needed = {line.partition("==")[0] for line in (model / "requirements.txt").read_text().split()}
    assert {"torch", "scikit-learn"} <= needed and not {"ray", "ensemblage"} & needed
    assert not list(model.rglob("*.pkl"))


@pytest.mark.slow
def test_tracked_run_loads_by_its_id_and_from_the_registry(pyfunc, tmp_path, monkeypatch):
    import mlflow

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    config = {"data.target": "spent", "train.epochs": 2, "tracking.uri": uri}
    people = PEOPLE.assign(spent=X[:, 1])
    run = ensemblage.train(config, data=people, out=tmp_path / "run", quiet=True)
    source, expected = f"runs:/{run.mlflow_run_id}", ensemblage.predict(run, people, "weighted")
    found = ensemblage.predict(source, people, "weighted", tracking_uri=uri)
    pd.testing.assert_frame_equal(found, expected)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    found = pyfunc(f"{source}/model").predict(people, params={"predictor": "weighted"})
    pd.testing.assert_frame_equal(found, expected)

    client = mlflow.MlflowClient(uri)
    logged = client.get_run(run.mlflow_run_id)
    assert logged.data.metrics["test/loss"] == run.analysis.losses["squared"]["ensemble"]
    [dataset] = logged.inputs.dataset_inputs
    fingerprint = json.loads((tmp_path / "run" / "run.json").read_text())["fingerprint"]
    assert dataset.dataset.digest == fingerprint[:32]

    mlflow.register_model(f"{source}/model", "spending")
    client.set_registered_model_alias("spending", "champion", "1")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    for name in ("spending/1", "spending/latest", "spending@champion"):
        found = ensemblage.predict(f"models:/{name}", people, "weighted", tracking_uri=uri)
        pd.testing.assert_frame_equal(found, expected)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)

    ensemblage.analyze("models:/spending/1", target_range=(-9, 9))
    with pytest.raises(InputError, match="no predictor"):  # A version does not change.
        ensemblage.predict("models:/spending/1", people, "uniform_clipped")
    far = ensemblage.predict(source, people.assign(age=1e9), "uniform_clipped")
    assert far["prediction"].between(-9, 9).all()

    client.create_model_version("spending", (tmp_path / "run" / "predictions").as_uri())
    for opened, place, cause in [
        (ensemblage.load, f"runs:/{client.create_run('0').info.run_id}", "holds no trained model"),
        (ensemblage.load, "models:/spending/latest", "not a model that Ensemblage logged"),
        (ensemblage.analyze, "models:/spending/2", "names no run"),
        (ensemblage.load, "models:/spending/3", "not found"),
        (ensemblage.load, "models:/spending", "should be models:/NAME/VERSION"),
    ]:
        with pytest.raises(InputError, match=cause):
            opened(place)
