"""Dropout for stacked members."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from members.randomness import generator_of

DrawMasks = Callable[[Sequence[int], float, Tensor], Tensor]


class DropoutMasks:
    """For fused members, the masks that each would have drawn running alone."""

    def __init__(self, seeds: Iterable[int]) -> None:
        self._seeds = seeds
        self._states: dict[int, Tensor] = {}

    def draw(self, shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
        """[m, *shape], already scaled by 1 / (1 - rate)."""
        self._seeds = list(self._seeds)  # Only now, as most steps draw nothing.
        generator = generator_of(like.device)
        ones = torch.ones(tuple(shape), dtype=like.dtype, device=like.device)
        masks = []
        for member, seed in enumerate(self._seeds):
            if member in self._states:
                generator.set_state(self._states[member])
            else:
                generator.manual_seed(seed)
            masks.append(torch.dropout(ones, rate, True))
            self._states[member] = generator.get_state()
        return torch.stack(masks)
