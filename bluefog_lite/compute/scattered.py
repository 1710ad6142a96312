"""Treats many tensors, such as the parameters of a model, as one flat array without moving them.

One call of the C kernel covers all the tensors, so a model with hundreds of small tensors needs no
Python loop. Tensors that the kernel cannot read, because they are on a GPU or not contiguous, are
handled one by one with torch.
"""

import operator
from array import array
from itertools import accumulate

import torch

from bluefog_lite.compute.buffer import as_tensor, copy_values, is_plain, mark_changed, on_device
from bluefog_lite.compute.mixing import BYPASS_CACHE_FROM, KERNEL_TYPES, NATIVE, Mixer

if NATIVE:
    from bluefog_lite.compute import _kernel

_NBYTES = operator.attrgetter("nbytes")


class Scattered:
    """A list of tensors of one dtype, seen as if they were concatenated.

    Attributes:
        nbytes: The total size of the tensors, which is the size of a flat buffer for them.
        length: The total number of values.
        table: The address, flat offset and size in bytes of each tensor that a kernel can read.
    """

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
        return not any(has_nonfinite(tensor.detach()) for tensor, _, _ in self._torch_parts)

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
            tensor.detach().add_(on_device(change, tensor.device))

    @torch.no_grad()
    def flat_on(self, device: torch.device) -> torch.Tensor:
        """Return all values as one flat tensor on `device`. This is `gather` for GPU tensors."""
        return torch.cat([each.reshape(-1).to(device) for each in self.tensors])

    @torch.no_grad()
    def add_flat(self, flat: torch.Tensor, factor: float) -> None:
        """Add `factor * flat` to the tensors in place. This is `add` for GPU tensors."""
        parts = torch.split(flat, [nbytes // self.dtype.itemsize for nbytes in self._sizes])
        terms = [
            part.view(t.shape).to(t.device) for part, t in zip(parts, self.tensors, strict=True)
        ]
        torch._foreach_add_(self.tensors, terms, alpha=factor)

    def is_native_float32(self) -> bool:
        """Return whether `table` lists all the tensors, and they hold float32."""
        self._follow_moves()
        return self.dtype == torch.float32 and not self._torch_parts

    def like(self, tensors: list[torch.Tensor]) -> "Scattered":
        """Return other tensors as one flat array."""
        return Scattered(tensors, self._mixer)

    def mark_changed(self) -> None:
        """Tell autograd that a kernel has modified the tensors in `table`."""
        try:
            torch.autograd.graph.increment_version(self._kernel_tensors)
        except (TypeError, RuntimeError):  # Before torch 2.5, the function takes only one tensor.
            for tensor in self._kernel_tensors:
                mark_changed(tensor)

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
        self.table = array("Q")
        self._kernel_tensors: list[torch.Tensor] = []
        self._torch_parts: list[tuple[torch.Tensor, int, int]] = []
        for tensor, start, nbytes in zip(self.tensors, self._starts, self._sizes, strict=True):
            if NATIVE and is_plain(tensor):
                self.table.extend((tensor.data_ptr(), start, nbytes))
                self._kernel_tensors.append(tensor)
            else:
                self._torch_parts.append((tensor, start, start + nbytes))


def has_nonfinite(tensor: torch.Tensor) -> bool:
    """Return whether a CPU tensor holds NaN or infinity. Other tensors are not checked."""
    if not tensor.is_cpu or tensor.dtype is torch.complex32:  # torch cannot sum complex32.
        return False
    # A sum is much faster than isfinite(), but finite values can overflow it, so check again.
    return not (tensor.sum().isfinite() or tensor.isfinite().all())
