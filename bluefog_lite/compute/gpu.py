"""Runs the library's work on one GPU, on a CUDA stream that is separate from the user's.

An operation on CUDA tensors has three steps. `take_over` marks the point on the user's stream at
which the inputs are ready. Within `working`, transfers and the mixing kernel (mix.cu) are queued on
the library's stream. `hand_back` makes the user's stream wait for the results.

The host never waits here. The streams wait for each other through events. torch's allocator is told
about every tensor that both streams use, so that it does not reuse the memory too early.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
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
MAX_INPUTS = 128
_THREADS_PER_BLOCK = 256
_BLOCK_BYTES = _THREADS_PER_BLOCK * 4 * VECTOR_BYTES  # 4 is UNROLL in mix.cu.
_TERMS_STRUCT = np.dtype(  # The layout of `struct Terms` in mix.cu.
    [
        ("inputs", np.uint64, MAX_INPUTS),
        ("weights", np.float64, MAX_INPUTS),
        ("divisor", np.float64),
        ("count", np.uint64),
    ]
)

Event = Any  # torch's stubs leave streams and events untyped.
_cuda: Any = torch.cuda


def compile_kernel(architecture: str, output: str = "getCUBIN", file: str = "mix.cu") -> bytes:
    """Compile a file for an architecture such as "sm_90", and return the code.

    This calls NVRTC directly, because the kernel must round exactly as the CPU kernel does, and
    CuPy's RawModule would flush subnormal numbers to zero. `output` names the NVRTC function that
    fetches the code.
    """
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(KERNEL_SOURCE.with_name(file).read_text(), file, [], [])
    try:
        nvrtc.compileProgram(program, ["--fmad=false", f"-arch={architecture}"])
        code: bytes = getattr(nvrtc, output)(program)
        return code
    finally:
        nvrtc.destroyProgram(program)


def launch(
    file: str, name: str, device: torch.device, grid: tuple[int, int], arguments: Sequence[Any]
) -> None:
    """Queue a kernel on torch's current stream. `grid` is the blocks, and the threads of each."""
    import cupy

    stream = _cuda.current_stream(device).cuda_stream
    holder = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(holder):
        _module(file, device).get_function(name)(grid[:1], grid[1:], tuple(arguments))


@cache
def _module(file: str, device: torch.device) -> Any:
    """Compile and load a file's kernels. The device must be CuPy's current one."""
    import cupy

    module = cupy.cuda.Module()
    architecture = "sm_{}{}".format(*_cuda.get_device_capability(device))
    module.load(compile_kernel(architecture, file=file))
    return module


class Gpu:
    """The library's stream and mixing kernel on one GPU. The constructor compiles the kernel.

    Attributes:
        stream: The raw handle of the library's CUDA stream.
        identity: A text that differs between any two GPUs of a host.
    """

    def __init__(self, device: torch.device) -> None:
        import cupy

        self.device = device
        self._cupy = cupy
        self._stream = _cuda.Stream(device, priority=-1)  # High, so training cannot starve it.
        self.stream: int = self._stream.cuda_stream
        with _cuda.device(device), cupy.cuda.Device(device.index):
            # MIG instances of one GPU share a PCI address, so prefer the UUID (since torch 2.5).
            uuid = getattr(_cuda.get_device_properties(device), "uuid", None)
            self.identity = str(uuid or cupy.cuda.Device(device.index).pci_bus_id)
            self._cupy_stream = cupy.cuda.Stream.from_external(self)
            module = _module(KERNEL_SOURCE.name, device)
            self._kernels = {t: module.get_function(name) for t, name in KERNEL_NAMES.items()}

    def __cuda_stream__(self) -> tuple[int, int]:
        """Return the version of the CUDA stream protocol and the stream, for CuPy."""
        return 0, self.stream

    def take_over(self, tensors: Sequence[torch.Tensor]) -> Event:
        """Return the event after which the library's stream may use the tensors.

        Call this while the user's stream is current.
        """
        for tensor in tensors:
            tensor.record_stream(self._stream)
        return _cuda.current_stream(self.device).record_event()

    def hand_back(self, tensors: Sequence[torch.Tensor], done: Event) -> None:
        """Make the user's stream wait for `done`, after which it may use the tensors.

        Call this while the user's stream is current.
        """
        current = _cuda.current_stream(self.device)
        current.wait_event(done)
        for tensor in tensors:
            tensor.record_stream(current)

    @contextlib.contextmanager
    def working(self, after: Event | None = None) -> Iterator[None]:
        """Make the library's stream current in torch and CuPy, and let it wait for `after`.

        Call `empty` and `mix` within this block, so that they use that stream.
        """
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
        """Make this GPU the calling thread's device. A new thread would otherwise use GPU 0."""
        _cuda.set_device(self.device)

    def mark(self) -> Event:
        """Return an event that completes when all work queued so far on the stream has finished."""
        return self._stream.record_event()

    def empty(self, nbytes: int) -> torch.Tensor:
        """Return `nbytes` uninitialized bytes on this GPU."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def mix(
        self, out: torch.Tensor, inputs: list[torch.Tensor], factors: Factors, dtype: torch.dtype
    ) -> None:
        """Queue `out = sum(weight * input) / divisor`, as `Mixer.mix` computes it on the CPU.

        The tensors are flat bytes that hold values of `dtype`, and are aligned to `VECTOR_BYTES`.
        `out` may be one of the inputs.
        """
        weights, divisor = factors
        if len(inputs) > MAX_INPUTS:  # The kernel's arguments cannot hold that many inputs.
            partial, rest = self.empty(len(out)), slice(MAX_INPUTS, None)
            self.mix(partial, inputs[:MAX_INPUTS], (weights[:MAX_INPUTS], 1.0), dtype)
            self.mix(out, [partial, *inputs[rest]], ((1.0, *weights[rest]), divisor), dtype)
        elif len(out):
            terms, real = np.zeros(1, _TERMS_STRUCT), dtype.to_real()
            terms["inputs"][0, : len(inputs)] = [each.data_ptr() for each in inputs]
            terms["weights"][0, : len(inputs)] = weights
            terms["divisor"], terms["count"] = divisor, len(inputs)
            arguments = (np.uint64(out.data_ptr()), terms, np.uint64(len(out) // real.itemsize))
            blocks = (len(out) + _BLOCK_BYTES - 1) // _BLOCK_BYTES
            self._kernels[real]((blocks,), (_THREADS_PER_BLOCK,), arguments)
