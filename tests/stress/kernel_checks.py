"""Runs the kernel on memory of exactly the right size, so that a sanitizer sees any excess."""

import ctypes
import itertools
import sys
from array import array

import numpy as np
import torch

from bluefog_lite.compute import _kernel, _quantize
from tests.compute.support import FLOATS, check_quantizers, in_order
from tests.support.mutations import check_damaged_rings

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]

LENGTHS = [*range(10), 15, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257, 1031]
SHIFTS = [0, 1, 2, 4, 8, 15, 32, 63]  # in bytes, so also within an element


class Placed:
    """These bytes, `shift` bytes after a cache line begins, and at the very end of their block."""

    def __init__(self, data, shift):
        self._block, self._shift = ctypes.c_void_p(), shift
        assert _libc.posix_memalign(ctypes.byref(self._block), 64, shift + len(data)) == 0
        self._whole = _kernel.view(self._block.value, shift + len(data))
        self._whole[:] = b"\x55" * shift + data
        self.address, self.view = self._block.value + shift, self._whole[shift:]

    def holds(self, data):
        return self._whole.tobytes() == b"\x55" * self._shift + data

    def __del__(self):
        _libc.free(self._block)


def raw(tensor):
    return tensor.view(torch.uint8).numpy().tobytes() if len(tensor) else b""


def check(dtype, length, count, shifts, threads=1):
    kind, numbers = FLOATS.index(dtype), np.random.default_rng(length)
    terms = [torch.from_numpy(numbers.normal(size=length)).to(dtype) for _ in range(count + 1)]
    weights, (*inputs, own) = tuple(numbers.normal(size=count)), map(raw, terms)
    mixed, added = raw(in_order(terms[:-1], weights, 3)), raw(in_order(terms, (*weights, 1), 1))
    for shift, bypass_cache in itertools.product(shifts, [False, True]):
        case = dtype, length, count, shift, bypass_cache
        placed = [Placed(data, (shift + 7 * i) % 64) for i, data in enumerate(inputs)]
        views, out = [each.view for each in placed], Placed(own, shift)
        table = array("Q", [out.address, 0, len(own)])
        _kernel.scatter_add(table, views, weights, kind, threads)
        assert out.holds(added), case
        _kernel.mix(out.view, views, weights, 3, kind, threads, bypass_cache)
        assert out.holds(mixed), case
        _kernel.mix(views[0], views, weights, 3, kind, threads, bypass_cache)
        assert placed[0].holds(mixed), case
        _kernel.gather(table, None, kind, threads, False)
        odd = max(len(own) - 1, 0)
        copy = Placed(bytes(odd), 63 - shift)
        table = array("Q", [out.address + len(own) - odd, 0, odd])
        _kernel.gather(table, copy.view, kind, threads, bypass_cache)
        assert copy.holds(mixed[1:]), case


def kernel():
    for name in _kernel.instruction_sets():
        _kernel.use(name)
        for dtype in FLOATS:
            for length, count in itertools.product(LENGTHS, [1, 2, 5]):
                check(dtype, length, count, SHIFTS)
            check(dtype, (7 << 20) // dtype.itemsize + 1, 2, [0, 9], threads=3)
        _quantize.use(name)
        check_quantizers(torch.device("cpu"))
        print(name, "is right")
    assert check_damaged_rings(1, 3000) > 500


def overrun():
    short = Placed(bytes(60), 0)
    view = _kernel.view(short.address, 64)
    _kernel.mix(view, [view], (1.0,), 1, 0, 1, False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
