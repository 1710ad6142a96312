"""Many tensors of one type, treated as one flat array without being moved.

One native call covers them all, so a model of hundreds of small tensors costs no Python loop.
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
    def __init__(self, tensors: list[torch.Tensor], mixer: Mixer) -> None:
        self.tensors = tensors
        self.dtype = tensors[0].dtype
        self._mixer = mixer
        self._sizes = list(map(_NBYTES, tensors))
        *self._starts, self.nbytes = accumulate(self._sizes, initial=0)
        self._locate()

    def has_moved(self) -> bool:
        """Whether a tensor has been given other memory, as by `p.data = …` or `model.to(…)`."""
        return self._places != self._find_places()

    def gather(self, out: memoryview) -> bool:
        """Copy the values to `out`. Return `is_finite()`, which the kernel checks on the way."""
        for tensor, start, stop in self._others:
            copy_values(as_tensor(out[start:stop], self.dtype).view(tensor.shape), tensor.detach())
        return self._scan(out, bypass_cache=self.nbytes >= BYPASS_CACHE_FROM)

    def is_finite(self) -> bool:
        """Tensors on a GPU are not checked, since the host would have to wait for the answer."""
        return self._scan(None, bypass_cache=False)

    def _scan(self, out: memoryview | None, bypass_cache: bool) -> bool:
        kind, threads = KERNEL_TYPES[self.dtype], self._mixer.threads()
        is_finite = not self._table or _kernel.gather(self._table, out, kind, threads, bypass_cache)
        return is_finite and not any(has_nonfinite(each.detach()) for each, _, _ in self._others)

    def add(self, inputs: list[memoryview], weights: tuple[float, ...]) -> None:
        """tensors += Σ weight · input. The sum is formed first, in float32 or wider."""
        if self.has_moved():
            if (
                list(map(_NBYTES, self.tensors)) != self._sizes
                or self.tensors[0].dtype != self.dtype
            ):
                raise RuntimeError(
                    "a parameter has changed its size or type in the middle of a step"
                )
            self._locate()
        if self._table:
            kernel_type = KERNEL_TYPES[self.dtype]
            _kernel.scatter_add(self._table, inputs, weights, kernel_type, self._mixer.threads())
            _mark_all_changed(self._native)
        wide = torch.promote_types(self.dtype, torch.float32)
        for tensor, start, stop in self._others:
            parts = (as_tensor(view[start:stop], self.dtype).to(wide) for view in inputs)
            terms = [part * weight for part, weight in zip(parts, weights, strict=True)]
            change = sum(terms[1:], terms[0]).view(tensor.shape)
            tensor.detach().add_(on_device(change, tensor.device))

    @torch.no_grad()
    def flat_on(self, device: torch.device) -> torch.Tensor:
        """`gather` by torch, for tensors that are not on the host."""
        return torch.cat([each.reshape(-1).to(device) for each in self.tensors])

    @torch.no_grad()
    def add_flat(self, flat: torch.Tensor, factor: float) -> None:
        parts = torch.split(flat, [nbytes // self.dtype.itemsize for nbytes in self._sizes])
        terms = [
            part.view(t.shape).to(t.device) for part, t in zip(parts, self.tensors, strict=True)
        ]
        torch._foreach_add_(self.tensors, terms, alpha=factor)

    def _find_places(self) -> tuple[list[int], list[int], list[bool]]:
        tensors = self.tensors
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        return (
            addresses,
            list(map(_NBYTES, tensors)),
            list(map(torch.Tensor.is_contiguous, tensors)),
        )

    def _locate(self) -> None:
        self._places = self._find_places()
        self._table = array("Q")  # address, start in the flat array, bytes
        self._native: list[torch.Tensor] = []
        self._others: list[tuple[torch.Tensor, int, int]] = []
        for tensor, start, nbytes in zip(self.tensors, self._starts, self._sizes, strict=True):
            if NATIVE and is_plain(tensor):
                self._table.extend((tensor.data_ptr(), start, nbytes))
                self._native.append(tensor)
            else:
                self._others.append((tensor, start, start + nbytes))


def has_nonfinite(tensor: torch.Tensor) -> bool:
    """Return whether a tensor on the host holds NaN or infinity."""
    if not tensor.is_cpu or tensor.dtype is torch.complex32:  # torch cannot sum that type
        return False
    # A sum is far quicker than isfinite(), but it can also overflow.
    return not (tensor.sum().isfinite() or tensor.isfinite().all())


def _mark_all_changed(tensors: list[torch.Tensor]) -> None:
    try:
        torch.autograd.graph.increment_version(tensors)
    except (TypeError, RuntimeError):  # before torch 2.5 it takes one at a time
        for tensor in tensors:
            mark_changed(tensor)
