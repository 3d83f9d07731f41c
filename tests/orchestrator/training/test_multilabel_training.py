"""With several labels, the objective and its figures are those of two classes, label by label."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from scipy.special import expit

from analysis.io.errors import InputError
from orchestrator.config.files import load_config
from orchestrator.errors import ConfigError
from orchestrator.training.defaults import load_for
from orchestrator.training.spec import make_spec
from tests.packing import X, assert_same, train_alone, train_packed

LABELS = X, (X[:, :3] > [0, 0.5, -0.5]).astype(int)
MULTILABEL = {"data.source": "<memory>", "data.task": "multilabel", "ensemble.size": 3}
NOISY = {"ensemble.model_args": {"hidden": [8], "dropout": 0.3}, "objective.diversity": 0.7}


def plain_objective(logits, labels, settings):
    """Summed over the members and averaged over examples and labels, from [M, N, L] logits."""
    smoothed = labels * (1 - settings.label_smoothing) + settings.label_smoothing / 2
    losses = sum(F.binary_cross_entropy_with_logits(each, smoothed) for each in logits)
    p = torch.where(labels == 1, logits.sigmoid(), 1 - logits.sigmoid())
    top = p.max(0).values.detach()
    t = p.mean(0).detach() / top
    spread = {
        "variance": p.var(0, correction=0) / (2 * top**2),
        "tight": p.var(0, correction=0) / top**2 * (t.log() / (1 - t) ** 2 + 1 / (t * (1 - t))),
        "gap": p.mean(0).log() - p.log().mean(0),
    }[settings.measure]
    return losses - len(logits) * settings.diversity * spread.mean()


@pytest.mark.parametrize(("measure", "smoothing"), [("variance", 0), ("tight", 0), ("gap", 0.1)])
def test_a_step_follows_the_plain_objective_s_gradient(fit, measure, smoothing):
    one_step = {
        "objective": {"diversity": 0.7, "measure": measure, "label_smoothing": smoothing, "l2": 0},
        "train": {"epochs": 1, "batch_size": 500, "optimizer": "sgd", "momentum": 0, "lr": 1},
    }
    folder = fit(MULTILABEL | one_step, LABELS)
    config = load_config(folder.path / "config.yaml")
    data = load_for(config, LABELS)
    spec, train = make_spec(config, data)[0], data.splits["train"]
    inputs = train.inputs(np.arange(len(train)))
    modules = [spec.builder.build(s.config, s.init_seed, inputs).double() for s in spec.members]
    logits = torch.stack([module(inputs.double()) for module in modules])
    labels = torch.tensor(LABELS[1][train.rows]).double()
    plain_objective(logits, labels, config.objective).backward()
    for index, module in enumerate(modules):
        after = safetensors.torch.load_file(folder.path / f"model/member-{index}.safetensors")
        for name, weight in module.named_parameters():
            torch.testing.assert_close(
                weight.float() - after[name], weight.grad.float(), atol=1e-6, rtol=1e-4
            )


def test_the_curve_s_loss_is_the_members_less_their_diversity(fit, outputs):
    folder = fit(MULTILABEL | {"objective.measure": "gap"}, LABELS)
    config = load_config(folder.path / "config.yaml")
    labels = load_for(config, LABELS).splits["validation"].targets
    present = expit(outputs(folder, "validation").astype(float))
    p = np.where(labels == 1, present, 1 - present)
    members, ensemble = -np.log(p).mean(), -np.log(p.mean(0)).mean()
    found = folder.history()[-1]["validation"]
    assert found["ensemble"] == pytest.approx(ensemble, rel=1e-5)
    assert found["member_mean"] == pytest.approx(members, rel=1e-5)
    assert found["diversity"] == pytest.approx(members - ensemble, rel=1e-3)
    assert found["accuracy"] == pytest.approx(np.mean(p.mean(0) > 0.5))


def test_one_and_two_workers_give_the_same_members(fit, outputs, ray_cluster):
    settings = MULTILABEL | NOISY | {"ensemble.fuse": False, "ensemble.folds": 2}
    one, two = (fit(settings | {"cluster.workers": count}, LABELS) for count in (1, 2))
    np.testing.assert_array_equal(outputs(one), outputs(two))


def test_packed_trials_end_as_they_do_alone(tmp_path):
    points = [MULTILABEL | {"objective.diversity": weight} for weight in (0, 0.7)]
    packed = train_packed(points, LABELS, tmp_path / "packed")
    assert_same(packed, train_alone(points, LABELS, tmp_path / "alone"))


def with_sigmoid(outputs):
    return torch.nn.Sequential(torch.nn.Linear(4, outputs), torch.nn.Sigmoid())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"objective.class_weights": "balanced"}, "class_weights .* the task is multilabel"),
        ({"objective.loss": "gaussian"}, "gaussian is for regression"),
        ({"ensemble.model": with_sigmoid}, "Remove its sigmoid"),
    ],
)
def test_what_does_not_apply_is_refused(fit, settings, cause):
    with pytest.raises((ConfigError, InputError), match=cause):
        fit(MULTILABEL | settings, LABELS)
