"""The two halves of a round of CHOCO with the compressor `Sign`, each in one pass on a GPU.

`state` has the two rows E and (W − I)E. A message is the packed signs and the blocks' scales.
"""

from array import array
from collections.abc import Sequence

import torch

from bluefog_lite.compute.fixed_point import BLOCK
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.quantizer import is_cuda_float32, launch_on_blocks
from bluefog_lite.compute.scattered import Scattered


def has_kernels(x: Scattered, state: torch.Tensor) -> bool:
    return (
        state.is_cuda
        and state.is_contiguous()
        and state.dtype == x.dtype
        and is_cuda_float32(x, state)
    )


def encode(x: Scattered, state: torch.Tensor) -> list[torch.Tensor]:
    """Return the message for X − E."""
    signs = state.new_empty(-(-x.length // 8), dtype=torch.uint8)
    scales = state.new_empty(-(-x.length // BLOCK))
    launch_on_blocks("encode_sign", x, BLOCK, reference=state, own=signs, scales=scales)
    return [signs, scales]


def apply(
    x: Scattered,
    state: torch.Tensor,
    own: Sequence[torch.Tensor],
    received: Sequence[torch.Tensor],
    weights: Sequence[float],
    gamma: float,
) -> None:
    """Update the state and X. `received` has the neighbors' messages, joined field by field."""
    on_device = kernels.upload(array("f", [*weights, 0]).tobytes(), state.device)
    launch_on_blocks(
        "apply_sign",
        x,
        BLOCK,
        weight=gamma,
        count=len(weights),
        reference=state,
        own=own[0],
        scales=own[1],
        other=received[0],
        other_scales=received[1],
        weights=on_device,
    )
    x.mark_changed()
