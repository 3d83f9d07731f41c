"""The ONNX file gives what `predict` gives, with nothing of ours installed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from torch import nn
from typer.testing import CliRunner

import ensemblage
from orchestrator.cli.app import app
from orchestrator.export import api

pytestmark = pytest.mark.slow
SMALL = {
    "tracking.uri": "none",
    "ensemble": {"model": "tabular", "model_args": {"width": 8, "depth": 1}, "size": 2},
    "data.target": "y",
    "train.epochs": 3,
    "train.baselines": False,
}
TREES = {"ensemble.trees": "lightgbm", "ensemble.size": 1}


def table(task, rows=1200, seed=0):
    rng = np.random.default_rng(seed)
    hours = pd.to_timedelta(rng.integers(3 * 8760, size=rows), "h")
    frame = pd.DataFrame(
        {
            "age": rng.integers(9, 40, rows) * 2.0,  # Odd ages will lie on the trees' thresholds.
            "income": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(0, 1.5, rows)),
            "plan": rng.choice(["basic", "plus", None], rows),
            "shop": [f"s{n}" for n in rng.integers(120, size=rows)],
            "joined": (pd.Timestamp("2021-01-01", tz="UTC") + hours).tz_convert("Europe/Paris"),
        }
    )
    signal = np.sin(frame.age / 5) + (frame.plan == "plus") + (frame.joined.dt.hour > 12)
    signal += frame.income.isna() + frame.shop.str.endswith("1") + rng.normal(0, 0.3, rows)
    targets = {
        "binary": np.where(signal > 1, "yes", "no"),
        "classes": np.digitize(signal, [0.5, 1.5]) * 10,
        "values": 1000 * signal,
    }
    return frame.assign(y=targets[task])


def new_rows():
    frame = table("binary", 300, seed=1).drop(columns="y")
    frame["age"] += 1
    frame.loc[:5, ["plan", "shop"]] = "new"
    frame.loc[6:9, ["age", "joined"]] = None
    frame.loc[10:20, "joined"] += pd.Timedelta(days=2000)
    return frame


def run_file(file, frame):
    feed = {name: frame[name].to_numpy() for name in ("age", "income")}
    feed |= {name: frame[name].fillna("").to_numpy(object) for name in ("plan", "shop")}
    feed["joined"] = (frame.joined - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def train(folder, data, given):
    return ensemblage.train(SMALL, given, data=data, out=folder / "run", quiet=True)


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    run = train(folder, table("binary"), {"ensemble.trees": "lightgbm"})
    return run, ensemblage.export(run, folder / "model.onnx", coverage=0.9)


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    return train(tmp_path_factory.mktemp("networks"), table("binary"), {})


@pytest.mark.filterwarnings("ignore:Column")
def test_a_binary_table_with_trees_and_sets(binary):
    run, exported = binary
    expected = ensemblage.predict(run, new_rows(), coverage=0.9)
    found = run_file(exported.files[0], new_rows())
    np.testing.assert_allclose(found["probabilities"][:, 1], expected.probability_yes, atol=1e-5)
    assert list(found["prediction"]) == list(expected.prediction)
    assert [list(np.array(["no", "yes"])[row]) for row in found["set"]] == list(
        map(list, expected["set"])
    )
    metadata = onnxruntime.InferenceSession(exported.files[0]).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["no", "yes"] and metadata["predictor"] == "weighted"
    assert [each["name"] for each in json.loads(metadata["columns"])] == list(new_rows())


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize("predictor", ["vote", "threshold"])
def test_the_command_exports_a_binary_table_without_trees(networks, tmp_path, predictor):
    file = tmp_path / "model.onnx"
    words = ["export", str(networks.folder), "--out", str(file), "--predictor", predictor]
    done = CliRunner().invoke(app, words)
    assert "largest difference from predict" in done.output, done.exception
    expected = ensemblage.predict(networks, new_rows(), predictor)
    found = run_file(file, new_rows())
    np.testing.assert_allclose(found["probabilities"][:, 1], expected.probability_yes, atol=1e-5)
    assert list(found["prediction"]) == list(expected.prediction)


@pytest.mark.filterwarnings("ignore:Column")
def test_sets_that_hold_in_each_class(networks, tmp_path):
    file = ensemblage.export(networks, tmp_path / "model.onnx", coverage=0.8, per="class").files[0]
    found = [list(np.array(["no", "yes"])[row]) for row in run_file(file, new_rows())["set"]]
    per_class, plain = (
        list(map(list, ensemblage.predict(networks, new_rows(), coverage=0.8, per=per)["set"]))
        for per in ("class", None)
    )
    assert found == per_class != plain
    with pytest.raises(ValueError, match="not a column such as 'plan'"):
        ensemblage.export(networks, file, coverage=0.8, per="plan")


def test_the_documented_client_needs_only_onnxruntime_and_numpy(binary):
    page = (Path(__file__).parents[2] / "docs/predict.md").read_text()
    (client,) = [c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "onnxruntime" in c]
    client += "import sys; assert not {'torch', 'members', 'pandas'} & set(sys.modules)"
    folder = binary[1].files[0].parent
    done = subprocess.run(
        [sys.executable, "-c", client], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search("'(yes|no)'", done.stdout)


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize(
    ("given", "predictor"),
    [({}, "calibrated"), ({"ensemble.trees": "lightgbm"}, "subset")],
)
def test_many_classes(tmp_path, given, predictor):
    run = train(tmp_path, table("classes"), given | {"data.task": "classification"})
    file = ensemblage.export(run, tmp_path / "model.onnx", predictor).files[0]
    expected, found = ensemblage.predict(run, new_rows(), predictor), run_file(file, new_rows())
    np.testing.assert_allclose(found["probabilities"], expected.filter(like="prob"), atol=1e-5)
    assert list(found["prediction"]) == list(expected.prediction)
    members = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["members"]
    assert len(json.loads(members)) == np.count_nonzero(run.analysis.predictor(predictor).weights)


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize(
    "given", [{}, TREES | {"ensemble.folds": 2}, TREES | {"objective.loss": "gaussian"}]
)
def test_values_and_intervals(tmp_path, given):
    run = train(tmp_path, table("values"), given)
    file = ensemblage.export(run, tmp_path / "model.onnx", coverage=0.8).files[0]
    expected, found = ensemblage.predict(run, new_rows(), coverage=0.8), run_file(file, new_rows())
    for name in ("prediction", "lower", "upper"):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4 * 1000)


def test_images_and_weights_beside_the_file(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(60, 16, 16, 3), dtype=np.uint8)
    given = {"tracking.uri": "none", "ensemble.size": 1, "train.epochs": 1}
    run = ensemblage.train(
        given, data=(pixels, np.arange(60) % 3), out=tmp_path / "run", quiet=True
    )
    monkeypatch.setattr(api, "_LARGEST_FILE", 0)
    file, weights = ensemblage.export(run, tmp_path / "model.onnx").files
    assert weights.stat().st_size > file.stat().st_size
    (found,) = onnxruntime.InferenceSession(file).run(["probabilities"], {"pixels": pixels})
    np.testing.assert_allclose(
        found, ensemblage.predict(run, pixels).filter(like="prob"), atol=1e-5
    )


class Branching(nn.Linear):
    def __init__(self, in_features, outputs):
        super().__init__(in_features, outputs)

    def forward(self, x):
        return super().forward(x if x.sum() < 1e9 else -x)


def test_a_model_that_torch_cannot_export_is_named(tmp_path):
    given = {"tracking.uri": "none", "ensemble.model": Branching, "ensemble.size": 1}
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    given |= {"train.epochs": 1, "train.baselines": False}
    run = ensemblage.train(given, data=(inputs, inputs[:, 0]), out=tmp_path / "run", quiet=True)
    with pytest.raises(ValueError, match=r"Cannot export the member .*Branching-0: .*data-depend"):
        ensemblage.export(run, tmp_path / "model.onnx", models=[Branching])
    assert not list(tmp_path.glob("*.onnx"))


def test_a_file_that_disagrees_is_not_kept(binary, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "_TOLERANCE", 1e-15)
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(RuntimeError, match="differs from predict's"):
        ensemblage.export(binary[0], tmp_path / "model.onnx", "subset")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
