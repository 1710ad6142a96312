"""Views tensors as plain bytes, and copies tensors between the host and a device."""

import ctypes
from collections.abc import Callable

import numpy as np
import torch

EMPTY = memoryview(bytearray())
_PIECE_BYTES = 32 << 20

# view_at(address, nbytes) returns a writable view of raw memory, which the caller must keep alive.
view_at: Callable[[int, int], memoryview]
try:
    from bluefog_lite.compute import _kernel

    view_at = _kernel.view
except ImportError:
    _from_memory = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
    )(("PyMemoryView_FromMemory", ctypes.pythonapi))
    _PYBUF_WRITE = 0x200

    def view_at(address: int, nbytes: int, /) -> memoryview:
        view: memoryview = _from_memory(address, nbytes, _PYBUF_WRITE)
        return view


class Buffer:
    """A range of bytes, together with the object that keeps them alive."""

    __slots__ = ("__weakref__", "extent", "owner", "view")

    def __init__(
        self, view: memoryview, owner: object = None, extent: tuple[int, int, int] | None = None
    ) -> None:
        self.view = view  # The bytes.
        self.owner = owner  # The object that owns the memory, such as a tensor.
        # None, unless the bytes lie in this rank's shared file, where peers can read them. Then it
        # holds the offset of their block in the file, the size of that block, and the start of the
        # bytes within the block.
        self.extent = extent

    def part(self, start: int, stop: int) -> "Buffer":
        """Return a buffer for the bytes from `start` to `stop`, without copying them."""
        extent = self.extent
        if extent is not None:
            extent = (extent[0], extent[1], extent[2] + start)
        return Buffer(self.view[start:stop], self.owner, extent)

    def holder(self) -> object:
        """Return an object that exposes these bytes to `torch.frombuffer` and keeps them alive.

        This works only for a whole buffer from `Pool.take`, and not for a `part` of one.
        """
        return self.owner.numpy() if type(self.owner) is torch.Tensor else self.owner


NOTHING = Buffer(EMPTY)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor. The view is valid while the tensor lives."""
    nbytes = tensor.nbytes
    return view_at(tensor.data_ptr(), nbytes) if nbytes else EMPTY


def address_of(view: memoryview) -> int:
    """Return the address of a view, which must be writable and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def as_tensor(view: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """Return a flat tensor on these bytes, without a copy. It is valid while their owner lives."""
    if not len(view):
        return torch.empty(0, dtype=dtype, device="cpu")
    if view.readonly:  # torch warns about read-only memory, even if nothing writes to it.
        view = view_at(np.frombuffer(view, np.uint8).ctypes.data, len(view))
    return torch.frombuffer(view, dtype=dtype)


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's values are exactly the bytes at its address in host memory."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def mark_changed(tensor: torch.Tensor) -> torch.Tensor:
    """Tell autograd that the tensor's memory was modified outside torch, and return the tensor."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor


def copy_values(out: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy `source` to `out`, which has the same shape, and return `out`.

    A copy between the host and a CUDA device goes through pinned memory. It goes in pieces,
    because torch never frees memory that it has pinned. Whichever tensor is on the host may be read
    or overwritten as soon as this returns.
    """
    is_download, is_upload = source.is_cuda and out.is_cpu, source.is_cpu and out.is_cuda
    if is_download == is_upload or not out.numel():
        return out.copy_(source)
    if not out.is_contiguous():
        return out.copy_(copy_values(out.new_empty(out.shape), source))
    out_pieces = torch.split(out.reshape(-1), _PIECE_BYTES // out.itemsize)
    source_pieces = torch.split(source.reshape(-1), _PIECE_BYTES // out.itemsize)
    for target, piece in zip(out_pieces, source_pieces, strict=True):
        pinned = torch.empty(piece.shape, dtype=out.dtype, device="cpu", pin_memory=True)
        target.copy_(pinned.copy_(piece), non_blocking=is_upload)
    return out


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a copy of a CPU tensor on `device`, or the tensor itself if `device` is the CPU."""
    if device.type == "cpu":
        return tensor
    return copy_values(torch.empty_like(tensor, device=device), tensor)
