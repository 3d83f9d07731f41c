"""The user's own loss and diversity measure: torch functions that autograd differentiates."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from analysis.io.errors import InputError
from members import references
from members.task import Task


@dataclass(frozen=True)
class OwnLoss:
    """`function(outputs, targets)` gives one member's loss on each example."""

    function: Callable[..., Tensor]

    @classmethod
    def named(cls, reference: str) -> "OwnLoss":
        function = references.resolve(reference)
        try:
            inspect.signature(function).bind("outputs", "targets")
        except TypeError as error:
            raise InputError(f"objective.loss must take outputs and targets: {error}.") from None
        return cls(function)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[m, n] from [m, n, width] outputs."""
        losses = (self.function(own, targets) for own in outputs)
        return torch.stack([_per_example(each, len(targets), "objective.loss") for each in losses])

    @torch.no_grad()
    def of_ensemble(self, mean: np.ndarray, targets: np.ndarray, task: Task) -> np.ndarray:
        """[n] from the [n, width] mean of the members' probabilities or standardised values."""
        outputs = task.outputs_of_average(torch.tensor(mean, dtype=torch.float32))
        losses = self.function(outputs, torch.tensor(targets))
        return losses.reshape(len(targets), -1).double().mean(1).numpy()


@dataclass(frozen=True)
class OwnMeasure:
    """`function` names some of `scores`, `outputs` and `targets`, and gives each example's D."""

    function: Callable[..., Tensor]
    arguments: tuple[str, ...]

    @classmethod
    def named(cls, reference: str) -> "OwnMeasure":
        function = references.resolve(reference)
        signature = inspect.signature(function)
        names = tuple(n for n in signature.parameters if n in ("scores", "outputs", "targets"))
        wanted = "objective.measure must take `scores` or `outputs` by name, and may take `targets`"
        try:
            signature.bind(**dict.fromkeys(names))
        except TypeError as error:
            raise InputError(f"{wanted}: {error}.") from None
        if names in ((), ("targets",)):
            raise InputError(f"{wanted}.")
        return cls(function, names)

    @property
    def takes_outputs(self) -> bool:
        return "outputs" in self.arguments

    def gradient(self, values: Tensor, targets: Tensor, task: Task) -> Tensor:
        """M times the gradient of each example's D, in the [M, n, ...] outputs or scores."""
        # As for the built-in measures, so that the order of the sums hardly shows.
        values = values.double().requires_grad_()
        targets = targets.double() if targets.is_floating_point() else targets
        scores = task.scores(values, targets) if self.takes_outputs else values
        known = {"scores": scores, "outputs": values, "targets": targets}
        found = self.function(**{name: known[name] for name in self.arguments})
        total = _per_example(found, len(targets), "objective.measure").sum() * len(values)
        return torch.autograd.grad(total, values)[0].float()


def _per_example(found: object, examples: int, key: str) -> Tensor:
    """[n], as the mean over any further axes."""
    if not isinstance(found, Tensor) or found.shape[:1] != (examples,):
        what = f"shape {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise InputError(
            f"{key} returned {what} for {examples} examples. Return a tensor with one value per "
            "example, as reduction='none' does."
        )
    if not found.requires_grad:
        raise InputError(f"{key} returned a tensor without a gradient. Compute it with torch.")
    return found if found.ndim == 1 else found.flatten(1).mean(1)
