"""What a rank does about NaN and infinity of its own.

Such values never reach another rank, because mixing leaves out any change that is not finite. So
this rank only has to help itself. It skips an update whose gradients are not finite. If its
parameters are spoiled all the same, it takes a neighbor's.

A step reads the gradients once for this. The parameters are read only on suspicion: after bad
gradients, which spoiled parameters cause too, or if a snapshot was not finite. A step never waits
for a GPU's answer. The GPU sets bad gradients to zero, and the host learns of it a step later.
"""

import warnings
from typing import Any

import torch

from bluefog_lite.compute.finite import Scan, stored_values
from bluefog_lite.compute.gpu import Readback
from bluefog_lite.errors import BluefogError
from bluefog_lite.group.group import Group
from bluefog_lite.optim.inner import Closure, InnerOptimizer
from bluefog_lite.optim.models import name_of
from bluefog_lite.optim.repair import Repair

_SKIPPED = "has ignored a gradient that had NaN or infinity"


class NonfiniteGuard:
    """Checks one optimizer's gradients and buffers, and its parameters when they are suspect.

    Attributes:
        repairs: Whether to act. If not, the guard only warns of spoiled parameters, once.
        is_suspicious: Whether the parameters and buffers must be checked.
        has_ignored_gradients: Whether that has happened since this flag was last cleared.
        is_origin: False if the bad gradient is a mean that another rank has spoiled.
        _answers: What the GPU has found in the last step, each with whether to log it.
    """

    repairs = is_origin = True
    is_suspicious = has_ignored_gradients = _has_warned = False

    def __init__(self, group: Group, inner: InnerOptimizer, repair: Repair) -> None:
        self._engine, self._inner, self._repair = group.engine, inner, repair
        self._answers: list[tuple[Readback, bool]] = []
        self._step = 0

    def begin_step(self, number: int) -> None:
        """Read the GPU's answers for the last step, and check the buffers."""
        answers, self._answers = self._answers, []
        for answer, is_logged in answers:
            if answer.get():
                self._found(is_logged)
        self._step = number
        if self.repairs and (buffers := self._repair.watched_buffers()):
            scan = Scan(list(buffers.values()), self._engine.mixer)
            self.is_suspicious |= scan.has_found
            self._read_later(scan.flag, is_logged=False)

    def allows_update(self, overflow: Any = None, can_skip: bool = True) -> bool:
        """Check the gradients. Where an update cannot be skipped, bad ones are set to zero.

        Args:
            overflow: What a `GradScaler` has found, if one has checked the gradients already.
        """
        if not self.repairs:
            return True
        if overflow is not None:
            self._read_later(torch.as_tensor(overflow), is_logged=False)
            return True
        shared, own = self._inner.gradients()
        # The ranks of a sharded model must all step, since their optimizers may communicate.
        is_allowed = self._screen(shared, can_skip and not self._inner.is_sharded)
        if own:  # Skipping for these would let replicas differ that must stay equal.
            self._screen(own, can_skip=False)
        return is_allowed

    def screened(self, closure: Closure) -> Closure:
        """Return a closure that leaves only finite gradients."""

        def evaluate() -> Any:
            loss = closure()
            self.allows_update(can_skip=False)
            return loss

        return evaluate

    def check_values(self, must_succeed: bool) -> bool:
        """Restore any spoiled buffers and parameters. Return whether the parameters are new."""
        self.is_suspicious = False
        if self.repairs:
            self._repair.restore_buffers()
        if self._has_warned or (parameter := self._repair.spoiled_parameter()) is None:
            return False
        rank, name = self._engine.rank, name_of(parameter, self._inner.modules)
        if not self.repairs:
            self._has_warned = True
            if self.is_origin:
                warnings.warn(
                    f"NaN or infinity first appeared on rank {rank}, in the parameter {name}, and "
                    f"was found in step {self._step}.",
                    RuntimeWarning,
                    stacklevel=6,
                )
            return False
        if has_taken := self._repair.restore_parameters():
            event = "has taken a neighbor's model, because its own had NaN or infinity"
            self._repair.log(event, f"in the parameter {name}, at step {self._step}")
        elif must_succeed:
            raise BluefogError(
                f"rank {rank} has NaN or infinity in the parameter {name}, and no rank has finite "
                "values to give. Load a checkpoint, and try a lower learning rate."
            )
        return has_taken

    def _screen(self, gradients: list[torch.Tensor], can_skip: bool) -> bool:
        scan = Scan(gradients, self._engine.mixer)
        if not scan.has_found:
            scan.clear_if_found()
            self._read_later(scan.flag, is_logged=True)
            return True
        self._found(is_logged=True)
        for gradient in () if can_skip else gradients:
            stored_values(gradient).zero_()
        return not can_skip

    def _read_later(self, flag: torch.Tensor | None, is_logged: bool) -> None:
        if flag is not None and flag.is_cuda:
            self._answers.append((Readback(flag), is_logged))
        elif flag:
            self._found(is_logged)

    def _found(self, is_logged: bool) -> None:
        self.is_suspicious = True
        self.has_ignored_gradients |= is_logged
        if is_logged and self.is_origin:
            self._repair.log(_SKIPPED, f"at step {self._step}")
