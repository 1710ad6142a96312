"""Moves the state of a model and its optimizer from one rank, the *donor*, to another.

The donor's script makes no call for this. Its engine answers the request, on whichever thread
drives it. A newcomer's donor is paused, so its state is exact. During a repair the donor trains on,
and may give some values from before a step and others from after it, which does no harm.
"""

import copy
import io
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from bluefog_lite.api.parameters import plain_options, plain_tree
from bluefog_lite.compute.finite import stored_values
from bluefog_lite.compute.scattered import has_nonfinite
from bluefog_lite.engine.engine import Engine
from bluefog_lite.errors import JoinError
from bluefog_lite.group.group import Group
from bluefog_lite.optim.agreement import checksum
from bluefog_lite.optim.inner import InnerOptimizer
from bluefog_lite.optim.models import buffer_slots, shared_tensors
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


def is_finite(tree: Any, allows_infinity: bool = False) -> bool:
    """Return whether no tensor holds NaN or infinity. This waits for the GPU, if any is on one."""
    tensors = (local(each) for each in tree_leaves(tree) if isinstance(each, torch.Tensor))
    # A subclass, such as the state of an 8-bit optimizer, may not support the checks.
    plain = (x for x in tensors if type(x) in (torch.Tensor, torch.nn.Parameter))
    floats = [stored_values(x) for x in plain if x.is_floating_point() or x.is_complex()]
    if allows_infinity:
        return not any(x.isnan().any() for x in floats)
    flags = [x.isfinite().all() for x in floats if not x.is_cpu]
    return not any(map(has_nonfinite, floats)) and all(flags)


def read_optimizer(inner: InnerOptimizer) -> Message:
    """Return the parameters that gossip and their state, which may share the optimizer's memory."""
    state, own = inner.optimizer.state_dict(), inner.local_positions()
    by_position = {at: x for at, x in state.pop("state").items() if at not in own}
    entries = {at: dict(x) for at, x in by_position.items() if isinstance(x, dict)}
    parameters = enumerate(inner.parameters_by_position())
    return {
        "parameters": {at: x.detach() for at, x in parameters if x is not None},
        "requires_grad": [each.requires_grad for each in inner.whole_parameters()],
        "options": list(map(plain_options, state.pop("param_groups"))),
        "optimizer": plain_tree(tree_map(local, state | {"state": by_position | entries})),
        "sharded": [[at, key] for at, x in entries.items() for key in x if is_sharded(x[key])],
    }


@torch.no_grad()
def write_optimizer(inner: InnerOptimizer, given: Message, with_options: bool) -> None:
    """Take over the result of `read_optimizer`. `with_options` includes its learning rates."""
    state, whole = inner.optimizer.state_dict(), inner.whole_parameters()
    groups, own = state["param_groups"], inner.local_positions()
    if with_options:
        if len(groups) != len(given["options"]):
            raise JoinError("the job has added parameter groups that this process lacks")
        groups = [mine | theirs for mine, theirs in zip(groups, given["options"], strict=True)]
        for parameter, flag in zip(whole, given["requires_grad"], strict=False):
            parameter.requires_grad_(flag)
    for at, values in given["parameters"].items():
        _overwrite(local(whole[at]), values)
    by_position = {at: copy.copy(each) for at, each in given["optimizer"]["state"].items()}
    by_position |= {at: each for at, each in state["state"].items() if at in own}
    for at, key in given["sharded"]:
        by_position[at][key] = from_shard(by_position[at][key], whole[at])
    inner.load_state_dict(given["optimizer"] | {"state": by_position, "param_groups": groups})
    inner.copies.after_load(are_parameters_new=True)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # A needless copy would make autograd refuse a pass that has already begun.
    if not tensor.equal(values.to(tensor.device)):
        tensor.copy_(values)


class ModelState:
    """Reads and replaces the parameters, buffers and inner state that belong to one optimizer.

    Whatever stays local is left out. Of a sharded model, this is one shard.
    """

    def __init__(self, inner: InnerOptimizer) -> None:
        self._inner = inner
        # During a forward pass, FSDP puts other parameters into the modules, so list them now.
        tensors = shared_tensors(inner.modules, with_caches=True)
        self._parameters = {n: x for n, x in tensors.items() if isinstance(x, torch.nn.Parameter)}
        slots = buffer_slots(inner.modules, with_caches=True)
        self._slots = {name: slot for name, slot in slots.items() if name in tensors}

    def frozen_checksum(self) -> int:
        return checksum(self._frozen().values())

    def read(self, with_frozen: bool = False) -> Message:
        """Return the state. Its tensors may share their memory with the model."""
        frozen, trained = {} if with_frozen else self._frozen(), self._inner.trained
        others = {n: x for n, x in self._all().items() if n not in frozen and id(x) not in trained}
        tensors = {name: each.detach() for name, each in others.items()}
        return read_optimizer(self._inner) | {"tensors": tensors}

    @torch.no_grad()
    def write(self, given: Message) -> None:
        """Take over another rank's state. A cache of another size stays as it is."""
        for name, tensor in self._all().items():
            if (values := given["tensors"].get(name)) is not None and values.shape == tensor.shape:
                _overwrite(tensor, values)
        write_optimizer(self._inner, given, with_options=True)

    def _all(self) -> dict[str, torch.Tensor]:
        buffers = {name: slot.get() for name, slot in self._slots.items()}
        return self._parameters | {name: local(x) for name, x in buffers.items() if x is not None}

    def _frozen(self) -> dict[str, torch.Tensor]:
        trained = self._inner.trained
        return {
            name: x
            for name, x in self._parameters.items()
            if not (x.requires_grad or id(x) in trained)
        }


def donors_for(group: Group, candidates: Iterable[int]) -> list[int]:
    """Return the group's other members among some job ranks, with this machine's first.

    The rest come in the order of a ring from this rank, so that different ranks ask different ones.
    """
    rank, near = group.engine.rank, group.full_view.local
    others = set(candidates).intersection(group.ranks) - {rank}
    return sorted(others, key=lambda each: (each not in near, (each - rank) % group.engine.size))
