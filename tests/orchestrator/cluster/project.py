"""A user's folder, with data, a config and a model that can be told to fail."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from analysis.storage import read_predictions
from orchestrator.config.files import load_config
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import open_folder

EPOCHS = 6  # Of 5 steps each.
SPLITS = ("train", "validation", "test")
CONFIG = """\
data: {{source: data/table.csv, target: kind, validation: 0.25, test: 0.25}}
ensemble: {{size: 3, model: "model.py:Net", model_args: {{faults: "{faults}"}}, fuse: false}}
train: {{epochs: 6, batch_size: 16, lr: 0.02, patience: 6}}
checkpoint: {{every: 0}}
cluster: {{device: cpu}}
"""


class Notes(Reporter):
    def __init__(self):
        self.notes, self.warnings = [], []
        self.note, self.warn = self.notes.append, self.warnings.append


class Project:
    def __init__(self, folder):
        self.folder, self.faults = folder, folder / "faults"
        self.prefix = []
        self.env = {"MLFLOW_TRACKING_URI": "none"}
        shutil.copytree(Path(__file__).with_name("user_code"), folder, dirs_exist_ok=True)
        shutil.copy(Path(__file__).parents[2] / "gpu" / "pretend.py", folder)
        self.faults.mkdir()
        (folder / "config.yaml").write_text(CONFIG.format(faults=self.faults))
        (folder / "data").mkdir()
        rows = np.random.default_rng(0).normal(size=(160, 4))
        kinds = np.array(["ash", "elm", "oak"])[(rows[:, :3] + rows[:, 3:] ** 2).argmax(1)]
        lines = [",".join([*map(str, row), kind]) for row, kind in zip(rows, kinds, strict=True)]
        (folder / "data" / "table.csv").write_text("\n".join(["a,b,c,d,kind", *lines]))

    def plan(self, step, kind, **details):
        """A checkpoint follows each epoch and a start's first step; others depend on the clock."""
        (self.faults / str(step)).write_text(json.dumps({"kind": kind, **details}))

    def written(self, step):
        """For a fault's `after`, since checkpoints are written beside training."""
        return str(self.folder / "run" / "checkpoints" / f"step-{step:09d}")

    def fired(self, step):
        """The fault with the process it came from, or None if it has not fired."""
        file = self.faults / f"{step}.fired"
        return json.loads(file.read_text() or "null") if file.exists() else None

    def run(self, *words, module="ensemblage", **env):
        return subprocess.run(
            [*self.prefix, sys.executable, "-P", "-m", module, *map(str, words)],
            cwd=self.folder,
            env=os.environ | self.env | env,
            capture_output=True,
            text=True,
            timeout=400,
        )

    def train(self, *overrides):
        """Trains in run/, or goes on there."""
        return self.run("train", "config.yaml", *overrides, "--out", "run", "--resume")

    def train_here(self, out="run", overrides=None):
        """The same in this process, without report or tracking. Returns what it said."""
        from members.data.loading import load_data
        from orchestrator.run import Run

        config, said = load_config(self.folder / "config.yaml", overrides), Notes()
        with open_folder(out if "://" in out else self.folder / out, resume=True) as folder:
            data = load_data(config.data, resumes=folder.record().get("fingerprint"))
            list(Run(config, data, folder, said).epochs())
        return said

    def record(self, out="run"):
        return json.loads((self.folder / out / "run.json").read_text())

    def checkpoints(self, out="run"):
        return sorted((self.folder / out / "checkpoints").glob("step-*"))

    def outputs(self, out="run"):
        """Every member's output on every example."""
        files = [self.folder / out / "predictions" / f"{split}.parquet" for split in SPLITS]
        return np.concatenate([read_predictions(file).outputs() for file in files], axis=1)
