import numpy as np
import pytest
import torch
from torch import nn

from members.data.base import DataInfo
from members.data.batches import Batch
from members.execution.modules import LoopedMembers, StackedMembers
from members.specs import MemberConfig
from members.task import make_task


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Softplus], ids=["sequential", "vmap"])
@pytest.mark.parametrize("execution", [LoopedMembers, StackedMembers])
def test_equal_frozen_tensors_are_held_once(execution, activation):
    def member(seed):
        torch.manual_seed(0)
        backbone = nn.Linear(3, 4).requires_grad_(False).eval()
        torch.manual_seed(seed)
        own = nn.Linear(4, 4).requires_grad_(False).eval()
        return nn.Sequential(backbone, own, activation(), nn.Linear(4, 2))

    task, inputs = make_task(DataInfo("classification", [3], [0, 1])), torch.randn(5, 3)
    members = execution(map(member, (1, 2, 3)), (0, 1, 2), MemberConfig("net"), task)

    assert set(members.shared) == {"0.weight", "0.bias"}
    assert len({module[0].weight.data_ptr() for module in members.modules}) == 1
    torch.testing.assert_close(
        members.forward(Batch(inputs, torch.zeros(5), np.arange(5), step=0)),
        torch.stack([member(seed)(inputs) for seed in (1, 2, 3)]),
    )
