"""One fused optimiser step for many members, with state that can be taken apart by member."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from members.specs import OptimizerSpec


class Optimizer:
    """Uses torch's functional steps: its classes cost more per step than a small model does."""

    def __init__(self, spec: OptimizerSpec, parameters: Sequence[Tensor]) -> None:
        self.spec = spec
        self.parameters = list(parameters)
        slots = ("momentum",) if spec.name == "sgd" else ("mean", "square")
        self.state = {slot: [torch.zeros_like(p) for p in parameters] for slot in slots}
        if spec.name != "sgd":
            self.state["step"] = [p.new_zeros((), dtype=torch.float32) for p in parameters]

    @torch.no_grad()
    def step(self, lr_factor: float) -> None:
        """Adds the L2 gradient, steps, and clears the gradients."""
        spec, parameters, state = self.spec, self.parameters, self.state
        if any(p.grad is None for p in parameters):
            used = [k for k, p in enumerate(parameters) if p.grad is not None]
            parameters = [parameters[k] for k in used]
            state = {slot: [tensors[k] for k in used] for slot, tensors in state.items()}
        gradients = [p.grad for p in parameters if p.grad is not None]
        if not gradients:
            return
        lr = spec.lr * lr_factor
        if spec.name == "sgd":
            sgd(
                parameters,
                gradients,
                list(state["momentum"]) if spec.momentum else [None] * len(parameters),
                fused=True,
                weight_decay=spec.l2,
                momentum=spec.momentum,
                lr=lr,
                dampening=0.0,
                nesterov=spec.momentum > 0,
                maximize=False,
            )
        else:
            decoupled = spec.name == "adamw"
            if decoupled and spec.l2:
                torch._foreach_add_(gradients, parameters, alpha=spec.l2)
            adam(
                parameters,
                gradients,
                state["mean"],
                state["square"],
                [],
                state["step"],
                fused=True,
                decoupled_weight_decay=decoupled,
                amsgrad=False,
                beta1=spec.momentum,
                beta2=0.999,
                lr=lr,
                weight_decay=spec.weight_decay if decoupled else spec.l2,
                eps=1e-8,
                maximize=False,
            )
        for parameter in parameters:
            parameter.grad = None
