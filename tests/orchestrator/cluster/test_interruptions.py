"""A run in one process that is killed, interrupted or out of disk, and goes on."""

import re
import resource
import shutil
import signal

import numpy as np
import pytest

from members.data import block_sampler
from orchestrator.errors import RunError
from orchestrator.interrupts import Interrupted, Interrupts


@pytest.mark.slow
def test_signals_and_kills_lose_no_work_and_keep_one_mlflow_run(project, undisturbed):
    from mlflow import MlflowClient

    project.env["MLFLOW_TRACKING_URI"] = f"sqlite:///{project.folder / 'mlflow.db'}"
    project.plan(10, "signal", name="SIGINT")
    project.plan(16, "die_opening", file="member-1.safetensors", after=project.written(15))

    interrupted = project.train("checkpoint.every=999")

    assert interrupted.returncode == 130, interrupted.stderr
    assert "--resume" in interrupted.stderr
    assert "Traceback" not in interrupted.stderr
    assert [folder.name for folder in project.checkpoints()] == ["step-000000010"]
    assert project.record()["status"] == "interrupted"
    mlflow = MlflowClient(project.env["MLFLOW_TRACKING_URI"])
    run_id = project.record()["mlflow"]["run_id"]
    assert mlflow.get_run(run_id).info.status == "KILLED"

    killed = project.train()

    assert killed.returncode == -signal.SIGKILL, killed.stderr
    half_written = project.folder / "run" / "checkpoints" / ".partial"
    assert [file.name for file in half_written.iterdir()] == ["member-0.safetensors"]

    finished = project.train()

    assert finished.returncode == 0, finished.stderr
    assert "Continuing from step 15." in finished.stderr
    assert not half_written.exists()
    np.testing.assert_array_equal(project.outputs(), undisturbed)
    [run] = mlflow.search_runs([project.record()["mlflow"]["experiment_id"]])
    assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
    assert [m.step for m in mlflow.get_metric_history(run_id, "epoch")] == [1, 2, 3, 4, 5, 6]


def test_full_disk_is_named_and_leaves_the_last_checkpoint_whole(project, undisturbed):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    project.plan(6, "limit_files", size=2000, after=project.written(5))
    try:
        with pytest.raises(RunError) as caught:
            project.train_here(overrides={"checkpoint.keep": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert re.fullmatch(r"The disk that holds .* is full\. .* pass --resume\.", str(caught.value))
    assert [entry.name for entry in project.checkpoints()[0].parent.iterdir()] == ["step-000000005"]
    said = project.train_here()
    assert ("Continuing from step 5." in said.notes, said.warnings) == (True, [])
    np.testing.assert_array_equal(project.outputs(), undisturbed)


def test_error_in_users_code_is_not_retried_and_the_mended_run_resumes(project, undisturbed):
    project.plan(8, "raise")

    with pytest.raises(ZeroDivisionError):
        project.train_here()

    assert project.record()["status"] == "failed"
    assert project.record()["error"] == "ZeroDivisionError: a bug of the user's"
    project.train_here()
    assert project.record()["error"] is None
    np.testing.assert_array_equal(project.outputs(), undisturbed)


def test_signal_that_a_wrapper_repeats_still_waits_for_the_checkpoint():
    interrupts, reached = Interrupts(), []

    with pytest.raises(Interrupted) as caught, interrupts.handled(), interrupts.deferred():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        reached.append("checkpoint")

    assert (reached, caught.value.exit_status) == (["checkpoint"], 143)


def test_second_ctrl_c_does_not_wait(monkeypatch):
    monkeypatch.setattr("orchestrator.interrupts._ECHO_SECONDS", 0)
    interrupts = Interrupts()

    with pytest.raises(Interrupted), interrupts.handled(), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the second signal waited")


def test_a_run_from_disk_resumes_bit_for_bit(project, monkeypatch):
    monkeypatch.setattr(block_sampler, "BLOCK_ROWS", 4)
    monkeypatch.setattr(block_sampler, "WINDOW_BLOCKS", 3)
    keys = {"data.memory_gb": 0, "data.cache": project.folder / "cache"}
    project.train_here("whole", keys)
    project.plan(8, "raise", after=project.written(5))
    with pytest.raises(ZeroDivisionError):
        project.train_here(overrides=keys)
    shutil.rmtree(project.folder / "cache")

    said = project.train_here(overrides=keys)

    assert any(note.startswith("Continuing from step") for note in said.notes)
    np.testing.assert_array_equal(project.outputs(), project.outputs("whole"))
