"""Decides what a stack's call does if some ranks do not make it, as under `if is_main_process:`.

DDP allows that for a save, since its replicas are equal. Under gossip, such a call

- works if this rank holds the mean anyway, as it does when the models are equal;
- saves this rank's own model, with a warning, while an exception is being handled;
- and otherwise raises an error. A save still writes its file first, so that no training is lost.
"""

import contextlib
import inspect
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import bluefog_lite as bf
from bluefog_lite.checkpoint.finite import diverged, listing
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.integrations import _mean, _sharding
from bluefog_lite.integrations._mean import Mean, Modules
from bluefog_lite.replica.requests import Message, ask, serve
from bluefog_lite.runtime.state import current

_PATIENCE = 20.0  # How many seconds a rank that can do without its peers waits for slow ones.
_COMPARISON = "a comparison of a stack's models"
_WATCHED = weakref.WeakSet[torch.nn.Module]()


class Attendance:
    """Surrounds the calls of one stack that use the mean.

    Attributes:
        is_alone: Whether the present call must not communicate.
        is_saving: Whether the present call saves. Calls within it need no roll call.
        is_writer: If an exception has left this rank alone, whether it writes. Otherwise None.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.mean = Mean(options.get("group"))
        self.is_alone = self.is_saving = False
        self.is_writer: bool | None = None
        self._options = options
        self._depth_before_call = 0
        self._equal_at: dict[str, int] | None = None
        self._earlier_failure: BaseException | None = None

    @property
    def averages_gradients(self) -> bool:
        return self._options.get("algorithm") == "gradient_allreduce"

    @property
    def is_newcomer(self) -> bool:
        """Whether this rank has joined late, and has yet to begin its first training pass."""
        return current().world.is_alone

    @property
    def failure(self) -> BaseException | None:
        """The exception that is being handled, unless training has begun in its handler."""
        return None if sys.exception() is self._earlier_failure else sys.exception()

    def watch(self, modules: Modules) -> None:
        """Answer the peers' roll calls, and have `save_pretrained` save the mean."""
        self._earlier_failure, options = sys.exception(), self._options
        is_free = options.get("algorithm") == "async_push_sum" or options.get("deadline")
        current().engine.roll_call.counts = partial(_counts, current().optimizers, not is_free)
        serve(current().engine, _COMPARISON, self._compare)
        _WATCHED.update(modules)
        for part in (part for module in modules for part in module.modules()):
            if hasattr(type(part), "save_pretrained"):
                vars(part)["save_pretrained"] = _SavePretrained(self, part)
                _WATCHED.add(part)

    def make_equal(self, modules: Modules) -> None:
        """Give all ranks the mean for good, as at the end of training."""
        self.mean.keep(modules)
        self._equal_at = _steps(current().optimizers)

    def _may_differ(self) -> bool:
        steps = _steps(current().optimizers)  # Some may have been dropped meanwhile.
        if steps and not any(steps.values()):  # The ranks have just got rank 0's model.
            return not self._options.get("broadcast", True)
        return self._equal_at is None or not steps.items() <= self._equal_at.items()

    @contextlib.contextmanager
    def averaging(self, call: str, modules: Modules, path: Any = None) -> Iterator[None]:
        """Run a call with the mean of the modules. `path` is where it saves, if it does."""
        # Once a save has taken its mean, only the writer may come here.
        has_begun = self.is_saving and self.mean.depth > self._depth_before_call
        has_mean = has_begun and self.mean.covers(modules)
        with (
            self.attending(call, modules, path),
            contextlib.nullcontext() if self.is_alone or has_mean else self.mean.of(modules),
        ):
            if self.is_saving and not self.is_alone:
                require_finite(modules)
            yield

    def averaging_copies(self, state: Any, modules: Modules) -> Any:
        """Within such a call, average the copies of the modules' weights that a state holds."""
        return contextlib.nullcontext() if self.is_alone else self.mean.of_copies(state, modules)

    @contextlib.contextmanager
    def attending(self, call: str, modules: Modules, path: Any = None) -> Iterator[None]:
        """Wait for the ranks that make this call too, and set the attributes within the block."""
        if self.is_saving or self.is_alone:
            yield
            return
        failure, roll_call = self.failure, current().engine.roll_call
        in_own_block = len(current().averaged_blocks) > self.mean.open_blocks
        is_averaged = self.mean.covers(modules) or in_own_block
        is_equal = self.averages_gradients or not self._may_differ()
        # If the job goes on without this rank, the writer stays the one that it has.
        may_write = failure is not None and path is not None and not current().world.membership
        if may_write:
            roll_call.claim(str(path))
        is_alone = not self._do_all_come(call, is_averaged, is_equal)
        if is_alone and _sharding.has_shards(modules):
            raise bf.MismatchError(f"{call} needs all ranks, because the model is sharded")
        is_wrong = is_alone and not (is_averaged or is_equal)
        if is_wrong and failure is None:
            is_wrong = not _do_peers_have(modules)
        if is_alone and path is not None:
            require_finite(modules)
        problem = f"{call} needs the mean of the ranks' models, but not all ranks have called it"
        advice = "Call it on every rank, as only the main process writes."
        if is_wrong and failure is None and path is None:
            raise bf.MismatchError(f"{problem}. {advice}")
        if is_alone and may_write:
            self.is_writer = roll_call.claimant(str(path)) in (None, bf.rank())
        self.is_alone, self.is_saving = is_alone, path is not None
        self._depth_before_call = self.mean.depth
        try:
            yield
        finally:
            is_writer, self.is_writer = self.is_writer, None
            self.is_alone = self.is_saving = False
        if is_wrong and failure is None:
            raise bf.MismatchError(f"{problem}. {advice} This time it has used one rank's model.")
        if is_wrong and is_writer is not False:
            warnings.warn(f"{problem}, so it has used that of rank {bf.rank()}", stacklevel=4)

    def _compare(self, request: Message) -> Message:
        # Reading from a GPU could wait for an NCCL call that the asking rank has yet to make.
        on_host = (x for x in list(_WATCHED) if all(each.is_cpu for each in x.parameters()))
        own = {_mean.whole_checksum([each]) for each in on_host}
        return {"equal": own.issuperset(request["checksums"])}

    def _do_all_come(self, call: str, is_averaged: bool, is_equal: bool) -> bool:
        runtime, failure, group = current(), self.failure, self._options.get("group")
        if runtime.world.membership is not None or group is not None:
            # A roll call covers neither, so only the deadlock detector can find an absent rank.
            if is_averaged or not isinstance(failure, SystemExit | None):
                return False
            bf.allreduce(torch.zeros(1, device="cpu"), name=f"before {call}", group=group)
            return True
        place: list[object] = [is_averaged, self.mean.depth]
        if failure is not None:  # Ranks that an exception has hit at different places cannot meet.
            newest = list(_steps(runtime.optimizers).values())[-1:]
            place += [newest, runtime.engine.count(OpKey())]
        is_optional = is_averaged or is_equal or failure is not None
        patience = _PATIENCE if is_optional else runtime.engine.timeout
        return runtime.engine.roll_call.attend(call, str(place), patience, is_optional)


def require_finite(modules: Modules) -> None:
    if names := diverged(modules):
        raise FloatingPointError(f"nothing was saved, because there is NaN in {listing(names)}")


def _do_peers_have(modules: Modules) -> bool:
    """Ask the engines of all peers whether they hold these very values, whatever they are doing."""
    request = {"checksums": [_mean.whole_checksum([each]) for each in modules]}
    peers = (rank for rank in bf.live_ranks() if rank != bf.rank())
    with contextlib.suppress(bf.BluefogError):  # A rank that saves must still write its file.
        return all(ask(current().engine, x, _COMPARISON, request).get("equal") for x in peers)
    return False


def _steps(optimizers: Any) -> dict[str, int]:
    pairs = list(optimizers.items())
    return {f"optimizer {number} {group.id}": each.clock.steps for (group, number), each in pairs}


def _counts(optimizers: Any, with_steps: bool, is_asked: bool) -> dict[str, int]:
    """Count this rank's steps, and its calls in each of torch's process groups."""
    counts = _steps(optimizers) if with_steps else {}
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    is_in_torch = frame is not None and frame.f_globals.get("__name__") == dist.barrier.__module__
    groups: dict[Any, str] = dict(dist.distributed_c10d._world.pg_names)
    for group, name in groups.items():
        for device in group._device_types:
            backend = group._get_backend(device)
            # Gloo also counts sends and receives, so a higher count alone is no proof. NCCL's calls
            # return at once, and the rank then waits somewhere else.
            kind = backend.name()
            if kind == "nccl" or (kind == "gloo" and (is_in_torch or not is_asked)):
                counts[f"{kind} group {name}"] = backend._get_sequence_number_for_group()
    return counts


class _SavePretrained:
    """Takes the place of one model's `save_pretrained`. A copy of the model gets the plain one."""

    def __init__(self, attendance: Attendance, model: Any) -> None:
        self._attendance, self._model = attendance, weakref.ref(model)
        self._method = type(model).save_pretrained
        self.__signature__ = inspect.signature(partial(self._method, None))  # Diffusers reads it.
        is_trained = _mean.trained_parameters([model]) or _sharding.has_shards([model])
        self._frozen = None if is_trained else _mean.frozen_checksum([model])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        save = partial(self._method, model, *args, **kwargs)
        is_constant = self._frozen is not None and self._frozen == _mean.frozen_checksum([model])
        if is_constant or kwargs.get("state_dict") is not None or not bf.is_initialized():
            return save()
        path = next(iter([*args, *kwargs.values()]), "")
        with self._attendance.averaging("save_pretrained", [model], path):
            if _sharding.has_shards([model]):
                return save(state_dict=_sharding.whole(model.state_dict()))
            return save()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method, self._model())
