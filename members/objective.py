"""sum_i L_i - M * diversity * D - M * unlabelled_diversity * U, seen from one device's members."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from members.data.batches import Batch
from members.diversity import DiversityTerm
from members.own_terms import OwnLoss, OwnMeasure
from members.task import Task


@dataclass(slots=True)
class Forward:
    """What the members gave for one batch."""

    outputs: Tensor
    """[m, n, width] on the labelled examples."""
    scores: Tensor
    """[m, n, ...]"""
    coupled: Tensor
    """What the diversity term takes: the scores, or the outputs for some of the user's own."""
    unlabelled: Tensor | None
    """[m, u, C] outputs."""

    def exchanged(self) -> Tensor:
        """`coupled`; with unlabelled examples, flattened and with their outputs behind."""
        if self.unlabelled is None:
            return self.coupled.detach()
        return torch.cat([self.coupled.flatten(1), self.unlabelled.flatten(1)], dim=1).detach()


@dataclass(frozen=True)
class Objective:
    task: Task
    term: DiversityTerm
    diversity: float | Tensor = 0.0
    """One weight, or each member's as [m, 1, ...]."""
    unlabelled_diversity: float = 0.0
    own_loss: OwnLoss | None = None
    own_measure: OwnMeasure | None = None

    def forward(self, raw: Tensor, batch: Batch) -> Forward:
        """From the [m, n + u, width] raw outputs on a batch's labelled and unlabelled inputs."""
        outputs, unlabelled = self.task.outputs(raw), None
        if count := self.term.unlabelled[0]:
            outputs, unlabelled = outputs.split([len(batch.targets), count], dim=1)
        scores = self.task.scores(outputs, batch.targets)
        takes_outputs = self.own_measure is not None and self.own_measure.takes_outputs
        return Forward(outputs, scores, outputs if takes_outputs else scores, unlabelled)

    def own_gradient(self, gathered: Tensor, forward: Forward, batch: Batch) -> Tensor:
        """What an exchange computes for a built-in measure, from all that the members sent."""
        assert self.own_measure is not None
        shape, flat = forward.coupled.shape[1:], gathered.flatten(1)
        by_fold = flat[:, : shape.numel()].reshape(self.term.folds, -1, *shape)
        parts = [self.own_measure.gradient(fold, batch.targets, self.task) for fold in by_fold]
        # `backward` takes the mean over an example's values, which the measure has done already.
        gradient = torch.cat(parts) * shape[1:].numel()
        if forward.unlabelled is None:
            return gradient
        extra = self.term.gradient(flat[:, shape.numel() :], torch)
        return torch.cat([gradient.flatten(1), extra], dim=1)

    def backward(self, forward: Forward, gradient: Tensor | None, batch: Batch) -> None:
        """Backpropagates the mean of the objective; a batch's weights scale loss and D alike.

        Args:
            gradient: From the exchange, shaped like what was sent. None for independent members.
        """
        roots, gradients = [], []
        if gradient is not None and (unlabelled := forward.unlabelled) is not None:
            gradient, extra = gradient.tensor_split([forward.coupled[0].numel()], dim=1)
            gradient = gradient.reshape(forward.coupled.shape)
            # U sums over the classes.
            scale = -self.unlabelled_diversity * unlabelled.shape[2]
            factor = _mean_weights(batch.unlabelled_weights, unlabelled)
            roots.append(unlabelled)
            gradients.append(extra.reshape(unlabelled.shape) * (factor * scale))
        root, slope = self._loss_root(forward, batch)
        if gradient is not None and root is forward.coupled:
            _subtract_product(slope, gradient, self.diversity)
        elif gradient is not None:
            roots.append(forward.coupled)
            gradients.append(gradient * -self.diversity * _mean_weights(batch.weights, gradient))
        slope.mul_(_mean_weights(batch.weights, slope))
        # One number has the same gradient, and spares torch's check of shapes, which imports SymPy.
        total = root.flatten().dot(slope.flatten())
        for other, its_gradient in zip(roots, gradients, strict=True):
            total = total + (other * its_gradient).sum()
        total.backward()

    def _loss_root(self, forward: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        """A tensor to backpropagate from, and the loss's derivative in it."""
        if self.own_loss is not None:
            loss = self.own_loss(forward.outputs, batch.targets)
        elif (slope := self.task.loss_gradient(forward.scores.detach())) is not None:
            return forward.scores, slope
        else:
            loss = self.task.loss(forward.outputs, forward.scores)
        return loss, torch.ones_like(loss)


def _subtract_product(values: Tensor, other: Tensor, factor: float | Tensor) -> None:
    if isinstance(factor, Tensor):
        values.addcmul_(other, factor, value=-1)
    else:
        values.sub_(other, alpha=factor)


def _mean_weights(weights: Tensor | None, values: Tensor) -> Tensor | float:
    """What each of the [m, n, ...] values counts for in its member's mean."""
    if weights is None:
        return 1 / math.prod(values.shape[1:])
    return weights.reshape(*weights.shape, *[1] * (values.ndim - 2)) / math.prod(values.shape[2:])
