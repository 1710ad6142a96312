"""All NCCL work of a rank is launched in one order, torch's own included, and early enough."""

import gc
import threading
import weakref

import pytest
import torch
import torch.distributed as dist

import bluefog_lite as bf
from bluefog_lite.compute.gpu import Gpu
from tests.gpu.stand_in.streams import here
from tests.gpu.stand_in.world import World, on_host, queue
from tests.support.data import close, mine, of_all, raises_soon, same
from tests.support.training import flat, network, sgd, train

OPTIONS = [
    {},
    {"algorithm": "atc"},
    {"algorithm": "gradient_allreduce"},
    {"algorithm": "gradient_allreduce", "compression": "4bit"},
    {"compression": "1bit"},
    {"compression": "1bit", "delay": 1, "local_steps": 2},
    {"compression": "bf16"},
]


@pytest.fixture
def world():
    with World() as made:
        yield made


def train_beside_torch(world, options):
    """Train a model that makes a collective of torch's after each layer, in both passes."""

    def main():
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model), model, **options)
        model.register_forward_hook(lambda *_: world.call_of_torch(meeting))
        for parameter in model.parameters():
            parameter.register_hook(lambda _: world.call_of_torch(meeting))
        for step in range(3):
            train(model, optimizer, [step], bf.rank())
            handle = bf.allreduce_nonblocking(mine(3))
            world.call_of_torch(meeting)
            close(handle.wait(), of_all(3).mean(0))
        return flat(model)

    meeting = threading.Barrier(2)
    return world.run(main, 2)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_nothing_runs_beside_torchs_nccl_calls(monkeypatch, caplog, options):
    monkeypatch.setenv("BLUEFOG_FUSION_THRESHOLD", "1")
    with World() as world:
        world.call_of_torch = lambda meeting: None
        expected = train_beside_torch(world, options)
    assert not caplog.messages
    monkeypatch.setitem(dist.distributed_c10d._world.pg_backend_config, 0, "cpu:gloo,cuda:nccl")
    with World() as world:
        for result, values in zip(train_beside_torch(world, options), expected, strict=True):
            same(result, values)
    would_overlap = options.get("algorithm") != "atc" and "delay" not in options
    assert sum("does not overlap" in each for each in caplog.messages) == would_overlap


def test_the_stand_in_notices_work_beside_torchs(world):
    def main():
        bf.allreduce(mine(1))
        world.before_transfer = lambda _: (has_begun.set(), is_over.wait(20))
        meeting.wait(20)
        handle = bf.allreduce_nonblocking(mine(1))
        if bf.rank() == 0:
            assert has_begun.wait(20)
            while not queue()._running:
                pass
            with pytest.raises(RuntimeError, match="two streams"):
                world.call_of_torch(meeting)
            world.faults.clear()
            is_over.set()
        handle.wait()

    has_begun, is_over, meeting = threading.Event(), threading.Event(), threading.Barrier(2)
    world.run(main, 2)


def test_groups_in_different_orders_are_a_mismatch_and_no_deadlock(world, monkeypatch):
    monkeypatch.setattr("bluefog_lite.engine.progress._another_thread_may_call", lambda _: False)

    def main():
        groups = [bf.new_group([0, 1]), bf.new_group([0, 1])]
        for group in groups:
            bf.allreduce(mine(1), group=group)
        with raises_soon(bf.BluefogError, "wait for each other"):
            order = groups[:: 1 - 2 * bf.rank()]
            for handle in [bf.allreduce_nonblocking(mine(3), group=each) for each in order]:
                handle.wait()

    world.run(main, 2)
    assert len(world.streams) == 2


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_step_leaves_the_waiting_to_the_stream_and_keeps_no_buffers(world, monkeypatch, options):
    def empty(gpu, nbytes, allocate=Gpu.empty):
        tensor = allocate(gpu, nbytes)
        buffers.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def main():
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model), model, **options)
        train(model, optimizer, range(3), bf.rank())
        optimizer.state_dict()
        bf.allreduce(mine(1))
        world.before_transfer = lambda _: has_waited.wait(20) or world.fail("the host waits")
        here.on_wait_of_the_stream = has_waited.set
        meeting.wait(20)
        train(model, optimizer, range(20), bf.rank())
        bf.allreduce(mine(1))
        bf.barrier()
        assert sum(each() is not None for each in buffers) <= 8 < len(buffers) / 5

    buffers, has_waited, meeting = [], threading.Event(), threading.Barrier(2)
    monkeypatch.setattr(Gpu, "empty", empty)
    gc.disable()  # Buffers in a cycle of references would fill a GPU before they are collected.
    try:
        world.run(main, 2)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"topology": "directed_ring"},
        {"hierarchical": True, "compression": "1bit"},
        {"algorithm": "gradient_allreduce", "compression": "4bit"},
        {"algorithm": "gradient_allreduce", "compression": "4bit", "hierarchical": True},
    ],
    ids=str,
)
def test_all_links_are_opened_before_the_first_step(world, monkeypatch, options):
    def links():
        return {lane for lane, _ in queue().everyone._comm._turns if lane != "all"}

    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, **options)
        opened = links()
        train(model, optimizer, range(6), bf.rank())
        bf.allreduce(mine(1))
        assert links() == opened
        assert bf.allreduce(on_host(torch.tensor(len(opened))), average=False)

    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "2")
    world.run(main, 5)
