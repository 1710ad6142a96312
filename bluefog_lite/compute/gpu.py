"""One GPU: a stream of our own, its order with the caller's, and the mixing kernel.

Nothing here waits on the host. Streams wait for each other's events, and torch's allocator is told
of each tensor that crosses between them, so it reuses none too early.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bluefog_lite.compute.mixing import Factors

KERNEL_SOURCE = Path(__file__).with_name("mix.cu")
KERNEL_NAMES = {
    torch.float32: "mix_float32",
    torch.float64: "mix_float64",
    torch.float16: "mix_float16",
    torch.bfloat16: "mix_bfloat16",
}
VECTOR_BYTES = 16
MOST_INPUTS = 128
_THREADS = 256
_BLOCK_BYTES = _THREADS * 4 * VECTOR_BYTES
_TERMS = np.dtype(
    [
        ("inputs", np.uint64, MOST_INPUTS),
        ("weights", np.float64, MOST_INPUTS),
        ("divisor", np.float64),
        ("count", np.uint64),
    ]
)

Event = Any  # torch's stubs leave streams and events untyped
_cuda: Any = torch.cuda


def compile_kernel(architecture: str, output: str = "getCUBIN") -> bytes:
    """It must round as the CPU's does, and CuPy's RawModule would flush subnormal numbers to 0."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(KERNEL_SOURCE.read_text(), KERNEL_SOURCE.name, [], [])
    try:
        nvrtc.compileProgram(program, ["--fmad=false", f"-arch={architecture}"])
        code: bytes = getattr(nvrtc, output)(program)
        return code
    finally:
        nvrtc.destroyProgram(program)


class Gpu:
    """Loads CuPy, and compiles the kernel."""

    def __init__(self, device: torch.device) -> None:
        import cupy

        self.device = device
        self._cupy = cupy
        self._stream = _cuda.Stream(device, priority=-1)  # or compute would crowd transfers out
        self.stream: int = self._stream.cuda_stream
        with _cuda.device(device), cupy.cuda.Device(device.index):
            # On one host the address tells GPUs apart, but only the UUID tells the parts of one.
            uuid = getattr(_cuda.get_device_properties(device), "uuid", None)  # since torch 2.5
            self.identity = str(uuid or cupy.cuda.Device(device.index).pci_bus_id)
            self._cupy_stream = cupy.cuda.Stream.from_external(self)
            module = cupy.cuda.Module()
            module.load(compile_kernel("sm_{}{}".format(*_cuda.get_device_capability(device))))
            self._kernels = {t: module.get_function(name) for t, name in KERNEL_NAMES.items()}

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream  # the protocol's version comes first

    def take_over(self, tensors: Sequence[torch.Tensor]) -> Event:
        """On the caller's stream. Returns the event after which ours may use the tensors."""
        for tensor in tensors:
            tensor.record_stream(self._stream)
        return _cuda.current_stream(self.device).record_event()

    def hand_back(self, tensors: Sequence[torch.Tensor], done: Event) -> None:
        """On the caller's stream, which may use the tensors from here on."""
        current = _cuda.current_stream(self.device)
        current.wait_event(done)
        for tensor in tensors:
            tensor.record_stream(current)

    @contextlib.contextmanager
    def working(self, after: Event | None = None) -> Iterator[None]:
        """What follows needs this block, in which work and memory are our stream's."""
        with (
            _cuda.device(self.device),
            _cuda.stream(self._stream),
            self._cupy.cuda.Device(self.device.index),
            self._cupy_stream,
        ):
            if after is not None:
                self._stream.wait_event(after)
            yield

    def adopt_thread(self) -> None:
        """A new thread starts on GPU 0, and would open a context there."""
        _cuda.set_device(self.device)

    def mark(self) -> Event:
        return self._stream.record_event()

    def empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def mix(
        self, out: torch.Tensor, inputs: list[torch.Tensor], factors: Factors, dtype: torch.dtype
    ) -> None:
        """On aligned bytes. `out` may be one of the inputs."""
        weights, divisor = factors
        if len(inputs) > MOST_INPUTS:  # more than a kernel's arguments can hold
            partial, rest = self.empty(len(out)), slice(MOST_INPUTS, None)
            self.mix(partial, inputs[:MOST_INPUTS], (weights[:MOST_INPUTS], 1.0), dtype)
            self.mix(out, [partial, *inputs[rest]], ((1.0, *weights[rest]), divisor), dtype)
        elif len(out):
            terms, real = np.zeros(1, _TERMS), dtype.to_real()
            terms["inputs"][0, : len(inputs)] = [each.data_ptr() for each in inputs]
            terms["weights"][0, : len(inputs)] = weights
            terms["divisor"], terms["count"] = divisor, len(inputs)
            arguments = (np.uint64(out.data_ptr()), terms, np.uint64(len(out) // real.itemsize))
            self._kernels[real]((-(-len(out) // _BLOCK_BYTES),), (_THREADS,), arguments)
