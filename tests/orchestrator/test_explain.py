import json
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import ensemblage
from orchestrator.cli.app import app
from tests.analysis.test_report import Page

PLAN = "<b>$plan$"
SMALL = {"ensemble.size": 2, "train.baselines": False, "tracking.uri": "none", "train.epochs": 15}


def customers(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "noise": rng.normal(size=rows),
            "usage": rng.normal(size=rows),
            PLAN: rng.choice(["<i>basic", "gold"], rows),
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(90, size=rows), "D"),
        }
    )
    score = 3 * frame["usage"] + 2 * (frame[PLAN] == "gold")
    return frame.assign(spend=score + rng.normal(0, 0.3, rows))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    customers(1200, 0).to_csv(folder / "train.csv", index=False)
    config = {"data.source": str(folder / "train.csv"), "data.target": "spend"}
    config["ensemble.trees"] = ["lightgbm"]
    ensemblage.train(config | SMALL, out=folder / "run", quiet=True)
    return folder / "run"


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    """Of three classes in an array, with folds."""
    x = np.random.default_rng(0).normal(5, 2, (600, 3))
    config = {"ensemble.model": "mlp", "ensemble.folds": 2, "train.lr": 0.03}
    out = tmp_path_factory.mktemp("classes") / "run"
    y = np.digitize(x[:, 1], [4, 6])
    return ensemblage.train(config | SMALL, data=(x, y), out=out, quiet=True), x


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("data", [None, customers(500, 1)])
def test_importance_ranks_the_true_columns_first(run, data):
    found = ensemblage.explain(run, data, rows=500)
    assert list(found) == ["column", "importance", "low", "high", "disagreement"]
    assert list(found["column"][:2]) == ["usage", PLAN] and (found["low"][:2] > 0).all()
    noise = found.set_index("column").loc["noise"]
    assert noise["low"] <= 0 <= noise["high"]
    plan = found.attrs["effects"][1]
    means = dict(zip(plan["values"], plan["mean"], strict=True))
    assert means["gold"] - means["<i>basic"] == pytest.approx(2, abs=0.3)


def test_a_run_without_stored_columns_reads_its_source_again(run, tmp_path):
    older = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*_columns.*"))
    found, expected = (ensemblage.explain(each, rows=200) for each in (older, run))
    assert list(found["column"][:2]) == list(expected["column"][:2])
    assert found["importance"][0] == pytest.approx(expected["importance"][0], rel=0.2)


def test_the_report_and_the_command_name_the_columns_as_text(run, tmp_path):
    printed = command("explain", run, "--rows", 200, "--report", tmp_path / "page.html")
    assert f"It relies most on 'usage' and '{PLAN}'" in printed.replace("', '", "' and '")
    for file in (run / "report.html", tmp_path / "page.html"):
        page = Page(file.read_text(encoding="utf-8"))
        assert PLAN in page.text and not page.tags & {"b", "i"}
        assert "<i>basic" in "".join(page.charts[f"Effect of '{PLAN}'"].itertext())
        assert PLAN in "".join(page.charts["Importance of each column"].itertext())


def test_arrays_are_explained_by_position(classes):
    assert ensemblage.explain(classes[0], rows=200)["column"][0] == "1"


def test_drift_finds_a_planted_shift_and_nothing_in_clean_rows(run, tmp_path):
    new = customers(3000, 2).drop(columns="spend")
    assert not ensemblage.drift(run, new)["drifted"].any()
    new["usage"] += 1.5
    new.loc[::10, PLAN] = "platinum"
    new.to_parquet(tmp_path / "new.parquet")
    found = json.loads(command("drift", run, tmp_path / "new.parquet", "--json"))["columns"]
    drifted = {each["column"]: each for each in found if each["drifted"]}
    assert drifted.keys() - {"(disagreement)"} == {"usage", PLAN, "(prediction)"}
    assert drifted["usage"]["distance"] == pytest.approx(0.547, abs=0.05)
    assert drifted[PLAN]["unseen"] == pytest.approx(0.1)


def test_evaluate_includes_the_drift_of_each_column(run):
    new = customers(400, 3)
    found = ensemblage.evaluate(run, new.assign(noise=new["noise"] + 1))
    assert [each["column"] for each in found.drift["columns"] if each["drifted"]][:1] == ["noise"]
    assert "Drifted from training: 'noise'" in found.verdict["drift"]


def test_contributions_add_up_and_follow_the_truth(run):
    new = customers(40, 4).drop(columns="spend")
    found = ensemblage.predict(run, new, reasons=9)
    names, amounts = found.filter(like="reason_"), found.filter(like="contribution_")
    assert names.shape == (40, 4) and (np.diff(amounts.abs(), axis=1) <= 0).all()
    total = found["base_value"] + amounts.sum(axis=1)
    np.testing.assert_allclose(total, found["prediction"], atol=1e-4)
    truth = {"usage": 3 * new["usage"], PLAN: np.where(new[PLAN] == "gold", 1, -1), "noise": 0}
    for column, expected in truth.items():
        own = amounts.to_numpy()[names.to_numpy() == column]
        assert np.abs(own - expected).mean() < 0.25
    alone = ensemblage.predict(run, new.iloc[[7]], reasons=2)
    pd.testing.assert_frame_equal(alone, found.iloc[[7]][alone.columns], atol=1e-4)


def test_reasons_explain_the_probability_of_the_predicted_class(classes):
    run, x = classes
    found = ensemblage.predict(run, x[:20], reasons=3)
    total = found["base_value"] + found.filter(like="contribution_").sum(axis=1)
    np.testing.assert_allclose(total, found.filter(like="probability_").max(axis=1), atol=1e-5)
    assert (found["reason_1"] == "1").all()


@pytest.mark.slow
def test_a_served_model_gives_reasons_and_holds_no_rows(tmp_path):
    import mlflow

    frame = customers(300, 5)
    frame["spend"] = np.where(frame["spend"] > 1, "high", "low")
    store = f"sqlite:///{tmp_path / 'mlflow.db'}"
    config = SMALL | {"data.target": "spend", "train.epochs": 2, "tracking.uri": store}
    run = ensemblage.train(config, data=frame, out=tmp_path / "run", quiet=True)
    (folder,) = (file.parent for file in tmp_path.rglob("MLmodel"))
    rows = frame.drop(columns="spend").head(3)
    found = mlflow.pyfunc.load_model(str(folder)).predict(rows, params={"reasons": 4})
    pd.testing.assert_frame_equal(found, ensemblage.predict(run, rows, reasons=4))
    total = found["base_value"] + found.filter(like="contribution_").sum(axis=1)
    np.testing.assert_allclose(total, found["probability_low"], atol=1e-5)
    assert not list(folder.rglob("*.parquet"))
    summary = json.loads(next(folder.rglob("data_summary.json")).read_text())
    assert not np.isin(np.array(summary["background"])[:, :2], frame[["noise", "usage"]]).any()


def test_bad_requests_name_their_cause(run, tmp_path):
    with pytest.raises(ValueError, match="--reasons 0 must be"):
        ensemblage.predict(run, customers(5, 1), reasons=0)
    with pytest.raises(ValueError, match="--rows 1 must be"):
        ensemblage.explain(run, rows=1)
    older = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("data_summary*"))
    with pytest.raises(ValueError, match="summary of the training data"):
        ensemblage.drift(older, customers(5, 1))
