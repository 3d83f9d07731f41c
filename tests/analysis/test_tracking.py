"""runs:/ID, against a real SQLite store."""

import json
from pathlib import Path

import pytest

from analysis import analyze
from analysis.io.errors import InputError
from tests.analysis.synthetic import run_folder


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
        yield client, client.create_experiment("test", (folder / "artifacts").as_uri())


@pytest.mark.slow
def test_a_run_is_analysed_and_the_results_are_logged_back(store, tmp_path, monkeypatch):
    client, experiment = store
    run_id = client.create_run(experiment).info.run_id
    client.log_artifacts(run_id, str(run_folder(tmp_path / "run")))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    result = analyze(f"runs:/{run_id}")
    assert result.to_dict() == analyze(tmp_path / "run").to_dict()

    analyze(f"runs:/{run_id}", "validation")
    metrics = client.get_run(run_id).data.metrics
    tandem = result.certificates["tandem"]["optimized"]
    assert metrics["analysis/test/certificates/tandem/optimized"] == tandem
    assert "analysis/validation/cross_entropy/ensemble" in metrics
    logged = Path(client.download_artifacts(run_id, "", str(tmp_path)))
    assert json.loads((logged / "analysis.json").read_bytes()) == result.to_dict()
    assert "Loss by epoch" in (logged / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_runs_that_cannot_be_analysed(store, tmp_path):
    client, experiment = store
    empty, uri = client.create_run(experiment).info.run_id, client.tracking_uri
    for source, store_uri, cause in (
        (f"runs:/{empty}", uri, "no predictions"),
        ("runs:/0123", uri, "not found"),
        ("runs:/0123/model", uri, "nothing after the ID"),
        ("runs:/0123", f"sqlite:///{tmp_path / 'absent.db'}", "no MLflow store"),
    ):
        with pytest.raises(InputError, match=cause):
            analyze(source, tracking_uri=store_uri)
    assert list(tmp_path.iterdir()) == []
