"""GPUs for a machine that has none: in a `World`, every tensor passes for a CUDA tensor.

Only torch.cuda and CuPy are stood in for. All of the library's own code runs, on ranks that are
threads with real rings between them, and so do the kernels' sources.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import subprocess
import sys
import tempfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import bluefog_lite as bf
from bluefog_lite.backends.host import averaging
from bluefog_lite.compute import quantizer
from bluefog_lite.compute.gpu import KERNEL_SOURCE
from bluefog_lite.runtime.bootstrap import join_process
from bluefog_lite.runtime.leaving import abort
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.state import Slot, slot
from tests.gpu.stand_in import nccl, streams
from tests.gpu.stand_in.streams import here


@functools.cache
def kernels_on_cpu(name="kernel"):
    source = Path(__file__).with_name(f"{name}_on_cpu.cpp")
    flags = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", *flags, f"-I{KERNEL_SOURCE.parent}", source, "-o", f"{folder}/mix.so"]
        subprocess.run(command, check=True, timeout=60)
        return ctypes.CDLL(f"{folder}/mix.so")


class Device(contextlib.nullcontext):
    pci_bus_id = "0000:00:00.0"

    def __init__(self, device=None):
        super().__init__()


class Stream:
    @classmethod
    def from_external(cls, obj):
        stream = cls()
        stream._version, stream._pointer = obj.__cuda_stream__()
        return stream

    def __enter__(self):
        here.cupy_stream = nccl.world.streams[self._pointer] if self._pointer else None

    def __exit__(self, *_):
        here.cupy_stream = None


nvrtc = types.SimpleNamespace(
    createProgram=lambda src, name, headers, include_names: src,
    compileProgram=lambda prog, options: None,
    getCUBIN=lambda prog: prog.encode(),
    destroyProgram=lambda prog: None,
)


def run_in_warps(name, grid, block, args):
    """Run a kernel of quantize.cu at once, as the caller's stream does."""
    *words, size, weight = args
    assert here.cupy_stream is None and len(words) == (5 if name.startswith("apply") else 4)
    assert list(map(type, args)) == [np.uint64] * len(words) + [np.uint32, np.float32]
    library, array = kernels_on_cpu("quantize"), np.array(words).tobytes()
    sizes = len(words), array, int(size), ctypes.c_float(weight)
    library.run_grid(getattr(library, name), *grid, *block, *sizes)


class Module:
    def load(self, cubin):
        assert cubin in [each.read_bytes() for each in KERNEL_SOURCE.parent.glob("*.cu")]

    def get_function(self, name):
        if not name.startswith("mix_"):
            return functools.partial(run_in_warps, name)
        library, itemsize = kernels_on_cpu(), getattr(torch, name.removeprefix("mix_")).itemsize

        def kernel(grid, block, args):
            out, terms, items = args
            assert type(out) is type(items) is np.uint64 and terms.nbytes == library.size_of_terms()
            for address in map(int, [out, *terms["inputs"][0, : terms["count"][0]]]):
                assert address % 16 == 0, "a vector load would fault"
                here.cupy_stream.check_memory(address, int(items) * itemsize)
            pointer, count = ctypes.c_void_p(int(out)), ctypes.c_ulonglong(items)
            arguments = (getattr(library, name), *grid, *block, pointer, terms.tobytes(), count)
            here.cupy_stream.enqueue(lambda: library.run_grid(*arguments))

        return kernel


cupy = types.ModuleType("cupy")
cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
cupy.cuda = types.SimpleNamespace(
    Device=Device, Stream=Stream, Module=Module, nccl=nccl, nvrtc=nvrtc
)


def on_host(tensor):
    tensor.is_on_host = True
    return tensor


class World(contextlib.ExitStack):
    def __init__(self, gpus=8, patience=10.0):
        super().__init__()
        self.gpus, self.patience = gpus, patience
        self.faults, self.streams, self.cliques, self.communicators = [], {}, {}, []
        self.uuid_of = threading.get_ident

    def fail(self, fault):
        self.faults.append(fault)
        raise RuntimeError(fault)

    def new_stream(self, device=None, priority=0):
        stream = streams.Stream(self)
        self.streams[stream.cuda_stream] = stream
        self.callback(stream.close)
        return stream

    def __enter__(self):
        def record_stream(tensor, stream):
            if isinstance(stream, streams.Stream):
                stream.hold(tensor, is_callers=True)

        kernels_on_cpu()
        cuda = {
            "device_count": lambda: self.gpus,
            "get_device_properties": lambda device: types.SimpleNamespace(uuid=self.uuid_of()),
            "get_device_capability": lambda device: (9, 0),
            "device": contextlib.nullcontext,
            "set_device": lambda device: None,
            "Stream": self.new_stream,
            "stream": streams.OnStream,
            "current_stream": lambda device: streams.CallersStream(),
        }
        is_cuda = property(lambda tensor: not hasattr(tensor, "is_on_host"))
        self.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        self.enter_context(
            mock.patch.multiple(torch.Tensor, is_cuda=is_cuda, record_stream=record_stream)
        )
        # These tensors still have `is_cpu`, but the host's fast path would refuse real CUDA ones.
        self.enter_context(mock.patch.object(averaging, "_ORDINARY", ()))
        self.enter_context(mock.patch.object(quantizer, "NATIVE", False))
        sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda})
        self.callback(lambda: [sys.modules.pop(name) for name in ("cupy", "cupy.cuda")])
        nccl.world = self
        return self

    def run(self, main, size):
        """Like `bf.simulate`, with ranks that run at the same time."""
        errors, folder = [], self.enter_context(tempfile.TemporaryDirectory())
        meeting = threading.Barrier(size)

        def be_a_rank(rank):
            options = Options(rendezvous=f"file://{folder}", rank=rank, world_size=size, timeout=20)
            slot.set(mine := Slot(lambda: join_process(options)))
            try:
                bf.init(timeout=20)
                meeting.wait(20)
                result = main()
                bf.shutdown()
                return result
            except BaseException as error:
                errors.append(error)
                if mine.runtime is not None:
                    abort(mine.runtime)
                    mine.runtime.engine.router.close_local()

        with ThreadPoolExecutor(size) as threads:
            results = list(threads.map(be_a_rank, range(size)))
        assert not self.faults
        for error in sorted(errors, key=lambda each: isinstance(each, bf.PeerLostError)):
            raise error
        assert all(each._state != "open" for each in self.communicators)
        return results
