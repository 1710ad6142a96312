"""The library's GPU code, on ranks that are threads and GPUs that are stood in for."""

import contextlib
import importlib
import logging
import time
from types import SimpleNamespace

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.backends.nccl.setup import Gpus, gpu_info
from bluefog_lite.compute.gpu import Gpu
from bluefog_lite.runtime.leaving import abort
from bluefog_lite.runtime.state import current, slot
from tests.compute.test_quantizer import check_quantizers
from tests.gpu import checks
from tests.gpu.kernel_checks import check_kernel
from tests.gpu.stand_in import nccl
from tests.gpu.stand_in.world import World, on_host
from tests.support.data import close, mine, mixed, of_all, of_rank, raises_soon, same
from tests.support.everywhere import CHECKS
from tests.support.groups import grid, inputs_of
from tests.support.internals import matcher

CPU = torch.device("cpu")
AS_ON_THE_HOST = {
    "ops.test_neighbor_allreduce": "random_weighted every_name overflow any_layout as_one "
    "each_weight only_polled overwritten autograd bad_arguments",
    "ops.test_other_operations": "unequal_lengths scalars only_the_pair",
    "ops.test_global_operations": "every_algorithm reduce_scatter",
    "group.test_group_operations": "disjoint_groups",
    "optim.test_optimizer_groups": "two_models",
    "engine.test_disagreements": "a_collective",
    "optim.test_rules": "every_rule",
    "optim.test_modern_rules": "its_equation",
    "optim.test_gossip": "dense_equation",
    "optim.test_wrapper": "mixed_types buffers_stay",
}


@pytest.fixture
def world():
    with World() as made:
        yield made


def test_the_kernels_source_gives_torchs_bits(world):
    check_kernel(Gpu(CPU))


def test_the_quantizers_source_gives_the_same_bits(world, monkeypatch):
    monkeypatch.delattr("bluefog_lite.compute.quantizer.Quantizer._pack")
    monkeypatch.delattr("bluefog_lite.compute.quantizer.Quantizer._unpack")
    check_quantizers(CPU)


@pytest.mark.parametrize(("size", "ranks_per_machine"), [(1, ""), (3, ""), (4, "2"), (5, "3")])
def test_the_checks_for_real_gpus(world, monkeypatch, size, ranks_per_machine):
    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", ranks_per_machine)
    assert world.run(lambda: checks.run_all(CPU), size) == [True] * size
    members = size + (size - 1 or 1) + (size + 1) // 2  # This counts the world and two groups.
    assert len(world.communicators) == members * (2 if ranks_per_machine else 1)


@pytest.mark.parametrize("module", AS_ON_THE_HOST)
def test_the_checks_for_the_host(world, module):
    importlib.import_module(f"tests.{module}")
    names = [name for name in CHECKS if name.startswith(f"tests.{module}")]
    chosen = [next(n for n in names if word in n) for word in AS_ON_THE_HOST[module].split()]

    def main():
        for name in chosen:
            bf.init()
            CHECKS[name][0]()
        assert sum(n for key, n in matcher().counts.items() if key.name == "on the GPU") >= len(
            chosen
        )

    world.run(main, 4)


def test_ranks_beside_a_fault_get_their_whole_result(world):
    def main():
        rank, x = bf.rank(), mine(9)
        bf.set_topology("directed_ring")
        with raises_soon(bf.MismatchError, r"\[8\]", ranks=[0, 1, 2, 5]):
            close(bf.neighbor_allreduce_(x[: 9 - (rank == 0)]), mixed(9))
        if rank in (0, 1, 2, 5):
            same(x, mine(9))
        bf.barrier()
        for destinations in ([], [3], [1, 3]):  # of rank 0, which should send to rank 1 alone
            weights = {"self_weight": 1, "src_weights": {(rank - 1) % 6: 1}}
            weights["dst_weights"] = [(rank + 1) % 6] if rank else destinations
            try:
                close(
                    bf.neighbor_allreduce(mine(9), **weights), mine(9) + of_rank((rank - 1) % 6, 9)
                )
                yield rank
            except bf.MismatchError as error:
                assert "rank 0" in str(error)
        close(bf.neighbor_allreduce(mine(9)), mixed(9))

    served = world.run(lambda: list(main()), 6)
    assert len(served[4]) == len(served[5]) == 3 and len(served[1]) <= 1


def test_a_source_that_only_receives_or_whose_call_fails(world):
    def main():
        with raises_soon(bf.MismatchError, "does not send"):
            bf.neighbor_allreduce(
                mine(2), self_weight=1, src_weights={1 - bf.rank(): 1}, dst_weights=[]
            )
        with raises_soon(bf.MismatchError if bf.rank() else TypeError, "int64"):
            bf.neighbor_allreduce(mine(2) if bf.rank() else mine(2).long())
        close(bf.neighbor_allreduce(mine(2)), mixed(2))

    world.run(main, 2)


def test_a_fault_on_one_rank_reaches_its_machine_and_those_that_need_it(world, monkeypatch):
    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "2")

    def main():
        bf.set_machine_topology("directed_ring")
        means = of_all(40).view(5, 2, 40).mean(1)
        expected = (means + means.roll(1, 0))[bf.machine_rank()] / 2
        with raises_soon(bf.MismatchError, r"\[39\]", ranks=[0, 1, 2, 3, 4, 5, 8, 9]):
            close(bf.hierarchical_neighbor_allreduce(mine(40)[: 40 - (bf.rank() == 0)]), expected)
        close(bf.hierarchical_neighbor_allreduce(mine(40)), expected)

    world.gpus = 10
    world.run(main, 10)


@pytest.mark.parametrize("start", [bf.neighbor_allreduce_nonblocking, bf.allreduce_nonblocking])
def test_another_order_is_a_mismatch(world, start):
    def main():
        bf.set_topology("full")
        for handle in [start(mine(3), name=name) for name in ("ab" if bf.rank() else "ba")]:
            with raises_soon(bf.MismatchError, "named '[ab]'.*named '[ab]'"):
                bf.wait(handle)
        close(bf.wait(start(mine(3))), of_all(3).mean(0))

    world.run(main, 3)


def test_a_circle_of_pairs_and_a_tensor_on_the_host_are_mismatches(world, monkeypatch):
    monkeypatch.setattr("bluefog_lite.engine.progress._another_thread_may_call", lambda _: False)

    def main():
        bf.allreduce(mine(1))
        partners = [(bf.rank() + shift) % 3 for shift in (1, 2)]
        for handle in [bf.pair_gossip_nonblocking(mine(3), each) for each in partners]:
            with raises_soon(bf.MismatchError, "wait for each other"):
                bf.wait(handle)
        close(bf.allreduce(mine(3)), of_all(3).mean(0))
        with raises_soon(bf.MismatchError, "on the GPU"):
            bf.allreduce(mine(3) if bf.rank() else on_host(mine(3)))

    world.run(main, 3)


def test_work_is_launched_without_a_wait_and_ends_before_shutdown(world):
    def main():
        x = mine(9)
        bf.allreduce_nonblocking_(x)
        deadline = time.monotonic() + 10
        while not torch.allclose(x, of_all(9).mean(0)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        bf.allreduce_nonblocking_(last := mine(9))
        return last

    for result in world.run(main, 3):
        torch.testing.assert_close(result, sum(of_rank(r, 9) for r in range(3)) / 3)


@pytest.mark.parametrize("fault", ["dies", "reports an error"])
def test_a_transfer_that_cannot_end_is_aborted_on_all_ranks(world, fault):
    def main():
        bf.allreduce(mine(1))
        runtime = current()
        if bf.rank() == 2:  # it agrees to the next call, and then does not make it
            transport = runtime.gpus.queues[""].everyone
            transport.allreduce = lambda *_: None
            bf.allreduce(mine(1))
            if fault == "dies":
                runtime.gpus.queues[""]._abort_everywhere = lambda failure: None
                abort(runtime)
                runtime.engine.router.close_local()
                slot.get().runtime = None
                return
            transport._comm._error = "NCCL_ERROR_REMOTE_ERROR"
            runtime.gpus.queues[""]._running.append((runtime.gpus.queues[""].gpu.mark(), 0))
            time.sleep(0.5)
        with raises_soon(bf.PeerLostError, "rank 2"):
            bf.allreduce(mine(1))
            bf.allreduce(mine(1))
        if fault == "dies":
            with contextlib.suppress(bf.PeerLostError):
                bf.shutdown()

    world.run(main, 3)
    assert [each._state for each in world.communicators] == ["aborted"] * 3


def test_an_abort_in_one_group_leaves_the_others_working(world):
    def main():
        row, column = grid(2)
        for group in (row, column):
            bf.allreduce(mine(1), group=group)
        if bf.rank() == 0:
            current().gpus.queues[row.id].everyone.allreduce = lambda *_: 1 / 0
        with raises_soon(bf.PeerLostError, "rank 0", ranks=[0, 1]):
            for _ in range(100):
                bf.allreduce(mine(1), group=row)
        close(bf.allreduce(mine(3), group=column), inputs_of(column, 3).mean(0))

    world.run(main, 4)
    assert [each._state for each in world.communicators].count("aborted") == 2


def test_an_error_on_the_queues_thread_reaches_every_rank(world):
    def main():
        bf.allreduce(mine(1))
        runtime = current()
        if bf.rank() == 1:
            runtime.gpus.queues[""]._drop_finished_work = lambda: 1 / 0
        words = "nccl thread failed with ZeroDivisionError" if bf.rank() else "rank 1"
        with pytest.raises(bf.BluefogError, match=words):
            while True:
                bf.allreduce(mine(1))
        with pytest.raises(bf.BluefogError):
            bf.shutdown()
        runtime.engine.router.close_local()  # as the end of its process would

    world.run(main, 2)


@pytest.mark.parametrize("call", [bf.allreduce, bf.hierarchical_neighbor_allreduce])
def test_a_rank_that_gives_up_after_its_signal_cannot_shift_later_results(world, call):
    def main():
        bf.allreduce(mine(1))
        if bf.rank() == 0:
            bf.init(timeout=0.5)
            with pytest.raises(bf.StallError):
                call(mine(3))
            bf.init(timeout=20)
        for turn in (1, 0):
            bf.barrier()
            if bf.rank() == turn:
                with pytest.raises(bf.BluefogError, match="aborted"):
                    call(mine(3))

    world.run(main, 2)


@pytest.mark.parametrize(
    ("spoil", "is_known_at_once", "text"),
    [
        (lambda world, patch: setattr(world, "gpus", 2), True, "the ranks 0 and 2 share a GPU"),
        (lambda world, patch: patch.setenv("BLUEFOG_OPS_ON_CPU", "1"), True, "OPS_ON_CPU"),
        (
            lambda world, patch: patch.setattr("importlib.util.find_spec", lambda _: None),
            True,
            "no CuPy",
        ),
        (lambda world, patch: setattr(world, "uuid_of", lambda: 0), False, "0 and 1 share a GPU"),
        (lambda world, patch: patch.setattr(nccl, "available", False), False, "cannot load"),
    ],
)
def test_without_nccl_tensors_go_through_the_host(
    world, monkeypatch, caplog, spoil, is_known_at_once, text
):
    def main():
        before = bf.nccl_built()
        checks.training(CPU)
        return before, bf.nccl_built()

    spoil(world, monkeypatch)
    assert world.run(main, 3) == [(not is_known_at_once, False)] * 3
    (line,) = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert "through host memory" in line and text in line and not world.communicators


def test_each_rank_takes_its_gpu_among_the_visible_ones(world):
    def gpus_of(rank, *visible):
        peers = []
        for host, listed in visible:
            world.gpus = len(listed.split(","))
            peers.append({"host": host, **gpu_info(False, listed)})
        return Gpus.from_peers(rank, peers, may_share=False)

    everyone = SimpleNamespace(id="")
    assert gpus_of(0, ("a", "0"), ("a", "1"), ("b", "0")).obstacle(everyone) is None
    assert "0 and 1" in gpus_of(0, ("a", "3,1"), ("a", "1,3")).obstacle(everyone)
    dealt = [gpus_of(rank, *[(host, "4,5") for host in "abab"]) for rank in range(4)]
    assert [each.device().index for each in dealt] == [0, 0, 1, 1]
    world.gpus = 0
    assert dealt[0].device() == CPU
