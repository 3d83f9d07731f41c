"""Gives each member its own random stream out of the process-wide generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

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
