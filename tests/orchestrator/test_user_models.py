"""Members are what the factory made, and the saved model is the analysed model."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ensemblage
from analysis.io.errors import InputError
from orchestrator.errors import RunError

X = np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
LABELS = {"three": X[:, :3].argmax(1), "two": (X[:, 0] > 0).astype(int), "values": 3 * X[:, 0]}


def splits(labels="three"):
    parts = {"train": slice(81), "validation": slice(81, 100), "test": slice(100, None)}
    return {name: (X[rows], LABELS[labels][rows]) for name, rows in parts.items()}


def line(finish=lambda y, x: y, width=None, setup=lambda self: None):
    """A linear model whose output goes through `finish(output, self)`."""

    class Line(nn.Module):
        def __init__(self, outputs):
            super().__init__()
            self.layer = nn.Linear(4, width or outputs)
            setup(self)

        def forward(self, x):
            return finish(self.layer(x), self)

    return Line


@pytest.fixture
def reloaded(fit, outputs):
    """Trains, checks that loading gives the stored predictions, and returns the ensemble."""

    def reloaded(model, labels="three", **ensemble):
        given = {"ensemble": {"model": model, **ensemble}, "train.lr": 0.1, "train.epochs": 4}
        folder = fit(given, splits(labels))
        loaded = ensemblage.load(folder.path)
        np.testing.assert_allclose(loaded.outputs(X[100:]), outputs(folder), atol=1e-5)
        np.testing.assert_allclose(loaded.outputs(X[100:101]), outputs(folder)[:, :1], atol=1e-5)
        return loaded

    return reloaded


@pytest.mark.parametrize(
    "draw",
    [
        lambda self: setattr(self, "mix", torch.randn(3, 3)),
        lambda self: setattr(self, "mix", np.random.rand(3, 3).astype(np.float32)),
        lambda self: self.register_buffer("mix", torch.randn(3, 3), persistent=False),
    ],
    ids=["attribute", "array", "buffer"],
)
def test_random_values_outside_the_state_dict_are_restored(reloaded, draw):
    loaded = reloaded(line(lambda y, self: y @ torch.as_tensor(self.mix), setup=draw))
    first, second, *_ = loaded.members.values()
    assert not np.allclose(first.mix, second.mix)


def drifting(y, self):
    if self.training:
        self.mix = self.mix + y.detach().mean()
    return y @ self.mix


@pytest.mark.parametrize(
    "model",
    [
        line(drifting, setup=lambda self: setattr(self, "mix", torch.eye(3))),
        line(
            lambda y, self: y @ self.mix,
            setup=lambda s: setattr(
                s, "mix", torch.tensor(np.random.default_rng().random((3, 3))).float()
            ),
        ),
    ],
    ids=["changed by training", "unseeded"],
)
def test_state_that_cannot_be_restored_is_refused_by_name(fit, model):
    with pytest.raises(InputError, match="mix is not in its state_dict"):
        fit({"ensemble.model": model}, splits())


def test_a_run_fails_if_its_saved_members_predict_otherwise(fit):
    def late_change(y, self):
        self.steps += self.training
        return y * (5 if self.steps > 3 else 1)

    model = line(late_change, setup=lambda self: setattr(self, "steps", 0))
    with pytest.raises(RunError, match="Once saved and loaded, Line-0 does not give"):
        fit({"ensemble": {"model": model, "fuse": False}}, splits())


def test_a_model_that_is_random_in_evaluation_still_trains(fit):
    model = line(lambda y, _: nn.functional.dropout(y, 0.5, training=True))
    assert fit({"ensemble.model": model}, splits()).record()["status"] == "finished"


def test_an_old_model_with_lost_random_values_warns(fit):
    model = line(lambda y, s: y @ s.mix, setup=lambda s: setattr(s, "mix", torch.randn(3, 3)))
    file = fit({"ensemble.model": model}, splits()).path / "model/model.json"
    described = json.loads(file.read_text())
    for member in described["members"]:
        del member["seed"]
    file.write_text(json.dumps(described))
    with pytest.warns(UserWarning, match="draws mix at random"):
        ensemblage.load(file.parents[1])


@pytest.mark.parametrize("fuse", [False, True])
def test_a_module_made_once_is_copied_for_each_member(reloaded, fuse):
    backbone = nn.Linear(4, 5)
    before = backbone.weight.clone()
    loaded = reloaded(lambda outputs: nn.Sequential(backbone, nn.Linear(5, outputs)), fuse=fuse)
    first, second, *_ = loaded.members.values()
    assert not torch.equal(first[0].weight, second[0].weight)
    assert torch.equal(backbone.weight, before)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("all_in_eval", [False, True])
def test_only_frozen_parts_stay_in_evaluation_mode(reloaded, fuse, all_in_eval):
    def network(outputs):
        frozen = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).requires_grad_(False).eval()
        whole = nn.Sequential(frozen, nn.BatchNorm1d(5), nn.Linear(5, outputs))
        return whole.eval() if all_in_eval else whole

    for member in reloaded(network, fuse=fuse).members.values():
        assert (member[0][1].num_batches_tracked, member[1].num_batches_tracked) == (0, 12)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 1)), "two"),
        (line(lambda y, _: y.squeeze(), width=1), "two"),
        (line(lambda y, _: y.squeeze().log_softmax(1)), "three"),
        (line(lambda y, _: (y.repeat(1, 2), y, None)), "three"),
        (line(lambda y, _: {"features": -y, "logits": y}), "three"),
        (line(lambda y, _: {"out": y, "penalty": y.mean()}), "three"),
        (lambda outputs: nn.Sequential(nn.Linear(4, outputs)).double(), "three"),
        (line(setup=nn.Module.double), "three"),
    ],
)
def test_ordinary_classifiers_learn(reloaded, model, labels):
    predicted = reloaded(model, labels).predict(X[100:]).prediction
    assert (predicted == LABELS[labels][100:]).mean() >= 0.8


def test_a_squeezed_output_trains_on_batches_of_one(fit):
    given = {"ensemble.model": line(lambda y, _: y.squeeze()), "train.batch_size": 1}
    first, last = fit(given | {"train.lr": 0.02}, splits("values")).history()
    assert last["train"]["ensemble"] < first["train"]["ensemble"] / 3


def test_the_default_dtype_of_training_is_that_of_loading(fit, outputs):
    torch.set_default_dtype(torch.float64)
    try:
        folder = fit({"ensemble.model": "mlp"}, splits())
    finally:
        torch.set_default_dtype(torch.float32)
    loaded = ensemblage.load(folder.path)
    assert next(loaded.members["mlp-0"].parameters()).dtype == torch.float64
    np.testing.assert_allclose(loaded.outputs(X[100:]), outputs(folder), atol=1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_sparse_embeddings_train_as_dense_ones(fit, outputs, optimizer):
    def network(outputs, sparse):
        return nn.Sequential(nn.EmbeddingBag(9, 4, sparse=sparse), nn.Linear(4, outputs))

    tokens = torch.randint(9, (60, 3), generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 2)
    given = {"ensemble.model": network, "train": {"optimizer": optimizer, "clip": 0.1}}
    sparse, dense = (fit(given | {"ensemble.model_args.sparse": s}, data) for s in (True, False))
    np.testing.assert_allclose(outputs(sparse), outputs(dense), atol=1e-5)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


@pytest.mark.parametrize(
    ("ensemble", "cause"),
    [
        ({"model": line(lambda y, _: y.sigmoid().squeeze(1), width=1)}, "Remove its sigmoid"),
        ({"model": line(lambda y, _: (y, -y))}, "2 tensors that could be its output"),
        ({"model": line(lambda y, _: y[:1])}, r"shape \[1, 2\] for 8 examples"),
        ({"model": line(lambda y, _: y.detach())}, "none of its trainable weights"),
        ({"model": WithExtraState}, "cannot be saved"),
        ({"model_args": {"hidden": [60_000, 60_000]}, "size": 64}, "GB of memory"),
        ({"model_args": {"hidden": [10**7, 10**8]}}, "memory"),
        ({"model": lambda: nn.Linear(60_000, 60_000), "size": 512}, "GB of memory"),
        ({"model": "os:getcwd"}, "standard library"),
    ],
)
def test_what_would_fail_later_fails_before_training(fit, tmp_path, ensemble, cause):
    with pytest.raises(InputError, match=cause):
        fit({"ensemble": ensemble}, splits("two"))
    assert not list(tmp_path.glob("run-*/*"))


NETS = "from own_blocks import block\n\ndef net(outputs):\n    return block(outputs)\n"
BLOCKS = "from torch import nn\n\ndef block(n):\n    return nn.Linear(4, n, bias={})\n"
QUIET = {"tracking.uri": "none", "train.epochs": 1, "ensemble.size": 2}


@pytest.fixture
def own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("nets.py").write_text(NETS)
    Path("own_blocks.py").write_text(BLOCKS.format(True))
    yield
    sys.modules.pop("own_blocks", None)


@pytest.mark.parametrize(
    "model",
    [
        "os:mkdir",
        "torch:os.mkdir",
        "analysis.io.atomic:os.mkdir",
        "pathlib:Path.mkdir",
        f"{shutil.__file__}:os.mkdir",
    ],
)
def test_loading_never_calls_the_standard_library(fit, tmp_path, model):
    file = fit({"ensemble": {"model": "mlp", "size": 1}}, splits()).path / "model/model.json"
    described = json.loads(file.read_text())
    described["members"][0] |= {"model": model, "model_args": {"path": str(tmp_path / "made")}}
    file.write_text(json.dumps(described))
    with pytest.raises(InputError, match="standard library"):
        ensemblage.load(file.parents[1])
    assert not (tmp_path / "made").exists()


def test_foreign_code_is_announced_or_refused(fit, own_files, ensemblage_command, caplog):
    own, ours = (fit({"ensemble.model": model}, splits()).path for model in ("nets.py:net", "mlp"))
    ensemblage.load(ours, trust_code=False)
    assert not caplog.messages
    ensemblage.load(own)
    (said,) = caplog.messages
    assert "nets.py:net" in said

    next(own.rglob("nets.py")).write_text("open('ran', 'w')")
    np.save("x.npy", X)
    done = ensemblage_command("predict", own, "x.npy", "--out", "y.csv", "--no-trust-code")
    assert (done.returncode, "nets.py:net" in done.stderr) == (2, True)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_training_uses_current_files_after_a_loaded_run_is_deleted(fit, own_files):
    first = fit({"ensemble.model": "nets.py:net"}, splits()).path
    del sys.modules["own_blocks"]
    sys.path.remove(str(Path.cwd()))
    ensemblage.load(first)
    assert Path(sys.modules["own_blocks"].__file__).is_relative_to(first)
    shutil.rmtree(first)
    Path("own_blocks.py").write_text(BLOCKS.format(False))
    Path("nets.py").write_text(NETS + "\n")

    run = ensemblage.train(QUIET | {"ensemble.model": "nets.py:net"}, data=splits(), quiet=True)

    assert next(Path(run).rglob("own_blocks.py")).read_text() == BLOCKS.format(False)
    assert ensemblage.load(run).members["net-0"].bias is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_without_gradients_and_leaves_the_process_alone(
    own_files, monkeypatch, mode
):
    import ctypes
    import os
    import signal

    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        flags = torch.is_grad_enabled(), torch.get_num_threads(), torch.backends.cudnn.deterministic
        return list(sys.path), dict(os.environ), handlers, flags, torch.get_rng_state().tolist()

    opened, open_library = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda *a, **k: opened.append(a) or open_library(*a, **k))
    given = QUIET | {"ensemble.model": "nets.py:net", "train.lr": 0.1, "train.epochs": 20}
    with mode():
        before = state()
        run = ensemblage.train(given, data=splits(), quiet=True)
        assert state() == before
    assert (None,) not in opened  # The way to mallopt.
    assert run.analysis.metrics["ensemble"]["accuracy"] >= 0.8
