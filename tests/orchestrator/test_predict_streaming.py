"""`predict` chunk by chunk: to files and folders, resumed, and on Ray Data."""

import json
import os
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import ensemblage
from analysis.io.errors import InputError
from orchestrator.cli.app import app
from orchestrator.storage.csv_text import csv_rows

OPTIONS = {"keep": ["id"], "coverage": 0.8}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("orchestrator.predict.model.CHUNK_ROWS", 16)


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600), "city": rng.choice(["Köln", "Oslo"], 600)})
    frame["plan"] = np.where(frame["x"] + rng.normal(size=600) > 0, "yes", "no")
    return frame.assign(id=pd.array([None] * 20 + list(range(2**60, 2**60 + 580)), "Int64"))


@pytest.fixture
def run(fit, rows, tmp_path):
    rows.to_parquet(tmp_path / "new.parquet", row_group_size=50)
    return fit({"data.target": "plan", "data.drop": "id"}, rows).path


def assert_same(table, expected):
    assert list(table) == list(expected)
    assert table["prediction"].tolist() == expected["prediction"].tolist()
    np.testing.assert_allclose(table["probability_yes"], expected["probability_yes"], atol=1e-6)


def in_one_chunk(run, rows, **options):
    ensemble = ensemblage.load(run)
    ensemble.chunk_rows = len(rows)
    return ensemble.predict(rows, **options)


def test_every_output_holds_the_rows_of_one_chunk(run, rows, tmp_path):
    ensemble, expected = ensemblage.load(run), in_one_chunk(run, rows, **OPTIONS)
    rows.to_csv(tmp_path / "new.csv", index=False)
    for inputs in (rows, tmp_path / "new.csv", tmp_path / "new.parquet"):
        assert_same(ensemble.predict(inputs, **OPTIONS), expected)

    for out in (tmp_path / "out.parquet", tmp_path / "parts", (tmp_path / "uri.parquet").as_uri()):
        assert ensemble.predict(tmp_path / "new.parquet", out=out, **OPTIONS).rows == 600
        table = pq.read_table(str(out)).to_pandas(integer_object_nulls=True)
        assert_same(table, expected)
        assert table["id"].tolist() == expected["id"].tolist()
        assert list(map(list, table["set"])) == expected["set"].tolist()
    ensemble.predict(rows, out=tmp_path / "out.tsv", **OPTIONS)
    table = pd.read_csv(tmp_path / "out.tsv", sep="\t", dtype={"id": "Int64"})
    assert_same(table, expected)
    assert table["id"].equals(rows["id"])
    assert list(map(json.loads, table["set"])) == expected["set"].tolist()


def test_cells_are_spelled_as_python_does():
    columns = [[1.0, float("nan"), -0.1], [True, None, False], ['a"b', None, "c\nd"], [1, 2, None]]
    text = csv_rows([pa.array(column) for column in columns], ",").decode()
    assert text == '1.0,True,"a""b",1\n,,,2\n-0.1,False,"c\nd",\n'


def test_arrays_are_encoded_a_chunk_at_a_time(fit, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 2, 2))
    run = fit(data=(x, np.where(x[:, 0, 0] > 0, "yes", "no"))).path
    np.save(tmp_path / "new.npy", x)
    assert_same(ensemblage.predict(run, tmp_path / "new.npy"), in_one_chunk(run, x))
    x[40] = np.inf
    with pytest.raises(InputError, match="Example 40 "):
        ensemblage.predict(run, x)


def test_a_warning_comes_once_and_a_late_fault_leaves_the_old_file(run, rows, tmp_path):
    odd = rows.assign(city="Lima", x=rows["x"].astype(str).where(rows.index != 500, "much"))
    odd.to_csv(tmp_path / "odd.csv", index=False)
    (tmp_path / "out.parquet").write_text("earlier")
    before = set(tmp_path.iterdir())
    with pytest.warns(UserWarning) as caught, pytest.raises(InputError, match="line 502"):
        ensemblage.predict(run, tmp_path / "odd.csv", out=tmp_path / "out.parquet")
    assert ["Lima" in str(each.message) for each in caught] == [True]
    assert (tmp_path / "out.parquet").read_text() == "earlier"
    assert set(tmp_path.iterdir()) == before


def test_a_folder_resumes_without_a_lost_or_repeated_row(run, rows, tmp_path):
    inputs, out = tmp_path / "new.parquet", tmp_path / "parts"
    ensemble, calls = ensemblage.load(run), iter(range(1000))

    def interrupt(*_):
        if next(calls) == 10:
            raise KeyboardInterrupt

    ensemble.members["mlp-0"].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        ensemble.predict(inputs, out=out)
    first = {file: file.stat().st_mtime_ns for file in out.glob("part-*")}
    assert len(first) == 10 and not (out / "_SUCCESS").exists()
    # What a kill leaves, and an attempt that cut the input elsewhere.
    (out / ".part-000000000160-000000000175.parquet.part").write_text("cut")
    (out / "part-000000000160-000000000199.parquet").write_bytes(next(iter(first)).read_bytes())

    def command(*words):
        return CliRunner().invoke(app, ["predict", str(run), *map(str, words)])

    rows[::-1].to_parquet(tmp_path / "other.parquet")
    for cause, words in {
        "Pass --resume": [inputs, "--out", out],
        "another input": [tmp_path / "other.parquet", "--out", out, "--resume"],
        "another choice of options": [inputs, "--out", out, "--resume", "--keep", "id"],
        "Choose an empty folder": [inputs, "--out", run, "--resume"],
        "needs a folder": [inputs, "--out", tmp_path / "out.csv", "--resume"],
        "within the input": [tmp_path, "--out", out],
        "needs --workers": [inputs, "--out", out, "--address", "127.0.0.1:1"],
    }.items():
        refused = command(*words)
        assert refused.exit_code == 2 and cause in refused.stderr, refused.output
    done = command(inputs, "--out", out, "--resume")
    assert done.exit_code == 0 and "had made 160" in done.stderr, done.output
    assert_same(pd.read_parquet(out), in_one_chunk(run, rows))
    assert all(file.stat().st_mtime_ns == written for file, written in first.items())
    assert (out / "_SUCCESS").exists() and not list(out.glob(".*"))


def test_predictions_that_would_not_fit_in_memory_are_refused(run, rows, tmp_path, monkeypatch):
    ensemble = ensemblage.load(run)
    monkeypatch.setattr("analysis.io.memory.machine_memory", lambda: 20_000)
    with pytest.raises(InputError, match="Pass out="):
        ensemble.predict(tmp_path / "new.parquet")
    assert ensemble.predict(tmp_path / "new.parquet", out=tmp_path / "out.csv").rows == 600


def test_workers_keep_the_order_and_outlive_a_lost_one(fit, rows, tmp_path, ray_cluster):
    driver, marker = os.getpid(), tmp_path / "killed"

    class Net(torch.nn.Linear):
        calls = 0

        def __init__(self, outputs):
            super().__init__(3, outputs)

        def forward(self, x):
            self.calls += 1
            if os.getpid() != driver and self.calls == 5 and not marker.exists():
                marker.touch()
                os._exit(1)
            return super().forward(x)

    run = fit({"data.target": "plan", "data.drop": "id", "ensemble.model": Net}, rows).path
    rows = rows.assign(city=rows["city"].where(rows.index < 100, "Lima"))
    rows.to_parquet(tmp_path / "new.parquet", row_group_size=50)

    with pytest.warns(UserWarning) as caught:
        ensemblage.predict(
            run, tmp_path / "new.parquet", out=tmp_path / "parts", workers=2, **OPTIONS
        )

    assert marker.exists()
    assert sum("Lima" in str(each.message) for each in caught) == 1
    with warnings.catch_warnings(action="ignore"):
        assert_same(pd.read_parquet(tmp_path / "parts"), in_one_chunk(run, rows, **OPTIONS))


def test_a_worker_reports_bad_input_as_this_process_would(run, rows, ray_cluster):
    odd = rows.assign(x=rows["x"].astype(str).where(rows.index != 500, "much"))
    with pytest.raises(InputError, match="row 501: column 'x' holds 'much'"):
        ensemblage.predict(run, odd, workers=1)


def test_a_ray_dataset_gives_one(run, rows, ray_cluster):
    import ray.data

    # Its own step needs a CPU, which the workers must leave it.
    dataset = ray.data.from_pandas([rows[:250], rows[250:]]).drop_columns(["plan"])
    predicted = ensemblage.predict(run, dataset, workers=2, **OPTIONS)
    assert isinstance(predicted, ray.data.Dataset)
    assert_same(predicted.to_pandas(), in_one_chunk(run, rows, **OPTIONS))
