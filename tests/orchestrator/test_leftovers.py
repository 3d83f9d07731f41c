"""What a run must not leave behind or pass over in silence: secrets, files and idle keys."""

import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import ensemblage
from analysis.io.temporary import TemporaryFolder
from orchestrator.config.files import load_config
from orchestrator.config.unused import secret_warnings, unused_key_warnings
from orchestrator.storage.run_folder import open_folder

URI = "postgresql://me:hunter2@db.example/x"
KILLED = """
import os
from analysis.io.temporary import TemporaryFolder
folder = TemporaryFolder()
(folder.path / "weights").touch()
os._exit(0)
"""


def examples(url):
    assert url == URI
    x = np.random.default_rng(0).normal(size=(60, 3))
    return x, x.argmax(1)


def network(outputs, url):
    assert url == URI
    return torch.nn.Linear(3, outputs)


def test_no_file_holds_a_password_of_the_arguments_and_the_run_resumes(tmp_path, capsys):
    config = {
        "data": {"source": f"{__name__}:examples", "source_args": {"url": URI}},
        "ensemble": {"model": f"{__name__}:network", "model_args": {"url": URI}, "size": 1},
        "train": {"epochs": 1, "baselines": False, "decay": 0.5},
        "tracking.uri": "none",
    }
    ensemblage.train(config, out=tmp_path / "run")
    said = capsys.readouterr().err
    assert "in ensemble.model_args.url is not stored" in said and "train.decay has no" in said
    files = [file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".py"]
    assert not [file.name for file in files if b"hunter2" in file.read_bytes()]
    assert "me@db.example" in (tmp_path / "run/model/model.json").read_text()
    ensemblage.train(config, out=tmp_path / "run", resume=True, quiet=True)


def test_a_password_among_a_sweeps_points_is_named():
    space = {"ensemble.model_args.url": [URI, "other"], "train.lr": [0.1, 0.2]}
    (warning,) = secret_warnings(load_config({"data.source": "digits", "sweep.space": space}))
    assert warning.startswith("sweep.space.ensemble.model_args.url") and "hunter2" not in warning


def test_a_new_temporary_folder_removes_those_of_dead_processes_only(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    live, kept, foreign = TemporaryFolder(), TemporaryFolder(), tmp_path / "ensemblage-mine"
    kept.keep()
    foreign.mkdir()
    subprocess.run([sys.executable, "-c", KILLED], check=True)
    assert len(list(tmp_path.glob("*/weights"))) == 1
    with TemporaryFolder():
        pass
    assert set(tmp_path.iterdir()) == {live.path, kept.path, foreign}


def test_opening_a_run_removes_its_partial_files(tmp_path):
    stale = ["model/.member-0.safetensors.0a1b2c3d.partial", "checkpoints/.partial/manifest.json"]
    for name in ["config.yaml", "notes.partial", *stale]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with open_folder(tmp_path, resume=True):
        assert [path.name for path in tmp_path.rglob("*partial")] == ["notes.partial"]


def test_evaluate_names_a_full_temporary_folder(tmp_path):
    runs = shutil.copytree(Path(__file__).parents[1] / "released/12750eb", tmp_path / "runs")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ValueError, match=r"no room left in .* Set TMPDIR"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
            ensemblage.evaluate(runs / "table", runs / "table.csv")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


BACKBONE = {"ensemble.backbone": "timm:resnet18", "ensemble.lora_rank": 4}


@pytest.mark.parametrize(
    ("given", "idle"),
    [
        ({}, None),
        (BACKBONE, "ensemble.lora_rank"),
        (BACKBONE | {"ensemble.finetune": "lora"}, None),
        (BACKBONE | {"sweep.space": {"ensemble.finetune": ["head", "lora"]}}, None),
        ({"sweep.space": {"train.decay": [0.1, 0.5]}}, "train.decay"),
        (
            {"ensemble.members": [{"backbone": "hf:x", "lora_blocks": 2}]},
            "ensemble.members.0.lora_blocks",
        ),
        ({"objective": {"measure": "gap", "diversity": 0}}, "objective.measure"),
        ({"objective.diversity": 1, "ensemble.size": 1}, "objective.diversity"),
        ({"cluster.exchange": "collective"}, "cluster.exchange"),
    ],
)
def test_a_key_without_effect_is_named(given, idle):
    config = load_config({"data.source": "digits"} | given)
    found = unused_key_warnings(config, "classification", is_sweep="sweep.space" in given)
    assert [text.split()[0] for text in found] == ([idle] if idle else [])
