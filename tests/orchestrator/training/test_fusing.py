"""Fused members train as plain ones do."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

from analysis.io.errors import InputError
from members.data.loading import load_data
from orchestrator.config.files import load_config
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import open_folder


class Gated(nn.Module):
    def __init__(self, in_features, outputs):
        super().__init__()
        self.value, self.gate = nn.Linear(in_features, 8, bias=False), nn.Linear(in_features, 8)
        self.norm, self.drop, self.head = nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.value(x)) * self.gate(x).sigmoid()))


class Branching(Gated):
    def forward(self, x):
        outputs = super().forward(x)
        return outputs if outputs.sum().item() > 0 else -outputs


class Noisy(Gated):
    def forward(self, x):
        return super().forward(x + self.training * torch.randn_like(x))


def normed(outputs, width=4, activation=nn.ReLU):
    maps = nn.Conv2d(1, width, 3, 2), nn.BatchNorm2d(width), activation()
    pooled = nn.Conv2d(width, 5, 3, bias=False), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*maps, *pooled, nn.Linear(20, outputs))


def wide(outputs):
    return normed(outputs, 32, activation=nn.Softplus)


def irregular(outputs):
    first = nn.Conv2d(1, 5, 3, padding="same"), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    second = nn.Conv2d(5, 8, (3, 2), (2, 1), (1, 2), (1, 2)), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(80, outputs))


def table():
    # No column is constant within a batch: behind batch norm its gradient would be rounding
    # noise alone, which Adam scales up to whole steps.
    x = np.random.default_rng(0).normal(size=(200, 6))
    return x, x[:, :3].argmax(1)


def images():
    rng = np.random.default_rng(0)
    return rng.normal(size=(60, 1, 16, 16)).astype(np.float32), np.arange(60) % 3


def stored_choice(folder):
    return load_config(folder.path / "config.yaml").ensemble.fuse


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(
    "model",
    [
        {"model_args": {"hidden": [8, 8]}},
        {"model_args": {"hidden": [8], "batch_norm": True, "dropout": 0.3, "activation": "tanh"}},
        {"model": Gated},
    ],
    ids=["mlp", "noisy mlp", "own module"],
)
@pytest.mark.slow
def test_fused_members_train_as_plain_ones(fit, outputs, model, optimizer):
    given = {"ensemble": model, "train": {"optimizer": optimizer, "clip": 0.5}}
    fused, plain = fit(given, table()), fit(given | {"ensemble.fuse": False}, table())
    assert (stored_choice(fused), stored_choice(plain)) == (True, False)
    np.testing.assert_allclose(outputs(fused), outputs(plain), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("model", "chosen"), [("lenet5", True), (normed, True), (wide, False)])
@pytest.mark.slow
def test_convolutions_are_fused_where_narrow_or_on_request(fit, outputs, model, chosen):
    given = {"ensemble": {"size": 2, "model": model}, "train.optimizer": "sgd"}
    one, other = fit(given, images()), fit(given | {"ensemble.fuse": not chosen}, images())
    assert (stored_choice(one), stored_choice(other)) == (chosen, not chosen)
    np.testing.assert_allclose(outputs(one), outputs(other), atol=1e-5, rtol=0)


def test_reordered_layers_change_nothing(fit, outputs):
    given = {"ensemble.model": irregular, "train": {"optimizer": "sgd", "lr": 0.05}}
    fused, plain = (fit(given | {"ensemble.fuse": fuse}, images()) for fuse in (True, False))
    np.testing.assert_allclose(outputs(fused), outputs(plain), atol=1e-5, rtol=0)


def test_fused_convolutions_train_in_mixed_precision(fit, outputs):
    given = {"ensemble": {"model": "lenet5", "fuse": True}, "train.optimizer": "sgd"}
    full, mixed = fit(given, images()), fit(given | {"train.precision": "bfloat16"}, images())
    assert 0 < np.abs(outputs(full) - outputs(mixed)).max() < 0.01


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.slow
def test_compiling_changes_nothing_fused_or_plain(fit, outputs):
    noisy = {"model": "mlp", "model_args": {"hidden": [8], "dropout": 0.3}}
    members = [noisy | {"count": 2, "fuse": True}, noisy | {"count": 1, "fuse": False}]
    given = {"ensemble.members": members, "train": {"optimizer": "sgd", "batch_size": 500}}
    compiled, eager = (fit(given | {"train.compile": on}, table()) for on in (True, False))
    np.testing.assert_allclose(outputs(compiled), outputs(eager), atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", [Branching, Noisy])
def test_a_model_that_cannot_be_fused_falls_back(fit, model):
    assert stored_choice(fit({"ensemble.model": model})) is False
    with pytest.raises(InputError, match="cannot be fused"):
        fit({"ensemble": {"model": model, "fuse": True}})


@pytest.mark.parametrize(("first", "then"), [(True, False), (False, True), (False, "auto")])
@pytest.mark.slow
def test_checkpoints_move_between_fused_and_plain(fit, outputs, tmp_path, first, then):
    whole = fit({"ensemble": {"fuse": first, "model_args": {"dropout": 0.2}}})
    for fuse, epochs in ((first, 1), (then, 2)):
        config = load_config(whole.path / "config.yaml", {"ensemble.fuse": fuse})
        config.checkpoint.every = 0
        with open_folder(tmp_path / "in parts", resume=True) as folder:
            run = Run(config, load_data(config.data), folder, Reporter()).epochs()
            if epochs == 1:
                next(run)
                run.close()
            else:
                assert [losses["epoch"] for losses in run] == [2]
    assert stored_choice(folder) is (first if then == "auto" else then)
    np.testing.assert_allclose(outputs(folder), outputs(whole), atol=1e-5, rtol=0)
