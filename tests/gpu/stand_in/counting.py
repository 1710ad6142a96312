"""Counts what the library asks of a GPU: launches, bytes moved, and waits of the host.

torch's work is counted on a rank's own thread. The stand-in adds the kernels and NCCL calls that
any thread makes for that rank.
"""

import contextlib
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The host must wait for the GPU to return the value of these.
_READS = {"item", "tolist", "numpy", "cpu", "equal", "nonzero", "__bool__", "__float__", "__int__"}
_NO_KERNEL = ("empty", "new_empty", "_local_scalar", "lift_fresh", "_unsafe_view", "record_stream")
_ONLY_WRITE = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


class Counts(Counter):
    """The totals. `torch_work()` counts within a block, and `paused()` leaves a part of it out."""

    is_paused = False

    @contextlib.contextmanager
    def torch_work(self):
        with _Reads(self), _Launches(self):
            yield

    @contextlib.contextmanager
    def paused(self, is_paused):
        before, self.is_paused = self.is_paused, is_paused
        try:
            yield
        finally:
            self.is_paused = before


class _Reads(TorchFunctionMode):
    """Keeps track of which tensors would be on the host, and counts the copies that block."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name, counts = kwargs or {}, function.__name__, self._counts
        inputs = _tensors([args, kwargs])
        # The stand-in's GPU is torch.device("cpu"), and the library names the host by a string.
        names_host = any(isinstance(x, str) and x == "cpu" for x in (*args, *kwargs.values()))
        names_gpu = any(isinstance(x, torch.device) for x in (*args, *kwargs.values()))
        from_host = [hasattr(each, "is_on_host") for each in inputs]
        to_host = name in ("cpu", "from_numpy", "frombuffer") or names_host
        stays_on_host = bool(inputs) and all(from_host) and not names_gpu
        is_download = (name in _READS or names_host) and not all(from_host)
        is_upload = (name == "tensor" and names_gpu) or (name == "copy_" and from_host == [0, 1])
        if (is_download or is_upload) and not (kwargs.get("non_blocking") or counts.is_paused):
            counts["waits"] += 1
        with counts.paused(counts.is_paused or stays_on_host or (to_host and not inputs)):
            result = function(*args, **kwargs)
        if to_host and inputs and result is inputs[0] and not stays_on_host:
            result = result.clone()
        for each in _tensors(result) if to_host or stays_on_host else ():
            each.is_on_host = True
        return result


class _Launches(TorchDispatchMode):
    """Counts one launch for each of torch's operations, and the bytes that it reads and writes."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__.partition(".")[0]
        if not self._counts.is_paused:
            self._counts["calls"] += 1
            if not (function.is_view or name.startswith(_NO_KERNEL)):
                read = _tensors(args[name in _ONLY_WRITE or name.endswith("_like") :])
                written = _tensors(args[0] if name.endswith("_") else result)
                self._counts["launches"] += 1
                self._counts["bytes"] += sum(each.nbytes for each in read + written)
        return result
