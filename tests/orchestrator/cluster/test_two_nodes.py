"""Jobs and faults on two real Ray nodes, with an MLflow server and an S3 server."""

import json
import re
import signal

import numpy as np
import pytest
import torch
from pyarrow import fs

from tests.orchestrator.cluster.project import EPOCHS, Project
from tests.orchestrator.cluster.servers import HEAD, SECOND, wait_until

pytestmark = pytest.mark.xdist_group("cluster")
PRETEND = "ensemble.model=model.py:OnPretendGpu"


@pytest.fixture(scope="module")
def mlflow(mlflow_server):
    from mlflow import MlflowClient

    return MlflowClient(mlflow_server)


@pytest.fixture(scope="module")
def submitted(_nodes, mlflow_server, s3, tmp_path_factory):
    """An undisturbed job on both nodes, and a copy of what it left in S3."""
    _nodes.complete()
    project = Project(tmp_path_factory.mktemp("submitted"))
    project.env = _nodes.token | {"MLFLOW_TRACKING_URI": mlflow_server}
    (project.folder / ".gitignore").write_text("data/\n")
    (project.folder / "members.py").write_text("raise SystemExit('hides our package')")
    command = "train", "config.yaml", "cluster.workers=2", "--out", s3("results/job")
    project.result = project.run(
        "submit", "--address", _nodes.url, "--include", "members.py", "--", *command
    )
    assert project.result.returncode == 0, project.result.stdout + project.result.stderr
    store, root = fs.FileSystem.from_uri(s3("results/job"))
    for info in store.get_file_info(fs.FileSelector(root, recursive=True)):
        if info.is_file:
            copy = project.folder / "run" / info.path.removeprefix(f"{root}/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(store.open_input_stream(info.path).read())
    return project


@pytest.mark.slow
def test_job_trains_on_both_nodes_and_leaves_its_results_in_s3(submitted, undisturbed):
    record = submitted.record()
    assert record["status"] == "finished"
    assert {worker["node"] for worker in record["workers"]} == {HEAD, SECOND}
    assert [worker["members"] for worker in record["workers"]] == [[0, 2], [1]]
    assert len(submitted.checkpoints()) == 2
    assert (submitted.folder / "run" / "report.html").exists()
    np.testing.assert_allclose(submitted.outputs(), undisturbed, atol=1e-5, rtol=0)
    assert f"epoch {EPOCHS}/{EPOCHS}" in submitted.result.stdout
    assert "MLflow run" in submitted.result.stdout, submitted.result.stdout
    assert "s3cret" not in submitted.result.stderr + submitted.result.stdout
    assert submitted.result.stderr.endswith("succeeded.\n")


@pytest.mark.slow
def test_client_finds_and_analyses_the_job_in_mlflow(submitted, mlflow):
    run_id = submitted.record()["mlflow"]["run_id"]
    run = mlflow.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert HEAD in run.data.tags["ensemblage.workers"]
    assert SECOND in run.data.tags["ensemblage.workers"]

    result = submitted.run("analyze", f"runs:/{run_id}", "--json")

    assert result.returncode == 0, result.stderr
    stored = json.loads((submitted.folder / "run" / "analysis.json").read_text())
    assert json.loads(result.stdout)["losses"] == stored["losses"]


def test_submitted_sweep_uses_both_nodes_and_logs_each_trial(
    two_nodes, project, mlflow_server, mlflow, undisturbed
):
    # Whichever trial starts first waits for the other, so that it cannot take both.
    project.plan(2, "meet", other=str(project.faults / "3.fired"))
    project.plan(3, "meet", other=str(project.faults / "2.fired"))
    space = "sweep.space={objective.diversity: [0, 0.5]}"
    options = "cluster.cpus_per_worker=2", f"tracking.uri={mlflow_server}", "checkpoint.every=999"
    sweep = "sweep", "config.yaml", space, *options, "--out", project.folder / "sweep"

    result = project.run("submit", "--address", two_nodes.url, "--", *sweep)

    assert result.returncode == 0, result.stdout + result.stderr
    assert {project.fired(step)["node"] for step in (2, 3)} == {HEAD, SECOND}
    parent = project.record("sweep")["mlflow"]
    query = f"tags.mlflow.parentRunId = '{parent['run_id']}'"
    trials = mlflow.search_runs([parent["experiment_id"]], query)
    assert sorted(trial.data.params["objective.diversity"] for trial in trials) == ["0.0", "0.5"]
    for trial in trials:
        assert trial.info.status == "FINISHED"
        assert len(mlflow.list_artifacts(trial.info.run_id, "predictions")) == 3
        assert trial.data.metrics["test/loss"] == trial.data.metrics["final/test_loss"]
    of_sweep = mlflow.get_run(parent["run_id"]).data.metrics
    assert of_sweep["test/loss"] == of_sweep["winner/test_loss"]
    outputs = [project.outputs(trial) for trial in (project.folder / "sweep" / "trials").iterdir()]
    assert any(np.allclose(own, undisturbed, atol=1e-5, rtol=0) for own in outputs)


def test_detached_job_is_stopped_at_a_checkpoint_and_resumed_by_a_plain_ray_job(
    two_nodes, project, mlflow_server, mlflow, undisturbed
):
    project.env |= {"MLFLOW_TRACKING_URI": mlflow_server, "RAY_ADDRESS": two_nodes.url}
    project.plan(15, "await_signal", name="SIGTERM")
    train = "train", "config.yaml", "checkpoint.every=999", "--out", project.folder / "run"
    job = project.run("submit", "--detach", "--", *train).stdout.strip()
    wait_until(lambda: project.fired(15), "the job to reach its step")
    assert re.search(rf"{job} +running .* train config.yaml", project.run("status").stdout)

    assert project.run("stop", job).stdout == f"Job {job} stopped.\n"

    followed = project.run("logs", job)
    assert followed.returncode == 1
    assert "--resume" in followed.stdout
    assert project.record()["status"] == "interrupted"
    assert [folder.name for folder in project.checkpoints()] == ["step-000000015"]
    run_id = project.record()["mlflow"]["run_id"]
    assert mlflow.get_run(run_id).info.status == "KILLED"

    ray_job = "job", "submit", "--working-dir", ".", "--", "ensemblage"
    resumed = project.run(
        *ray_job, *train, "--resume", f"tracking.uri={mlflow_server}", module="ray.scripts.scripts"
    )

    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    assert "Continuing from step 15." in resumed.stdout
    np.testing.assert_array_equal(project.outputs(), undisturbed)
    assert project.record()["mlflow"]["run_id"] == run_id
    assert mlflow.get_run(run_id).info.status == "FINISHED"
    logged = mlflow.get_metric_history(run_id, "validation/ensemble")
    assert [metric.step for metric in logged] == list(range(1, EPOCHS + 1))


def test_data_that_the_cluster_cannot_see_is_named(two_nodes, project):
    command = "train", "config.yaml", "data.source=/mnt/absent/table.csv"
    result = project.run("submit", "--address", two_nodes.url, "--", *command)

    assert result.returncode == 2
    assert "/mnt/absent/table.csv does not exist. This job runs on the cluster" in result.stdout
    assert "Traceback" not in result.stdout + result.stderr


def test_wrong_token_and_unknown_job_get_one_line(two_nodes, project):
    wrong = project.run("status", "--address", two_nodes.url, RAY_AUTH_TOKEN="wrong")
    unknown = project.run("stop", "train-0", "--address", two_nodes.url)

    assert (wrong.returncode, unknown.returncode) == (2, 2)
    assert re.fullmatch(r"Error: .* Set RAY_AUTH_TOKEN .*\n", wrong.stderr)
    assert re.fullmatch(r"Error: .* has no job 'train-0'.\n", unknown.stderr)


def test_killed_worker_server_and_driver_change_no_bit(two_nodes, project, submitted):
    run = str(project.folder / "run")
    project.plan(6, "signal", name="SIGKILL")
    project.plan(7, "signal", name="SIGKILL", victim="server", run=run)
    project.plan(21, "signal", name="SIGKILL", victim="driver", run=run, after=project.written(20))
    on_ray = "cluster.workers=2", f"cluster.address={two_nodes.address}", "cluster.restarts=1"

    killed = project.train(*on_ray)

    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert all(map(project.fired, (6, 7, 21)))
    assert killed.stdout == ""
    assert re.search(rf"Worker . \(process {project.fired(6)['pid']} on .*\) died", killed.stderr)
    assert "The parameter server died" in killed.stderr
    assert re.findall(r"Continuing from step (\d+)", killed.stderr) == ["5", "6"]

    resumed = project.train(*on_ray)

    assert resumed.returncode == 0, resumed.stderr
    assert "Continuing from step 20." in resumed.stderr
    np.testing.assert_array_equal(project.outputs(), submitted.outputs())


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_gpu_that_torch_cannot_use_fails_the_run(two_nodes, project):
    on_ray = "cluster.workers=1", f"cluster.address={two_nodes.address}", "cluster.device=auto"

    result = project.train(*on_ray)

    assert result.returncode == 1
    assert re.search(r"Error: Worker 0 .* a GPU that torch cannot use: \w.*=cpu", result.stderr)


def test_device_fault_restarts_workers_that_share_gpus_and_a_bug_does_not(two_nodes, project):
    project.plan(3, "device_fault")
    project.plan(7, "raise")
    on_ray = "cluster.workers=3", f"cluster.address={two_nodes.address}", "cluster.device=auto"

    result = project.train(*on_ray, PRETEND, "cluster.exchange=collective")

    assert result.returncode == 1
    assert result.stderr.count("Traceback") == result.stderr.count("ZeroDivisionError: a bug") == 1
    assert "model.py" in result.stderr
    record = project.record()
    assert (record["status"], record["restarts"]) == ("failed", 1)
    assert re.search(r"Worker . .*: The GPU failed: .*ECC.* Restarting", result.stderr)
    assert [worker["device"] for worker in record["workers"]] == ["cuda:0"] * 3
    assert [worker["resources"] for worker in record["workers"]] == [{"CPU": 1, "GPU": 0.5}] * 3
    assert {(w["node"], *w["gpus"]) for w in record["workers"]} == {(HEAD, "0"), (SECOND, "0")}


def test_hung_worker_is_named_and_a_lost_node_leaves_fewer_workers(two_nodes, project, undisturbed):
    project.plan(8, "signal", name="SIGSTOP")
    project.plan(18, "kill_tree", root=two_nodes.second.processes()[0].pid)
    on_ray = "cluster.workers=2", f"cluster.address={two_nodes.address}", "cluster.device=auto"

    try:
        result = project.train(
            *on_ray, PRETEND, "cluster.timeout=4", "cluster.exchange=parameter_server"
        )
    finally:
        two_nodes.end_second()

    assert result.returncode == 0, result.stderr
    assert project.fired(18)
    assert re.search(
        rf"Worker . \(process {project.fired(8)['pid']} on [\d.]+\) hung", result.stderr
    )
    assert re.search(rf"Worker . \(process \d+ on {SECOND}\) died", result.stderr)
    assert "Starting 2 Ray workers with 2 CPU and 1 GPU each" in result.stderr
    [worker] = project.record()["workers"]
    assert (worker["node"], worker["gpus"], worker["members"]) == (HEAD, ["0"], [0, 1, 2])
    assert worker["device"] == "cuda:0"
    np.testing.assert_allclose(project.outputs(), undisturbed, atol=1e-5, rtol=0)
