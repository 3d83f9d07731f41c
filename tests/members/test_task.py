import ast
from pathlib import Path

import pytest
import torch

from members.data.base import DataInfo
from members.specs import TARGET_FORMS
from members.task import CrossEntropy, SquaredError

CLASSES = DataInfo("classification", [1], ["a", "b", "c"])
VALUES = DataInfo("regression", [1], ["u", "v", "w"], [0.0] * 3, [1.0] * 3)


@pytest.mark.parametrize("task", [CrossEntropy(CLASSES), SquaredError(VALUES)])
def test_a_given_loss_gradient_is_what_autograd_finds(task):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(2, 5, *task.score_shape, generator=generator, requires_grad=True)
    task.loss(torch.zeros(2, 5, 3), scores).sum().backward()
    torch.testing.assert_close(task.loss_gradient(scores.detach()), scores.grad)


def test_label_smoothing_leaves_the_gradient_to_autograd():
    assert CrossEntropy(CLASSES, label_smoothing=0.1).loss_gradient(torch.zeros(2, 5)) is None


def test_only_a_task_s_own_files_test_its_name():
    root = Path(__file__).parents[2]
    own = [root / "members/task", root / "members/data/targets"]
    names = {*TARGET_FORMS, "log_probs", "values"}
    found = []
    for package in ("members", "orchestrator", "ensemblage"):
        for file in (root / package).rglob("*.py"):
            nodes = [] if file.parent in own else ast.walk(ast.parse(file.read_text()))
            for test in (node for node in nodes if isinstance(node, ast.Compare | ast.MatchValue)):
                parts = [part for part in ast.walk(test) if isinstance(part, ast.Constant)]
                found += [f"{file}:{part.lineno}" for part in parts if part.value in names]
    assert found == []
