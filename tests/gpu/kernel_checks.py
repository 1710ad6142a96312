"""The CUDA kernels must give the bits of torch's own operations on the CPU."""

import numpy as np
import torch

import bluefog_lite as bf
from bluefog_lite.compute import sign
from bluefog_lite.compute.buffer import bytes_of
from bluefog_lite.compute.gpu.kernels import MAX_INPUTS, TYPE_PAIRS, mix
from bluefog_lite.compute.mixing import Mixer, factors, mix_with_torch
from bluefog_lite.compute.pool import Pool
from bluefog_lite.compute.scattered import Scattered
from bluefog_lite.optim.corrections import drift
from tests.support.data import close, of_rank, same


def check_kernel(device):
    def on_gpu(inputs, weights, in_place):
        flats = [each.view(torch.uint8).to(device, copy=True) for each in inputs]
        out = flats[-1] if in_place else torch.empty_like(flats[0])
        mix(out, flats, weights, inputs[0].dtype)
        return out.cpu().view(inputs[0].dtype)

    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        cases = [
            [of_rank(r, n, dtype=dtype) for r in range(1 + n % 5)] for n in (1, 7, 9, 4099, 20_002)
        ]
        if dtype.itemsize == 2:  # every value, with the subnormal and the infinite ones
            every = torch.arange(-(2**15), 2**15).short().view(dtype)
            cases.append([every, every.roll(1), every.flip(0)])
        for turn, inputs in enumerate(cases):
            for weights in ([1 / len(inputs)] * len(inputs), of_rank(9, len(inputs)).tolist()):
                expected = torch.empty_like(inputs[0])
                mix_with_torch(
                    bytes_of(expected), list(map(bytes_of, inputs)), factors(weights), dtype
                )
                result = on_gpu(inputs, factors(weights), in_place=turn % 2)
                torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    many = [torch.full((5,), float(r)) for r in range(2 * MAX_INPUTS + 3)]
    same(on_gpu(many, factors([1 / len(many)] * len(many)), True), many[MAX_INPUTS + 1])


def check_gathering_and_scattering(device):
    """The lengths put tensors on both sides of a block's end, and at every alignment."""
    shapes = [(8192,), (8200,), (0,), (3,), (20_001,), (5, 7), (1,), (4,), (9000,)]
    for dtype, flat_type in sorted(TYPE_PAIRS, key=str):
        given = [of_rank(rank, *shape, dtype=dtype) for rank, shape in enumerate(shapes)]
        tensors = [each.to(device, copy=True) for each in given]
        for each in (given, tensors):
            each[5], each[8] = each[5].T, each[8][1:]
        x, values = Scattered(tensors, Mixer()), torch.cat([each.flatten() for each in given])
        same(x.flat_on(device, flat_type).cpu(), values.to(flat_type))
        rows = of_rank(9, 2, len(values), dtype=flat_type)  # The second row is not aligned.
        wide = rows.to(torch.promote_types(dtype, torch.float32))
        versions = [each._version for each in tensors]
        x.add_flats(list(rows.to(device)), [0.25, -1.5])
        same(x.flat_on(device).cpu(), (wide[0] * 0.25 + wide[1] * -1.5 + values).to(dtype))
        assert all(each._version > old for each, old in zip(tensors, versions, strict=True))
        x.assign_flat(rows[0].to(device))
        same(torch.cat([each.flatten() for each in tensors]).cpu(), rows[0].to(dtype))


def check_signs(device):
    lengths, compressor = [300, 0, 5, 9001], bf.Sign()
    values, estimate, pull, *others = of_rank(0, 5, sum(lengths), dtype=torch.float32)
    values[7] = torch.nan
    x = Scattered([each.to(device, copy=True) for each in values.split(lengths)], Mixer())
    state = torch.stack([estimate, pull]).to(device)
    assert sign.has_kernels(x, state)
    own, expected = sign.encode(x, state), compressor.compress((values - estimate).nan_to_num())
    same(own[0].cpu(), expected[0])
    close(own[1].cpu(), expected[1])
    messages, weights = list(map(compressor.compress, others)), [0.25, 0.5]
    received = [torch.cat(field).to(device) for field in zip(*messages, strict=True)]
    sign.apply(x, state, own, received, weights, 0.2)
    mine, *theirs = (compressor.decompress(each, values) for each in (expected, *messages))
    pull = pull + sum(w * (each - mine) for w, each in zip(weights, theirs, strict=True))
    close(state.cpu(), torch.stack([estimate + mine, pull]))
    torch.testing.assert_close(x.flat_on(device).cpu(), values + 0.2 * pull, equal_nan=True)


def check_drift(device):
    """The kernels take only float32, so torch's own operations give the result in float64."""

    def run(dtype):
        parameters, corrections = [], []
        for at, length in enumerate([8200, 0, 3, 20_001, 9, 12]):
            x, correction, gradient = (each.to(device, dtype) for each in of_rank(at, 3, length))
            x.grad = None if at == 4 else gradient / 8
            if at == 5:  # No kernel can take this gradient.
                x.grad = x.grad.repeat_interleave(2)[::2]
            parameters.append(x)
            corrections.append(correction)
        corrected = drift.Corrected(parameters, corrections)
        assert corrected.correction_addresses().any() == (dtype == torch.float32)
        sizes, signs = np.array([[0.5, 1, 1, 2, 0, 1], [1, 1, 1, -1, 1, 1]])
        terms = drift.Terms(corrected, np.full(6, 0.1), sizes, np.arange(6) != 2, signs, 1.5)
        corrections[0].data = corrections[0].clone()  # As `share_memory_` would, this moves it.
        gradients = [x.grad for x in parameters if x.grad is not None]
        before, parts = torch.cat(gradients), drift.correct_gradients(terms, Pool())
        seen = torch.cat(gradients)
        drift.restore_gradients(terms, parts)
        torch.testing.assert_close(torch.cat(gradients), before)
        drift.correct_parameters(terms, parts)
        bucket = Scattered(parameters, Mixer())
        middle = bucket.is_native() and bucket.part(4 * dtype.itemsize, 8253 * dtype.itemsize)
        for part in None, middle or None:
            with drift.learning(terms, drift.Pace(0.2, 3, 4.5), Pool(), part):
                for at, x in enumerate(parameters):
                    x.add_(of_rank(at, len(x), seed=1).to(device) / 4)
                parameters[0][5] = torch.inf
        drift.learn(terms, parameters, drift.Pace(0.1, 1, 1))
        return torch.cat([seen, *parameters, *corrections]).cpu().float()

    torch.testing.assert_close(run(torch.float32), run(torch.float64), rtol=1e-5, atol=1e-4)
