"""A backend turns an operation on tensors into work for the engine. There are two:

- `host` sends the bytes through the engine's transports. It takes any tensor.
- `nccl` lets the ranks agree on a call through the engine, and then sends CUDA tensors with NCCL.

Each of the two packages implements `Backend` with its top-level functions. All ranks here are job
ranks, and the caller has checked all arguments.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.backends.operand import Operand
from bluefog_lite.backends.two_stage import TwoStageMean
from bluefog_lite.engine.handle import Handle
from bluefog_lite.group.view import View
from bluefog_lite.group.weights import Mixing


class Backend(Protocol):
    """The operations that a backend provides. Each starts its work and returns a handle.

    `call` is the `Call` that came with the backend from `api.calls.begin`. If the call is not
    blocking and not in place, the user may overwrite the tensors as soon as the method returns.
    """

    def average(
        self, call: Any, kind: str, tensor: Any, mixing: Mixing, in_place: bool = False
    ) -> Handle[Any]:
        """Take a weighted average with some peers. `kind` names the operation in errors."""

    def hierarchical_average(
        self, call: Any, operand: Operand, mixing_in: Callable[[View], Mixing]
    ) -> Handle[Any]:
        """Take the mean within each machine, and then a weighted average between machines.

        `mixing_in` returns this machine's mixing in a view.
        """

    def neighbor_allgather(
        self,
        call: Any,
        operand: Operand,
        sources: list[int],
        destinations: list[int],
        addressed: bool,
        replace_lost: bool = False,
    ) -> Handle[Any]:
        """Concatenate the tensors of the sources.

        A source that is lost gives no rows, or with `replace_lost` a copy of this rank's rows.
        `addressed` is that of `Task`.
        """

    def swap(self, call: Any, kind: str, messages: dict[int, torch.Tensor]) -> Handle[Any]:
        """Send each peer its own bytes. The result holds the bytes that each peer has sent back.

        A peer that is lost sends no bytes. The caller must not change the messages afterwards.
        """

    def allreduce(
        self, call: Any, operand: Operand, average: bool, local: bool, algorithm: str
    ) -> Handle[Any]:
        """Take the mean or the sum over the group, or with `local` over this machine's part."""

    def two_stage_mean(self, call: Any, mean: TwoStageMean) -> Handle[Any]:
        """Take the mean of compressed messages over the group. The result is its rows, or None."""

    def broadcast(self, call: Any, operand: Operand, root: int) -> Handle[Any]:
        """Copy the root's tensor to all ranks."""

    def allgather(self, call: Any, operand: Operand) -> Handle[Any]:
        """Concatenate the tensors of all ranks."""

    def reduce_scatter(self, call: Any, operand: Operand, average: bool) -> Handle[Any]:
        """Take the mean or the sum over the group, and keep only this rank's rows."""

    def start_mix(self, call: Any, bucket: Bucket, mixing: Mixing) -> BucketMix:
        """Send a snapshot S of the bucket's tensors X. The result later applies X += (W − I)S."""
