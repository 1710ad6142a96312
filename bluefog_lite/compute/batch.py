"""Runs an elementwise kernel of the drift correction on many tensors in one call."""

import struct
from collections import defaultdict

import numpy as np
import torch

from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.mixing import NATIVE
from bluefog_lite.compute.scattered import mark_all_changed

if NATIVE:
    from bluefog_lite.compute import _kernel

_ROW = struct.Struct("5Q3d")  # The layout of `struct Row`, in drift.cu and drift.h.
_KERNELS = ["correct_gradient", "correct_parameter", "learn"]  # In the order of drift.h.
_FLOAT32 = torch.float32

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


class Batch:
    """Collects the rows for a kernel within a `with` block, and runs it at the end."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._rows: dict[torch.device, list[tuple[Tensors, tuple[float, ...]]]] = defaultdict(list)

    @staticmethod
    def can_take(first: torch.Tensor, *others: torch.Tensor | None) -> bool:
        """Return whether all are contiguous float32 tensors on a device that has the kernels."""
        device = first.device
        for x in (first, *others):
            if x is not None and (x.dtype is not _FLOAT32 or not x.is_contiguous()):
                return False
            if x is not None and x.device != device:
                return False
        return kernels.are_available(device) if first.is_cuda else NATIVE and first.is_cpu

    def add(self, tensors: Tensors, numbers: tuple[float, float, float]) -> None:
        """Add a row, whose first tensor the kernel will change."""
        self._rows[tensors[0].device].append((tensors, numbers))

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        for device, rows in self._rows.items():
            table, blocks, changed = bytearray(), 0, []
            for (first, second, third), numbers in rows:
                if items := first.numel():
                    addresses = first.data_ptr(), second.data_ptr()
                    last = 0 if third is None else third.data_ptr()
                    table += _ROW.pack(*addresses, last, items, blocks, *numbers)
                    blocks += -(-items // kernels.BLOCK_ITEMS)
                    changed.append(first)
            mark_all_changed(changed)
            if changed and changed[0].is_cuda:
                on_device = kernels.upload(bytes(table), device)
                job = np.array([(on_device.data_ptr(), len(changed))], "u8,u8")
                kernels.launch("drift.cu", self._kernel, device, blocks, job)
            elif changed:
                _kernel.drift(_KERNELS.index(self._kernel), table)
