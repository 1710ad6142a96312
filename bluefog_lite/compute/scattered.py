"""Treats many tensors, such as the parameters of a model, as one flat array without moving them.

One call of the C kernel covers all the tensors, so a model with hundreds of small tensors needs no
Python loop. On a GPU, one launch does the same. Tensors that no kernel can read, as when they are
not contiguous, are handled one by one with torch.

All gossip changes the parameters through the `add` methods, which leave out any change that is NaN
or infinite. That is why such a value on one rank never reaches another.
"""

import operator
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bluefog_lite.compute.buffer import (
    as_tensor,
    bytes_of,
    copy_values,
    is_plain,
    mark_changed,
    on_device,
)
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.mixing import BYPASS_CACHE_FROM, KERNEL_TYPES, NATIVE, Mixer

if NATIVE:
    from bluefog_lite.compute import _kernel

_NBYTES = operator.attrgetter("nbytes")


class Part(NamedTuple):
    """A range of a `Scattered` in host memory, with an entry for each tensor that it touches.

    Attributes:
        tensors: All those of the `Scattered`.
        indices: The indices of those that the range touches.
        starts: The first element of each within the range. `items` are their numbers of elements.
    """

    tensors: list[torch.Tensor]
    indices: NDArray[np.int64]
    starts: NDArray[np.int64]
    items: NDArray[np.int64]
    addresses: NDArray[np.int64]


class Scattered:
    """A list of tensors of one dtype, seen as if they were concatenated.

    Attributes:
        gpu: The device of the first CUDA tensor, if there is any.
        table: The address, flat offset and size in bytes of each tensor that a kernel can read.
    """

    _on_gpu: tuple[kernels.Table, list[tuple[torch.Tensor, slice]]] | None

    def __init__(self, tensors: list[torch.Tensor], mixer: Mixer) -> None:
        self.tensors = tensors
        self.dtype = tensors[0].dtype
        self._mixer = mixer
        self._sizes = list(map(_NBYTES, tensors))
        *self._starts, self.nbytes = accumulate(self._sizes, initial=0)
        self.length = self.nbytes // self.dtype.itemsize
        self._build_table()

    def has_moved(self) -> bool:
        """Return whether any tensor has other memory, as after `p.data = …` or `model.to(…)`."""
        return self._layout != self._read_layout()

    def gather(self, out: memoryview) -> bool:
        """Copy all values to the flat buffer `out`, and return what `is_finite` would return."""
        for tensor, start, stop in self._torch_parts:
            copy_values(as_tensor(out[start:stop], self.dtype).view(tensor.shape), tensor.detach())
        return self._scan(out, bypass_cache=self.nbytes >= BYPASS_CACHE_FROM)

    def is_finite(self) -> bool:
        """Return whether no value is NaN or infinite.

        Tensors on a GPU are not checked, since the host would have to wait for the answer.
        """
        return self._scan(None, bypass_cache=False)

    def _scan(self, out: memoryview | None, bypass_cache: bool) -> bool:
        """Return whether all values are finite, and copy the tensors in the table to `out`."""
        kernel_type, threads = KERNEL_TYPES[self.dtype], self._mixer.threads()
        if self.table and not _kernel.gather(self.table, out, kernel_type, threads, bypass_cache):
            return False
        return not any(has_nonfinite(tensor) for tensor, _, _ in self._torch_parts)

    def add(self, inputs: list[memoryview], weights: tuple[float, ...]) -> None:
        """Add `sum(weight * input)` to the tensors in place, where each input is a flat buffer.

        The sum is computed first, in float32 or wider, and then added.
        """
        self._follow_moves()
        if self.table:
            kernel_type = KERNEL_TYPES[self.dtype]
            _kernel.scatter_add(self.table, inputs, weights, kernel_type, self._mixer.threads())
            self.mark_changed()
        wide = torch.promote_types(self.dtype, torch.float32)
        for tensor, start, stop in self._torch_parts:
            parts = (as_tensor(view[start:stop], self.dtype).to(wide) for view in inputs)
            terms = [part * weight for part, weight in zip(parts, weights, strict=True)]
            change = sum(terms[1:], terms[0]).view(tensor.shape)
            tensor.detach().add_(on_device(finite_part(change), tensor.device))

    def part(self, start: int, stop: int) -> Part:
        """Return what a range of bytes covers. Call this only if `is_native`."""
        rows, size = np.frombuffer(self.table, np.int64).reshape(-1, 3), self.dtype.itemsize
        first, last = np.searchsorted(rows[:, 1], (start + 1, stop)).tolist()
        addresses, offsets, sizes = rows[first - 1 : last].T
        skipped = np.maximum(start - offsets, 0)
        items = (np.minimum(stop - offsets, sizes) - skipped) // size
        indices = np.arange(first - 1, last)
        return Part(self.tensors, indices, skipped // size, items, addresses + skipped)

    def add_part(self, part: Part, inputs: list[memoryview], weights: tuple[float, ...]) -> None:
        """Do the work of `add` for a part, with inputs as long as that. Then `mark_changed`."""
        sizes = part.items * self.dtype.itemsize
        table = host_table(part.addresses, sizes.cumsum() - sizes, sizes)
        _kernel.scatter_add(table, inputs, weights, KERNEL_TYPES[self.dtype], self._mixer.threads())

    @torch.no_grad()
    def flat_on(self, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return all values as one new flat tensor. This is `gather` for a torch tensor."""
        dtype = dtype or self.dtype
        table, rest = self._split_for_gpu(device, dtype)
        if table is None:
            return torch.cat([each.reshape(-1).to(device) for each in self.tensors]).to(dtype)
        table.gather(flat := torch.empty(self.length, dtype=dtype, device=device))
        for tensor, span in rest:
            flat[span].view(tensor.shape).copy_(tensor)
        return flat

    def add_flat(self, flat: torch.Tensor, factor: float) -> None:
        """Add `factor * flat` to the tensors in place."""
        self.add_flats([flat], [factor])

    @torch.no_grad()
    def add_flats(self, flats: Sequence[torch.Tensor], weights: Sequence[float]) -> None:
        """Add `sum(weight * flat)` to the tensors in place. This is `add` for torch tensors."""
        table, rest = self._split_for_gpu(flats[0].device, flats[0].dtype)
        if table is not None:
            table.scatter([each.contiguous() for each in flats], weights, adds=True)
            mark_all_changed(table.tensors)
        wide, changes = torch.promote_types(self.dtype, torch.float32), []
        for tensor, span in rest:
            change = flats[0][span]
            if len(flats) > 1:
                terms = [x[span].to(wide) * w for x, w in zip(flats, weights, strict=True)]
                change = sum(terms[1:], terms[0])
            changes.append(finite_part(change).view(tensor.shape).to(tensor.device))
        if rest:
            factor = weights[0] if len(flats) == 1 else 1.0
            torch._foreach_add_([tensor for tensor, _ in rest], changes, alpha=factor)

    @torch.no_grad()
    def assign_flat(self, flat: torch.Tensor) -> None:
        """Overwrite the tensors with the values of a flat one."""
        if self.gpu is None and is_plain(flat) and flat.dtype == self.dtype and self.is_native():
            _kernel.scatter(self.table, bytes_of(flat), self._mixer.threads())
            return self.mark_changed()
        table, rest = self._split_for_gpu(flat.device, flat.dtype)
        if table is not None:
            table.scatter([flat], [1.0], adds=False)
            mark_all_changed(table.tensors)
        for tensor, span in rest:
            tensor.copy_(flat[span].view(tensor.shape))

    def gpu_table(self, device: torch.device) -> kernels.Table | None:
        """Return a table of all the tensors, or None unless a kernel on this GPU can read all."""
        table, rest = self._split_for_gpu(device, self.dtype)
        return None if rest else table

    def is_native(self) -> bool:
        """Return whether `table` lists all the tensors."""
        self._follow_moves()
        return not self._torch_parts

    def is_native_float32(self) -> bool:
        return self.is_native() and self.dtype == torch.float32

    def like(self, tensors: list[torch.Tensor]) -> "Scattered":
        """Return other tensors as one flat array."""
        return Scattered(tensors, self._mixer)

    def mark_changed(self) -> None:
        """Tell autograd that a kernel has modified the tensors in `table`."""
        mark_all_changed(self._kernel_tensors or (self._on_gpu[0].tensors if self._on_gpu else []))

    def _split_for_gpu(
        self, device: torch.device, flat_type: torch.dtype
    ) -> tuple[kernels.Table | None, list[tuple[torch.Tensor, slice]]]:
        """Return the table for a GPU kernel, if any, and the other tensors with their places."""
        self._follow_moves()
        has_kernel = self.gpu is not None and (self.dtype, flat_type) in kernels.TYPE_PAIRS
        if has_kernel and self._on_gpu is not None and self._on_gpu[0].device == device:
            return self._on_gpu
        has_kernel = has_kernel and device == self.gpu and kernels.are_available(device)
        placed, rest, size = [], [], self.dtype.itemsize
        for tensor, start, nbytes in zip(self.tensors, self._starts, self._sizes, strict=True):
            is_readable = tensor.is_cuda and tensor.is_contiguous() and not tensor.is_neg()
            if has_kernel and is_readable and tensor.device == device:
                placed.append((tensor, start // size))
            else:
                rest.append((tensor, slice(start // size, (start + nbytes) // size)))
        if not placed:
            return None, rest
        self._on_gpu = kernels.Table(device, placed), rest
        return self._on_gpu

    def _follow_moves(self) -> None:
        if self.has_moved():
            sizes = list(map(_NBYTES, self.tensors))
            if sizes != self._sizes or self.tensors[0].dtype != self.dtype:
                raise RuntimeError(
                    "a parameter has changed its size or type in the middle of a step"
                )
            self._build_table()

    def _read_layout(self) -> tuple[list[int], list[int], list[bool]]:
        """Return the address, the size and the contiguity of every tensor."""
        addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        contiguous = list(map(torch.Tensor.is_contiguous, self.tensors))
        return addresses, list(map(_NBYTES, self.tensors)), contiguous

    def _build_table(self) -> None:
        """List the tensors that the kernel can handle in its table, and leave the rest to torch."""
        self._layout = self._read_layout()
        self.gpu = next((each.device for each in self.tensors if each.is_cuda), None)
        self._on_gpu = None
        self.table = array("Q")
        self._kernel_tensors: list[torch.Tensor] = []
        self._torch_parts: list[tuple[torch.Tensor, int, int]] = []
        for tensor, start, nbytes in zip(self.tensors, self._starts, self._sizes, strict=True):
            if NATIVE and is_plain(tensor):
                self.table.extend((tensor.data_ptr(), start, nbytes))
                self._kernel_tensors.append(tensor)
            else:
                self._torch_parts.append((tensor, start, start + nbytes))


def host_table(*columns: NDArray[np.int64]) -> "array[int]":
    """Return a table for the kernel, from the addresses, the flat offsets and the sizes."""
    return array("Q", np.stack(columns, 1).tobytes())


def mark_all_changed(tensors: list[torch.Tensor]) -> None:
    try:
        torch.autograd.graph.increment_version(tensors)
    except (TypeError, RuntimeError):  # Before torch 2.5, the function takes only one tensor.
        for tensor in tensors:
            mark_changed(tensor)


def finite_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy with 0 in place of NaN and infinity."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def has_nonfinite(tensor: torch.Tensor) -> bool:
    """Return whether a CPU tensor holds NaN or infinity. Other tensors are not checked."""
    if not tensor.is_cpu or tensor.dtype is torch.complex32:  # torch cannot sum complex32.
        return False
    tensor = tensor.detach()
    # A sum is much faster than isfinite(), but finite values can overflow it, so check again.
    return not (tensor.sum().isfinite() or tensor.isfinite().all())
