"""Runs the `cuda` branches on a CPU, with real values.

Memory is marked as the device's. Mixing it with the host's raises, as on a GPU, and operations and
waits for the device are counted. This says nothing of kernels, cuDNN, NCCL, memory or speed.
"""

import time
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.utils import clip_grad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
FREE_BYTES = 1 << 30
_ATTRIBUTES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}
_MOVES = {Tensor.cpu: "cpu", Tensor.cuda: "cuda"}


class Counts:
    operations, waits, called_on_device = 0, 0, False


def _memory(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place(tensor):
    return getattr(_memory(tensor), "place", "host")


def _placed(tensor, place):
    _memory(tensor).place = place
    return tensor


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class _Calls(TorchFunctionMode):
    """What Python sees: devices, and copies between them."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, counts = kwargs or {}, self._counts
        on_device = any(_place(tensor) == "device" for tensor in _tensors(args, kwargs))
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if on_device and attribute in _ATTRIBUTES:
            return _ATTRIBUTES[attribute]
        if on_device and function in (Tensor.numpy, Tensor.__array__):
            raise TypeError("A tensor on the device cannot be an array.")
        if function is Tensor.pin_memory:
            return _placed(args[0].clone(), "pinned")
        if function in _MOVES:
            return self._move(args[0], _MOVES[function])
        if function is Tensor.to:
            return self._move(*args, **kwargs)
        if function is not torch._C._nn._parse_to and _is_cuda(kwargs.get("device")):
            counts.waits += function in (torch.tensor, torch.as_tensor) and not on_device
            return _placed(function(*args, **kwargs | {"device": "cpu"}), "device")
        counts.waits += on_device and function is Tensor.tolist
        outer, counts.called_on_device = counts.called_on_device, on_device
        try:
            return function(*args, **kwargs)
        finally:
            counts.called_on_device = outer

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = DEVICE if _place(args[0]) == "device" else device
        crosses = device is not None and _is_cuda(device) != (_place(tensor) == "device")
        layout = layout or torch.preserve_format
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        if not crosses:
            return moved
        self._counts.waits += not (non_blocking and _place(tensor) == "pinned")
        return _placed(moved, "device" if _is_cuda(device) else "host")


class _Operations(TorchDispatchMode):
    """What the device runs, in the backward pass too."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        counts, name = self._counts, operation.overloadpacket.__name__
        given = _tensors(args, kwargs)
        on_device = any(_place(tensor) == "device" for tensor in given)
        # A single number may stay on the host.
        mixed = on_device and any(t.ndim and _place(t) != "device" for t in given)
        if mixed and name not in ("copy_", "index"):
            raise RuntimeError(f"{operation} got tensors on the host and on the device.")
        counts.waits += mixed or (on_device and name in _READS)
        counts.operations += on_device and not operation.is_view and "empty" not in name
        result = operation(*args, **(kwargs or {}))
        if name != "copy_" and (on_device or (counts.called_on_device and not given)):
            for tensor in _tensors(result):
                _placed(tensor, "device")
        return result


class _Event:
    def __init__(self, enable_timing):
        self.synchronize = lambda: None

    def record(self):
        self._time = time.perf_counter()

    def elapsed_time(self, later):
        return 1e3 * (later._time - self._time)


def _all_on_device(lists):
    """In place of torch's own grouping, which asks below Python where tensors are."""
    return {(lists[0][0].device, None): (lists, None)}


@contextmanager
def pretend_gpu():
    counts, autocast = Counts(), torch.autocast
    cuda = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda _: (FREE_BYTES, FREE_BYTES),
        "default_generators": (torch.default_generator,),
        "get_rng_state": lambda _: None,
        "set_rng_state": lambda *_: None,
        "is_current_stream_capturing": lambda: False,
        "Event": _Event,
    }
    with (
        patch.multiple(torch.cuda, **cuda),
        patch.object(torch, "autocast", lambda _, *args, **kw: autocast("cpu", *args, **kw)),
        patch.object(clip_grad, "_group_tensors_by_device_and_dtype", _all_on_device),
        _Calls(counts),
        _Operations(counts),
    ):
        yield counts


def pretend_for_good():
    """For a Ray worker, whose calls all come on the thread that this is called on."""
    torch.pretended = pretend_gpu()  # Held, as it would end when collected.
    torch.pretended.__enter__()
