"""One fused optimiser step for many members, with state that can be taken apart by member."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from members.specs import OptimizerSpec


class Optimizer:
    """Calls torch's fused kernels: the Python around them costs more than a small model's step."""

    def __init__(self, spec: OptimizerSpec, named: Sequence[tuple[str, Tensor]]) -> None:
        self.spec = spec
        self.parameters = parameters = [parameter for _, parameter in named]
        slots = ("momentum",) if spec.name == "sgd" else ("mean", "square")
        self.state = {slot: [torch.zeros_like(p) for p in parameters] for slot in slots}
        self._steps = parameters[0].new_zeros(len(parameters), dtype=torch.float32)
        self._ones = torch.ones_like(self._steps)  # Adding a Python number takes far longer.
        if spec.name != "sgd":
            self.state["step"] = list(self._steps)
        if spec.averaging:
            self.state["average"] = [p.detach().clone() for p in parameters]
        self._groups: dict[tuple[float, float, torch.dtype], list[int]] = defaultdict(list)
        for k, (name, parameter) in enumerate(named):
            part = name.partition(".")[0].rstrip("0123456789")
            lr, decay = spec.factors.get(part, (1.0, 1.0))
            self._groups[lr, decay, parameter.dtype].append(k)

    def step(self, step: int, lr_factor: float) -> None:
        """Adds the L2 gradient, steps, and clears the gradients."""
        spec, parameters = self.spec, self.parameters
        self._steps.add_(self._ones)
        for k, parameter in enumerate(parameters):
            if parameter.grad is None:
                self._steps[k].sub_(1)
        with torch.set_grad_enabled(False):  # Cheaper than `no_grad` as a decorator.
            for (lr, decay, _), group in self._groups.items():
                used = [k for k in group if parameters[k].grad is not None]
                if used:
                    self._step_group(used, spec.lr * lr * lr_factor, spec.weight_decay * decay)
            if spec.averaging:
                weight = min(1, spec.averaging / (step + 1))
                torch._foreach_lerp_(self.state["average"], parameters, weight)
        for parameter in parameters:
            parameter.grad = None

    @torch.no_grad()
    def swap_average(self) -> None:
        """Exchanges the weights and their moving average, if there is one."""
        for parameter, average in zip(self.parameters, self.state.get("average", ()), strict=False):
            before = parameter.clone()
            parameter.copy_(average)
            average.copy_(before)

    def take_over(self, parts: Sequence["Optimizer"]) -> None:
        """Copies the state of stacks that lie end to end in this one. Theirs becomes its views."""
        for slot, tensors in self.state.items():
            for k, whole in enumerate(tensors):
                own = [part.state[slot][k] for part in parts]
                views = [whole] * len(own) if slot == "step" else whole.split(list(map(len, own)))
                for tensor, view in zip(own, views, strict=True):
                    tensor.data = view.copy_(tensor)

    def _step_group(self, used: list[int], lr: float, weight_decay: float) -> None:
        spec, parameters, state = self.spec, self.parameters, self.state
        if len(used) < len(parameters):
            parameters = [parameters[k] for k in used]
            state = {slot: [tensors[k] for k in used] for slot, tensors in state.items()}
        gradients = [p.grad for p in parameters if p.grad is not None]
        if spec.name == "sgd":
            torch._fused_sgd_(
                parameters,
                gradients,
                state["momentum"] if spec.momentum else [],
                weight_decay=spec.l2,
                momentum=spec.momentum,
                lr=lr,
                dampening=0.0,
                nesterov=spec.momentum > 0,
                maximize=False,
                is_first_step=False,
            )
            return
        decoupled = spec.name == "adamw"
        if decoupled and spec.l2:
            torch._foreach_add_(gradients, parameters, alpha=spec.l2)
        kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
        kernel(
            parameters,
            gradients,
            state["mean"],
            state["square"],
            [],
            state["step"],
            amsgrad=False,
            beta1=spec.momentum,
            beta2=spec.beta2,
            lr=lr,
            weight_decay=weight_decay if decoupled else spec.l2,
            eps=1e-8,
            maximize=False,
        )
