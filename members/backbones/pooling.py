"""Makes one vector of a sequence's, in the ways that sentence-transformers knows."""

from typing import Literal

import torch
from torch import Tensor

Pooling = Literal["mean", "first", "last", "max", "weighted_mean", "mean_sqrt_length", "pooler"]
"""`pooler` is the network's own `pooler_output`."""


def pool(hidden: Tensor, mask: Tensor | None, how: Pooling) -> Tensor:
    """[n, D] from [n, L, D]. `mask` is [n, L], and false for the padding at the end."""
    if how == "first":
        return hidden[:, 0]
    if mask is None and how == "mean":
        return hidden.mean(1)
    if mask is None:
        mask = hidden.new_ones(hidden.shape[:2], dtype=torch.bool)
    weights = mask[..., None]
    if how == "last":
        return hidden.take_along_dim(weights.sum(1, keepdim=True) - 1, dim=1)[:, 0]
    if how == "max":
        return hidden.masked_fill(~weights, -torch.inf).amax(1)
    if how == "weighted_mean":  # By position, since later tokens of a decoder have seen more.
        weights = weights * weights.cumsum(1)
    total = weights.sum(1)
    return (hidden * weights).sum(1) / (total.sqrt() if how == "mean_sqrt_length" else total)
