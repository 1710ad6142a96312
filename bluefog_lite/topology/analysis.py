"""How fast a topology mixes, and what it sends. J is the matrix of the exact mean."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bluefog_lite.topology.families import whole_number
from bluefog_lite.topology.schedule import Round, Schedule
from bluefog_lite.topology.weight_rules import as_schedule

_DENSE_UP_TO = 128
_ROUNDING = 1e-13


def spectral_gap(topology: Any, round: int | None = None) -> float:
    """Return the spectral gap of a topology, which measures how fast gossip reaches the mean.

    The gap of a mixing matrix W is 1 − ‖W − J‖₂, where J is the matrix of the exact mean, with
    all entries 1 / n. For a whole schedule, the result is the gap per round,
    1 − ‖P − J‖₂^(1/period), where P is the product of the matrices of one period.

    Args:
        topology: A `Schedule`, a networkx graph or a matrix W. For a name, call `build` first.
        round: A single round to analyze, taken modulo the period. By default, the whole schedule
            is analyzed.

    Returns:
        The gap. A larger gap means faster mixing, and 1 means that one period gives the exact
        mean.

    Example:
        >>> round(bf.topology.spectral_gap(bf.RingGraph(16)), 3)
        0.051
        >>> round(bf.topology.spectral_gap(bf.ExponentialTwoGraph(16)), 3)
        0.4
    """
    schedule = as_schedule(topology)
    if round is not None:
        schedule = Schedule([schedule[round % len(schedule)]])
    norm, shrink = _scaled_distance(schedule, len(schedule))
    return 1 - math.pow(norm, 1 / len(schedule)) * shrink


def error_after(topology: Any, rounds: int) -> float:
    """Return the largest fraction of the ranks' distance from the mean that gossip can leave.

    The error after t rounds is ‖W(t − 1) ··· W(0) − J‖₂, where J is the matrix of the exact mean.
    The result is exact within the first period, and for a fixed W that is symmetric or circulant.
    Otherwise it is an upper bound, computed by multiplying the errors of the periods.

    Args:
        topology: A `Schedule`, a networkx graph or a matrix W. For a name, call `build` first.
        rounds: The number of rounds of gossip.

    Returns:
        The worst-case ratio of the remaining distance to the initial distance.

    Example:
        >>> schedule = bf.topology.build("ring", 4)
        >>> [round(bf.topology.error_after(schedule, t), 3) for t in range(4)]
        [1.0, 0.333, 0.111, 0.037]
    """
    schedule = as_schedule(topology)
    periods, rest = divmod(whole_number("rounds", rounds, 0), len(schedule))
    whole = _distance(schedule, len(schedule)) ** periods if periods else 1.0
    return whole * _distance(schedule, rest)


def rounds_to_error(topology: Any, error: float = 1e-6) -> float:
    """Return the smallest number of rounds for which `error_after` is at most ``error``.

    Args:
        topology: A `Schedule`, a networkx graph or a matrix W. For a name, call `build` first.
        error: The fraction of the initial distance from the mean that may remain.

    Returns:
        The number of rounds, or infinity if no number is enough, as for a topology that is not
        connected or not doubly stochastic.

    Raises:
        ValueError: ``error`` is not strictly between 0 and 1.

    Example:
        >>> bf.topology.rounds_to_error(bf.topology.build("ring", 16))
        266
        >>> bf.topology.rounds_to_error(bf.topology.build("one_peer_exponential", 16))
        4
    """
    if not 0 < error < 1:
        raise ValueError(f"error must lie between 0 and 1, not {error}")
    schedule = as_schedule(topology)
    period, rate = len(schedule), _distance(schedule, len(schedule))
    if schedule.size == 1:
        return 0
    if rate > 1 - _ROUNDING or not is_doubly_stochastic(schedule):
        return math.inf
    before = period * max(0, math.ceil(math.log(error) / math.log(max(rate, 1e-300))) - 1)
    last = range(before, before + period)
    return before + bisect_left(last, True, key=lambda t: error_after(schedule, t) <= error)


@dataclass(frozen=True)
class Properties:
    """Bytes are for one round, as the mean over a period. Degrees are the largest in any round."""

    ranks: int
    period: int
    in_degree: int
    out_degree: int
    spectral_gap: float
    rounds_to_error: float
    bytes_per_rank: float
    bytes_across_machines: float
    is_row_stochastic: bool
    is_column_stochastic: bool
    is_symmetric: bool
    is_connected: bool


def properties(
    topology: Any, model_bytes: float = 1, ranks_per_machine: int = 1, error: float = 1e-6
) -> Properties:
    """Return a summary of how fast a topology mixes and how much it sends.

    Args:
        topology: A `Schedule`, a networkx graph or a matrix W. For a name, call `build` first.
        model_bytes: The size of the model, in bytes. With the default of 1, the byte counts are
            numbers of models.
        ranks_per_machine: The number of consecutive ranks on each machine.
        error: The target error for `rounds_to_error`.

    Returns:
        A frozen dataclass with the following fields.

        - ``ranks`` and ``period`` are the size and the length of the schedule.
        - ``in_degree`` and ``out_degree`` are the largest degrees of any rank in any round.
        - ``spectral_gap`` and ``rounds_to_error`` are the results of those functions.
        - ``bytes_per_rank`` is what a rank sends in a round, averaged over ranks and rounds.
        - ``bytes_across_machines`` is the total that is sent between machines in a round,
          averaged over the rounds.
        - ``is_row_stochastic``, ``is_column_stochastic`` and ``is_symmetric`` say whether the
          matrix of every round has that property.
        - ``is_connected`` says whether each rank's value reaches every other rank.

    Example:
        >>> ring = bf.topology.build("ring", 8)
        >>> summary = bf.topology.properties(ring, model_bytes=100, ranks_per_machine=4)
        >>> summary.out_degree, summary.bytes_per_rank, summary.bytes_across_machines
        (2, 200.0, 400.0)
    """
    schedule = as_schedule(topology)
    ranks = [traffic(each, 1) for each in schedule]
    machines = [traffic(each, ranks_per_machine) for each in schedule]
    return Properties(
        ranks=schedule.size,
        period=len(schedule),
        in_degree=max(int(received.max()) for _, received in ranks),
        out_degree=max(int(sent.max()) for sent, _ in ranks),
        spectral_gap=spectral_gap(schedule),
        rounds_to_error=rounds_to_error(schedule, error),
        bytes_per_rank=model_bytes * float(np.mean([sent.mean() for sent, _ in ranks])),
        bytes_across_machines=model_bytes * float(np.mean([sent.sum() for sent, _ in machines])),
        is_row_stochastic=all(_sums_rows_to_1(each) and _is_positive(each) for each in schedule),
        is_column_stochastic=schedule.keeps_mean() and all(map(_is_positive, schedule)),
        is_symmetric=is_symmetric(schedule),
        is_connected=schedule.is_connected(),
    )


def traffic(round: Round, ranks_per_machine: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The tensors that each machine sends to other machines, and those that it receives."""
    width = whole_number("ranks_per_machine", ranks_per_machine, 1)
    senders, receivers = (ends // width for ends in round.arrays()[:2])
    crosses, machines = senders != receivers, -(-round.size // width)
    sent, received = (np.bincount(e[crosses], minlength=machines) for e in (senders, receivers))
    return sent, received


def is_symmetric(schedule: Schedule) -> bool:
    return all(abs(w - w.T).max() < 1e-9 for w in map(_sparse, schedule))


def is_doubly_stochastic(schedule: Schedule) -> bool:
    return schedule.keeps_mean() and all(map(_sums_rows_to_1, schedule))


def _sums_rows_to_1(round: Round) -> bool:
    _, receivers, weights = round.arrays()
    return bool(np.allclose(np.bincount(receivers, weights, round.size), 1, rtol=0, atol=1e-6))


def _is_positive(round: Round) -> bool:
    return bool((round.arrays()[2] >= 0).all())


def _sparse(round: Round) -> Any:
    from scipy.sparse import csr_array

    senders, receivers, weights = round.arrays()
    return csr_array((weights, (receivers, senders)), shape=(round.size, round.size))


def _distance(schedule: Schedule, rounds: int) -> float:
    """‖W(rounds − 1) ··· W(0) − J‖₂."""
    norm, shrink = _scaled_distance(schedule, rounds)
    return norm * shrink**rounds


@lru_cache(maxsize=512)
def _scaled_distance(schedule: Schedule, rounds: int) -> tuple[float, float]:
    """That as a norm, and a factor for each round, so that a long product does not underflow."""
    if not rounds:
        return float(schedule.size > 1), 1.0
    is_balanced, is_dense = is_doubly_stochastic(schedule), schedule.size <= _DENSE_UP_TO
    matrices = [each.matrix() if is_dense else _sparse(each) for each in schedule[:rounds]]
    shrink, x = 1.0, np.random.default_rng(0).normal(size=schedule.size)
    for matrix in matrices if is_balanced and rounds > 64 else ():
        x = _times([matrix], x / np.linalg.norm(x), is_balanced)
        if not x.any():
            return 0.0, 1.0
        shrink *= float(np.linalg.norm(x)) ** (1 / rounds)
    matrices = [matrix / shrink for matrix in matrices]
    if is_dense:
        product = _times(matrices, np.eye(schedule.size), is_balanced)
        return float(np.linalg.norm(product, 2)), shrink
    return _norm_by_lanczos(matrices, is_balanced), shrink


def _times(factors: Sequence[Any], x: NDArray[Any], is_balanced: bool) -> NDArray[Any]:
    """(The factors' product − J)x. Taking the mean out at each turn tells tiny from exactly 0."""
    mean = x.mean(axis=0)
    for factor in factors:
        before, x = np.linalg.norm(x), factor @ x
        if is_balanced:
            x = x - x.mean(axis=0)
            x *= np.linalg.norm(x) > _ROUNDING * before
    return x if is_balanced else x - mean


def _norm_by_lanczos(matrices: Sequence[Any], is_balanced: bool) -> float:
    """Without restarts, as a large ring's top values lie too close together for those."""
    from scipy.linalg import eigvalsh_tridiagonal

    transposed, size = [each.T for each in reversed(matrices)], matrices[0].shape[0]
    now, last = np.random.default_rng(0).normal(size=size), np.zeros(size)
    now /= np.linalg.norm(now)
    diagonal: list[float] = []
    beside, largest = [0.0], -1.0
    while True:
        image = _times(transposed, _times(matrices, now, is_balanced), is_balanced)
        image -= beside[-1] * last
        diagonal.append(float(image @ now))
        image -= diagonal[-1] * now
        length, count = float(np.linalg.norm(image)), len(diagonal)
        is_last = length <= 1e-10 * max(diagonal) or count >= 4 * size
        if is_last or (count >= 16 and count.bit_count() == 1):
            top = (count - 1, count - 1)
            scale = max(diagonal) or 1.0  # LAPACK's tolerance is absolute for tiny values
            bands = np.array(diagonal) / scale, np.array(beside[1:]) / scale
            before, largest = largest, scale * eigvalsh_tridiagonal(*bands, "i", top)[0]
            if (
                is_last
                or largest - before <= 1e-7 * min(largest, abs(1 - largest)) + 1e-15 * largest
            ):
                return math.sqrt(max(largest, 0.0))
        beside.append(length)
        now, last = image / length, now
