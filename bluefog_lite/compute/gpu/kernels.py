"""Compiles and launches the GPU kernels. Each is queued on torch's current stream.

A `Table` lists tensors on the GPU, so that one launch covers all parameters of a model. The kernels
treat them as one flat array. Each kernel's only argument is its file's `struct Job`.
"""

import logging
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bluefog_lite.compute.mixing import Factors

logger = logging.getLogger(__name__)

MAX_INPUTS = 128
THREADS_PER_BLOCK = 256
BLOCK_ITEMS = 8192
_FEW_BLOCKS = 64  # For a kernel that almost always ends at once.
_HALVES = (torch.float16, torch.bfloat16)
TYPE_PAIRS = {  # The dtypes of a kernel's output and of its inputs.
    *((each, each) for each in (*_HALVES, torch.float32, torch.float64)),
    *((each, torch.float32) for each in _HALVES),
    *((torch.float32, each) for each in _HALVES),
}
_JOB = np.dtype(  # The layout of `struct Job` in mix.cu.
    [
        ("inputs", np.uint64, MAX_INPUTS),
        ("weights", np.float64, MAX_INPUTS),
        ("divisor", np.float64),
        *((name, np.uint64) for name in ("count", "addresses", "adds", "flat", "items")),
        *((name, np.uint64) for name in ("table", "pieces")),
    ]
)

_cuda: Any = torch.cuda


def compile_kernel(architecture: str, output: str = "getCUBIN", file: str = "mix.cu") -> bytes:
    """Compile a file for an architecture such as "sm_90", and return the code.

    This calls NVRTC directly, because the kernel must round exactly as the CPU kernel does, and
    CuPy's RawModule would flush subnormal numbers to zero. `output` names the NVRTC function that
    fetches the code.
    """
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(Path(__file__).with_name(file).read_text(), file, [], [])
    try:
        nvrtc.compileProgram(program, ["--fmad=false", "-default-device", f"-arch={architecture}"])
        code: bytes = getattr(nvrtc, output)(program)
        return code
    finally:
        nvrtc.destroyProgram(program)


@cache
def load(file: str, device: torch.device) -> Any:
    """Compile a file's kernels for a GPU, and load them."""
    import cupy

    architecture = "sm_{}{}".format(*_cuda.get_device_capability(device))
    with cupy.cuda.Device(device.index):
        module = cupy.cuda.Module()
        module.load(compile_kernel(architecture, file=file))
    return module


@cache
def are_available(device: torch.device) -> bool:
    """Return whether the kernels can run on a CUDA device. If not, torch does their work."""
    try:
        load("mix.cu", device)
    except Exception as error:
        logger.info("torch takes the place of the GPU kernels: %r", error)
        return False
    return True


def launch(file: str, name: str, device: torch.device, blocks: int, job: np.ndarray) -> None:
    import cupy

    if blocks:
        stream = _cuda.current_stream(device).cuda_stream
        holder = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
        with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(holder):
            load(file, device).get_function(name)((blocks,), (THREADS_PER_BLOCK,), (job,))


class Table:
    """Contiguous tensors of one dtype on one GPU, each with its start in the flat array.

    Attributes:
        pieces: The number of those tensors that are not empty.
    """

    def __init__(self, device: torch.device, placed: Sequence[tuple[torch.Tensor, int]]) -> None:
        self.device, self.tensors = device, [tensor for tensor, _ in placed]
        rows, self._blocks = array("q"), 0
        for tensor, start in placed:
            if items := tensor.numel():
                rows.extend((tensor.data_ptr(), start, items, self._blocks))
                self._blocks += -(-items // BLOCK_ITEMS)
        self.pieces, self._rows = len(rows) // 4, rows.tobytes()

    def on_device(self) -> torch.Tensor:
        """Return the `struct Piece` of each tensor, for a kernel on the current stream."""
        return _uploaded(self._rows, self.device, _cuda.current_stream(self.device).cuda_stream)

    def gather(self, flat: torch.Tensor) -> None:
        """Copy the tensors to their places in `flat`, which may have another dtype."""
        job = np.zeros(1, _JOB)
        job["flat"] = flat.data_ptr()
        self._launch("gather", flat.dtype, self.tensors[0].dtype, job)

    def scatter(self, flats: Sequence[torch.Tensor], weights: Sequence[float], adds: bool) -> None:
        """Write `sum(weight * flat)` to the tensors, or with `adds` add it where it is finite."""
        for start in range(0, len(flats), MAX_INPUTS):
            part = slice(start, start + MAX_INPUTS)
            job = _job_for(flats[part], (tuple(weights[part]), 1.0))
            job["adds"] = adds or start > 0
            self._launch("mix", self.tensors[0].dtype, flats[0].dtype, job)

    def scan(self, flag: torch.Tensor) -> None:
        """Set a float32 flag to 1 if any value is NaN or infinite."""
        self._launch_with_flag("scan", flag)

    def clear_if(self, flag: torch.Tensor) -> None:
        """Set all values to 0, unless the flag is 0."""
        self._launch_with_flag("clear", flag)

    def _launch_with_flag(self, kind: str, flag: torch.Tensor) -> None:
        job, dtype = np.zeros(1, _JOB), self.tensors[0].dtype
        job["flat"] = flag.data_ptr()
        self._launch(kind, dtype, dtype, job)

    def _launch(self, kind: str, out: torch.dtype, given: torch.dtype, job: np.ndarray) -> None:
        if self.pieces:
            table = self.on_device()
            job["table"], job["pieces"] = table.data_ptr(), self.pieces
            launch("mix.cu", kernel_name(kind, out, given), self.device, self._blocks, job)


def mix(
    out: torch.Tensor, inputs: Sequence[torch.Tensor], factors: Factors, dtype: torch.dtype
) -> None:
    """Queue `out = sum(weight * input) / divisor`, as `Mixer.mix` computes it on the CPU.

    The tensors are flat bytes that hold values of `dtype`. `out` may be one of the inputs.
    """
    weights, divisor = factors
    if len(inputs) > MAX_INPUTS:  # The kernel's argument cannot hold that many inputs.
        partial = torch.empty(len(out), dtype=torch.uint8, device=out.device)
        rest = slice(MAX_INPUTS, None)
        mix(partial, inputs[:MAX_INPUTS], (weights[:MAX_INPUTS], 1.0), dtype)
        mix(out, [partial, *inputs[rest]], ((1.0, *weights[rest]), divisor), dtype)
        return
    job, real = _job_for(inputs, factors), dtype.to_real()
    job["flat"], job["items"] = out.data_ptr(), (items := len(out) // real.itemsize)
    launch("mix.cu", kernel_name("mix", real, real), out.device, -(-items // BLOCK_ITEMS), job)


def replace_if(flag: torch.Tensor, out: torch.Tensor, substitute: torch.Tensor | None) -> None:
    """Overwrite some bytes with others or with zeros, unless a float32 flag is 0."""
    job = _job_for([flag] if substitute is None else [flag, substitute], ((0.0,), 1.0))
    job["flat"], job["items"] = out.data_ptr(), len(out)
    launch("mix.cu", "replace_uint8_uint8", out.device, min(len(out), _FEW_BLOCKS), job)


def kernel_name(kind: str, out: torch.dtype, given: torch.dtype) -> str:
    return f"{kind}_{out}_{given}".replace("torch.", "")


def _job_for(inputs: Sequence[torch.Tensor], factors: Factors) -> np.ndarray:
    job, addresses = np.zeros(1, _JOB), np.array([x.data_ptr() for x in inputs], np.uint64)
    job["inputs"][0, : len(inputs)], job["weights"][0, : len(inputs)] = addresses, factors[0]
    job["divisor"], job["count"] = factors[1], len(inputs)
    job["addresses"] = np.bitwise_or.reduce(addresses)
    return job


def upload(data: bytes, device: torch.device) -> torch.Tensor:
    """Return bytes on a GPU, for use on the current stream. The host does not wait for the copy."""
    pinned = torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()
    return torch.empty(len(data), dtype=torch.uint8, device=device).copy_(pinned, non_blocking=True)


@lru_cache(maxsize=512)
def _uploaded(data: bytes, device: torch.device, stream: int) -> torch.Tensor:
    """Keep a table for each stream, since gradients mostly reuse their old addresses."""
    return upload(data, device)
