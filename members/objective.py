"""sum_i L_i - M * diversity * D - M * unlabelled_diversity * U, seen from one device's members."""

from dataclasses import dataclass

import torch
from torch import Tensor

from members.data.batches import Batch
from members.diversity import DiversityTerm
from members.task import Task


@dataclass(slots=True)
class Forward:
    """What the members gave for one batch."""

    outputs: Tensor
    """[m, n, width] on the labelled examples."""
    scores: Tensor
    """[m, n, ...]"""
    exchanged: Tensor
    """The scores; if there are unlabelled examples, [m, n + u * C] with their outputs behind."""


@dataclass(frozen=True)
class Objective:
    task: Task
    term: DiversityTerm
    diversity: float = 0.0
    unlabelled_diversity: float = 0.0

    def forward(self, raw: Tensor, batch: Batch) -> Forward:
        """From the [m, n + u, width] raw outputs on a batch's labelled and unlabelled inputs."""
        outputs, unlabelled = self.task.outputs(raw), None
        if count := self.term.unlabelled[0]:
            outputs, unlabelled = outputs.split([len(batch.rows), count], dim=1)
        scores = self.task.scores(outputs, batch.targets)
        if unlabelled is None:
            return Forward(outputs, scores, scores)
        return Forward(outputs, scores, torch.cat([scores, unlabelled.flatten(1)], dim=1))

    def backward(self, forward: Forward, gradient: Tensor | None, weights: Tensor | None) -> None:
        """Backpropagates the weighted mean of the objective over a batch.

        Args:
            gradient: From the exchange, shaped like what was sent. None for independent members.
            weights: [m, n] or [1, n], which scale loss and diversity alike. None for equal ones.
        """
        loss = self.task.loss(forward.outputs, forward.scores)
        if weights is None:
            factor = torch.full_like(loss, len(loss) / loss.numel())
        else:
            weights = weights.reshape(weights.shape + (1,) * (loss.ndim - 2)).expand_as(loss)
            # A member may have no weight on any example of a small batch.
            totals = weights.sum(tuple(range(1, loss.ndim)), keepdim=True).clamp_min(1e-30)
            factor = weights / totals
        if gradient is None:
            loss.backward(factor)
            return
        scale = factor * -self.diversity
        if count := self.term.unlabelled[0]:
            extra = gradient.shape[1] - scale.shape[1]
            scale = torch.nn.functional.pad(
                scale, (0, extra), value=-self.unlabelled_diversity / count
            )
        torch.autograd.backward([loss, forward.exchanged], [factor, scale.mul_(gradient)])
