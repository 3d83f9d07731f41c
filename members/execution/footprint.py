"""The memory that a member takes in a training step."""

import torch
from torch import Tensor

from members.data.base import Inputs
from members.data.batches import join_inputs
from members.models.building import ModelBuilder
from members.models.calling import run_module
from members.randomness import CPU, preserved_globals
from members.specs import MemberConfig

# The weights, their gradient, two moments, and an average or the best epoch's copy.
_COPIES_OF_WEIGHTS = 5


@torch.inference_mode(False)
@torch.enable_grad()
@preserved_globals(CPU)
def step_bytes(config: MemberConfig, builder: ModelBuilder, two: Inputs, batch_size: int) -> int:
    """From what autograd saves for `two` examples and for four."""
    module = builder.build(config, 0, two)

    def saved_bytes(inputs: Inputs) -> int:
        saved = {}

        def keep(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return saved[tensor.untyped_storage().data_ptr()]

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            run_module(module, inputs, builder.task)
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    per_example = (saved_bytes(join_inputs([two, two])) - saved_bytes(two)) // 2
    weights = sum(parameter.nbytes for parameter in module.parameters())
    # Activations have gradients of their own size.
    return _COPIES_OF_WEIGHTS * weights + 2 * per_example * batch_size
