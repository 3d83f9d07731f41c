"""sum_i L_i - M * diversity * D, seen from the members that one device holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from members.diversity import DiversityTerm
from members.task import Task


@dataclass(frozen=True)
class Objective:
    task: Task
    term: DiversityTerm
    diversity: float = 0.0

    def backward(
        self, outputs: Tensor, scores: Tensor, gradient: Tensor | None, weights: Tensor | None
    ) -> None:
        """Backpropagates the weighted mean of the objective over a batch.

        Args:
            outputs: [m, n, width].
            scores: [m, n, ...].
            gradient: Of M * D in the scores, from the exchange. None for independent members.
            weights: [m, n] or [1, n], which scale loss and diversity alike. None for equal ones.
        """
        loss = self.task.loss(outputs, scores)
        if weights is None:
            factor = torch.full_like(loss, len(loss) / loss.numel())
        else:
            weights = weights.reshape(weights.shape + (1,) * (loss.ndim - 2)).expand_as(loss)
            # A member may have no weight on any example of a small batch.
            totals = weights.sum(tuple(range(1, loss.ndim)), keepdim=True).clamp_min(1e-30)
            factor = weights / totals
        if gradient is None:
            loss.backward(factor)
        else:
            torch.autograd.backward(
                [loss, scores], [factor, gradient.mul(factor).mul_(-self.diversity)]
            )
