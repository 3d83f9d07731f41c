"""sum_i L_i - M * diversity * D, seen from the members that one device holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from members.data.base import Task
from members.diversity import Term
from members.specs import Measure


@dataclass(frozen=True)
class Objective:
    task: Task
    diversity: float = 0.0
    measure: Measure = "tight"
    label_smoothing: float = 0.0

    @property
    def term(self) -> Term:
        return "squared" if self.task == "regression" else self.measure

    def outputs(self, raw: Tensor) -> Tensor:
        """[m, n, C] log-probabilities or predictions, in float32 whatever the models ran in."""
        return raw.float() if self.task == "regression" else raw.float().log_softmax(-1)

    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What members exchange: [m, n, D] predictions, or [m, n] log p(y|x)."""
        if self.task == "regression":
            return outputs
        return outputs.gather(2, targets[None, :, None].expand(len(outputs), -1, 1))[..., 0]

    def backward(
        self,
        outputs: Tensor,
        scores: Tensor,
        targets: Tensor,
        diversity_gradient: Tensor | None,
        example_weights: Tensor | None,
    ) -> None:
        """Backpropagates the batch's objective. Weights scale loss and diversity alike."""
        if self.task == "regression":
            gradient = (scores.detach() - targets).mul_(2)
        else:
            gradient = torch.full_like(scores, self.label_smoothing - 1)
        if diversity_gradient is not None:
            gradient.sub_(diversity_gradient, alpha=self.diversity)
        share: Tensor | float = 1 / targets.numel()
        if example_weights is not None:
            share = example_weights / example_weights.sum()
        roots, gradients = [scores], [gradient.mul_(share)]
        if self.label_smoothing:
            roots.append(outputs.mean(-1))
            gradients.append(torch.full_like(scores, -self.label_smoothing).mul_(share))
        torch.autograd.backward(roots, gradients)
