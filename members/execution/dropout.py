"""Dropout for stacked members."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from members.randomness import generator_of
from members.seeds import derive_seed

_OFFSETS = 65_536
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


class MaskWindows:
    """Masks that are windows into one long mask of each member, drawn once, and so only views."""

    def __init__(self, seeds: Sequence[int], rate: float, layers: int, width: int) -> None:
        self._seeds, self._rate, self._layers, self._width = seeds, rate, layers, width
        self._long = torch.empty(len(seeds), 0)

    def at(self, step: int, inputs: Tensor) -> list[Tensor]:
        """[m, width, n] for each layer, already scaled by 1 / (1 - rate)."""
        if not self._rate:
            return []
        size = self._width * len(inputs)
        if self._long.shape[1] < size + _OFFSETS:
            # A longer draw from the same seed begins alike, so a restart gets the same masks.
            draws = [np.random.RandomState(s % 2**32).rand(size + _OFFSETS) for s in self._seeds]
            kept = torch.from_numpy(np.stack([draw >= self._rate for draw in draws]))
            self._long = kept.to(inputs.device, torch.float32) / (1 - self._rate)
        starts = (derive_seed("dropout", step, layer) % _OFFSETS for layer in range(self._layers))
        return [self._long[:, at : at + size].unflatten(1, (self._width, -1)) for at in starts]
