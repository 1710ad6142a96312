"""Starts a mean of compressed messages, for the optimizers. It is not a public operation."""

import zlib
from collections.abc import Callable

import torch

from bluefog_lite.api.calls import begin
from bluefog_lite.backends import host
from bluefog_lite.backends.layout import layout_for
from bluefog_lite.backends.two_stage import TwoStageMean
from bluefog_lite.compute.rotation import blocks_in, row_bytes
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Group
from bluefog_lite.transport.base import MAX_BODY_BYTES

_MOST_PIECES = 8  # A longer message takes more time to flow than its round trips do.


class PendingMean:
    """A two-stage mean that has been started.

    Over a network, a slice that fits inside its message takes one trip, and a larger one takes
    three. So a short mean is cut into pieces whose slices fit, and which all travel at once.

    Args:
        tensors: What the rows stand for. The ranks compare their shapes.
        bits: The bits for each value of a compressed result, which decide where to cut.
        average: That of `TwoStageMean`, with the number of the piece as one more argument.
        token: That of `TwoStageMean`. With a token, the result has the same form as the rows.
        is_followed: That of `Call`.
    """

    @guarded
    def __init__(
        self,
        group: Group,
        name: str,
        tensors: list[torch.Tensor],
        rows: torch.Tensor,
        bits: int,
        average: Callable[[torch.Tensor, torch.Tensor, float, int, int], None],
        token: int | None = None,
        hierarchical: bool = False,
        is_followed: bool = False,
    ) -> None:
        shapes = layout_for(tuple((each.dtype, each.shape) for each in tensors)).text
        description = f"optimizer.step in {bits} bits, for shapes {zlib.crc32(shapes.encode()):x}"
        width = row_bytes(bits) if token is None else rows.shape[1]

        def piece(start: int, stop: int) -> TwoStageMean:
            def average_it(given: torch.Tensor, out: torch.Tensor, divisor: float, at: int) -> None:
                average(given, out, divisor, start + at, start)

            part = rows[start:stop]
            return TwoStageMean(description, part, width, average_it, token, hierarchical)

        backend, call = begin(group, rows, name, blocking=False)
        # Ranks with different tokens may have different rows, but must make equally many calls.
        count = -(-blocks_in(tensors) // (MAX_BODY_BYTES // row_bytes(bits) * group.size))
        if backend is not host or len(group.machines.members) == 1 or not 0 < count <= _MOST_PIECES:
            count = 1
        cuts = [len(rows) * index // count for index in range(count + 1)]
        self._handles = []
        for index, each in enumerate(map(piece, cuts, cuts[1:])):
            if index:
                backend, call = begin(group, rows, name, blocking=False)
            # After an abort the mean is zero, which is harmless only for gradients.
            call.may_run_ahead, call.is_followed = token is None, is_followed
            with call:
                self._handles.append(backend.two_stage_mean(call, each))

    def is_done(self) -> bool:
        return all(handle.is_done() for handle in self._handles)

    def wait(self) -> torch.Tensor | None:
        """Return the rows of the mean, or None if the ranks' tokens differ."""
        results = [handle.wait() for handle in self._handles]
        if any(each is None for each in results):
            return None
        return torch.cat(results) if len(results) > 1 else results[0]
