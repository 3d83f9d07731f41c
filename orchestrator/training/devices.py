"""Choosing and setting up a worker's device, timing it, and what its errors mean."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch

from orchestrator.config.schema import ClusterSettings, TrainSettings
from orchestrator.errors import ConfigError, DeviceFaultError, RunError

_OUT_OF_MEMORY = re.compile(r"CUDA( error:)? out of memory|_STATUS_ALLOC_FAILED")
_FAULT = re.compile(r"CUDA( driver)? error|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)")
# These come back on any device: an index out of range, or a kernel that was built wrongly.
_BUG = re.compile(r"device-side assert|invalid (configuration )?argument|no kernel image")


def local_device(cluster: ClusterSettings) -> torch.device:
    if cluster.device == "cuda" or cluster.gpus_per_worker:
        if cause := why_no_gpu():
            raise ConfigError(f"The config asks for a GPU, but torch finds no GPU here: {cause}")
    elif cluster.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def why_no_gpu(device: str | torch.device = "cuda") -> str | None:
    """Runs a kernel, since torch also lists GPUs that it was not built for."""
    try:
        torch.ones(1, device=device).add(1).cpu()
    except (AssertionError, RuntimeError) as error:
        return f"{_first_line(error)} (torch {torch.__version__})."
    return None


@contextmanager
def torch_settings(threads: int, settings: TrainSettings | None = None) -> Iterator[None]:
    """Sets what training needs, and puts the caller's settings back."""
    cudnn, autotunes = torch.backends.cudnn, settings is not None and settings.cudnn_benchmark
    wanted: list[tuple[Any, str, bool]] = [
        (cudnn, "deterministic", not autotunes),
        (cudnn, "benchmark", autotunes),
    ]
    with ExitStack() as stack, torch.inference_mode(False):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(1, threads))
        for backend, name, value in wanted:
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        if settings is not None and settings.precision == "tf32":
            _allow_tf32(stack)
        yield


def _allow_tf32(stack: ExitStack) -> None:
    """From 2.9 torch has two switches, and refuses to read the older where they disagree."""
    matmul = torch.backends.cuda.matmul
    newer = getattr(matmul, "fp32_precision", None)
    if newer == "tf32" or (newer is None and matmul.allow_tf32):
        return
    if newer is not None:
        stack.callback(setattr, matmul, "fp32_precision", newer)
    stack.callback(setattr, matmul, "allow_tf32", False)
    matmul.allow_tf32 = True  # Sets both.


@contextmanager
def explaining_device_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise RunError(
                "The GPU ran out of memory. Resume with more cluster.workers or "
                "cluster.workers_per_member, or start again with a lower train.batch_size or "
                "train.precision=bfloat16."
            ) from None
        if _FAULT.search(str(error)) and not _BUG.search(str(error)):
            raise DeviceFaultError(f"The GPU failed: {_first_line(error)}.") from None
        raise


class Timer:
    """On a GPU, marks are events in its queue: the host runs ahead, and its clock would mislead."""

    def __init__(self, device: torch.device) -> None:
        self._now: Callable[[], Any] = _cuda_event if device.type == "cuda" else perf_counter
        self._marks: list[Any] = [self._now()]

    def mark(self) -> None:
        self._marks.append(self._now())

    def intervals(self) -> np.ndarray:
        """The seconds between one mark and the next."""
        if self._now is perf_counter:
            return np.diff(self._marks)
        self._marks[-1].synchronize()
        return np.array([a.elapsed_time(b) for a, b in itertools.pairwise(self._marks)]) / 1e3


def _cuda_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
