"""Moves the state of a model and its optimizer from one rank, the *donor*, to another.

The donor's script makes no call for this. Its engine answers the request, on whichever thread
drives it. A newcomer's donor is paused, so its state is exact. During a repair the donor trains on,
and may give some values from before a step and others from after it, which does no harm.
"""

import io
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from bluefog_lite.api.parameters import plain_options, plain_tree
from bluefog_lite.compute.scattered import has_nonfinite
from bluefog_lite.engine.engine import Engine
from bluefog_lite.errors import JoinError
from bluefog_lite.group.group import Group
from bluefog_lite.optim.agreement import checksum
from bluefog_lite.optim.inner import InnerOptimizer
from bluefog_lite.optim.models import prefixes_of, shared_tensors
from bluefog_lite.optim.replicas import from_shard, is_sharded, local

Message = dict[str, Any]

TRY_AGAIN: Message = {"try again": True}


def serve(engine: Engine, subject: str, method: Callable[[Message], Message]) -> None:
    """Answer requests with a method, for as long as its object exists."""
    reference = weakref.WeakMethod(method)

    def answer(request: bytes) -> memoryview:
        try:
            return _packed(method(_unpacked(request)) if (method := reference()) else {})
        except Exception as error:  # It concerns the rank that asks, and not this one's script.
            return _packed({"error": f"{type(error).__name__}: {error}"})

    engine.requests.serve(subject, answer)


def ask(engine: Engine, peer: int, subject: str, request: Message) -> Message:
    """Return a peer's answer, which is empty if the peer is lost or has nothing to give."""
    packed = _packed(request)
    while True:
        answer = _unpacked(engine.requests.ask(peer, subject, packed))
        if "try again" not in answer:
            return answer


def ask_as_newcomer(engine: Engine, donors: Iterable[int], subject: str, request: Message) -> Any:
    """Return the answer of the first donor that has one, or raise a `JoinError`."""
    for donor in donors:
        if answer := ask(engine, donor, subject, request):
            if "error" in answer:
                problem = f"rank {donor} cannot send its state: {answer['error']}"
                raise JoinError(f"rank {engine.rank} cannot join the job, as {problem}")
            return answer
    raise JoinError(f"rank {engine.rank} cannot join the job, as no live rank has {subject}")


def _packed(message: Message) -> memoryview:
    torch.save(message, stream := io.BytesIO())
    return stream.getbuffer()


def _unpacked(data: bytes) -> Message:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data else {}


def is_finite(tree: Any) -> bool:
    """Return whether no tensor holds NaN or infinity. This waits for the GPU, if any is on one."""
    tensors = (each for each in tree_leaves(tree) if isinstance(each, torch.Tensor))
    floats = (local(x).detach() for x in tensors if x.is_floating_point() or x.is_complex())
    dense = [x.coalesce().values() if x.is_sparse else x for x in floats]
    flags = [x.isfinite().all() for x in dense if not x.is_cpu]
    return not any(map(has_nonfinite, dense)) and all(flags)


class ModelState:
    """Reads and replaces the parameters, buffers and inner state that belong to one optimizer.

    The parameter groups that stay local are left out. Of a sharded model, this is one shard.
    """

    def __init__(self, inner: InnerOptimizer) -> None:
        self._inner = inner
        # During a forward pass, FSDP puts other parameters into the modules, so list them now.
        self._tensors = shared_tensors(inner.modules, extra=inner.parameters())
        self._buffer_names = {
            name for name, each in self._tensors.items() if not isinstance(each, torch.nn.Parameter)
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return the buffers, looked up anew because a forward pass may replace them."""
        modules = self._inner.modules
        named = itertools.chain(*map(torch.nn.Module.named_buffers, modules, prefixes_of(modules)))
        return {name: local(each) for name, each in named if name in self._buffer_names}

    def frozen_checksum(self) -> int:
        return checksum(self._frozen().values())

    def read(self, with_frozen: bool = False) -> Message:
        """Return the state. Its tensors may share their memory with the model."""
        frozen = {} if with_frozen else self._frozen()
        tensors = {name: x for name, x in self._all().items() if name not in frozen}
        state, whole = self._inner.optimizer.state_dict(), self._inner.whole_parameters()
        own = self._local_positions()
        by_position = {at: dict(x) for at, x in state.pop("state").items() if at not in own}
        sharded = [[at, key] for at, x in by_position.items() for key in x if is_sharded(x[key])]
        options = list(map(plain_options, state.pop("param_groups")))
        return {
            "tensors": {name: each.detach() for name, each in tensors.items()},
            "requires_grad": [each.requires_grad for each in whole],
            "optimizer": plain_tree(tree_map(local, state | {"state": by_position})),
            "options": options,
            "sharded": sharded,
        }

    @torch.no_grad()
    def write(self, given: Message, with_options: bool) -> None:
        """Take over another rank's state. `with_options` includes its learning rates."""
        for name, tensor in self._all().items():
            value = given["tensors"].get(name)
            # A needless copy would make autograd refuse a pass that has already begun.
            if value is not None and not tensor.equal(value.to(tensor.device)):
                tensor.copy_(value)
        state, whole = self._inner.optimizer.state_dict(), self._inner.whole_parameters()
        own = self._local_positions()
        by_position = {at: dict(each) for at, each in given["optimizer"]["state"].items()}
        by_position |= {at: each for at, each in state["state"].items() if at in own}
        for at, key in given["sharded"]:
            by_position[at][key] = from_shard(by_position[at][key], whole[at])
        groups = state["param_groups"]
        if with_options:
            if len(groups) != len(given["options"]):
                raise JoinError("the job has added parameter groups that this process lacks")
            groups = [mine | theirs for mine, theirs in zip(groups, given["options"], strict=True)]
            for parameter, flag in zip(whole, given["requires_grad"], strict=False):
                parameter.requires_grad_(flag)
        self._inner.load_state_dict(
            given["optimizer"] | {"state": by_position, "param_groups": groups}
        )

    def _all(self) -> dict[str, torch.Tensor]:
        return self._tensors | self.buffers()

    def _frozen(self) -> dict[str, torch.Tensor]:
        return {
            name: x
            for name, x in self._tensors.items()
            if not (x.requires_grad or id(x) in self._inner.trained or name in self._buffer_names)
        }

    def _local_positions(self) -> set[int]:
        groups = self._inner.optimizer.param_groups
        gossips = (group.get("gossip", True) for group in groups for _ in group["params"])
        return {position for position, flag in enumerate(gossips) if not flag}


def donors_for(group: Group, candidates: Iterable[int]) -> list[int]:
    """Return the group's other members among some job ranks, with this machine's first.

    The rest come in the order of a ring from this rank, so that different ranks ask different ones.
    """
    rank, near = group.engine.rank, group.full_view.local
    others = set(candidates).intersection(group.ranks) - {rank}
    return sorted(others, key=lambda each: (each not in near, (each - rank) % group.engine.size))
