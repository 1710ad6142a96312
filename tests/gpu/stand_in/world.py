"""GPUs for a machine that has none: in a `World`, every tensor passes for a CUDA tensor.

Only torch.cuda and CuPy are stood in for. All of the library's own code runs, on ranks that are
threads with real rings between them, and so do the kernels' sources.
"""

import collections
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
from bluefog_lite.backends.host import one_step
from bluefog_lite.compute import quantizer, rotation
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.runtime.bootstrap import make_runtime
from bluefog_lite.runtime.leaving import abort
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.state import Slot, current, slot
from tests.gpu.stand_in import nccl, streams
from tests.gpu.stand_in.streams import here

KERNELS = Path(kernels.__file__).parent


@functools.cache
def kernels_on_cpu(name):
    source = Path(__file__).with_name(f"{name}_on_cpu.cpp")
    flags = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as a GPU would fault
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", *flags, f"-I{KERNELS}", source, "-o", f"{folder}/mix.so"]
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


def memory_used_by(file, name, job):
    """Return the address and the size of all that a kernel reads, and again of all it writes."""
    kind, *types = name.split("_")
    if kind == "replace":  # It touches the bytes only after an abort.
        return [(job["inputs"][0], 4)]
    if file == "drift":
        rows = np.frombuffer(ctypes.string_at(int(job[0]), 64 * int(job[1])), "8i8")
        return [(at, 4 * row[3]) for row in rows for at in (row[0], *row[:3]) if at]
    if file == "rotate":
        blocks, rows = int(job["blocks"]), 4 + 32 * int(job["bits"])
        given = int(job["count"] * (4 + 32 * job["given_bits"])) or rows
        sizes = {"given": given, "own": rows, "out": rows, "reference": 1024, "errors": 1024}
        table = np.frombuffer(ctypes.string_at(int(job["table"]), 32 * int(job["pieces"])), "4i8")
        values = [(row[0], 4 * row[2]) for row in table]
        return values + [(job[key], blocks * size) for key, size in sizes.items() if job[key]]
    table, pieces = job["table"], job["pieces"]
    rows = np.frombuffer(ctypes.string_at(int(table), 32 * int(pieces)), np.int64).reshape(-1, 4)
    if file == "quantize":  # The messages of a quantizer are small beside its values.
        reference = (
            job["reference"],
            (2 if job["words"] else 4) * job["length"] * (1 + (name == "apply_sign")),
        )
        values = [(row[0], 4 * row[2]) for row in rows] + [reference]
        return values * (2 if kind == "apply" else 1)
    out, given = (getattr(torch, each).itemsize for each in types)
    rows = rows if pieces else [(job["flat"], 0, job["items"])]
    if kind in ("scan", "clear"):  # The second touches the tensors only after a find.
        return [(job["flat"], 4)] + [(row[0], out * row[2]) for row in rows if kind == "scan"]
    if kind == "gather":
        spans = [(int(job["flat"]) + out * row[1], out * row[2]) for row in rows]
        return spans + [(row[0], given * row[2]) for row in rows]
    inputs = job["inputs"][: job["count"]]
    reads = [(int(x) + given * row[1], given * row[2]) for row in rows for x in inputs]
    return reads + [(row[0], out * row[2]) for row in rows] * (1 + int(job["adds"]))


class Module:
    def load(self, cubin):
        (self._file,) = [each.stem for each in KERNELS.glob("*.cu") if each.read_bytes() == cubin]

    def get_function(self, name):
        library = kernels_on_cpu(self._file)

        def kernel(grid, block, args):
            (job,), stream = args, here.cupy_stream
            assert job.shape == (1,) and job.nbytes == library.size_of_job() <= 4096
            memory = [
                (int(at), int(nbytes)) for at, nbytes in memory_used_by(self._file, name, job[0])
            ]
            nccl.world.count(stream, calls=1, launches=1, bytes=sum(n for _, n in memory))
            run = functools.partial(library.run_grid, library[name], *grid, *block, job.tobytes())
            if stream is None:
                return run()
            for span in memory:
                stream.check_memory(*span)
            stream.enqueue(run)

        return kernel


cupy = types.ModuleType("cupy")
cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
cupy.cuda = types.SimpleNamespace(
    Device=Device, Stream=Stream, Module=Module, nccl=nccl, nvrtc=nvrtc
)


class Killed(Exception):
    """A rank raises this to end as if its process had been killed."""


def queue(group=None):
    return current().gpus.queue_of(group or current().world)


def on_host(tensor):
    tensor.is_on_host = True
    return tensor


def new_tensor(*args, make=torch.tensor, **options):
    """The stand-in's GPU is torch.device("cpu"), and the library names the host by a string."""
    tensor = make(*args, **options)
    return on_host(tensor) if isinstance(options.get("device"), str) else tensor


def pinned(tensor):
    copy = on_host(tensor.clone())
    copy.pinned_at = copy.data_ptr()  # A deep copy has this attribute too, but is not pinned.
    return copy


class World(contextlib.ExitStack):
    def __init__(self, gpus=8, patience=10.0):
        super().__init__()
        self.gpus, self.patience = gpus, patience
        self.faults, self.streams, self.cliques, self.communicators = [], {}, {}, []
        self.devices, self.nccl_version = collections.defaultdict(nccl.Launches), 23007
        self.uuid_of = threading.get_ident
        self.is_over = False
        # Tests replace these, which get a communicator.
        self.before_connecting = self.in_a_call = self.before_transfer = lambda communicator: None

    def count_this_rank(self, counts):
        here.counts = self.streams[queue().gpu.stream].counts = counts

    def count(self, stream, **numbers):
        counts = getattr(here, "counts", None) if stream is None else stream.counts
        if counts is not None:
            counts.update(numbers)

    def call_of_torch(self, meeting):
        self.devices[threading.get_ident()].call_of_torch(meeting)

    def note_compute(self):
        """Record that the backward pass is being queued on the caller's stream."""
        here.compute_since = streams.now()

    def _end_hanging_calls(self):
        self.is_over = True
        for clique in self.cliques.values():
            with clique.changed:
                clique.changed.notify_all()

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

        kernels_on_cpu("mix")
        cuda = {
            "device_count": lambda: self.gpus,
            "get_device_properties": lambda device: types.SimpleNamespace(uuid=self.uuid_of()),
            "get_device_capability": lambda device: (9, 0),
            "device": contextlib.nullcontext,
            "set_device": lambda device: None,
            "Stream": self.new_stream,
            "stream": streams.OnStream,
            "current_stream": lambda device: (
                getattr(here, "stream", None) or streams.CallersStream()
            ),
        }
        is_cuda = property(lambda tensor: not hasattr(tensor, "is_on_host"))
        self.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        self.enter_context(mock.patch.object(torch, "tensor", new_tensor))
        methods = {"record_stream": record_stream, "pin_memory": pinned}
        methods["is_pinned"] = lambda tensor: getattr(tensor, "pinned_at", 0) == tensor.data_ptr()
        self.enter_context(mock.patch.multiple(torch.Tensor, is_cuda=is_cuda, **methods))
        for cached in (kernels.load, kernels.are_available, kernels._uploaded):
            cached.cache_clear()
            self.callback(cached.cache_clear)
        self.callback(self._end_hanging_calls)
        # These tensors still have `is_cpu`, but the host's fast path would refuse real CUDA ones.
        self.enter_context(mock.patch.object(one_step, "_ORDINARY", ()))
        self.enter_context(mock.patch.object(quantizer, "NATIVE", False))
        self.enter_context(mock.patch.object(rotation, "NATIVE", False))
        sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda})
        self.callback(lambda: [sys.modules.pop(name) for name in ("cupy", "cupy.cuda")])
        nccl.world = self
        return self

    def run(self, main, size, late=(), **settings):
        """Like `bf.simulate`, with ranks that run at the same time.

        `late` has pairs of a rank that joins the running job, and the event that it waits for.
        """
        errors, folder = [], self.enter_context(tempfile.TemporaryDirectory())
        meeting = threading.Barrier(size)

        def be_a_rank(rank, event=None):
            url = f"file://{folder}"
            place = {"rendezvous": url, "world_size": size} if event is None else {"join": url}
            options = Options(rank=rank, timeout=20, **place, **settings)
            slot.set(mine := Slot(lambda: make_runtime(options)))
            try:
                assert event is None or event.wait(20)
                bf.init(timeout=20)
                if event is None:
                    meeting.wait(20)
                result = main()
                bf.shutdown()
                return result
            except BaseException as error:
                errors.extend([] if isinstance(error, Killed) else [error])
                if mine.runtime is not None:
                    abort(mine.runtime)
                    mine.runtime.engine.router.close_local()

        with ThreadPoolExecutor(size + len(late)) as threads:
            results = list(threads.map(lambda x: be_a_rank(*x), [*zip(range(size)), *late]))
        assert not self.faults
        for error in sorted(errors, key=lambda each: isinstance(each, bf.PeerLostError)):
            raise error
        self._end_hanging_calls()
        for thread in [each for each in threading.enumerate() if each.name == "bluefog-nccl"]:
            thread.join(10)
        assert not self.faults and all(each._state != "open" for each in self.communicators)
        return results
