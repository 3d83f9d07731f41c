"""Gaussian members, and diversity on unlabelled inputs."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import ensemblage
from analysis.sweep.stored import control_of
from members.data.arrays import ArraySplit
from members.data.batches import BatchLoader
from members.data.shuffled import ShuffledSplit
from orchestrator.config.files import load_config
from orchestrator.sweep.space import Space
from orchestrator.training.defaults import load_for, resolve
from orchestrator.training.spec import make_spec

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
CLASSES = {"train": (X, X[:, :3].argmax(1)), "unlabelled": 3 * RNG.normal(size=(50, 4))}
ONE_STEP = {
    "ensemble": {"size": 3, "model_args": {"hidden": [8]}},
    "objective": {"diversity": 0.7, "measure": "gap", "l2": 0},
    "train": {"epochs": 1, "batch_size": 500, "optimizer": "sgd", "momentum": 0, "lr": 1},
}


def assert_one_step_follows(objective, folder, data):
    """`objective` takes the members' raw outputs and the targets."""
    config = load_config(folder.path / "config.yaml")
    spec, _ = make_spec(config, load_for(config, data))
    train = spec.splits["train"]
    targets, cpu = spec.task.targets(train.targets), torch.device("cpu")
    batch = next(
        BatchLoader(train, targets, cpu, None, spec.unlabelled).training(spec.sampler, 0, 1)
    )
    modules = [spec.builder.build(m.config, m.init_seed).double() for m in spec.members]
    objective(torch.stack([m(batch.inputs.double()) for m in modules]), batch.targets).backward()
    for index, module in enumerate(modules):
        after = safetensors.torch.load_file(folder.path / f"model/member-{index}.safetensors")
        for name, before in module.named_parameters():
            torch.testing.assert_close(before - after[name], before.grad, atol=1e-6, rtol=1e-4)


def joint_loss(log_likelihoods):
    gap = log_likelihoods.exp().mean(0).log() - log_likelihoods.mean(0)
    return (-log_likelihoods.sum(0) - 3 * 0.7 * gap).mean()


def test_gaussian_gradients_equal_autograd(fit):
    def objective(raw, targets):
        normal = torch.distributions.Normal(raw[..., :2], F.softplus(raw[..., 2:]) + 1e-3)
        return joint_loss(normal.log_prob(targets).sum(2))

    data = X, 5 * X[:, :2] + 3
    assert_one_step_follows(objective, fit(ONE_STEP | {"objective.loss": "gaussian"}, data), data)


def test_unlabelled_gradients_equal_autograd(fit):
    def entropy(p):
        return -(p * p.log()).sum(-1)

    def objective(raw, targets):
        labelled, p = raw[:, : len(targets)].log_softmax(2), raw[:, len(targets) :].softmax(2)
        assert p.shape[1] == 50
        information = (entropy(p.mean(0)) - entropy(p).mean(0)).mean()
        return joint_loss(labelled[:, torch.arange(len(targets)), targets]) - 3 * 0.2 * information

    assert_one_step_follows(objective, fit(ONE_STEP, CLASSES), CLASSES)


@pytest.mark.parametrize("exchange", ["parameter_server", "collective"])
def test_unlabelled_diversity_is_the_same_on_two_workers(fit, outputs, ray_cluster, exchange):
    given = {"ensemble.size": 3, "objective.unlabelled_diversity": 1}
    here = fit(given, CLASSES)
    there = fit(given | {"cluster": {"workers": 2, "exchange": exchange}}, CLASSES)
    np.testing.assert_allclose(outputs(there), outputs(here), atol=1e-5, rtol=0)


def test_gaussian_members_learn_where_the_noise_is(fit, outputs):
    x = np.random.default_rng(1).uniform(-1, 1, size=(2000, 1))
    y = (
        100
        + 10 * x[:, 0]
        + np.where(x[:, 0] > 0, 4, 0.5) * np.random.default_rng(2).normal(size=2000)
    )
    given = {
        "objective.loss": "gaussian",
        "data.limit": None,
        "train": {"epochs": 10, "batch_size": 64},
    }
    folder = fit(given, (x, y))
    mean, std = ensemblage.load(folder.path).outputs([[-0.5], [0.5]]).mean(0).T
    assert mean == pytest.approx([95, 105], abs=0.7)
    assert std == pytest.approx([0.5, 4], rel=0.3)

    labels = np.stack(pd.read_parquet(folder.path / "predictions/validation.parquet").label).ravel()
    normal = torch.distributions.Normal(*torch.tensor(outputs(folder, "validation")).unbind(2))
    nll = -normal.log_prob(torch.tensor(labels)).exp().mean(0).log().mean()
    assert folder.history()[-1]["validation"]["ensemble"] == pytest.approx(float(nll), abs=1e-4)


def test_members_differ_on_a_class_that_only_the_unlabelled_rows_hold(fit):
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 3
    x = np.array([[-2, 0], [2, 0], [1, 3]])[labels] + 0.4 * rng.normal(size=(600, 2))
    data = {"train": (x[labels < 2], labels[labels < 2]), "unlabelled": x}
    found = []
    for weight in (0, 0.2):
        given = {"objective.unlabelled_diversity": weight, "train.epochs": 12}
        p = np.exp(ensemblage.load(fit(given, data).path).outputs(x))
        found.append([p.std(0)[rows].mean() for rows in (labels < 2, labels == 2)])
    (_, independent), (familiar, novel) = found
    assert independent < 0.1 and familiar < 0.02 and novel > 0.4, found


def test_shuffled_rows_take_whole_columns_from_two_rows():
    features = np.arange(20, dtype=np.float32)[:, None].repeat(4, axis=1)
    split = ShuffledSplit(ArraySplit(features), np.array([0, 1, 1, 2]))
    rows = split.inputs(np.arange(20), seed=1).numpy()
    assert (rows[:, 1] == rows[:, 2]).all()
    assert {len(set(row)) for row in rows} == {1, 2}


def test_shuffled_images_train(fit, outputs):
    pixels = RNG.integers(0, 256, (40, 4, 4, 3), dtype=np.uint8), np.arange(40) % 2
    plain, shuffled = fit({}, pixels), fit({"data.unlabelled": "shuffled"}, pixels)
    assert load_config(shuffled.path / "config.yaml").objective.unlabelled_diversity == 0.2
    assert np.abs(outputs(plain) - outputs(shuffled)).max() > 1e-3


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"objective.loss": "gaussian"}, "is for regression"),
        ({"objective.unlabelled_diversity": 0.1}, "needs data.unlabelled"),
        ({"data.source": "diabetes", "data.unlabelled": "shuffled"}, "for classification"),
    ],
)
def test_what_does_not_fit_the_task_is_refused(fit, given, cause):
    with pytest.raises(ValueError, match=cause):
        fit(given)


def test_a_sweeps_control_has_no_unlabelled_diversity():
    given = {
        "data": {"source": "digits", "unlabelled": "shuffled"},
        "sweep.space": {"train.lr": [0.1]},
    }
    config = load_config(given)
    data = load_for(config)
    space = Space(config, lambda each: resolve(each, data))
    joint, control = (
        resolve(space.config_at(point), data).objective
        for point in (space.points[0], control_of(space.points[0]))
    )
    assert (joint.unlabelled_diversity, control.unlabelled_diversity, control.diversity) == (
        0.2,
        0,
        0,
    )


def test_a_sweep_of_tabular_gaussian_members_is_judged_by_their_nll(ray_cluster, tmp_path):
    given = {"data.source": "diabetes", "objective.loss": "gaussian", "tracking.uri": "none"}
    given |= {"ensemble.size": 2, "train.epochs": 2, "sweep.seeds": 1}
    space = {"sweep.space.objective.diversity": [0, 0.5]}
    result = ensemblage.sweep(given, space, out=tmp_path / "sweep", quiet=True)
    best = ensemblage.analyze(tmp_path / "sweep/best")
    assert (result.analysis.loss, best.members[0]) == ("nll", "tabular-0")
    assert "boosting" in best.baselines
    losses = [trial["test_loss"] for trial in result.analysis.trials]
    assert min(abs(loss - best.losses["nll"]["ensemble"]) for loss in losses) < 1e-6
