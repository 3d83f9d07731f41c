import itertools
import subprocess
import sys

import pytest


@pytest.fixture
def fit(tmp_path):
    """Trains `mlp` or the model given, without report or tracking, and returns the run's folder."""
    from orchestrator.progress import Reporter
    from orchestrator.run import Run
    from orchestrator.storage.run_folder import open_folder
    from orchestrator.train import prepare
    from orchestrator.training.defaults import load_for

    numbers = itertools.count()
    small = {"data.source": "digits", "data.limit": 200, "train.epochs": 2, "train.batch_size": 32}

    def fit(overrides=None, data=None):
        out = tmp_path / f"run-{next(numbers)}"
        config, _ = prepare(small | {"cluster.device": "cpu"}, overrides, data, out, False)
        for kind in config.model_sections():
            kind.model = "mlp" if kind.model == "auto" and config.prefers_tabular else kind.model
        with open_folder(out, resume=False) as folder:
            list(Run(config, load_for(config, data), folder, Reporter()).epochs())
        return folder

    return fit


@pytest.fixture
def ensemblage_command(tmp_path):
    """Runs the command in a fresh process, in the test's own folder."""

    def run(*words, **options):
        command = [sys.executable, "-m", "ensemblage", *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    return run


@pytest.fixture
def outputs():
    """[M, N, C] stored outputs of a run's members."""
    from analysis.storage import read_predictions

    def outputs(folder, split="test"):
        return read_predictions(folder.path / "predictions" / f"{split}.parquet").outputs()

    return outputs
