"""Runs an elementwise kernel of drift.cu on many tensors in one launch."""

import struct
from collections import defaultdict

import numpy as np
import torch

from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.compute.gpu import kernels

_ROW = struct.Struct("5Q3d")  # The layout of `struct Row`.

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


class Batch:
    """Collects the rows for a kernel within a `with` block, and launches it at the end."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._rows: dict[torch.device, list[tuple[Tensors, tuple[float, ...]]]] = defaultdict(list)

    @staticmethod
    def can_take(*tensors: torch.Tensor | None) -> bool:
        """Return whether all are contiguous float32 tensors on a GPU that has the kernels."""
        first = tensors[0]
        if first is None or not first.is_cuda:
            return False
        return kernels.are_available(device := first.device) and all(
            x is None or (x.dtype is torch.float32 and x.is_contiguous() and x.device == device)
            for x in tensors
        )

    def add(self, tensors: Tensors, numbers: tuple[float, float, float]) -> None:
        """Add a row, whose first tensor the kernel will change."""
        if tensors[0].numel():
            self._rows[tensors[0].device].append((tensors, numbers))

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        for device, rows in self._rows.items():
            table, blocks = bytearray(), 0
            for (first, second, third), numbers in rows:
                addresses = (
                    first.data_ptr(),
                    second.data_ptr(),
                    0 if third is None else third.data_ptr(),
                )
                table += _ROW.pack(*addresses, first.numel(), blocks, *numbers)
                blocks += -(-first.numel() // kernels.BLOCK_ITEMS)
                mark_changed(first)
            on_device = kernels.upload(bytes(table), device)
            job = np.array([(on_device.data_ptr(), len(rows))], "u8,u8")
            kernels.launch("drift.cu", self._kernel, device, blocks, job)
