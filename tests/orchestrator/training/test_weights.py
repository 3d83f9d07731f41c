"""Class and sample weights, and the user's own loss, in training and in the validation loss."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import ensemblage
from analysis.storage import read_predictions
from members.data.example_weights import BatchWeights, ExampleWeights
from orchestrator.config.files import load_config
from orchestrator.config.schema import TrainSettings
from orchestrator.training.devices import torch_settings
from orchestrator.training.state import validation_curve

RNG = np.random.default_rng(0)
SMALL = {"ensemble": {"size": 2, "model_args": {"hidden": [4]}}, "data.limit": None}


@pytest.mark.parametrize("batch_size", [1, 4, 20])
def test_an_examples_weight_does_not_depend_on_its_batch(batch_size):
    labels, own = np.arange(20) // 19, np.linspace(0, 3, 20)
    weights = BatchWeights(ExampleWeights(labels, own, np.array([1.0, 19.0])), [0])
    found = np.hstack([weights(rows) for rows in np.arange(20).reshape(-1, batch_size)])
    product = own * np.where(labels, 19, 1)
    np.testing.assert_allclose(found[0] * batch_size, product / product.mean(), rtol=1e-6)


def test_a_member_averages_over_the_rows_outside_its_fold():
    weights = ExampleWeights(np.zeros(3, int), np.array([2.0, 4, 0]), folds=np.array([0, 1, 1]))
    found = BatchWeights(weights, [0, 1])(np.arange(3))
    np.testing.assert_allclose(found, [[0, 1, 0], [1, 0, 0]])


def test_balanced_classes_get_even_odds_whatever_their_sample_weights(fit):
    rare = np.arange(4000) % 100 == 0
    frame = pd.DataFrame({"x": RNG.normal(size=4000), "y": rare, "w": np.where(rare, 0.3, 1)})
    given = {"data": {"target": "y", "weight": "w"}, "objective.class_weights": "balanced"}
    folder = fit(SMALL | given | {"train": {"batch_size": 16, "patience": 2, "epochs": 3}}, frame)
    assert ensemblage.predict(folder.path, frame).probability_True.mean() == pytest.approx(0.5, 0.2)

    stored = read_predictions(folder.path / "predictions/validation.parquet")
    true = np.exp(stored.outputs()).mean(0)[np.arange(stored.examples), stored.labels]
    balanced = np.mean([-np.log(true[stored.labels == label]).mean() for label in (0, 1)])
    assert min(validation_curve(folder.history())) == pytest.approx(balanced, rel=0.02)


def pinball(outputs, targets):
    return torch.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))


def test_an_own_loss_chooses_the_epoch_and_has_no_diversity_by_default(fit):
    x = RNG.normal(size=(1500, 2))
    y = 5 * (x[:, 0] + RNG.normal(size=1500))
    given = {"objective.loss": pinball, "train": {"epochs": 8, "patience": 8, "lr": 0.02}}
    folder = fit(SMALL | given, (x, y))
    assert load_config(folder.path / "config.yaml").objective.diversity == 0
    assert np.mean(y < ensemblage.predict(folder.path, x).prediction) == pytest.approx(0.9, 0.05)

    stored = read_predictions(folder.path / "predictions/validation.parquet")
    scale = read_predictions(folder.path / "predictions/train.parquet").labels.std()
    losses = pinball(torch.tensor(stored.outputs().mean(0)), torch.tensor(stored.labels)) / scale
    assert min(validation_curve(folder.history())) == pytest.approx(float(losses.mean()), 1e-3)


def test_a_run_that_began_on_the_plain_validation_loss_goes_on_with_it():
    history = [{"validation": {"ensemble": 3}}, {"validation": {"ensemble": 4, "loss": 1}}]
    assert validation_curve(history) == [3, 4]
    assert validation_curve(history[1:]) == [1]


@pytest.mark.parametrize("before", ["none", "ieee", "tf32"])
def test_tf32_works_beside_torchs_newer_switch(before, request):
    matmul = torch.backends.cuda.matmul
    if not hasattr(matmul, "fp32_precision"):
        pytest.skip("this torch has one switch")
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = before
    with torch_settings(1, TrainSettings(precision="tf32")):
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision == before
