"""Gives each member its own random stream out of the process-wide generators."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index or 0]
    return torch.default_generator


def seed_globals(seed: int, device: torch.device) -> None:
    # Not torch.manual_seed, which visits every backend and costs more than a small step.
    torch.default_generator.manual_seed(seed)
    generator_of(device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def preserved_globals(device: torch.device) -> Iterator[None]:
    """Leaves the caller's random state as it was."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class DropoutMasks:
    """For fused members, the masks that each would have drawn running alone."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._states: dict[int, Tensor] = {}

    def draw(self, shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
        """[m, *shape], already scaled by 1 / (1 - rate)."""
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
