"""What must hold on GPUs, for any number of ranks. It runs on the stand-in, and on real ones."""

import math

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime.state import current
from tests.support.data import close, mine, mixed, of_all, of_rank, same
from tests.support.dense import MOMENTUM, Inputs, dense_model, nesterov
from tests.support.groups import inputs_of

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LENGTHS = [0, 1, 7, 4096, 70_001]


def averages_in_every_form(device):
    for dtype in [*FLOATS, torch.complex64]:
        for length in LENGTHS:
            x, expected = mine(length, dtype=dtype).to(device), mixed(length, dtype=dtype)
            result = bf.neighbor_allreduce(x)
            assert result.device == x.device
            close(result.cpu(), expected)
            same(bf.neighbor_allreduce(torch.cat([x[:1], x])[min(1, length) :]), result)
            same(bf.wait(bf.neighbor_allreduce_nonblocking([x, mine(3)]))[0], result)
            same(bf.neighbor_allreduce_(x), result)


def idle_ranks_and_pairs(device):
    bf.set_topology("base2")
    x = mine(9).to(device)
    for round in range(len(bf.load_schedule())):
        x = bf.neighbor_allreduce(x, round=round)
    close(x.cpu(), of_all(9).mean(0))
    partner = min(bf.rank() ^ 1, bf.size() - 1)
    close(bf.pair_gossip(mine(9).to(device), partner).cpu(), (mine(9) + of_rank(partner, 9)) / 2)


def global_operations(device):
    rank, size = bf.rank(), bf.size()
    for length in LENGTHS:
        x, everyones = mine(length).to(device), of_all(length)
        close(bf.allreduce(x).cpu(), everyones.mean(0))
        close(bf.reduce_scatter(x).cpu(), everyones.mean(0).tensor_split(size)[rank])
        same(bf.broadcast(x, size - 1).cpu(), everyones[-1])
        same(bf.allgather(x).cpu(), everyones.flatten())
        same(bf.allgather(x[:rank]).cpu(), torch.cat([everyones[r, :r] for r in range(size)]))
        sources = bf.in_neighbor_ranks()
        same(bf.neighbor_allgather(x).cpu(), everyones[sources].flatten())
        close(bf.allreduce_(x, average=False).cpu(), everyones.sum(0))
    large = torch.full((9,), 60_000.0, dtype=torch.float16, device=device)
    same(bf.allreduce(large), large)
    replicas = [mine(5, seed=seed).to(device) for seed in range(1 + rank % 2)]
    everyones = [of_rank(r, 5, seed=seed) for r in range(size) for seed in range(1 + r % 2)]
    for replica in bf.allreduce_replicas_(replicas):
        close(replica.cpu(), torch.stack(everyones).mean(0))


def between_machines(device):
    machines = bf.allgather(torch.tensor(bf.machine_rank(), device=device)).cpu()
    bf.set_machine_topology("full")
    for length in LENGTHS:
        x, near = mine(length).to(device), of_all(length)[machines == bf.machine_rank()]
        close(bf.allreduce(x, is_hierarchical_local=True).cpu(), near.mean(0))
        means = [of_all(length)[machines == m].mean(0) for m in range(bf.machine_size())]
        pull = torch.stack(means).mean(0) - near.mean(0)
        expected = near.mean(0) + pull * machines.bincount().min().item() / len(near)
        close(bf.hierarchical_neighbor_allreduce(x).cpu(), expected)


def streams_keep_their_order_under_load(device):
    """Inputs come late and are spoilt early, and freed memory is filled with rubbish at once."""
    is_real = device.type == "cuda"
    length = 2_000_000 if is_real else 2000
    start, expected = mine(length).to(device), mixed(length).to(device)
    ballast, handles = torch.ones((4096, 4096) if is_real else (1, 1), device=device), []
    for turn in range(12):
        x = start + (ballast @ ballast)[0, 0] * 0 + turn
        handles.append(bf.neighbor_allreduce_nonblocking(x, name=f"turn {turn}"))
        blocking = bf.neighbor_allreduce(x)
        x.fill_(math.nan)
        del x
        [torch.full_like(start, math.nan) for _ in range(3)]
        handles.append(blocking + 0)
    side = torch.cuda.Stream(device) if is_real else None
    for turn in reversed(range(12)):
        close(handles[2 * turn + 1], expected + turn)
        if is_real:
            side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                close(bf.wait(handles[2 * turn]), expected + turn)
        close(bf.wait(handles[2 * turn]), expected + turn)


def disagreements_are_errors(device):
    if bf.size() == 1:
        return
    bf.set_topology("full")
    x, is_odd = mine(8).to(device), bf.rank() == 1
    for call in (bf.neighbor_allreduce_, bf.allreduce_, lambda x: bf.broadcast_(x, 0)):
        with pytest.raises(bf.MismatchError, match=r"\[7\]"):
            call(x[: 8 - is_odd])
        same(x.cpu(), mine(8))
    close(bf.neighbor_allreduce(x).cpu(), of_all(8).mean(0))


def training(device):
    matrix = bf.topology.build("base2", bf.size()).matrix
    for algorithm, period in (
        ("awc", None),
        ("awc", 2),
        ("atc", None),
        ("gradient_allreduce", None),
    ):
        model = torch.nn.Linear(5, 1, bias=False)
        model.weight = torch.nn.Parameter(mine(1, 5).to(device))
        optimizer = bf.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), lr=0.01),
            model,
            algorithm=algorithm,
            global_average_every=period,
        )
        x, data = of_rank(0, 1, 5).expand(bf.size(), 5), of_all(5, seed=1) / 10
        for step in range(4):
            optimizer.zero_grad()
            model(data[bf.rank()].to(device)).square().sum().backward()
            optimizer.step()
            is_mean = algorithm == "gradient_allreduce" or (period and step % 2)
            w = torch.tensor(np.full_like(matrix(), 1 / bf.size()) if is_mean else matrix(step))
            update = 0.02 * (x * data).sum(1, keepdim=True) * data
            x = w @ x - update if algorithm == "awc" else w @ (x - update)
            close(model.weight.detach().cpu()[0], x[bf.rank()])
        with bf.averaged(model):
            close(model.weight.detach().cpu()[0], x.mean(0))
    adam = torch.optim.Adam(model.parameters())
    if bf.rank() == 0:
        adam.step()
    bf.broadcast_optimizer_state(adam, 0)
    moments = adam.state[model.weight]["exp_avg"]
    same(moments, bf.broadcast(moments, 0))


def two_stage_means(device):
    def wrapped(**options):
        model = torch.nn.ParameterList([torch.zeros(n, device=device) for n in (700, 3)])
        inner = torch.optim.SGD(model, lr=1.0)
        options |= {"compression": "8bit", "gain": False, "drift_correction": False}
        optimizer = bf.DistributedOptimizer(inner, model, **options)
        (torch.cat(list(model)) @ mine(703).to(device, torch.float32)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return model, optimizer

    def error(model):
        return (torch.cat(list(model)).detach().cpu() + of_all(703).mean(0)).abs().max()

    for hierarchical in (False, True):
        model, _ = wrapped(algorithm="gradient_allreduce", hierarchical=hierarchical)
        assert error(model) < 0.5
        same(model[0].detach(), bf.broadcast(model[0].detach(), 0))
    model, optimizer = wrapped(algorithm="atc", topology="full", offload_references=True)
    for step in range(7):
        if step == 2 and bf.rank() == 0:  # This rank drops its reference.
            model.load_state_dict(model.state_dict())
        optimizer.step()
    assert error(model) < 3e-3


def compressed_gossip_gives_the_dense_result(device):
    for extra in ({}, {"hierarchical": True}, {"delay": 1, "compression": "sparse:0.25"}):
        options = {"algorithm": "awc", "topology": "base2", "compression": "1bit", **extra}
        machines = bf.allgather(torch.tensor(bf.machine_rank(), device=device)).tolist()
        dense, yes = dense_model(of_all(300), options, machines), torch.ones(bf.size(), 1).bool()
        model = torch.nn.ParameterList([mine(300).to(device)])
        inner = torch.optim.SGD(model, lr=0.1, momentum=MOMENTUM)
        optimizer = bf.DistributedOptimizer(inner, model, broadcast=False, **options)
        for step in range(8):
            model[0].grad = mine(300, seed=step).to(device)
            dense.step(Inputs(of_all(300, seed=step), 0.1 * yes.double(), yes, yes, ~yes))
            optimizer.step()
        close(model[0].detach().cpu(), dense.x[bf.rank()])


def ranks_with_unequal_references_find_each_other_again(device):
    model = torch.nn.ParameterList([mine(300).float().to(device)])
    optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, compression="4bit")
    model[0].data.copy_(mine(300))
    for step in range(30):
        if (bf.rank(), step) == (0, 3):
            for state in optimizer._synchronizer.pipeline.gossip.state.values():
                [each.add_(2) for each in state["links"].values() if each is not None]
        optimizer.step()
        model[0].sum().item()
    assert (model[0].cpu() - of_all(300).mean(0)).abs().max() < 0.5


def offloaded_references_give_the_same_bits(device):
    def train(offloads, **options):
        model = torch.nn.ParameterList([mine(300).float().to(device)])
        options |= {"compression": "1bit", "offload_references": offloads}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model, lr=0.1), model, **options)
        for step in range(5):
            if step == 2:
                optimizer.load_state_dict(optimizer.state_dict())
            model[0].grad = mine(300, seed=step).float().to(device)
            optimizer.step()
        (state,) = optimizer.state_dict()["bluefog"]["pipeline"]["codec"].values()
        assert all(each.is_pinned() == offloads for each in state["links"].values())
        return torch.cat([x.detach().cpu().float() for x in (model[0], *state["links"].values())])

    links = bf.topology.build("full", bf.size())  # The name would give a common reference.
    for options in ({"topology": links}, {"topology": "ring", "broadcast": False, "delay": 1}):
        same(train(True, **options), train(False, **options))


def low_rank_keeps_one_reference_on_gpus_and_hosts(device):
    """The same bits must come from products in TF32, and from a rank that offloads."""
    model = torch.nn.ParameterList(
        [torch.zeros(64, 48, device=device), torch.zeros(9, device=device)]
    )
    options = {"compression": "lowrank:0.2", "offload_references": bf.rank() == 0, "gain": False}
    optimizer = bf.DistributedOptimizer(torch.optim.SGD(model, lr=1), model, **options)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if bf.rank() == 1 else precision)
    try:
        model[0].grad = mine(64, 48).float().to(device)
        for _ in range(30):
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.set_float32_matmul_precision(precision)
    (state,) = optimizer.state_dict()["bluefog"]["pipeline"]["codec"].values()
    reference = state["reference"].cpu().int()
    same(reference, bf.broadcast(reference, 0))
    mean = of_all(64, 48).mean(0)
    assert (model[0].detach().cpu() + mean).norm() < 0.3 * mean.norm()


def a_scaler_skips_only_the_update_that_overflows(device):
    """With a fused optimizer, the GPU decides that by itself."""
    for fused in (False, True):
        model = torch.nn.ParameterList([torch.zeros(3, device=device)])
        inner = torch.optim.SGD(model, lr=1, fused=fused)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm="atc", topology="full")
        scaler, expected = torch.amp.GradScaler(device.type, init_scale=4), 0
        for step in range(3):
            factors = [math.inf if (r, step) == (0, 1) else r + 1 for r in range(bf.size())]
            optimizer.zero_grad()
            scaler.scale(model[0].sum() * factors[bf.rank()]).backward()
            scaler.step(optimizer)
            scaler.update()
            expected -= sum(filter(math.isfinite, factors)) / bf.size()
            torch.testing.assert_close(model[0].detach().cpu(), torch.full((3,), expected))
        assert scaler.get_scale() == (4 if bf.rank() else 2) and not hasattr(inner, "found_inf")


def loaded_weights_stay_and_a_bad_batch_is_ignored(device):
    for through_data in (False, True):
        model = torch.nn.Linear(300, 1, bias=False, device=device)
        options = {"outer_optimizer": nesterov, "local_steps": 2}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model, **options)
        for step in range(8):
            if step == 3:
                (model.weight.data if through_data else model.weight.detach()).fill_(7)
            optimizer.zero_grad()
            factor = math.nan if (bf.rank(), step) == (0, 5) else 0
            (model(torch.ones(300, device=device)) * factor).backward()
            optimizer.step()
        torch.testing.assert_close(model.weight.detach().cpu(), torch.full((1, 300), 7.0))


def nan_in_a_parameter_reaches_no_other_rank(device):
    for options in ({}, {"compression": "1bit"}, {"algorithm": "gradient_allreduce"}):
        model = torch.nn.Conv2d(3, 100, 2, device=device)
        if not options:  # The kernels leave such a tensor to torch.
            model.to(memory_format=torch.channels_last)
        inner = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
        optimizer = bf.DistributedOptimizer(inner, model, **options)
        for step in range(6):
            if (bf.rank(), step) == (1, 2):
                model.weight.data[7] = model.bias.data[9] = math.nan
            optimizer.zero_grad()
            model(torch.ones(1, 3, 2, 2, device=device)).square().mean().backward()
            optimizer.step()
            if bf.rank() != 1 or step > 2:
                assert all(each.isfinite().all() for each in model.parameters())
        assert bf.consensus_distance(model) <= (1e-5 if "algorithm" in options else 0.1)


def an_abort_mixes_nothing(device):
    """Rank 1 agrees to an exchange and then sends nothing. NCCL is of no use afterwards."""
    model = torch.nn.ParameterList([mine(70_001).to(device)])
    optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, topology="full")
    optimizer.step()
    bf.allreduce(model[0].detach())
    model[0].data.copy_(mine(70_001))
    bf.init(timeout=20 if bf.rank() else 1)
    if bf.rank() == 1:
        current().gpus.queue_of(current().world).everyone.exchange = lambda *_: None
    with pytest.raises(bf.BluefogError):
        for _ in range(2):  # The first step may run ahead of its transfer.
            optimizer.step()
    bf.init(timeout=20)
    same(model[0].detach().cpu(), mine(70_001))


def windows_go_through_the_host(device):
    x = mine(70_001).to(device)
    bf.win_create(x, "x")
    bf.win_put(x, "x")
    bf.barrier()
    assert bf.win_update("x") is x and bf.win_free()
    close(x.cpu(), mixed(70_001))


def overlapping_groups(device):
    everyone = list(range(bf.size()))
    groups = [bf.new_group(everyone[1:] or [0]), bf.new_group(everyone[::2])]
    started = []
    for seed, group in enumerate(groups):
        if (rank := bf.rank(group)) < 0:
            continue
        bf.set_topology("directed_ring", group=group)
        x, inputs = mine(70_001, seed=seed).to(device), inputs_of(group, 70_001, seed=seed)
        mean, last = inputs.mean(0), len(inputs) - 1
        started += [
            (
                bf.neighbor_allreduce_nonblocking(x, group=group),
                (inputs[rank] + inputs[rank - 1]) / 2,
            ),
            (bf.allreduce_nonblocking(x, group=group), mean),
            (bf.broadcast_nonblocking(x, last, group=group), inputs[last]),
            (bf.allgather_nonblocking(x, group=group), inputs.flatten()),
            (bf.reduce_scatter_nonblocking(x, group=group), mean.tensor_split(last + 1)[rank]),
        ]
        close(
            bf.pair_gossip(x, last - rank, group=group).cpu(),
            (inputs[rank] + inputs[last - rank]) / 2,
        )
    for handle, expected in reversed(started):
        close(bf.wait(handle).cpu(), expected)


CHECKS = [
    idle_ranks_and_pairs,  # first, so that NCCL is set up in a round that may leave a rank idle
    averages_in_every_form,
    global_operations,
    between_machines,
    overlapping_groups,
    streams_keep_their_order_under_load,
    disagreements_are_errors,
    training,
    compressed_gossip_gives_the_dense_result,
    two_stage_means,
    ranks_with_unequal_references_find_each_other_again,
    offloaded_references_give_the_same_bits,
    low_rank_keeps_one_reference_on_gpus_and_hosts,
    a_scaler_skips_only_the_update_that_overflows,
    loaded_weights_stay_and_a_bad_batch_is_ignored,
    nan_in_a_parameter_reaches_no_other_rank,
    windows_go_through_the_host,
]


def run_all(device):
    for check in CHECKS:
        bf.init()
        check(device)
    return bf.nccl_built()
