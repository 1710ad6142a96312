"""The functions with which a script reacts to a signal: all ranks stop, or one rank leaves."""

import signal
from functools import partial
from types import FrameType
from typing import Any

from bluefog_lite.api.lifecycle import shutdown
from bluefog_lite.elastic.admission import training_loop
from bluefog_lite.elastic.stop_poll import StopPoll
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.membership.log import HANDED_OVER
from bluefog_lite.runtime.state import current, process_slot, slot

_SIGNALS = signal.SIGTERM, signal.SIGUSR1


def _watched_poll() -> StopPoll:
    """Return this rank's poll, and have the signals set its flag from now on."""
    loop = training_loop()
    if not loop.catches_signals and slot.get() is process_slot:
        for number in _SIGNALS:
            signal.signal(number, partial(_on_signal, loop.stop_poll, signal.getsignal(number)))
        loop.catches_signals = True
    return loop.stop_poll


def _on_signal(poll: StopPoll, earlier: Any, number: int, frame: FrameType | None) -> None:
    poll.is_asked = True
    if callable(earlier):
        earlier(number, frame)


@guarded
def stop_requested() -> bool:
    """Return whether any rank has been asked to stop. The answer is the same on all ranks.

    All ranks must call this function equally often, such as once in each step. From the first call
    on, SIGTERM and SIGUSR1 no longer end the process. Within about a second or two steps of such a
    signal or of `request_stop`, the result turns True, at the same call on all ranks. The script
    can then save a checkpoint and end. A call waits only for ranks that are far behind. After one
    of an optimizer's `extra_steps`, a call does not count, and returns False.

    Returns:
        True from that call on.

    Example:
        >>> def main():
        ...     for step in range(100):
        ...         if (bf.rank(), step) == (1, 2):
        ...             bf.request_stop()
        ...         if bf.stop_requested():
        ...             return step
        >>> bf.simulate(main, 3)
        [5, 5, 5]
    """
    poll = _watched_poll()
    loop = training_loop()
    return not (loop.is_alone or loop.is_in_extra_steps) and poll.poll()


def request_stop() -> None:
    """Act as if this rank had got SIGTERM, as when its time is up. See `stop_requested`.

    Example:
        >>> def main():
        ...     before = bf.preempted()
        ...     bf.request_stop()
        ...     return before, bf.preempted()
        >>> bf.simulate(main, 1)
        [(False, True)]
    """
    training_loop().stop_poll.is_asked = True


def preempted() -> bool:
    """Return whether this very rank has been asked to stop, without communicating.

    From the first call on, SIGTERM and SIGUSR1 no longer end the process. Use this function with
    `leave`, if the job should go on without a machine that is being taken away.

    Returns:
        True once this process has got one of those signals, or has called `request_stop`.

    Example:
        >>> bf.simulate(bf.preempted, 2)
        [False, False]
    """
    return _watched_poll().is_asked


@guarded
def leave() -> None:
    """Hand this rank's progress to a neighbor, and leave the job, which goes on at once.

    Call this function between two steps, and on this rank alone. The neighbor replaces its
    parameters with the mean of its own and this rank's. Afterwards this rank is shut down, as by
    `shutdown`, and ``bfrun`` does not restart it.

    Raises:
        ValueError: If the job does not have ``on_failure="continue"``.

    Example:
        >>> def main():
        ...     if bf.rank() == 2:
        ...         return bf.leave()
        ...     bf.barrier()
        ...     return bf.live_ranks()
        >>> bf.simulate(main, 3, faults=[])
        [[0, 1], [0, 1], None]
    """
    runtime = current()
    if (membership := runtime.world.membership) is None:
        if runtime.world.size > 1:
            raise ValueError('bf.leave needs on_failure="continue". To stop, use stop_requested.')
    elif not membership.is_alone:
        membership.has_finished = True  # A neighbor that leaves too must look for another.
        for optimizer in training_loop().active_optimizers():
            optimizer.synchronizer.take_gifts()
            optimizer.hand_over()
        membership.resign(HANDED_OVER)
        runtime.engine.progress.wait_until(lambda: not membership.recovery.is_active())
    shutdown()
