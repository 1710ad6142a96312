"""The CUDA kernel must give the bits of torch's own operations on the CPU."""

import torch

from bluefog_lite.compute.buffer import bytes_of
from bluefog_lite.compute.gpu import KERNEL_NAMES, MAX_INPUTS
from bluefog_lite.compute.mixing import factors, mix_with_torch
from tests.support.data import of_rank, same


def check_kernel(gpu):
    def on_gpu(inputs, weights, in_place):
        flats = [each.view(torch.uint8).to(gpu.device, copy=True) for each in inputs]
        with gpu.working(gpu.take_over(flats)):
            out = flats[-1] if in_place else gpu.empty(len(flats[0]))
            gpu.mix(out, flats, weights, inputs[0].dtype)
            done = gpu.mark()
        gpu.hand_back([out], done)
        return out.cpu().view(inputs[0].dtype)

    for dtype in KERNEL_NAMES:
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
