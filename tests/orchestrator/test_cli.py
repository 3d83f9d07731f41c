import re
import subprocess
import sys

import pytest
from mlflow import MlflowClient
from typer.testing import CliRunner

from orchestrator.cli.app import app

QUICK = ["data.source=diabetes", "train.epochs=3"]


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, list(words), catch_exceptions=False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nothing.yaml", "No config file"),
        ("quickstart train.epoch=1", "Did you mean 'train.epochs'"),
        ("quickstart train.lr=-1", "train.lr=-1"),
        ("quickstart data.source=gone.csv", "gone.csv"),
        ("quickstart data.source=table.csv data.target=prize", "prize"),
        ("quickstart cluster.workers=5", "every worker needs a member"),
        ("quickstart cluster.workers=1000 ensemble.size=1000", "enough for"),
        ("quickstart --out taken", "already holds a run"),
        ("quickstart --out .", "not empty"),
        ("quickstart --resume", "needs --out"),
        ("quickstart --out taken --resume", "holds a sweep"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_one_line_and_changes_nothing(invoke, tmp_path, words, cause):
    (tmp_path / "table.csv").write_text("a,price\n" + "".join(f"{n},{n}.5\n" for n in range(50)))
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/config.yaml").write_text("mine")
    (tmp_path / "taken/run.json").write_text('{"format": 1, "sweep": {}}')
    (tmp_path / "taken/.lock").touch()
    before = {file for file in tmp_path.rglob("*") if file.is_file()}
    result = invoke("train", *words.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert cause in result.stderr.splitlines()[-1]
    assert {file for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.slow
def test_a_diverging_run_fails_and_is_logged_so(invoke, tmp_path):
    result = invoke("train", *QUICK, "train.optimizer=sgd", "train.lr=1e6")
    assert result.exit_code == 1
    assert re.search(r"member \d \(mlp-\d\) turned NaN or infinite at step \d", result.stderr)
    [run] = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["1"])
    assert run.info.status == "FAILED"


@pytest.mark.slow
def test_a_tracking_outage_costs_nothing_and_upload_makes_up_for_it(invoke, tmp_path):
    (tmp_path / "broken.db").write_text("This is no database. " * 10)
    result = invoke("train", *QUICK, "tracking.uri=sqlite:///broken.db", "--out", "run")
    assert result.exit_code == 0
    assert "ensemblage upload" in result.stderr
    assert (tmp_path / "run/report.html").exists()
    assert invoke("upload", "run", "--tracking-uri", "sqlite:///new.db").exit_code == 0
    # With no store named, a run goes on in the one that has it.
    assert invoke("train", *QUICK, "--out", "run", "--resume").exit_code == 0
    assert not (tmp_path / "mlflow.db").exists()
    client = MlflowClient(f"sqlite:///{tmp_path}/new.db")
    [run] = client.search_runs(["1"])
    assert run.info.status == "FINISHED"
    assert len(client.get_metric_history(run.info.run_id, "validation/ensemble")) == 3
    assert len(client.list_artifacts(run.info.run_id, "predictions")) == 3
    assert run.data.metrics["timing/examples_per_second"] > 0


def run_without(modules, words, folder):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    code = f"{hide}; from ensemblage.__main__ import main; main()"
    return subprocess.run(
        [sys.executable, "-c", code, *words], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.slow
def test_one_process_needs_neither_ray_nor_mlflow_nor_unicode(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    words = ["train", *QUICK, "tracking.uri=none", "--out", "größe"]
    done = run_without(["ray", "mlflow"], words, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "RMSE" in done.stdout


@pytest.mark.parametrize(("words", "status"), [("--help", 0), ("train quickstart sed=1", 2)])
def test_help_and_config_errors_import_nothing_slow(tmp_path, words, status):
    slow = ["torch", "ray", "mlflow", "pandas", "scipy", "sklearn", "matplotlib"]
    done = run_without(slow, words.split(), tmp_path)
    assert done.returncode == status, done.stderr
