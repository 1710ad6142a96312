"""Looks for NaN and infinity in many tensors at once, without waiting for a GPU."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

import torch

from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.mixing import KERNEL_TYPES, NATIVE, Mixer
from bluefog_lite.compute.scattered import has_nonfinite

if NATIVE:
    from bluefog_lite.compute import _kernel


class Scan:
    """Checks some floating-point tensors, of any dtypes and on any devices."""

    def __init__(self, tensors: Sequence[torch.Tensor], mixer: Mixer) -> None:
        self.has_found = False  # Whether a tensor on the host holds NaN or infinity.
        # If any tensor is on another device, a number there that is 0 if all those are finite.
        self.flag: torch.Tensor | None = None
        self._tables: list[kernels.Table] = []
        self._others: list[torch.Tensor] = []
        host_tables: dict[torch.dtype, array[int]] = defaultdict(lambda: array("Q"))
        on_gpus = defaultdict(list)
        for tensor in tensors:  # This runs in every step, so it does little for each tensor.
            if tensor.layout is not torch.strided or not tensor.is_contiguous():
                self._others.append(tensor)
            elif tensor.is_cuda:
                on_gpus[tensor.device, tensor.dtype].append(tensor)
            elif tensor.is_cpu and NATIVE and (dtype := tensor.dtype) in KERNEL_TYPES:
                host_tables[dtype].extend((tensor.data_ptr(), 0, tensor.nbytes))
            else:
                self._others.append(tensor)
        for dtype, rows in host_tables.items():
            if not _kernel.gather(rows, None, KERNEL_TYPES[dtype], mixer.threads(), False):
                self.has_found = True
        for (device, dtype), alike in on_gpus.items():
            self._scan_on_gpu(alike, device, dtype)
        for values in map(stored_values, self._others):
            if values.is_cpu and not values.is_cuda:
                self.has_found |= has_nonfinite(values)
            else:
                self._add_flag(values.isfinite().all().logical_not().float())

    def clear_if_found(self) -> None:
        """Set all the tensors to 0 if the devices find NaN or infinity in any of them."""
        if (flag := self.flag) is not None:
            for table in self._tables:
                table.clear_if(flag.to(table.device))
            for values in map(stored_values, self._others):
                values.masked_fill_(flag.to(values.device).bool(), 0)

    def _scan_on_gpu(
        self, tensors: list[torch.Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        if (dtype, dtype) in kernels.TYPE_PAIRS and kernels.are_available(device):
            self._tables.append(table := kernels.Table(device, [(x, 0) for x in tensors]))
            table.scan(flag := torch.zeros((), dtype=torch.float32, device=device))
            self._add_flag(flag)
        else:
            self._others += tensors

    def _add_flag(self, flag: torch.Tensor) -> None:
        self.flag = flag if self.flag is None else self.flag + flag.to(self.flag.device)


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor itself, or the values that a sparse one stores."""
    if tensor.layout is torch.strided:
        return tensor.detach()
    return (tensor._values() if tensor.is_sparse else tensor.values()).detach()
