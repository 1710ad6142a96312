"""Computes how fast a topology mixes, and how much it sends.

Throughout, J is the matrix of the exact mean, whose entries are all 1 / n. The norm ‖W − J‖₂ is the
largest fraction of the ranks' distance from their mean that can remain after mixing with W.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bluefog_lite.arguments import whole_number
from bluefog_lite.topology.schedule import Round, Schedule, as_schedule

_MAX_DENSE_SIZE = 128  # Larger topologies are analyzed with sparse matrices.
_ROUNDING_ERROR = 1e-13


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
    norm, scale = _scaled_error(schedule, len(schedule))
    return 1 - math.pow(norm, 1 / len(schedule)) * scale


def error_after(topology: Any, rounds: int) -> float:
    """Return the largest fraction of the ranks' distance from the mean that gossip can leave.

    The error after t rounds is ‖W(t − 1) ··· W(0) − J‖₂, where J is the matrix of the exact mean.
    The result is exact within the first period, and for a fixed W that is symmetric or circulant.
    Otherwise it is an upper bound, computed by multiplying the errors of the periods. That bound
    needs doubly stochastic matrices, so for others the whole product is computed, which is slower.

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
    if rounds > len(schedule) and not is_doubly_stochastic(schedule):
        matrices = [each.matrix() for each in schedule]
        product = np.linalg.matrix_power(reduce(np.matmul, reversed(matrices)), periods)
        product = reduce(np.matmul, [*reversed(matrices[:rest]), product])
        is_finite = np.isfinite(product).all()
        return float(np.linalg.norm(product - 1 / schedule.size, 2)) if is_finite else math.inf
    after_periods = _error(schedule, len(schedule)) ** periods if periods else 1.0
    return after_periods * _error(schedule, rest)


def rounds_to_error(topology: Any, error: float = 1e-6) -> float:
    """The variant of `error_after` that takes an error, and returns the fewest rounds to reach it.

    The result is infinity if no number of rounds is enough, as for a topology that is not
    connected or not doubly stochastic.

    Args:
        error: The fraction of the initial distance from the mean that may remain. It must lie
            strictly between 0 and 1.

    Example:
        >>> bf.topology.rounds_to_error(bf.topology.build("ring", 16))
        266
    """
    if not 0 < error < 1:
        raise ValueError(f"error must lie between 0 and 1, not {error}")
    schedule = as_schedule(topology)
    period, rate = len(schedule), _error(schedule, len(schedule))
    if schedule.size == 1:
        return 0
    if rate > 1 - _ROUNDING_ERROR or not is_doubly_stochastic(schedule):
        return math.inf
    # Skip the whole periods after which the error is still too large, and search the next one.
    before = period * max(0, math.ceil(math.log(error) / math.log(max(rate, 1e-300))) - 1)
    last = range(before, before + period)
    return before + bisect_left(last, True, key=lambda t: error_after(schedule, t) <= error)


@dataclass(frozen=True)
class Properties:
    """The result of `properties`, whose docstring describes the fields."""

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
    is_nonnegative = all((each.arrays()[2] >= 0).all() for each in schedule)
    return Properties(
        ranks=schedule.size,
        period=len(schedule),
        in_degree=max(int(received.max()) for _, received in ranks),
        out_degree=max(int(sent.max()) for sent, _ in ranks),
        spectral_gap=spectral_gap(schedule),
        rounds_to_error=rounds_to_error(schedule, error),
        bytes_per_rank=model_bytes * float(np.mean([sent.mean() for sent, _ in ranks])),
        bytes_across_machines=model_bytes * float(np.mean([sent.sum() for sent, _ in machines])),
        is_row_stochastic=is_nonnegative and all(map(_rows_sum_to_1, schedule)),
        is_column_stochastic=is_nonnegative and schedule.keeps_mean(),
        is_symmetric=is_symmetric(schedule),
        is_connected=schedule.is_connected(),
    )


def traffic(round: Round, ranks_per_machine: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return how many tensors each machine sends to other machines, and how many it receives."""
    width = whole_number("ranks_per_machine", ranks_per_machine, 1)
    senders, receivers = (ends // width for ends in round.arrays()[:2])
    crosses, machines = senders != receivers, math.ceil(round.size / width)
    sent, received = (np.bincount(e[crosses], minlength=machines) for e in (senders, receivers))
    return sent, received


def is_symmetric(schedule: Schedule) -> bool:
    """Return True if the matrix of every round equals its transpose."""
    return all(abs(w - w.T).max() < 1e-9 for w in map(_sparse, schedule))


def is_doubly_stochastic(schedule: Schedule) -> bool:
    """Return True if all rows and columns of every round sum to 1. Signs are not checked."""
    return schedule.keeps_mean() and all(map(_rows_sum_to_1, schedule))


def _rows_sum_to_1(round: Round) -> bool:
    _, receivers, weights = round.arrays()
    return bool(np.allclose(np.bincount(receivers, weights, round.size), 1, rtol=0, atol=1e-6))


def _sparse(round: Round) -> Any:
    from scipy.sparse import csr_array

    senders, receivers, weights = round.arrays()
    return csr_array((weights, (receivers, senders)), shape=(round.size, round.size))


def _error(schedule: Schedule, rounds: int) -> float:
    """Return ‖W(rounds − 1) ··· W(0) − J‖₂, for at most one period."""
    norm, scale = _scaled_error(schedule, rounds)
    return norm * scale**rounds


@lru_cache(maxsize=512)
def _scaled_error(schedule: Schedule, rounds: int) -> tuple[float, float]:
    """Return `_error` as a pair (norm, scale), whose value is norm · scale^rounds.

    The product of many rounds could underflow. So `scale` estimates how much one round shrinks a
    random vector, and each matrix is divided by it.
    """
    if not rounds:
        return float(schedule.size > 1), 1.0
    is_balanced, is_dense = is_doubly_stochastic(schedule), schedule.size <= _MAX_DENSE_SIZE
    matrices = [each.matrix() if is_dense else _sparse(each) for each in schedule[:rounds]]
    scale = 1.0
    if is_balanced and rounds > 64:
        x = np.random.default_rng(0).normal(size=schedule.size)
        for matrix in matrices:
            x = _residual([matrix], x / np.linalg.norm(x), is_balanced)
            if not x.any():
                return 0.0, 1.0
            scale *= float(np.linalg.norm(x)) ** (1 / rounds)
    matrices = [matrix / scale for matrix in matrices]
    if is_dense:
        product = _residual(matrices, np.eye(schedule.size), is_balanced)
        return float(np.linalg.norm(product, 2)), scale
    return _norm_by_lanczos(matrices, is_balanced), scale


def _residual(matrices: Sequence[Any], x: NDArray[Any], is_balanced: bool) -> NDArray[Any]:
    """Return (P − J)x, where P applies the matrices in order.

    `is_balanced` says that the schedule is doubly stochastic. The mean is then subtracted after
    each matrix, so that a tiny residual stays accurate, and mere rounding error can be set to
    exactly 0.
    """
    mean = x.mean(axis=0)
    for matrix in matrices:
        norm_before, x = np.linalg.norm(x), matrix @ x
        if is_balanced:
            x = x - x.mean(axis=0)
            x *= np.linalg.norm(x) > _ROUNDING_ERROR * norm_before
    return x if is_balanced else x - mean


def _norm_by_lanczos(matrices: Sequence[Any], is_balanced: bool) -> float:
    """Return ‖P − J‖₂, from the largest eigenvalue of (P − J)ᵀ(P − J) by Lanczos iteration.

    SciPy's solvers restart the iteration, which fails on a large ring, because the largest
    eigenvalues lie too close together. This one never restarts.
    """
    from scipy.linalg import eigvalsh_tridiagonal

    transposed, size = [each.T for each in reversed(matrices)], matrices[0].shape[0]
    vector, previous = np.random.default_rng(0).normal(size=size), np.zeros(size)
    vector /= np.linalg.norm(vector)
    diagonal: list[float] = []
    off_diagonal, largest = [0.0], -1.0
    while True:
        image = _residual(transposed, _residual(matrices, vector, is_balanced), is_balanced)
        image -= off_diagonal[-1] * previous
        diagonal.append(float(image @ vector))
        image -= diagonal[-1] * vector
        length, steps = float(np.linalg.norm(image)), len(diagonal)
        is_last = length <= 1e-10 * max(diagonal) or steps >= 4 * size
        if is_last or (steps >= 16 and steps.bit_count() == 1):  # Check at the powers of two.
            top = (steps - 1, steps - 1)
            scale = max(diagonal) or 1.0  # For tiny values, LAPACK's tolerance is absolute.
            bands = np.array(diagonal) / scale, np.array(off_diagonal[1:]) / scale
            before, largest = largest, scale * eigvalsh_tridiagonal(*bands, "i", top)[0]
            tolerance = 1e-7 * min(largest, abs(1 - largest)) + 1e-15 * largest
            if is_last or largest - before <= tolerance:
                return math.sqrt(max(largest, 0.0))
        off_diagonal.append(length)
        vector, previous = image / length, vector
