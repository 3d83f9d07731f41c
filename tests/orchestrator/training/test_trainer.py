import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from analysis.io.errors import InputError
from members.data.batches import BatchSampler
from orchestrator.config.schema import TrainSettings
from orchestrator.errors import ConfigError, DivergedError
from orchestrator.training.schedule import lr_schedule


def line(rows=60):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    return x, x @ [1.0, -2.0, 0.5] + 10


def test_one_member_has_no_diversity(fit):
    losses = fit({"ensemble.size": 1}).history()[-1]["validation"]
    assert losses["diversity"] == 0
    assert losses["ensemble"] == pytest.approx(losses["member_mean"])


@pytest.mark.parametrize("fuse", [False, True])
def test_batch_norm_survives_a_last_batch_of_one_row(fit, outputs, fuse):
    data = {"train": line(33), "validation": line(1), "test": line(5)}
    folder = fit({"ensemble": {"model_args": {"batch_norm": True}, "fuse": fuse}}, data)
    assert outputs(folder, "train").shape == (4, 33, 1)
    assert np.isfinite(outputs(folder)).all()


@pytest.mark.parametrize("labels", [False, True])
def test_targets_may_be_a_vector_or_a_column(fit, outputs, labels):
    x, y = line()
    y = (y > 10).astype(int) if labels else y
    np.testing.assert_array_equal(outputs(fit(data=(x, y))), outputs(fit(data=(x, y[:, None]))))


def test_a_class_may_be_missing_from_a_split(fit, outputs):
    x = line()[0]
    labels = {"train": np.arange(60) % 3, "validation": np.arange(60) % 2, "test": np.ones(60, int)}
    folder = fit(data={name: (x, y) for name, y in labels.items()})
    assert outputs(folder).shape == outputs(folder, "validation").shape == (4, 60, 3)


def test_history_agrees_with_the_stored_predictions(fit, outputs):
    folder = fit({"data.source": "diabetes"})
    values = outputs(folder, "validation")[..., 0]
    labels = np.stack(pd.read_parquet(folder.path / "predictions/validation.parquet")["label"])
    losses = folder.history()[-1]["validation"]
    errors = values - labels.ravel()
    assert losses["ensemble"] == pytest.approx(np.mean(errors.mean(0) ** 2), rel=1e-5)
    assert losses["members"] == pytest.approx(np.mean(errors**2, axis=1), rel=1e-5)
    assert losses["diversity"] == pytest.approx(values.var(0).mean(), rel=1e-5)


def test_identical_members_stay_so_unless_dropout_parts_them(fit, outputs):
    same = outputs(fit({"ensemble.init": "identical"}))
    np.testing.assert_allclose(same[0], same[1], atol=1e-5)
    parted = outputs(fit({"ensemble": {"init": "identical", "model_args": {"dropout": 0.5}}}))
    assert np.abs(parted[0] - parted[1]).max() > 1e-2


def test_early_stopping_keeps_the_best_epoch(fit, outputs):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(100, 20)), rng.normal(size=100)
    folder = fit({"train": {"epochs": 200, "patience": 3}}, noise)
    curve = [epoch["validation"]["ensemble"] for epoch in folder.history()]
    assert len(curve) == np.argmin(curve) + 1 + 3 == folder.record()["best_epoch"] + 3
    labels = np.stack(pd.read_parquet(folder.path / "predictions/validation.parquet")["label"])
    errors = outputs(folder, "validation").mean(0).ravel() - labels.ravel()
    assert np.mean(errors**2) == pytest.approx(min(curve), rel=1e-5)


class FailsAtThirdStep(nn.Linear):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (torch.nan if self.steps == 3 else 1)


def test_a_nan_names_its_member_and_step(fit):
    members = [{"model": "mlp", "count": 2}, {"model": FailsAtThirdStep}]
    with pytest.raises(DivergedError, match=r"member 2 \(FailsAtThirdStep-2\).* at step 3\."):
        fit({"ensemble.members": members})


def test_each_kind_of_member_has_its_own_optimiser(fit, outputs):
    members = [{"model": "mlp"}, {"model": "mlp", "optimizer": "sgd", "lr": 1e-9}]
    first, second = fit({"ensemble.members": members}).history()[-1]["validation"]["members"]
    assert first < 2 < second


def test_mixed_precision_trains_to_nearly_the_same_loss(fit):
    full, mixed = (
        fit({"train.precision": precision}).history()[-1]["validation"]["ensemble"]
        for precision in ("float32", "bfloat16")
    )
    assert full != mixed
    assert mixed == pytest.approx(full, rel=0.05)


def with_softmax(in_features, outputs):
    return nn.Sequential(nn.Linear(in_features, outputs), nn.Softmax(1))


def too_narrow(in_features):
    return nn.Linear(in_features, 3)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"ensemble.model": with_softmax}, "Remove its softmax"),
        ({"ensemble.model": too_narrow}, r"needs \[batch, 10\]"),
        ({"ensemble.model": nn.Identity}, "no weights to train"),
        ({"ensemble.model_args.batch_norm": True, "train.batch_size": 1}, "batch norm"),
        ({"data.source": "diabetes", "objective.label_smoothing": 0.1}, "for classification"),
        ({"data.validation": 0, "train.patience": 2}, "needs validation data"),
        ({"objective.class_weights": {"cat": 2}}, "names 'cat'"),
    ],
)
def test_what_cannot_train_is_refused(fit, given, cause):
    with pytest.raises((InputError, ConfigError), match=cause):
        fit(given)


def test_training_leaves_the_callers_random_state_alone(fit):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    fit({"ensemble": {"model_args": {"dropout": 0.5}, "fuse": False}})
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_array_equal(before[1], np.random.get_state()[1])


@pytest.mark.parametrize("examples", [2, 31, 32, 33, 34, 65])
def test_an_epoch_visits_every_example_once(examples):
    sampler = BatchSampler(examples, 32, epochs=1, seed=0)
    batches = [sampler.rows(step) for step in range(sampler.steps_per_epoch)]
    assert sorted(np.concatenate(batches)) == list(range(examples))
    assert min(map(len, batches)) > 1


def test_the_rate_warms_up_and_then_drops():
    settings = TrainSettings(epochs=10, batch_size=1, schedule="step", warmup_epochs=1)
    found = [lr_schedule(settings, 10, step) for step in (0, 9, 29, 30, 60, 99)]
    assert found == pytest.approx([0.1, 1, 1, 0.2, 0.04, 0.008])
