"""Runs that train in one stack end as they do alone."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.packing import TABLE, VALUES, assert_same, train_alone, train_packed

SIZE, WEIGHT, RATE = "ensemble.size", "objective.diversity", "train.lr"
DROPOUT, MEASURE = "ensemble.model_args.dropout", "objective.measure"
VARIED = [
    {SIZE: 3, WEIGHT: 0.3, RATE: 0.02, DROPOUT: 0.0, "objective.l2": 0.1},
    {SIZE: 2, WEIGHT: 1.0, RATE: 0.01, DROPOUT: 0.3, MEASURE: "gap", "train.clip": 0.1},
    {SIZE: 3, WEIGHT: 0.9, RATE: 0.02, DROPOUT: 0.1, "objective.l2": 0.1},
    {SIZE: 2, WEIGHT: 0.0, "train.optimizer": "adamw", "train.weight_decay": 0.5},
    {SIZE: 1, "train.optimizer": "sgd", DROPOUT: 0.2},
]
NO_DROPOUT = [{key: value for key, value in each.items() if key != DROPOUT} for each in VARIED]


class OnFrozenLayer(nn.Module):
    def __init__(self, in_features, outputs):
        super().__init__()
        self.frozen = nn.Linear(in_features, 6, bias=False).requires_grad_(False).eval()
        self.frozen.weight.copy_(torch.arange(6.0 * in_features).view(6, -1).sin())
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(self.drop(self.frozen(x).tanh()))


MIXED = [{"model": "mlp", "count": 2}, {"model": "mlp", "model_args": {"hidden": [3]}}]
CASES = {
    "classes": ({"ensemble.model_args.batch_norm": True}, VARIED, TABLE),
    "values": ({}, VARIED, VALUES),
    "tabular": (
        {"ensemble": {"model": "tabular", "folds": 2, "model_args": {"width": 8}}},
        VARIED,
        TABLE,
    ),
    "vmap": ({"ensemble.model": OnFrozenLayer}, NO_DROPOUT, VALUES),
    "unlabelled": ({"data.unlabelled": "shuffled"}, VARIED[:4], TABLE),
    "mixed": (
        {"ensemble": {"model": "auto", "members": MIXED}},
        [{RATE: 0.02}, {RATE: 0.01, "ensemble.members.1.count": 3}],
        TABLE,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_packed_runs_equal_those_trained_alone(tmp_path, case):
    shared, varied, data = CASES[case]
    points = [shared | each for each in varied]
    packed = train_packed(points, data, tmp_path / "packed")
    assert_same(packed, train_alone(points, data, tmp_path / "alone"))


def test_runs_that_diverge_or_stop_early_leave_the_others_untouched(tmp_path):
    stops = {RATE: 3.0, "train.patience": 1}
    points = [{"train.epochs": 8} | each for each in ({RATE: 1e30}, stops, {RATE: 0.01})]

    packed = train_packed(points, VALUES, tmp_path / "packed")

    assert [run.record()["status"] for run in packed] == ["failed", "finished", "finished"]
    assert len(packed[1].history()) < len(packed[2].history()) == 8
    assert_same(packed[1:], train_alone(points[1:], VALUES, tmp_path / "alone"))


def test_runs_resume_in_one_stack_from_different_steps(tmp_path):
    points = [{"ensemble.model": "tabular", "train.epochs": 4} | each for each in VARIED[:3]]
    train_packed(points[:2], TABLE, tmp_path / "packed", interrupt_at=[1, 9])
    steps = [int(f.name[5:]) for f in sorted(tmp_path.glob("packed/*/checkpoints/step-*"))]
    assert len(set(steps)) == 2

    packed = train_packed(points, TABLE, tmp_path / "packed")

    assert_same(packed, train_alone(points, TABLE, tmp_path / "alone"))


def test_a_run_is_charged_its_members_share_of_the_time(tmp_path):
    small, large = train_packed([{SIZE: 2}, {SIZE: 6}], VALUES, tmp_path)
    assert small.record()["timing"]["seconds"] < large.record()["timing"]["seconds"]
    shares = [run.record()["timing"]["data_share"] for run in (small, large)]
    np.testing.assert_allclose(*shares)
