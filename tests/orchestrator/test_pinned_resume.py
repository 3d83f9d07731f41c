"""A resume goes on with what the run began with, or says that it cannot tell."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import ensemblage

BASE = {"tracking.uri": "none", "train.baselines": False, "train.epochs": 1, "ensemble.size": 1}
X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
Y = X[:, 0] + X[:, 1]


@pytest.fixture
def train(tmp_path):
    """Trains or resumes a run, and leaves it as a kill before its last step would."""

    def train(given=None, data=(X, Y), out="run", **options):
        config = BASE | {"ensemble.model": "mlp"} | (given or {})
        run = ensemblage.train(
            config, data=data, out=tmp_path / out, resume=True, quiet=True, **options
        )
        file = Path(run.folder, "run.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"status": "interrupted"}))
        return run

    return train


def warnings_of(run):
    return " ".join(each["message"] for each in run.analysis.warnings)


def test_the_run_that_it_started_from_may_move_but_not_change(train, tmp_path):
    parent, other = train(out="parent"), train({"seed": 1}, out="other")
    train(start_from=parent)
    train(start_from=shutil.move(parent, tmp_path / "moved"))

    with pytest.raises(ValueError, match="the run that --from names has changed"):
        train({"seed": 0}, start_from=other)


def test_an_edited_loss_is_refused_and_an_edited_comment_is_not(train, tmp_path):
    loss, helper = tmp_path / "loss.py", tmp_path / "pinned_power.py"
    helper.write_text("POWER = 2")
    code = "from pinned_power import POWER\ndef loss(o, t): return ((o - t) ** POWER).sum(-1)\n"
    loss.write_text(code)
    given = {"objective.loss": f"{loss}:loss"}
    train(given)
    loss.write_text(f"# Squared.\n{code}")
    assert "check" not in warnings_of(train(given))

    helper.write_text("POWER = 4")
    with pytest.raises(ValueError, match="py:loss has changed"):
        train(given)


def test_a_dataset_is_compared_beyond_its_first_inputs(train, monkeypatch):
    def dataset(inputs):
        return TensorDataset(torch.tensor(inputs), torch.tensor(Y))

    train(data=dataset(X))
    changed = X.copy()
    changed[190, 1] += 0.5
    with pytest.raises(ValueError, match="the Dataset has changed"):
        train(data=dataset(changed))

    monkeypatch.setattr("members.data.checksums._MOST_EXAMPLES", 100)
    train(data=dataset(X), out="large")
    assert "40 of the Dataset's inputs" in warnings_of(train(data=dataset(X), out="large"))
