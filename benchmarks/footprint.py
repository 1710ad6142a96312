"""Measures what the engine costs beside time: memory in one operation and over many, and idle CPU.

Memory is the proportional set size summed over the ranks and divided among them, so that a page
which several ranks map counts once.
"""

import argparse
import time
from pathlib import Path

from harness import SIZES, print_machine, print_table, report, run_job, verdict

MB = 1e6
TENSOR = SIZES["100 MiB"]
OPERATIONS = 100_000
IDLE_SECONDS = 5


def memory() -> float:
    import torch

    import bluefog_lite as bf

    bf.barrier()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    mine = sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return bf.allreduce(torch.tensor(mine * 1024.0, dtype=torch.float64)).item()


def beyond_what_the_user_holds() -> float:
    """The worst of several kinds of call. The pool keeps what a call used, so it shows later."""
    import torch

    import bluefog_lite as bf

    own = torch.ones(TENSOR // 4)
    before, worst = memory(), 0.0
    x = bf.neighbor_allreduce(own)  # the user holds `own` and the latest `x`
    for call in (
        lambda x: bf.neighbor_allreduce(x),
        lambda x: bf.neighbor_allreduce(own),
        lambda x: bf.neighbor_allreduce_(x),
        lambda x: bf.wait(bf.neighbor_allreduce_nonblocking(x)),
    ):
        for _ in range(3):
            x = call(x)
            worst = max(worst, memory() - before - TENSOR)
    return worst


def growth() -> float:
    import torch

    import bluefog_lite as bf

    small, medium = torch.ones(1000), torch.ones(40_000)

    def run(operations: int) -> float:
        for _ in range(operations // 4):
            bf.neighbor_allreduce(small)
            bf.neighbor_allreduce(medium)
            handle = bf.neighbor_allreduce_nonblocking(medium, name="medium")
            bf.neighbor_allgather(small)
            bf.wait(handle)
        return memory()

    warm = run(5000)
    return run(OPERATIONS) - warm


def idle_shares() -> list[float]:
    """Of a core: for a rank that sleeps, and for one that waits for it."""
    import torch

    import bluefog_lite as bf

    bf.barrier()
    start = time.process_time()
    if bf.rank() == 0:
        time.sleep(IDLE_SECONDS)
    bf.barrier()
    shares = torch.zeros(2)
    shares[bf.rank()] = (time.process_time() - start) / IDLE_SECONDS
    return bf.allreduce(shares, average=False).tolist()


def compressed_gossip(length: int = 1 << 20) -> list[float]:
    """In float32 models: the references' peak, the bytes at the start, and those for a new link."""
    import torch
    from torch.utils._pytree import tree_leaves

    import bluefog_lite as bf

    def sent() -> float:
        return sum(each.bytes_sent for each in bf.stats().values()) / (4 * length)

    model, peak = torch.nn.ParameterList([torch.linspace(-1, 1, length)]), 0
    optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, compression="1bit")
    at_the_start = sent()
    for _ in range(3):
        optimizer.step()
        state = tree_leaves(optimizer.state_dict()["bluefog"]["pipeline"]["codec"])
        peak = max(peak, sum(each.nbytes for each in state if torch.is_tensor(each)))
    bf.set_topology("ring")
    before = {peer: each.bytes_sent for peer, each in bf.stats().items()}
    optimizer.step()
    new_link = max(each.bytes_sent - before.get(peer, 0) for peer, each in bf.stats().items())
    return [peak / (4 * length), at_the_start, new_link / (4 * length)]


def worker(case: str) -> None:
    import bluefog_lite as bf

    bf.init("full")
    if case == "one":
        report({"extra": beyond_what_the_user_holds()})
    else:
        report({"idle": idle_shares(), "growth": growth()})


def main() -> None:
    import bluefog_lite as bf

    def row(case: str, target: str, values: list[float], unit: str, limit: float) -> list[str]:
        return [case, target, *(f"{v:.1f}{unit}" for v in values), verdict(max(values) <= limit)]

    def on_both(ranks: int, case: str) -> list[dict]:
        return [run_job(ranks, __file__, case, BLUEFOG_SHARED_MEMORY=on) for on in "10"]

    rows, limit = [], 2 * TENSOR / MB + 64
    for ranks in (2, 8):
        extra = [result["extra"] / MB for result in on_both(ranks, "one")]
        case = f"memory for one 100 MiB average, degree {ranks - 1}"
        rows.append(row(case, f"two tensors + 64 MB = {limit:.0f} MB", extra, " MB", limit))
    results = on_both(2, "many")
    grown = [result["growth"] / MB for result in results]
    rows.append(row(f"growth over {OPERATIONS:,} operations", "flat (under 1 MB)", grown, " MB", 1))
    for rank, case in enumerate(["CPU of an idle rank", "CPU of a rank that waits for it"]):
        shares = [100 * result["idle"][rank] for result in results]
        rows.append(row(case, "under 2% of a core", shares, "%", 2))
    print_machine()
    print_table(["Case", "Target", "Shared memory", "MPI", ""], rows)
    cases = ["references at their peak", "sent at the start, with equal weights", "a new link"]
    worst = map(max, zip(*bf.simulate(compressed_gossip, 8), strict=True))
    rows = [[case, f"{value:.3f}"] for case, value in zip(cases, worst, strict=True)]
    print_table(["1 bit on 8 ranks", "In float32 models"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", choices=["one", "many"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments.worker) if arguments.worker else main()
