import numpy as np
import torch

from members.data.base import DataInfo
from members.ensemble import member_outputs
from members.inference import Forward
from members.models.tabular import TabularMember
from members.task import make_task


def test_stacked_members_give_what_each_gives_alone_also_after_a_change():
    torch.manual_seed(0)
    task = make_task(DataInfo("regression", [5], ["y"], [3.0], [2.0]), "gaussian")
    options = {"numbers": [0, 1], "embedded": [[4, 3]], "thresholds": 2}
    modules = [TabularMember([5], 2, width, **options).eval() for width in (512, 8, 512, 512)]
    modules.insert(1, torch.nn.Linear(5, 2))
    modules[-1].center += 1  # As another fold's scaling.
    inputs = torch.rand(300, 5) * 3
    forward = Forward(modules, task)

    def assert_alike():
        for batch in (inputs, inputs[:1]):
            expected = member_outputs(modules, batch, task)
            np.testing.assert_allclose(forward(batch), expected, atol=1e-5)

    assert_alike()
    with torch.no_grad():
        modules[0].bias3 += 1
    assert_alike()
    modules[3].register_forward_hook(lambda _, __, output: output + 1)
    assert_alike()
