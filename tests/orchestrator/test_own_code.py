"""A user's model and Dataset, from files outside the project."""

import sys

import numpy as np
import pytest

import ensemblage

LAYERS = """
from torch import nn

def body(width):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh())
"""
# Called analysis.py, like one of our packages.
MODEL_AND_DATA = """
import random

import torch
from own_layers import body

class Net(torch.nn.Module):
    def __init__(self, outputs, width):
        super().__init__()
        self.body, self.head = body(width), torch.nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.body(x))

class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = 0.1 * torch.randn(4) + 0.1 * random.random()
        return self.x[index] + noise, int(self.x[index, 0] > 0)
"""


def test_own_model_and_dataset_train_with_a_built_in_on_two_workers(
    fit, outputs, ray_cluster, tmp_path
):
    (tmp_path / "own_layers.py").write_text(LAYERS)
    file = tmp_path / "analysis.py"
    file.write_text(MODEL_AND_DATA)
    own = {"model": f"{file}:Net", "model_args": {"width": 8}, "count": 2, "lr": 0.03}
    given = {
        "data.source": f"{file}:Jittered",
        "ensemble.members": [own, {"model": "mlp"}],
        "objective.diversity": 1,
        "train.epochs": 4,
    }
    here, there = fit(given), fit(given | {"cluster.workers": 2})
    assert there.record()["server"]
    assert there.history()[-1]["validation"]["accuracy"] > 0.8
    # Equal only if both workers drew the same noise for each batch.
    np.testing.assert_allclose(outputs(there), outputs(here), atol=1e-5, rtol=0)


def test_loading_warns_when_an_edited_module_replaces_the_stored_one(fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "from torch import nn\ndef net(): return nn.Sequential(nn.Linear(64, 10), nn.Tanh())\n"
    (tmp_path / "edited_net.py").write_text(code)
    folder = fit({"ensemble.model": "edited_net:net"})
    (tmp_path / "edited_net.py").write_text(code.replace("Tanh", "Identity"))
    del sys.modules["edited_net"]
    with pytest.warns(UserWarning, match="differs from the copy"):
        ensemblage.load(folder.path)
