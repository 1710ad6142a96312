"""The library's GPU code, on ranks that are threads and GPUs that are stood in for."""

import importlib
import logging
import os
import threading
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.backends.nccl.setup import Gpus, gpu_info
from bluefog_lite.optim.gossip.offloading import Shelf
from tests.compute.support import check_quantizers
from tests.gpu import checks
from tests.gpu.kernel_checks import (
    check_drift,
    check_gathering_and_scattering,
    check_kernel,
    check_signs,
)
from tests.gpu.stand_in import nccl
from tests.gpu.stand_in.world import World, on_host
from tests.gpu.step_counts import CASES, count_a_step
from tests.support.data import close, mine, mixed, of_all, of_rank, raises_soon, same
from tests.support.everywhere import CHECKS
from tests.support.internals import matcher
from tests.support.parts import half_under_stress, under_stress
from tests.support.rotating import check_rotations
from tests.support.training import TEXTBOOK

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
    check_kernel(CPU)
    check_gathering_and_scattering(CPU)


def test_the_quantizers_source_gives_the_same_bits(world, monkeypatch):
    monkeypatch.delattr("bluefog_lite.compute.quantizer.Quantizer._pack")
    monkeypatch.delattr("bluefog_lite.compute.quantizer.Quantizer.unpack")
    check_quantizers(CPU)


def test_the_kernels_of_sign_and_of_the_drift_correction(world):
    check_signs(CPU)
    check_drift(CPU)


def test_the_rotations_source_gives_the_same_bits(world):
    check_rotations(CPU)


@pytest.mark.parametrize(("size", "ranks_per_machine"), [(3, ""), *under_stress((1, ""), (5, "3"))])
def test_the_checks_for_real_gpus(world, monkeypatch, size, ranks_per_machine):
    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", ranks_per_machine)
    assert world.run(lambda: checks.run_all(CPU), size) == [True] * size
    members = size + (size - 1 or 1) + (size + 1) // 2  # This counts the world and two groups.
    assert len(world.communicators) == members * (2 if ranks_per_machine else 1)


@pytest.mark.parametrize("module", half_under_stress(AS_ON_THE_HOST))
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


@pytest.mark.parametrize("size", [1, 2, 3])
def test_work_is_launched_without_a_wait_or_a_periodic_poll(world, monkeypatch, size):
    monkeypatch.setattr("bluefog_lite.engine.progress._POLL_EVERY", 600)
    monkeypatch.setattr("bluefog_lite.backends.nccl.queue._IDLE_SLEEP", 600)

    def main():
        bf.allreduce(mine(1))
        meeting.wait(20)
        handle = bf.allreduce_nonblocking_(mine(9))
        deadline = time.monotonic() + 20
        while not handle._operation.done:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        close(handle.wait(), of_all(9).mean(0))
        bf.allreduce_nonblocking(mine(9))  # Nobody waits for it.

    meeting = threading.Barrier(size)
    world.run(main, size)
    assert {each._state for each in world.communicators} == {"destroyed"}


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
        return Gpus.from_peers(rank, peers)

    everyone = SimpleNamespace(id="")
    assert gpus_of(0, ("a", "0"), ("a", "1"), ("b", "0")).obstacle(everyone) is None
    assert "0 and 1" in gpus_of(0, ("a", "3,1"), ("a", "1,3")).obstacle(everyone)
    dealt = [gpus_of(rank, *[(host, "4,5") for host in "abab"]) for rank in range(4)]
    assert [each.device().index for each in dealt] == [0, 0, 1, 1]
    world.gpus = 0
    assert dealt[0].device() == CPU


@pytest.mark.parametrize("variable", ["NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"])
def test_ranks_may_share_a_gpu_if_nccl_allows_it(world, variable):
    def info(rank):
        value = f"host{rank}" if variable == "NCCL_HOSTID" else "1"
        with mock.patch.dict(os.environ, {variable: value}), mock.patch("os.getpid", lambda: rank):
            return {"host": "a", **gpu_info(False, "0")}

    world.gpus = 1
    assert Gpus.from_peers(0, [info(0), info(1)]).first_obstacle is None
    world.nccl_version = 23002  # It would ignore the second variable, and refuse to start.
    obstacle = Gpus.from_peers(0, [info(0), info(1)]).first_obstacle
    assert obstacle == (None if variable == "NCCL_HOSTID" else "the ranks 0 and 1 share a GPU")


@pytest.mark.parametrize(
    ("case", "most_bytes"), list(zip(CASES.values(), [9, 8, 9, 7, 7.3, 6.5, 7.8, 9.4], strict=True))
)
def test_the_cost_of_a_step_does_not_depend_on_the_number_of_parameters(case, most_bytes):
    def count(tensors):
        with World() as world:
            return count_a_step(world, tensors, 40_960 // tensors, **case, **TEXTBOOK)

    few, many = count(4), count(16)
    assert many["waits"] == 0 and 4 < many["bytes"] <= most_bytes + 0.4
    assert many["transfers"] == few["transfers"] <= 4
    # A table may have to be uploaded anew, and only a step that runs ahead checks its receipt.
    assert 0 < many["launches"] <= few["launches"] + 5
    assert 0 < many["calls"] <= few["calls"] + 11


def test_offloaded_references_need_no_wait(world):
    counts = count_a_step(world, 2, 2048, compression="1bit", offload_references=True)
    assert counts["waits"] == 0


def test_one_offloaded_reference_at_a_time_is_on_the_gpu(world, monkeypatch):
    fetch, here = Shelf.fetch, threading.local()

    def watched(shelf, kept, bucket):
        copy = fetch(shelf, kept, bucket)
        here.copies.append(weakref.ref(copy))
        assert not kept.is_cuda and copy.is_cuda
        assert all(each() is None or each() is copy for each in here.copies)
        return copy

    def main():
        model, here.copies = torch.nn.ParameterList([torch.ones(300)]), []
        options = {"compression": "1bit", "topology": "full", "offload_references": True}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, **options)
        for _ in range(2):
            optimizer.step()
            assert here.copies and not any(each() is not None for each in here.copies)

    monkeypatch.setattr(Shelf, "fetch", watched)
    world.run(main, 3)


def test_low_rank_never_waits_for_the_stream(world):
    counts = count_a_step(world, 4, (64, 48), compression="lowrank:0.1")
    assert counts["waits"] == 0


def test_compressed_gradients_never_wait_for_the_stream(world):
    counts = count_a_step(world, 40, 1024, algorithm="gradient_allreduce", compression="4bit")
    assert counts["waits"] == 0 and counts["launches"] < 20 and counts["bytes"] < 5


@pytest.mark.parametrize("case", [{}, {"scaler": True}, {"algorithm": "atc"}], ids=str)
@pytest.mark.parametrize("steps", [3, 14])
def test_the_gain_and_the_drift_correction_never_wait_for_the_gpu(world, case, steps):
    counts = count_a_step(world, 4, 1000, steps=steps, **case)
    assert counts["waits"] == 0
    assert (counts["bytes"] > 20) == (steps == 14)  # Only then is the drift correction at work.
