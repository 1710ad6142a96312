"""`GossipStrategy`, for Lightning's `Trainer` and for Fabric.

Lightning is published as `lightning`, and again as `pytorch_lightning` with `lightning_fabric`.
Each of its four strategy hierarchies accepts only its own classes. So a strategy registers with all
of them, and takes the right class when it is given an accelerator, which shows who is using it.
"""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

from bluefog_lite.integrations import _common, _sharding
from bluefog_lite.integrations._attendance import Attendance
from bluefog_lite.integrations._fabric import ForFabric, SyncControl
from bluefog_lite.integrations._lightning_trainer import ForTrainer

__all__ = ["GossipStrategy"]

_FABRIC_OF = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_PACKAGES = [*_FABRIC_OF, *_FABRIC_OF.values()]

# The private names that the strategy replaces or calls, by their class.
_NAMES_IN_TRAINER = {
    "loops._FitLoop": ["on_run_end", "_should_accumulate"],
    "loops._TrainingEpochLoop": ["_broadcast_sigterm_tensor", "reset"],
    "loops._EvaluationLoop": ["on_run_start", "on_run_end", "_on_evaluation_end", "max_batches"],
    "loops._PredictionLoop": ["on_run_start", "on_run_end", "_on_predict_end"],
    "trainer.connectors.signal_connector._SignalConnector": [
        "_sigterm_notifier_fn",
        "_slurm_sigusr_handler_fn",
    ],
    "callbacks.ModelPruning": ["_run_pruning", "apply_pruning"],
    "strategies.DDPStrategy": ["configure_ddp", "block_backward_sync"],
}
_NAMES_IN_FABRIC = {
    "strategies.DDPStrategy": ["_convert_stateful_objects_in_state"],
    "strategies.strategy._BackwardSyncControl": ["no_backward_sync"],
}


def _find(package: str, name: str) -> Any:
    module, _, attribute = f"{package}.{name}".rpartition(".")
    return getattr(importlib.import_module(module), attribute, None)


def _checked_base(package: str) -> Any:
    """Return a package's `DDPStrategy`, if that package has all the names that are needed."""
    for owner, names in (_NAMES_IN_TRAINER if package in _FABRIC_OF else _NAMES_IN_FABRIC).items():
        _common.require_names(package, _find(package, owner), *names)
    return _find(package, "strategies.DDPStrategy")


_DEFAULT = "lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"
_Base: Any = _checked_base(_DEFAULT)
_checked_base(_FABRIC_OF[_DEFAULT])


class GossipStrategy(ForTrainer, _Base):
    """A strategy whose processes gossip, and do not use DistributedDataParallel.

    Pass it as ``strategy=`` to a `Trainer` or to Fabric. A checkpoint file holds the mean of the
    processes' models. The folder beside it, whose name ends in ".gossip", keeps each process's own
    state for resuming. A `Trainer` also validates, tests and predicts with the mean, leaves the
    mean in the model after `fit`, and logs the optimizers' `gossip_stats`.

    Ranks may come and go. Under Fabric, count the loop from the strategy's ``epoch`` or
    ``steps_taken`` then.

    Args:
        replica_size: Have a `Trainer` shard the model with FSDP2 over so many consecutive ranks,
            such as the GPUs of one machine. Gossip then runs between those replicas.
        **options: The options of `DistributedOptimizer`, such as ``compression="1bit"``.

    Raises:
        TypeError: If an option is unknown.
    """

    _precision = None  # Fabric reads this before it sets the accelerator.

    def __init__(self, *, replica_size: int = 1, **options: Any) -> None:
        self._replica_size = _sharding.checked_size(replica_size)
        self._options = _common.checked_options(options)
        self._attendance = Attendance(self._options)
        self._start(_environment(_DEFAULT))
        for package in filter(sys.modules.get, _PACKAGES):
            _find(package, "strategies.ParallelStrategy").register(GossipStrategy)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "accelerator" and value and (package := _package_of(value)) != _DEFAULT:
            if package in _FABRIC_OF and type(self) is not GossipStrategy:
                raise TypeError(f"a subclass of GossipStrategy needs the Trainer of {_DEFAULT}")
            self.__class__ = _strategy_for(package)
            self._start(_environment(package))
        object.__setattr__(self, name, value)


def _package_of(accelerator: Any) -> str:
    modules = [each.__module__ for each in type(accelerator).__mro__]
    return next(name for each in modules for name in _PACKAGES if each.startswith(f"{name}."))


@functools.cache
def _strategy_for(package: str) -> Any:
    part = ForTrainer if package in _FABRIC_OF else ForFabric
    if part is ForFabric:
        _find(package, "strategies.strategy._BackwardSyncControl").register(SyncControl)
    return GossipStrategy.register(type("GossipStrategy", (part, _checked_base(package)), {}))


def _environment(package: str) -> Any:
    """Describe the processes of bfrun or torchrun, whatever `devices` and `num_nodes` say."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    environment = _find(package, "plugins.environments.TorchElasticEnvironment")()
    environment.validate_settings = _accept_any_settings
    return environment


def _accept_any_settings(num_devices: int, num_nodes: int) -> None:
    pass
