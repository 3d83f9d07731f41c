"""Dropout for stacked members."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from members.data.base import to_device
from members.seeds import derive_seed

_OFFSETS = 65_536
DrawMasks = Callable[[Sequence[int], float, Tensor], Tensor]
Rates = Sequence[float] | None
"""Each member's own rate, in place of the one that a layer asks for."""


class DropoutMasks:
    """For fused members on a CPU, the masks that each would have drawn running alone."""

    def __init__(self, seeds: Iterable[int], rates: Rates = None) -> None:
        self._seeds, self._rates = seeds, rates
        self._states: dict[int, Tensor] = {}

    def draw(self, shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
        """[m, *shape], already scaled by 1 / (1 - rate)."""
        self._seeds = list(self._seeds)  # Only now, as most steps draw nothing.
        generator = torch.default_generator
        ones = torch.ones(tuple(shape), dtype=like.dtype, device=like.device)
        masks = []
        for member, seed in enumerate(self._seeds):
            if member in self._states:
                generator.set_state(self._states[member])
            else:
                generator.manual_seed(seed)
            own_rate = rate if self._rates is None else self._rates[member]
            masks.append(torch.dropout(ones, own_rate, True))
            self._states[member] = generator.get_state()
        return torch.stack(masks)


class MaskWindows:
    """Masks that are windows into one long mask of each member, drawn once, and so only views."""

    def __init__(self, seeds: Sequence[int], rates: Rates = None) -> None:
        self._seeds, self._rates = seeds, rates
        self._long: dict[float, Tensor] = {}

    def at(self, step: int) -> DrawMasks:
        """As DropoutMasks.draw, for the layers of one step in turn."""
        layers = itertools.count()

        def draw(shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
            size = math.prod(shape)
            if rate not in self._long or self._long[rate].shape[1] < size + _OFFSETS:
                self._long[rate] = self._draw_long(size, rate, like.device)
            start = derive_seed("dropout", step, next(layers)) % _OFFSETS
            return self._long[rate][:, start : start + size].unflatten(1, shape).to(like.dtype)

        return draw

    def _draw_long(self, size: int, rate: float, device: torch.device) -> Tensor:
        # A longer draw from the same seed begins alike, so a restart gets the same masks.
        length = size + size // 4 + _OFFSETS
        rates = self._rates or [rate] * len(self._seeds)
        kept = [
            np.random.RandomState(seed % 2**32).rand(length) >= own
            for seed, own in zip(self._seeds, rates, strict=True)
        ]
        fractions = np.array([[1 - own or 1] for own in rates], np.float32)
        return to_device(np.stack(kept), device).float() / to_device(fractions, device)
