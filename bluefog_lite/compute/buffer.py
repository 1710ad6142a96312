"""Plain bytes, wherever they lie: in a tensor, in the pool or in a peer's memory."""

import ctypes
from collections.abc import Callable

import numpy as np
import torch

EMPTY = memoryview(bytearray())

# Writable bytes at an address. The caller keeps their owner alive.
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
    """A view of bytes, with the object that keeps them alive.

    `extent` is set for bytes in the rank's shared file: the offset and the size of their block,
    and their start within it.
    """

    __slots__ = ("__weakref__", "extent", "owner", "view")

    def __init__(
        self, view: memoryview, owner: object = None, extent: tuple[int, int, int] | None = None
    ) -> None:
        self.view = view
        self.owner = owner
        self.extent = extent

    def part(self, start: int, stop: int) -> "Buffer":
        extent = self.extent
        if extent is not None:
            extent = (extent[0], extent[1], extent[2] + start)
        return Buffer(self.view[start:stop], self.owner, extent)

    def holder(self) -> object:
        """For a whole buffer from the pool: its bytes, as an object that keeps them alive."""
        return self.owner.numpy() if type(self.owner) is torch.Tensor else self.owner


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, valid while the tensor lives."""
    nbytes = tensor.nbytes
    return view_at(tensor.data_ptr(), nbytes) if nbytes else EMPTY


def address_of(view: memoryview) -> int:
    """Of writable bytes that are not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def as_tensor(view: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor on these bytes, valid while their owner lives."""
    if not len(view):
        return torch.empty(0, dtype=dtype, device="cpu")
    if view.readonly:  # torch warns of read-only memory, even if it is only read
        view = view_at(np.frombuffer(view, np.uint8).ctypes.data, len(view))
    return torch.frombuffer(view, dtype=dtype)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are exactly the bytes at its address."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def mark_changed(tensor: torch.Tensor) -> torch.Tensor:
    """Tells autograd of a write that went past torch."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor


_PIECE_BYTES = 32 << 20  # torch keeps what it has pinned, so a large tensor goes in pieces


def copy_values(out: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`out.copy_(source)`, for one shape. A host tensor may be overwritten or read at once."""
    is_download, is_upload = source.is_cuda and out.is_cpu, source.is_cpu and out.is_cuda
    if is_download == is_upload or not out.numel():
        return out.copy_(source)
    if not out.is_contiguous():
        return out.copy_(copy_values(out.new_empty(out.shape), source))
    items = _PIECE_BYTES // out.itemsize
    pieces = (torch.split(each.reshape(-1), items) for each in (out, source))
    for to, piece in zip(*pieces, strict=True):
        pinned = torch.empty(piece.shape, dtype=out.dtype, device="cpu", pin_memory=True)
        to.copy_(pinned.copy_(piece), non_blocking=is_upload)
    return out


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host tensor, or its copy there."""
    if device.type == "cpu":
        return tensor
    return copy_values(torch.empty_like(tensor, device=device), tensor)
