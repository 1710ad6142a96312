"""The stand-in must be as strict as NCCL, and shaped like the real CuPy."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bluefog_lite.transport.nccl import NcclTransport
from tests.gpu.stand_in import nccl
from tests.gpu.stand_in.world import World
from tests.support import jobs, parts

CUPY = jobs.ROOT / ".venv" / "cupy"


def bytes_moved_or_faults(work):
    with World(patience=1) as world:

        def be_a_rank(rank):
            stream, x = world.new_stream(), torch.full((2, 8), float(rank))
            stream.hold(x, is_callers=False)
            transport = NcclTransport(b"id", [0, 1], rank, stream.cuda_stream)
            with contextlib.suppress(RuntimeError):
                work(transport, rank, x)
            stream.close()
            return x[1, 0].item()

        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(be_a_rank, range(2)))
        return " ".join(world.faults) or results


def in_a_group(transport, rank, x):
    transport.exchange([(1 - rank, x[0])], [(1 - rank, x[1])])


def ungrouped(transport, rank, x):
    transport.exchange([(1 - rank, x[0])], [])
    transport.exchange([], [(1 - rank, x[1])])


def unequal_counts(transport, rank, x):
    transport.exchange([(1 - rank, x[0, rank:])], [(1 - rank, x[1])])


def unequal_types(transport, rank, x):
    x = x.view(torch.int32) if rank else x
    transport.allreduce(x, x, False)


def another_order(transport, rank, x):
    calls = [lambda: transport.allreduce(x, x, False), lambda: in_a_group(transport, rank, x)]
    calls[rank](), calls[1 - rank]()


def from_two_threads(transport, rank, x):
    def sends():
        yield 1 - rank, x[0]
        with ThreadPoolExecutor(1) as other:
            other.submit(transport.allreduce, x, x, False).result()

    transport.exchange(sends(), [])


def on_memory_of_another_stream(transport, rank, x):
    transport.allreduce(x, x.clone(), False)


def on_two_streams(transport, rank, x):
    stream = nccl.world.new_stream()
    stream.hold(x, is_callers=False)
    other = NcclTransport(b"other", [0, 1], rank, stream.cuda_stream)
    for each in (transport, other)[:: 1 - 2 * rank]:
        each.allreduce(x, x, False)


def test_it_moves_real_bytes():
    assert bytes_moved_or_faults(in_a_group) == [1, 0]


@pytest.mark.parametrize(
    ("work", "fault"),
    [
        (ungrouped, "hangs"),
        (unequal_counts, "unlike calls"),
        (unequal_types, "unlike calls"),
        (another_order, "hangs"),
        (from_two_threads, "two threads"),
        (on_memory_of_another_stream, "may reuse"),
        (on_two_streams, "two streams"),
    ],
)
def test_it_fails_where_nccl_would(work, fault):
    assert fault in bytes_moved_or_faults(work)


@pytest.fixture(scope="module")
def real_cupy():
    parts.require(not CUPY.exists() and "CuPy is not installed: run `make cupy`")
    path = os.pathsep.join([str(CUPY), str(jobs.ROOT)])
    libraries = os.pathsep.join(map(str, CUPY.glob("nvidia/*/lib")))
    command = [jobs.BIN / "python", jobs.ROOT / "tests" / "gpu" / "ask_cupy.py"]
    return json.loads(jobs.succeed(command, PYTHONPATH=path, LD_LIBRARY_PATH=libraries))


def test_each_of_its_names_is_cupys(real_cupy):
    assert real_cupy["unlike"] == [] and len(real_cupy["compared"]) > 25
    assert "cuda.nccl.NcclCommunicator.reduceScatter" in real_cupy["compared"]
    assert real_cupy["stream"] == 1234


def test_the_kernel_compiles_with_vector_loads_and_no_spills(real_cupy):
    built = real_cupy["kernels"]
    assert built["is_cubin"] and len(built["names"]) == 24
    assert built["has_vector_loads"] and not built["uses_local_memory"]
    assert len(built["quantizers"]) == 18 and not built["quantizers_spill_or_fuse"]
