"""Run folders in a local S3 server."""

import re
import tempfile

import numpy as np
import pytest
from pyarrow import fs

from analysis.io.errors import InputError
from orchestrator.errors import ConfigError, RunError
from orchestrator.storage.run_folder import open_folder

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("ensemblage-*"))


def test_run_resumes_from_nothing_but_the_store(project, s3, undisturbed, staging):
    project.plan(16, "raise")
    with pytest.raises(ZeroDivisionError):
        project.train_here(s3("results/resumed"))
    assert not staging()

    assert "Continuing from step 15." in project.train_here(s3("results/resumed")).notes

    store, root = fs.FileSystem.from_uri(s3("results/resumed"))
    kept = store.get_file_info(fs.FileSelector(f"{root}/checkpoints"))
    assert sorted(info.base_name for info in kept)[1:] == ["step-000000030"]
    with open_folder(s3("results/resumed"), resume=True) as folder:
        assert folder.record()["status"] == "finished"
        np.testing.assert_array_equal(project.outputs(folder.path), undisturbed)
    with pytest.raises(ConfigError, match="already holds a run") as caught:
        open_folder(s3("results/resumed"), resume=False).__enter__()
    assert "s3cret" not in str(caught.value)


def test_absent_bucket_is_refused_before_training(project, s3, staging):
    project.plan(2, "raise")

    with pytest.raises(InputError, match=r"Cannot (read|write to) s3://") as caught:
        project.train_here(s3("absent/run"))

    assert "s3cret" not in str(caught.value)
    assert not staging()


def test_results_that_the_store_refuses_stay_on_this_machine(tmp_path, staging):
    with (
        pytest.raises(RunError) as caught,
        open_folder((tmp_path / "to").as_uri(), False) as folder,
    ):
        folder.update(status="running")
        folder.publish()
        (tmp_path / "to").rename(tmp_path / "gone")
        (tmp_path / "to").touch()
        folder.update(status="finished")
        folder.publish()

    [kept] = staging()
    assert re.search(f"The results so far are in {kept}", str(caught.value))
    assert "finished" in (kept / "run.json").read_text()
