"""Checkpoints that are damaged or old, and configs that differ."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

from orchestrator.errors import ConfigError
from orchestrator.storage.run_folder import open_folder

FORMAT_1 = Path(__file__).with_name("format_1")


def fail_at(project, step, **options):
    project.plan(step, "raise")
    with pytest.raises(ZeroDivisionError):
        project.train_here(**options)


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)


def edit_the_step(file):
    file.write_text(file.read_text().replace('"step": 15', '"step": 14'))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("member-2.safetensors", flip_a_byte),
        ("member-1.safetensors", lambda file: file.write_bytes(file.read_bytes()[:100])),
        ("member-0.safetensors", Path.unlink),
        ("manifest.json", lambda file: file.write_bytes(b"")),
        ("manifest.json", lambda file: file.write_bytes(b"[\xff]")),
        ("manifest.json", edit_the_step),
        ("manifest.json", Path.unlink),
    ],
)
@pytest.mark.slow
def test_damaged_checkpoint_gives_way_to_the_one_before(project, undisturbed, file, damage):
    fail_at(project, 16)
    before, newest = project.checkpoints()
    damage(newest / file)

    said = project.train_here()

    [warning] = said.warnings
    assert warning.startswith(f"Checkpoint step-000000015 is damaged: {file}")
    assert f"Continuing from step {int(before.name[5:])}." in said.notes
    np.testing.assert_array_equal(project.outputs(), undisturbed)


def test_damaged_checkpoint_does_not_count_among_those_kept(project):
    fail_at(project, 16)
    before, newest = project.checkpoints()
    flip_a_byte(newest / "member-0.safetensors")

    project.train_here(overrides={"checkpoint.every": 999})

    assert [folder.name for folder in project.checkpoints()] == [before.name, "step-000000030"]


def test_run_without_a_whole_checkpoint_starts_over(project, undisturbed):
    fail_at(project, 16)
    for folder in project.checkpoints():
        flip_a_byte(folder / "member-0.safetensors")

    assert project.train_here().warnings[-1].endswith("Going back to the start.")
    np.testing.assert_array_equal(project.outputs(), undisturbed)


def test_short_run_pays_for_one_checkpoint_only(project):
    project.train_here(overrides={"checkpoint.every": 999, "checkpoint.keep": 99})

    assert [folder.name for folder in project.checkpoints()] == ["step-000000030"]


def test_early_stopping_goes_on_where_it_was(project):
    overfitting = {"train.epochs": 40, "train.lr": 0.5, "train.patience": 3}
    project.train_here("whole", overfitting)
    whole = project.record("whole")
    assert whole["epochs"] == whole["best_epoch"] + 3 < 40

    fail_at(project, 5 * whole["epochs"] - 1, overrides=overfitting)
    project.train_here(overrides=overfitting)

    assert project.record()["epochs"] == whole["epochs"]
    np.testing.assert_array_equal(project.outputs(), project.outputs("whole"))


@pytest.mark.parametrize(
    "change",
    [{"train.lr": 0.1}, {"seed": 1}, {"ensemble.size": 2}, {"data.split_seed": 1}],
    ids=str,
)
def test_change_that_matters_is_named_and_loses_nothing(project, change):
    fail_at(project, 8)
    before = {file: file.read_bytes() for file in (project.folder / "run").rglob("*.*")}

    with pytest.raises(ConfigError, match=f"Cannot resume: {next(iter(change))} is "):
        project.train_here(overrides=change)

    assert {file: file.read_bytes() for file in before} == before


def test_data_may_move_but_not_change(project, undisturbed):
    fail_at(project, 8)
    table = project.folder / "data" / "table.csv"
    moved = shutil.copy(table, project.folder / "moved.csv")
    table.write_text(table.read_text().replace("ash", "elm", 1))

    with pytest.raises(ConfigError, match=r"the examples in data\.source changed"):
        project.train_here()

    project.train_here(overrides={"data.source": str(moved)})
    np.testing.assert_array_equal(project.outputs(), undisturbed)


def test_model_whose_layers_changed_is_refused(project):
    fail_at(project, 8)
    model = project.folder / "model.py"
    model.write_text(model.read_text().replace("8", "9"))

    with pytest.raises(ValueError, match="Cannot resume: the checkpoint does not fit Net-0"):
        project.train_here()


def test_checkpoint_of_a_newer_format_is_refused(project):
    fail_at(project, 8)
    manifest = project.checkpoints()[-1] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))

    with pytest.raises(ConfigError, match="newer Ensemblage"):
        project.train_here()

    assert manifest.exists()


def test_two_processes_cannot_share_a_folder(project):
    with open_folder(project.folder / "run", False), pytest.raises(ConfigError, match="Another"):
        project.train_here()


def test_stored_checkpoint_of_format_1_resumes_to_the_stored_predictions(project, monkeypatch):
    shutil.copytree(FORMAT_1, project.folder, dirs_exist_ok=True)
    shutil.copy(project.folder / "interrupted" / "config.yaml", project.folder)
    monkeypatch.chdir(project.folder)

    said = project.train_here("interrupted")

    assert "Continuing from step 6." in said.notes
    np.testing.assert_allclose(
        project.outputs("interrupted"), project.outputs("finished"), atol=1e-5, rtol=0
    )


def test_stored_model_of_format_1_gives_the_stored_predictions():
    import ensemblage
    from analysis.storage import read_predictions

    stored = FORMAT_1 / "finished" / "predictions" / "test.parquet"
    rows = parquet.read_table(stored)["row"].to_numpy()

    outputs = ensemblage.load(FORMAT_1 / "finished").outputs(FORMAT_1 / "table.csv")

    np.testing.assert_allclose(outputs[:, rows], read_predictions(stored).outputs(), atol=1e-5)
