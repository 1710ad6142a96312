import io
import math
import random
import warnings

import networkx as nx
import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support.data import (
    LARGE,
    LENGTHS,
    close,
    mine,
    mixed,
    my_row_of,
    next_operation_works,
    of_all,
    of_rank,
    same,
)
from tests.support.everywhere import everywhere

VARIANTS = [
    bf.neighbor_allreduce,
    lambda x, **options: bf.neighbor_allreduce_(x.clone(), **options),
    lambda x, **options: bf.wait(bf.neighbor_allreduce_nonblocking(x, **options)),
    lambda x, **options: bf.synchronize(bf.neighbor_allreduce_nonblocking_(x.clone(), **options)),
    lambda x, **options: bf.neighbor_allreduce([x], **options)[0],
]


def random_matrix(generator, size):
    """Return weights of both signs, in which some ranks may have no sources or no destinations."""
    return generator.normal(size=(size, size)) * (generator.random((size, size)) < 0.5)


def check_random_graphs(seeds, lengths):
    rank, size = bf.rank(), bf.size()
    for seed in seeds:
        generator = np.random.default_rng(seed)
        receiving, sending = random_matrix(generator, size), generator.normal(size=(size, size))
        length, average = generator.choice(lengths), VARIANTS[seed % len(VARIANTS)]
        x, everyones = mine(length, seed=seed), of_all(length, seed=seed)

        bf.set_topology(nx.DiGraph(receiving.T), is_weighted=True)
        close(average(x), my_row_of(receiving, everyones))

        result = average(
            x,
            self_weight=0.25,
            src_weights={j: receiving[rank, j] for j in np.flatnonzero(receiving[rank])},
            dst_weights={i: sending[i, rank] for i in np.flatnonzero(receiving[:, rank])},
        )
        close(result, my_row_of(0.25 * np.eye(size) + receiving * sending, everyones))


@everywhere
def test_random_weighted_graphs_give_the_dense_product():
    warnings.filterwarnings("ignore", "the (weights|topology)")
    check_random_graphs(range(20), [1, 100, 8192, 8193, 40_000])


@pytest.mark.filterwarnings("ignore:the (weights|topology)")
@pytest.mark.parametrize("size", [1, 2, 3, 7, 12])
def test_random_graphs_on_any_number_of_ranks(size):
    bf.simulate(lambda: check_random_graphs(range(100 * size, 100 * size + 10), [5, 9000]), size)


@everywhere
def test_every_name_follows_its_matrices():
    for name in bf.topology.names():
        bf.set_topology(name)
        x, everyones = mine(5), of_all(5)
        for t in range(4):
            matrix = bf.topology.build(name, bf.size()).matrix(t)
            x = bf.neighbor_allreduce(x, round=t)
            everyones = torch.from_numpy(matrix) @ everyones
        close(x, everyones[bf.rank()])


@everywhere
def test_a_long_chain_of_results():
    matrix = torch.from_numpy(bf.load_schedule().matrix())
    # The inline messages add up to nine ring buffers and twice the credit. The large ones are big
    # and many enough for a whole period of CacheBypassTuner.
    for length, rounds in ((4000, 150), (33_000, 264)):
        x, offsets = mine(length), torch.zeros(4, dtype=torch.float64)
        for t in range(rounds):
            x = bf.neighbor_allreduce(x.add_(t * bf.rank()))
            offsets = matrix @ (offsets + t * torch.arange(4))
        close(x, my_row_of(matrix.matrix_power(rounds), of_all(length)) + offsets[bf.rank()])


@everywhere
def test_all_float_types():
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex128):
        for length in LENGTHS:
            close(bf.neighbor_allreduce(mine(length, dtype=dtype)), mixed(length, dtype=dtype))


@everywhere
def test_sums_near_the_maximum_do_not_overflow():
    bf.set_topology("full")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x = torch.full((100,), 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 1), dtype=dtype)
        same(bf.neighbor_allreduce(x), x)
        same(bf.allreduce(x), x)


@everywhere
def test_any_layout_gives_the_values_of_the_contiguous_case():
    layouts = [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: x.requires_grad_(),
        lambda x: torch.nn.Parameter(x),
        lambda x: torch._neg_view(-x),
    ]
    for shape in ((2, 3, 4, 5), (8, 9, 20, 21)):
        for turn in range(len(layouts)):
            x = layouts[(turn + bf.rank()) % len(layouts)](mine(*shape))
            result = bf.neighbor_allreduce(x)
            close(result, mixed(*shape))
            assert not result.requires_grad and result.is_contiguous()
            assert bf.neighbor_allreduce_(x) is x
            close(x.detach(), mixed(*shape))
    close(bf.neighbor_allreduce(mine(3).expand(2, 3)), mixed(3).expand(2, 3))
    conjugate = mine(3, dtype=torch.complex128).conj()
    close(bf.neighbor_allreduce(conjugate), mixed(3, dtype=torch.complex128).conj())
    for average in VARIANTS:
        close(average(mine()), mixed())
        assert average(torch.empty(0, 3)).shape == (0, 3)


@everywhere
def test_a_list_travels_as_one():
    specs = [((3, 5), torch.float32), ((), torch.float64), ((0,), torch.float16)]
    specs += [((LARGE,), torch.bfloat16), ((7,), torch.float32)]
    for chosen in (specs, specs[:3], []):
        tensors = [mine(*shape, dtype=dtype) for shape, dtype in chosen]
        expected = [mixed(*shape, dtype=dtype) for shape, dtype in chosen]
        results = bf.neighbor_allreduce(tuple(tensors))
        assert bf.neighbor_allreduce_(tensors) is tensors
        for result, overwritten, truth in zip(results, tensors, expected, strict=True):
            close(result, truth)
            close(overwritten, truth)
            assert result.untyped_storage().nbytes() == truth.nbytes


@everywhere
def test_each_weight_goes_to_its_rank():
    bf.set_topology("full")
    rank = bf.rank()
    for length in LENGTHS:
        a, b = (rank + 3) % 4, (rank + 1) % 4
        expected = mine(length) + 0.5 * of_rank(a, length) + 0.2 * of_rank(b, length)
        weights = {np.int64(a): np.float64(0.5), b: 0.2}  # a subset of the in-neighbors
        close(bf.neighbor_allreduce(mine(length), self_weight=1, src_weights=weights), expected)
        old = {"neighbor_weights": weights, "send_neighbors": iter([a, b])}
        close(bf.neighbor_allreduce(mine(length), self_weight=1, **old), expected)
        alone = bf.neighbor_allreduce(mine(length), self_weight=2, src_weights={}, dst_weights=[])
        close(alone, 2 * mine(length))


@everywhere
def test_outstanding_operations_in_any_order():
    rank = bf.rank()
    cases = [(shift, length) for shift in (1, 2, 3) for length in LENGTHS]
    random.Random(rank).shuffle(cases)
    handles = {
        (shift, length): bf.neighbor_allreduce_nonblocking(
            mine(length),
            self_weight=1,
            src_weights={(rank - shift) % 4: 1},
            dst_weights={(rank + shift) % 4: shift},
            name=f"{shift} {length}",
        )
        for shift, length in cases
    }
    for (shift, length), handle in reversed(handles.items()):
        close(bf.wait(handle), mine(length) + shift * of_rank((rank - shift) % 4, length))
        assert bf.wait(handle) is bf.wait(handle) and bf.poll(handle)


@everywhere
def test_over_a_thousand_outstanding_with_more_than_twice_the_credit():
    x, expected, count = mine(512), mixed(512), 1100
    order = range(count) if bf.rank() % 2 else reversed(range(count))
    handles = {i: bf.neighbor_allreduce_nonblocking(x + i, name=str(i)) for i in order}
    results = torch.stack([bf.wait(handles[i]) for i in range(count)])
    close(results, expected + torch.arange(count)[:, None])


@everywhere
def test_small_averages_in_one_order_however_they_are_finished():
    # Together they overfill a ring buffer, and use more than half of the credit but not all of it.
    x, expected, count = mine(384), mixed(384), 350
    for order in (range(count), reversed(range(count)), range(0, count, 7)):
        handles = [bf.neighbor_allreduce_nonblocking(x + i) for i in range(count)]
        for i in order:
            while i % 5 == bf.rank() and not bf.poll(handles[i]):
                pass
            assert abs(bf.wait(handles[i]) - i - expected).max() < 1e-9
        close(bf.neighbor_allreduce(x.view(4, 1, -1)).view(-1), expected)


@everywhere
def test_a_handle_that_is_only_polled_finishes():
    for length in LENGTHS:
        x = mine(length)
        handle = bf.neighbor_allreduce_nonblocking_(x)
        while not bf.poll(handle):
            pass
        close(x, mixed(length))


@everywhere
def test_the_input_may_be_overwritten_as_soon_as_the_call_returns():
    for length in LENGTHS:
        twice = my_row_of(np.linalg.matrix_power(bf.load_schedule().matrix(), 2), of_all(length))
        for _ in range(5):
            x = mine(length)
            handle = bf.neighbor_allreduce_nonblocking(x)
            x.fill_(math.nan)
            once = bf.wait(handle)
            result = bf.neighbor_allreduce(once)
            once.fill_(math.nan)
            close(result, twice)


@everywhere
def test_later_calls_do_not_overwrite_a_result_that_is_still_in_use():
    view = bf.neighbor_allreduce(mine(LARGE))[5:10]
    parameter = torch.nn.Parameter(torch.empty(0, dtype=torch.float64))
    with torch.no_grad():
        parameter.set_(bf.neighbor_allreduce(mine(LARGE, seed=1)))
    array = bf.neighbor_allreduce(mine(LARGE, seed=2)).numpy()
    for seed in range(3, 8):
        latest = bf.neighbor_allreduce(mine(LARGE, seed=seed))
    close(view, mixed(LARGE)[5:10])
    close(parameter.detach(), mixed(LARGE, seed=1))
    close(torch.from_numpy(array), mixed(LARGE, seed=2))
    torch.save(latest, file := io.BytesIO())
    assert file.tell() < latest.nbytes + 4096
    same(torch.load(io.BytesIO(file.getvalue())), latest)


@everywhere
def test_autograd_notices_an_average_in_place():
    weight = mine(3).requires_grad_()
    loss = weight.square().sum()
    bf.neighbor_allreduce_(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        close(bf.neighbor_allreduce_(mine(LARGE)), mixed(LARGE))


@everywhere
def test_bad_arguments_are_named_and_harm_nothing():
    x = torch.ones(3)
    weights = {"self_weight": 0.5, "src_weights": {}}
    for error, match, tensor, options in [
        (TypeError, "int64", torch.ones(3, dtype=torch.int64), {}),
        (TypeError, "ndarray", np.ones(3), {}),
        (TypeError, "only tensors", [x, 1.0], {}),
        (TypeError, "dense", x.to_sparse(), {}),
        (TypeError, "no memory", x.to("meta"), {}),
        (TypeError, "name", x, {"name": 3}),
        (TypeError, "round", x, {"round": 0.5}),
        (TypeError, "src_weight", x, {"src_weight": {}}),
        (ValueError, "together", x, {"self_weight": 1}),
        (ValueError, "together", x, {"dst_weights": []}),
        (ValueError, "self_weight.*nan", x, {**weights, "self_weight": math.nan}),
        (ValueError, "src_weights.*inf", x, {**weights, "src_weights": {0: math.inf}}),
        (ValueError, "src_weights names 4", x, {**weights, "src_weights": {4: 1}}),
        (ValueError, "in-neighbors", x, {**weights, "src_weights": {(bf.rank() + 1) % 4: 1}}),
        (TypeError, "src_weights must map", x, {**weights, "src_weights": [1]}),
        (TypeError, "src_weights has '1'", x, {**weights, "src_weights": {0: "1"}}),
        (ValueError, "dst_weights names -1", x, {**weights, "dst_weights": [-1]}),
        (ValueError, "dst_weights.*more than once", x, {**weights, "dst_weights": [1, 1]}),
        (TypeError, "dst_weights has 1.5", x, {**weights, "dst_weights": [1.5]}),
        (ValueError, "itself", x, {**weights, "dst_weights": [bf.rank()]}),
        (TypeError, "only one", x, {**weights, "neighbor_weights": {}}),
    ]:
        with pytest.raises(error, match=match):
            bf.neighbor_allreduce(tensor, **options)
    with pytest.raises(ValueError, match="expanded"):
        bf.neighbor_allreduce_(x.expand(2, 3))
    with pytest.raises(TypeError, match="handle"):
        bf.wait(3)
    next_operation_works()


def test_a_changing_schedule_needs_the_round_and_may_leave_a_rank_alone():
    def main():
        bf.set_topology("base2")
        with pytest.raises(ValueError, match="round=t"):
            bf.neighbor_allreduce(mine(2))
        return bf.neighbor_allreduce(mine(2), round=0)

    same(bf.simulate(main, 3)[2], of_rank(2, 2))
