"""What a `GossipStrategy` turns into when Fabric uses it."""

import weakref
from typing import Any

import torch

import bluefog_lite as bf
from bluefog_lite.integrations import _common, _elastic
from bluefog_lite.integrations._lightning_common import Gossiping, beside, inner, require_whole
from bluefog_lite.integrations._own_state import OwnState, load_objects

_WRAPPERS_PART = "bluefog"  # The key of a distributed optimizer's own part of its state dict.


class ForFabric(Gossiping, _elastic.OwnLoop):
    def _start(self, cluster_environment: Any) -> None:
        if self._replica_size > 1:
            raise ValueError("replica_size works with Lightning's Trainer, and not with Fabric")
        self._base.__init__(cluster_environment=cluster_environment)
        self._modules: list[torch.nn.Module] = []
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._backward_sync_control = SyncControl(self._optimizers)
        self._skips_barrier = False
        self._first_loader: Any = None

    def _wrappers(self) -> Any:
        return self._optimizers

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._sees_only_itself:
            dataloader = self._share_if_shuffled(dataloader)
        if self._first_loader is None:  # By custom, that one is for training.
            self._first_loader = dataloader
        return self._base.process_dataloader(dataloader)

    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        self._modules.append(module)
        self._attendance.watch([module])
        return module

    def setup_optimizer(self, optimizer: Any) -> Any:
        wrapper = self._wrap(optimizer, _common.modules_trained_by(optimizer, self._modules))
        self._optimizers.add(wrapper)
        return wrapper

    def backward(self, *args: Any, **kwargs: Any) -> None:
        _common.warn_if_nothing_gossips(self._optimizers, "Pass the optimizer to `setup` too.")
        if self._sees_only_itself:
            self._require_elastic_loop(self._first_loader is not None, "fabric.strategy")
        _common.count_samples(self._optimizers, self._first_loader)
        self._base.backward(*args, **kwargs)

    def averaged(self) -> Any:
        places = {id(x): i for i, x in enumerate(torch.nn.ModuleList(self._modules).parameters())}

        def place(optimizer: Any) -> int:  # A set has another order on each rank.
            return places.get(id(optimizer.param_groups[0]["params"][0]), -1)

        return self._averaged(self._modules, sorted(self._optimizers, key=place))

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return inner(optimizer).state_dict()

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        attendance, own = self._attendance, self._own_state(state)
        if attendance.is_newcomer:  # The others have saved this step.
            return
        # `state` may hold a module at any depth, or a state dict that shares a module's memory.
        modules = list(dict.fromkeys([*own.modules, *self._modules]))
        with self._saving("fabric.save", modules, path):
            kinds = torch.nn.Module, torch.optim.Optimizer
            others = {key: each for key, each in state.items() if not isinstance(each, kinds)}
            others = self._base._convert_stateful_objects_in_state(others, filter or {})
            if own.optimizers and not attendance.is_alone:
                own.begin()
                with attendance.mean.lifted():
                    own.save(beside(path))
                    own.save_objects(beside(path), others)
            others = {key: _without_wrappers_part(each) for key, each in others.items()}
            with (
                attendance.averaging("fabric.save", modules),
                attendance.averaging_copies(others, modules),
                own.marking(),
            ):
                own.note_mean()
                self._base.save_checkpoint(path, state | others, storage_options, filter)
            is_alone = attendance.is_alone
        self._skips_barrier = is_alone  # `fabric.save` ends with one.

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._sees_only_itself:
            return self._reduce_over_live_ranks(tensor, reduce_op)
        return self._base.all_reduce(tensor, group, reduce_op)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._skips_barrier:
            super().barrier(*args, **kwargs)
        self._skips_barrier = False

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        require_whole(path)
        if self._attendance.is_newcomer:  # It has the job's state, which is later.
            rest = self._base.load_checkpoint(path, None, strict, weights_only)
            return {key: each for key, each in rest.items() if key not in (state or ())}
        own = self._own_state(state if isinstance(state, dict) else {})
        with own.reading_mark():
            rest = self._base.load_checkpoint(path, state, strict, weights_only)
        if own.optimizers:
            for key, value in load_objects(beside(path), own.mark, weights_only).items():
                if key in rest:
                    rest[key] = value
                elif hasattr(state.get(key), "load_state_dict"):
                    state[key].load_state_dict(value)
                elif key in state:
                    state[key] = value
            own.load(beside(path))
        return rest

    def _own_state(self, state: dict[str, Any]) -> OwnState:
        kinds = torch.nn.Module, bf.DistributedOptimizer
        names = [[key for key in sorted(state) if isinstance(state[key], each)] for each in kinds]
        modules, optimizers = ([state[key] for key in each] for each in names)
        scaler = getattr(self._base.precision, "scaler", None)
        return OwnState(modules, optimizers, str(names), scaler=scaler, sampler=self._sampler)


def _without_wrappers_part(value: Any) -> Any:
    """Make an optimizer's state dict suit all ranks, which will resume from the mean model."""
    if isinstance(value, dict) and {_WRAPPERS_PART, "param_groups"} <= value.keys():
        return {key: each for key, each in value.items() if key != _WRAPPERS_PART}
    if type(value) is list:
        return list(map(_without_wrappers_part, value))
    if type(value) is dict:
        return {key: _without_wrappers_part(each) for key, each in value.items()}
    return value


class SyncControl:
    def __init__(self, optimizers: Any) -> None:
        self._optimizers = optimizers

    def no_backward_sync(self, module: torch.nn.Module, enabled: bool) -> Any:
        return _common.no_sync(self._optimizers if enabled else ())
