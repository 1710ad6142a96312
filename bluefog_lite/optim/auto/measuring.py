"""Times the computation of a step and of a codec, and the links while all ranks send at once."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from bluefog_lite.api.averaging import neighbor_allreduce
from bluefog_lite.backends.buckets import Buckets, cuda_device_of
from bluefog_lite.group.group import Group
from bluefog_lite.optim.gossip.low_rank import LowRank
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.optim.watch.hooks import Hooks, after_backward
from bluefog_lite.replica.agreement import gather_rows
from bluefog_lite.replica.inner import Closure
from bluefog_lite.runtime.state import current

NANOSECONDS = 10**9  # The ranks share times as whole numbers.

_NAME = 'of compression="auto"'
_PINGS, _REPEATS = 5, 2
_SMALLEST_PROBE, _PROBE_GROWTH = 64 << 10, 4
_LEAST_LIMIT, _GREATEST_LIMIT, _SHARE_OF_THE_MODEL = 1 << 20, 16 << 20, 8
_PROBE_SECONDS, _PROBE_LATENCIES = 0.1, 12


class StepTimer:
    """Times what the script does between its steps, and in their closures.

    Gossip waits only within a step. Gradient means wait between the last gradient of a backward
    pass and the end of that pass, so that time is left out.

    Attributes:
        samples: For each step, its seconds, those of its last backward pass, and how many of its
            passes were outside `no_sync`.
    """

    def __init__(self, synchronizer: Synchronizer) -> None:
        self._synchronizer, parameters = synchronizer, synchronizer.parameters()
        self._gpu = cuda_device_of(parameters)
        self.samples: list[tuple[float, float, int]] = []
        self._is_in_backward: Callable[[], bool] = lambda: False
        self._first_gradient = self._last_gradient = 0.0
        self._hooks = Hooks()  # These run after the synchronizer's, which are older.
        self._hooks.after_gradient(parameters, self._on_gradient)
        self._begin()

    def before_step(self, closure: Closure | None) -> Closure | None:
        """Stop the clock, and return a closure that lets it run again."""
        self._totals["seconds"] += self._now() - self._start

        def timed() -> Any:
            assert closure is not None
            start = self._now()
            loss = closure()
            self._totals["seconds"] += self._now() - start
            return loss

        return closure and timed

    def after_step(self) -> None:
        backward = self._last_gradient - self._first_gradient
        self.samples.append((self._totals["seconds"], backward, max(self._totals["passes"], 1)))
        self._begin()

    def _begin(self) -> None:
        self._totals: dict[str, Any] = Counter()
        self._start = self._now()

    def _now(self) -> float:
        return _time_after_work(self._synchronizer.group, self._gpu)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._last_gradient = self._now()
        if not self._is_in_backward():
            self._first_gradient = self._last_gradient
            self._is_in_backward = after_backward(self._after_backward)

    def _after_backward(self) -> None:
        if self._synchronizer.has_equal_replicas and self._synchronizer.is_syncing:
            self._totals["seconds"] -= self._now() - self._last_gradient
            self._totals["passes"] += 1


def time_links(
    group: Group, live: list[int], model_bytes: int, gpu: torch.device | None
) -> tuple[float, float]:
    """Return the bytes per second and the latency of the slowest rank. All ranks must call this.

    Each live rank sends to the one halfway around, which is on another host and at another site if
    there are several. The probes grow until one takes long enough to be timed well.
    """
    machine_of = group.latest_machines().of_rank
    ring = sorted(live, key=lambda rank: machine_of[group.ranks[rank]])
    place, shift = ring.index(group.rank), len(ring) // 2
    peers: Any = {
        "src_weights": {ring[place - shift]: 0.5},
        "dst_weights": [ring[(place + shift) % len(ring)]],
    }

    def own_seconds(nbytes: int, count: int) -> float:
        tensor = torch.zeros(nbytes // 4, dtype=torch.float32, device=gpu or "cpu")
        start = _time_after_work(group, gpu)
        for _ in range(count):
            neighbor_allreduce(tensor, self_weight=0.5, name=_NAME, group=group, **peers)
        return (_time_after_work(group, gpu) - start) / count

    def seconds_for(nbytes: int) -> float:
        return _slowest(group, own_seconds(nbytes, 1))

    # Two messages in a row make a round trip, even if the ranks do not start together.
    latency = _slowest(group, min(own_seconds(4, 2) for _ in range(_PINGS)))
    limit = min(max(model_bytes // _SHARE_OF_THE_MODEL, _LEAST_LIMIT), _GREATEST_LIMIT)
    size, long_enough = _SMALLEST_PROBE, max(_PROBE_SECONDS, _PROBE_LATENCIES * latency)
    while True:
        # A size's first probe may profit from a burst, or suffer from TCP's slow start.
        if seconds_for(size) >= long_enough or size == limit:
            seconds = min(seconds_for(size) for _ in range(_REPEATS))
            if seconds >= long_enough / 2 or size == limit:
                break
        size = min(size * _PROBE_GROWTH, limit)
    return size / max(
        seconds - trips_of_a_message() * latency, seconds / 4, 1 / NANOSECONDS
    ), latency


def time_low_rank(group: Group, codec: LowRank, parameters: list[torch.Tensor]) -> float:
    """Return the seconds that the slowest rank computes for a round. All ranks must call this."""
    gpu, seconds = cuda_device_of(parameters), 0.0
    for bucket in Buckets(group.engine)([x.data for x in parameters]):
        one_round = codec.rehearse(bucket)
        one_round()  # The first one warms up.
        start = _time_after_work(group, gpu)
        one_round()
        seconds += _time_after_work(group, gpu) - start
    return _slowest(group, seconds)


def _slowest(group: Group, seconds: float) -> float:
    """Return the longest of the ranks' times. This also lets them go on together."""
    rows = gather_rows(group, [round(seconds * NANOSECONDS)], _NAME)
    return max(row[0] for row in rows.values()) / NANOSECONDS


def trips_of_a_message() -> int:
    """Our own transport sends a large message at once. Others offer it, and wait for its pull."""
    return 1 if current().network.backend == "tls" else 3


def _time_after_work(group: Group, gpu: torch.device | None) -> float:
    if gpu is not None:
        torch.zeros((), device=gpu).item()  # This waits for the stream, and not for NCCL's.
    return group.engine.clock()
