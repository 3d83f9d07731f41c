"""--by, --per and the comparison of runs on new data, with trained runs."""

import json

import numpy as np
import pandas as pd
import pytest

import ensemblage
from orchestrator.predict.serving import answer

BASE = {"tracking.uri": "none", "train.baselines": False, "ensemble.size": 2, "data.target": "y"}


def table(rows, seed):
    """Targets are three times as noisy in the north. `shop` is dropped."""
    rng = np.random.default_rng(seed)
    x, region = (
        rng.normal(size=rows),
        rng.choice(["north", "south", "isle"], rows, p=[0.3, 0.69, 0.01]),
    )
    y = 2 * x + np.where(region == "north", 0.9, 0.3) * rng.normal(size=rows)
    return pd.DataFrame({"x": x, "region": region, "shop": rng.choice(["=a", "b"], rows), "y": y})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def train(name, rows, seed, given):
        config = BASE | {"data.drop": ["shop"], "data.test": 0.4} | given
        return ensemblage.train(config, data=table(rows, seed), out=folder / name, quiet=True)

    return train("old", 100, 1, {"train.epochs": 1}), train("new", 1500, 0, {"train.epochs": 6})


def test_training_names_the_noisy_segment(runs):
    assert runs[1].analysis.verdict["segments"].startswith("Where 'region' is north")


def test_analyze_segments_by_a_dropped_column(runs):
    rows = pd.read_parquet(f"{runs[1].folder}/predictions/test.parquet").row
    found = ensemblage.analyze(runs[1], by="shop").segments["shop"]

    means = {each["segment"]: each["truth"]["mean"] for each in found}
    assert means == pytest.approx(table(1500, 0).iloc[rows].groupby("shop").y.mean().to_dict())


def test_evaluate_segments_by_any_column_with_the_coverage_that_predict_gives(runs, tmp_path):
    new = table(2000, 5).assign(day=pd.date_range("2024-01-01", periods=2000, freq="h"))
    new.loc[0, "y"] = np.nan
    new.to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(ValueError, match="Did you mean 'shop'"):
        ensemblage.evaluate(runs[1], tmp_path / "new.csv", by="shops")
    found = ensemblage.evaluate(
        runs[1], tmp_path / "new.csv", by=["region", "shop", "day"]
    ).segments

    new, predicted = new[1:], ensemblage.predict(runs[1], new[1:], coverage=0.9)
    covered = new.y.between(predicted.lower, predicted.upper)
    for name, keys in (
        ("region", new.region),
        ("shop", new.shop),
        ("day", new.day.dt.strftime("%Y-%m")),
    ):
        for key, values in (("truth", new.y), ("coverage", covered)):
            means = {each["segment"]: each[key]["mean"] for each in found[name]}
            assert means == pytest.approx(values.groupby(keys).mean().to_dict())


def test_intervals_hold_in_each_segment_also_when_served(runs):
    new = table(6000, 6)
    with pytest.warns(UserWarning, match="needs: 'isle'"):
        found = ensemblage.predict(runs[1], new, coverage=0.9, per="region")

    covered = new.y.between(found.lower, found.upper).groupby(new.region).mean()
    assert covered.to_dict() == pytest.approx({"north": 0.9, "south": 0.9, "isle": 1}, abs=0.06)
    params = {"coverage": 0.9, "per": "region", "warnings": True}
    served = answer(ensemblage.load(runs[1]), new[:300], params)
    np.testing.assert_allclose(served.upper, found.upper[:300], rtol=1e-4, atol=1e-5)
    assert served.warnings.map(len).gt(0).equals(new.region[:300] == "isle")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"per": "region"}, "needs --coverage"),
        ({"per": "class", "coverage": 0.9}, "'x' and 'region'|'x', 'region'"),
    ],
)
def test_groups_that_cannot_be_given_are_refused(runs, options, cause):
    with pytest.raises(ValueError, match=cause):
        ensemblage.predict(runs[1], table(5, 0), **options)


def test_runs_are_compared_on_the_rows_that_neither_trained_on(runs):
    fresh = table(500, 7)
    result = ensemblage.evaluate(runs, pd.concat([fresh, table(1500, 0)[:100]]))

    assert result.verdict["runs"].startswith("new beats old")
    assert 500 < result.examples < 560 and "are left out" in repr(result)
    old, new = ((ensemblage.predict(run, fresh).prediction - fresh.y) ** 2 for run in runs)
    change = ensemblage.evaluate(runs, fresh).runs["new"]["against"]["old"]["loss"]
    assert change["mean"] == pytest.approx((new - old).mean(), rel=1e-4)
    assert change["interval"][1] - change["mean"] == pytest.approx(
        1.965 * (new - old).sem(), rel=1e-3
    )


def test_the_command_compares_runs_by_segment(runs, ensemblage_command, tmp_path):
    table(300, 8).to_csv(tmp_path / "new.csv", index=False)
    folders = [run.folder for run in runs]

    done = ensemblage_command(
        "evaluate", *folders, "new.csv", "--by", "shop", "--json", "--report", "r.html"
    )

    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert list(result["runs"]) == ["old", "new"] and len(result["segments"]["shop"]) == 2
