"""Checkpoints beside training, in stores that are slow or forbid some things."""

import threading

import numpy as np
import pytest
from pyarrow import fs

from orchestrator.storage.run_folder import open_folder
from orchestrator.training.checkpoint_writer import CheckpointWriter
from orchestrator.training.checkpoints import load_checkpoint
from orchestrator.training.state import TrainState


@pytest.fixture
def store(monkeypatch):
    """The local file system behind every URI. A test replaces some of its methods."""
    handler = type("Handler", (fs.FSSpecHandler,), {})
    from fsspec.implementations.local import LocalFileSystem

    class FileSystem:
        @staticmethod
        def from_uri(uri):
            return fs.PyFileSystem(handler(LocalFileSystem())), uri.removeprefix("file://")

    monkeypatch.setattr(fs, "FileSystem", FileSystem)
    return handler


def test_store_that_forbids_deleting_and_renaming_gets_the_run(project, undisturbed, store):
    def refuse(*_):
        raise PermissionError("Access denied")

    store.move = store.delete_file = store.delete_dir = refuse
    uri = (project.folder / "run").as_uri()
    project.plan(16, "raise")
    with pytest.raises(ZeroDivisionError):
        project.train_here(uri)

    said = project.train_here(uri)

    assert "Continuing from step 15." in said.notes
    assert project.record()["status"] == "finished"
    [warning] = said.warnings
    assert "Access denied" in warning
    np.testing.assert_array_equal(project.outputs(), undisturbed)


def test_training_does_not_wait_for_an_upload_which_stays_whole(tmp_path, store):
    began, released = threading.Event(), threading.Event()

    def slow(self, path, metadata):
        began.set()
        assert released.wait(60)
        return fs.FSSpecHandler.open_output_stream(self, path, metadata)

    store.open_output_stream = slow
    with open_folder((tmp_path / "run").as_uri(), False) as folder:
        with CheckpointWriter(folder, 1, pytest.fail) as writer:
            for step in range(1, 6):
                writer.save(TrainState(step), iter([b"first", b"second"]))
                assert began.wait(60)
            writer._writing.result()
            released.set()

        state, members = load_checkpoint(tmp_path / "run" / "checkpoints", pytest.fail)
        assert (state.step, list(members)) == (1, [b"first", b"second"])
        folder.publish()
    assert [kept.name for kept in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000005"]


def test_checkpoint_too_large_to_hold_is_written_as_it_comes(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.training.checkpoint_writer._MOST_HELD", 0)
    with open_folder(tmp_path, False) as folder, CheckpointWriter(folder, 1, pytest.fail) as writer:
        writer.save(TrainState(3), iter([b"first", b"second"]))
        assert list(load_checkpoint(tmp_path / "checkpoints", pytest.fail)[1]) == [
            b"first",
            b"second",
        ]
