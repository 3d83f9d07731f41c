"""One fused optimiser step for many members, with state that can be taken apart by member."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from members.specs import OptimizerSpec


class Optimizer:
    """Uses torch's functional steps: its classes cost more per step than a small model does."""

    def __init__(self, spec: OptimizerSpec, named: Sequence[tuple[str, Tensor]]) -> None:
        self.spec = spec
        self.parameters = parameters = [parameter for _, parameter in named]
        slots = ("momentum",) if spec.name == "sgd" else ("mean", "square")
        self.state = {slot: [torch.zeros_like(p) for p in parameters] for slot in slots}
        if spec.name != "sgd":
            self.state["step"] = [p.new_zeros((), dtype=torch.float32) for p in parameters]
        if spec.averaging:
            self.state["average"] = [p.detach().clone() for p in parameters]
        self._groups: dict[tuple[float, float], list[int]] = defaultdict(list)
        for k, (name, _) in enumerate(named):
            part = name.partition(".")[0].rstrip("0123456789")
            self._groups[spec.factors.get(part, (1.0, 1.0))].append(k)

    @torch.no_grad()
    def step(self, step: int, lr_factor: float) -> None:
        """Adds the L2 gradient, steps, and clears the gradients."""
        spec, parameters = self.spec, self.parameters
        for (lr, decay), group in self._groups.items():
            if used := [k for k in group if parameters[k].grad is not None]:
                self._step_group(used, spec.lr * lr * lr_factor, spec.weight_decay * decay)
        if spec.averaging:
            torch._foreach_lerp_(
                self.state["average"], parameters, min(1, spec.averaging / (step + 1))
            )
        for parameter in parameters:
            parameter.grad = None

    @torch.no_grad()
    def swap_average(self) -> None:
        """Exchanges the weights and their moving average, if there is one."""
        for parameter, average in zip(self.parameters, self.state.get("average", ()), strict=False):
            before = parameter.clone()
            parameter.copy_(average)
            average.copy_(before)

    def _step_group(self, used: list[int], lr: float, weight_decay: float) -> None:
        spec, parameters, state = self.spec, self.parameters, self.state
        if len(used) < len(parameters):
            parameters = [parameters[k] for k in used]
            state = {slot: [tensors[k] for k in used] for slot, tensors in state.items()}
        gradients = [p.grad for p in parameters if p.grad is not None]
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
            (adamw if decoupled else adam)(
                parameters,
                gradients,
                state["mean"],
                state["square"],
                [],
                state["step"],
                fused=True,
                amsgrad=False,
                beta1=spec.momentum,
                beta2=spec.beta2,
                lr=lr,
                weight_decay=weight_decay if decoupled else spec.l2,
                eps=1e-8,
                maximize=False,
            )
