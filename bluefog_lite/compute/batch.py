"""Runs an elementwise kernel of the drift correction on many tensors in one call.

The table of a call is built by columns, since a loop over thousands of tensors would take longer
than the kernel does.
"""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from bluefog_lite.compute.buffer import bytes_of
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.mixing import KERNEL_TYPES, NATIVE
from bluefog_lite.compute.scattered import host_table

if NATIVE:
    from bluefog_lite.compute import _kernel

_ROW = np.dtype(  # The layout of `struct Row`, in drift.cu and drift.h.
    [("tensors", "i8", 3), ("items", "i8"), ("first_block", "i8"), ("numbers", "f8", 3)]
)
_KERNELS = ["correct_gradient", "correct_parameter", "learn"]  # In the order of drift.h.
_DTYPE, _DEVICE = attrgetter("dtype"), attrgetter("device")

Addresses = NDArray[np.int64]


def addresses_of(tensors: Sequence[torch.Tensor]) -> Addresses:
    return np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))


def readable_addresses(tensors: Sequence[torch.Tensor], like: torch.Tensor) -> Addresses:
    """Return 0 in place of the address of each tensor that no kernel beside `like` can take."""
    device, count = like.device, len(tensors)
    if not (kernels.are_available(device) if like.is_cuda else NATIVE and like.is_cpu):
        return np.zeros(count, np.int64)
    addresses = addresses_of(tensors)
    addresses *= np.fromiter(map(torch.Tensor.is_contiguous, tensors), bool)
    if set(map(_DTYPE, tensors)) != {torch.float32} or set(map(_DEVICE, tensors)) != {device}:
        addresses *= np.array(
            [(x.dtype, x.device) == (torch.float32, device) for x in tensors], bool
        )
    return addresses


def copy(
    sources: Addresses, places: Addresses, items: NDArray[np.int64], flat: torch.Tensor
) -> None:
    """Copy float32 values from addresses on the host to places in a flat tensor."""
    if len(items):
        table = host_table(sources, places - flat.data_ptr(), 4 * items)
        _kernel.gather(table, bytes_of(flat), KERNEL_TYPES[torch.float32], 1, False)


def run(
    kernel: str,
    like: torch.Tensor,
    is_wanted: NDArray[np.bool_],
    items: NDArray[np.int64],
    addresses: tuple[ArrayLike, ArrayLike, ArrayLike],
    numbers: tuple[ArrayLike, ArrayLike, ArrayLike],
) -> list[int]:
    """Run a kernel for the wanted rows, on the device of `like`. It changes their first tensors.

    A third address of 0 stands for zeros, and one of -1 for a tensor that the kernel cannot take.

    Returns:
        The wanted rows that are left to the caller, because they lack an address.
    """
    table = np.zeros(len(items), _ROW)
    table["items"] = items
    for column in range(3):
        table["tensors"][:, column], table["numbers"][:, column] = (
            addresses[column],
            numbers[column],
        )
    is_taken = table["tensors"][:, :2].all(1) & (table["tensors"][:, 2] >= 0)
    table = table[is_wanted & is_taken & (items > 0)]
    blocks = -(-table["items"] // kernels.BLOCK_ITEMS)
    table["first_block"] = blocks.cumsum() - blocks
    if len(table) and like.is_cuda:
        on_device = kernels.upload(table.tobytes(), like.device)
        job = np.array([(on_device.data_ptr(), len(table))], "u8,u8")
        kernels.launch("drift.cu", kernel, like.device, int(blocks.sum()), job)
    elif len(table):
        _kernel.drift(_KERNELS.index(kernel), table.tobytes())
    left: list[int] = np.flatnonzero(is_wanted & ~is_taken & (items > 0)).tolist()
    return left
