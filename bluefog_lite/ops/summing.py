"""What the operations that sum over many steps have in common: their types and their scale."""

from collections.abc import Sequence

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import KERNEL_TYPES, Mixer, headroom
from bluefog_lite.engine.fusion import Spec, type_name
from bluefog_lite.engine.sinks import Segment
from bluefog_lite.ops.operand import Operand

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def describe_sum(operand: Operand, average: bool) -> str:
    """Also checks that the types can be summed, or averaged."""
    if average:
        operand.require_averageable()
    for dtype, _ in operand.layout.segments:
        if dtype not in KERNEL_TYPES and dtype not in _INTEGERS:
            raise TypeError(f"cannot sum a tensor of {type_name(dtype)}; convert it first")
    return f"for the {'mean' if average else 'sum'} of"


def summed_type(dtype: torch.dtype) -> torch.dtype:
    """Partial sums travel in float32 or wider."""
    return _WIDER.get(dtype, dtype)


def widened(specs: Sequence[Spec]) -> tuple[Spec, ...]:
    return tuple((summed_type(dtype), shape) for dtype, shape in specs)


def scale_for_mean(work: Buffer, segments: Sequence[Segment], terms: int, mixer: Mixer) -> float:
    """Scales the values so that their sum cannot overflow. Returns the divisor for its mean."""
    rescale(work, segments, headroom(terms), 1.0, mixer)
    return headroom(terms) * terms


def rescale(
    work: Buffer, segments: Sequence[Segment], factor: float, divisor: float, mixer: Mixer
) -> None:
    start = 0
    for dtype, stop in segments if factor != divisor else ():
        part = work.view[start:stop]
        mixer.mix(part, [part], ((factor,), divisor), dtype)
        start = stop
