"""What the strategies for Lightning's `Trainer` and for Fabric have in common.

These classes name no base, since Lightning comes in two sets of packages with classes of their own.
"""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

import bluefog_lite as bf
from bluefog_lite.checkpoint.damage import check_archive
from bluefog_lite.integrations import _common, _elastic
from bluefog_lite.integrations._attendance import Attendance
from bluefog_lite.integrations._mean import Modules, holds_on_any_rank


class Gossiping:
    """The first base of both strategies. A `DDPStrategy` follows it."""

    _options: dict[str, Any]
    _attendance: Attendance
    _replica_size: int
    parallel_devices: list[torch.device]
    local_rank: int
    world_size: int

    # An exception that has left this rank alone, and whether this rank writes during it.
    _lone_failure: tuple[BaseException, bool] | None = None

    @property
    def _base(self) -> Any:
        return super()

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self._base.global_rank}

    def setup_environment(self) -> None:
        self._lone_failure = None
        self._base.setup_environment()
        _common.join_job(self.world_size)
        self._attendance.watch([])
        if self._sees_only_itself:
            bf.on_ranks_lost(self._choose_the_writer)
            bf.on_ranks_joined(self._choose_the_writer)
            self._choose_the_writer()

    @property
    def _sees_only_itself(self) -> bool:
        return _elastic.is_hidden_from(self.world_size)

    @property
    def global_rank(self) -> int:
        if not self._sees_only_itself:
            return int(self._base.global_rank)
        return _elastic.process_index(self._attendance.is_newcomer)

    def _choose_the_writer(self, *_: object) -> None:
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def _wrap(self, optimizer: Any, modules: list[torch.nn.Module]) -> Any:
        _common.warn_of_unused_options(optimizer, self._options)
        if isinstance(optimizer, bf.DistributedOptimizer):
            return optimizer
        wrapper = _common.wrap(optimizer, modules, self._options)
        wrapper._step_supports_amp_scaling = False  # Lightning could not clip otherwise.
        return wrapper

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._sees_only_itself:  # A newcomer gets no callback for its own arrival.
            self._choose_the_writer()
        precision = getattr(self, "precision_plugin", None) or getattr(self, "precision", None)
        has_scaler = getattr(precision, "scaler", None) is not None
        steps = has_scaler and optimizer.gossip_stats()["step"]
        result = self._base.optimizer_step(optimizer, *args, **kwargs)
        if has_scaler and optimizer.gossip_stats()["step"] == steps:
            # The scaler has skipped the step, but the peers wait for this rank to mix.
            optimizer.zero_grad()
            optimizer.step()
        return result

    @contextlib.contextmanager
    def _averaged(self, modules: Modules, optimizers: Any) -> Iterator[None]:
        attendance, copies = self._attendance, _common.schedule_free_weights(optimizers)
        with (
            attendance.averaging("averaged", modules),
            attendance.averaging_copies(copies, modules),
        ):
            yield

    @contextlib.contextmanager
    def _saving(self, call: str, modules: Modules, path: Any) -> Iterator[None]:
        attendance = self._attendance
        with attendance.attending(call, modules, path):
            if attendance.failure is not None and attendance.is_writer is not None:
                self._lone_failure = attendance.failure, attendance.is_writer
            yield

    # Lightning's saves and their callbacks use the members below, which must not wait for peers
    # that will never come.

    @property
    def _has_failed_alone(self) -> bool:
        return self._lone_failure is not None and self._lone_failure[0] is self._attendance.failure

    @property
    def _is_alone(self) -> bool:
        is_newcomer = self._sees_only_itself and self._attendance.is_newcomer
        return self._attendance.is_alone or self._has_failed_alone or is_newcomer

    @property
    def is_global_zero(self) -> bool:
        if self._lone_failure is not None and self._has_failed_alone:
            return self._lone_failure[1]
        return self.global_rank == 0

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._is_alone:
            return
        if self._sees_only_itself:
            bf.barrier()
        else:
            self._base.barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._is_alone:
            return obj
        if self._sees_only_itself:
            return _elastic.from_the_main_process(obj)
        return self._base.broadcast(obj, src)

    def _reduce_over_live_ranks(self, tensor: Any, reduce_op: Any) -> Any:
        if self._is_alone or not isinstance(tensor, torch.Tensor):
            return tensor
        name = str(reduce_op or "sum").lower().rpartition(".")[2]
        kinds: dict[str, Any] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}
        if name not in (*kinds, "mean", "avg"):
            raise ValueError(f"if ranks come and go, {reduce_op} is not supported")
        gathered = bf.allgather(tensor.detach().cpu()[None])
        result = kinds[name](gathered, 0) if name in kinds else gathered.sum(0) / len(gathered)
        return result.to(tensor.device)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> Any:
        if self._is_alone:
            return decision
        if self._sees_only_itself:
            (has_exception,) = holds_on_any_rank([bool(decision) != all])
            return has_exception != all
        return self._base.reduce_boolean_decision(decision, all)


def inner(optimizer: Any) -> Any:
    """Return the plain optimizer, whose state suits any rank and any strategy."""
    return optimizer.optimizer if isinstance(optimizer, bf.DistributedOptimizer) else optimizer


def require_whole(checkpoint: Any) -> None:
    """Verify a checkpoint's checksums. torch does not, and damage would pass for a hook's edit."""
    if zipfile.is_zipfile(str(checkpoint)):
        try:
            check_archive(Path(checkpoint))
        except zipfile.BadZipFile as error:
            raise ValueError(f"{checkpoint} is damaged: {error}") from error


def beside(checkpoint: Any) -> Path:
    if "://" in str(checkpoint):
        raise ValueError(f"each rank's own state needs a path on a disk, not {checkpoint}")
    return Path(f"{os.path.realpath(checkpoint)}.gossip")
