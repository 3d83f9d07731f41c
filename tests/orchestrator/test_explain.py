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


def test_bad_requests_name_their_cause(run, tmp_path):
    with pytest.raises(ValueError, match="--rows 1 must be"):
        ensemblage.explain(run, rows=1)
    older = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("data_summary*"))
    with pytest.raises(ValueError, match="summary of the training data"):
        ensemblage.drift(older, customers(5, 1))
