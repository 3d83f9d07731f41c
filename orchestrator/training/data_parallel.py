"""Keeps the copies of members alike, on the workers that split their batches.

DistributedDataParallel wraps one module, and fused members are only tensors.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from members.data.batches import Shard
from orchestrator.training.exchange import blaming_peers


class DataParallel:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.shard = Shard(dist.get_rank(group), dist.get_world_size(group))

    @torch.no_grad()
    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """In one all-reduce. A parameter that no shard has used stays without a gradient."""
        unused = [k for k, parameter in enumerate(parameters) if parameter.grad is None]
        gradients = [
            torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters
        ]
        uses = gradients[0].new_ones(len(parameters))
        for k in unused:
            uses[k].zero_()
        flat = _flat([*gradients, uses])
        with blaming_peers():
            dist.all_reduce(flat, group=self._group)
        _fill([*gradients, uses], flat)
        # Only a model that leaves parameters out has to wait for the device.
        counts = uses.tolist() if unused else [1] * len(parameters)
        for parameter, gradient, count in zip(parameters, gradients, counts, strict=True):
            parameter.grad = gradient if count else None

    @torch.no_grad()
    def broadcast(self, buffers: Sequence[Tensor]) -> None:
        """The first shard's stand, as with DistributedDataParallel."""
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers if buffer.numel()):
            alike = [buffer for buffer in buffers if buffer.dtype == dtype]
            flat, first = _flat(alike), dist.get_global_rank(self._group, 0)
            with blaming_peers():
                dist.broadcast(flat.view(torch.uint8), first, self._group)
            _fill(alike, flat)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _fill(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(tensors, [p.view(t.shape) for p, t in zip(parts, tensors, strict=True)])
