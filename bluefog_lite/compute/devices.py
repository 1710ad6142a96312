"""Copies between the host and any device. A CUDA tensor goes through pinned memory."""

import torch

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
