"""Times allreduce on one machine, small operations on gloo, and one average over a slow link."""

import argparse
import sys
import tempfile
from pathlib import Path

import namespaces
from harness import (
    SIZES,
    duration,
    faster,
    print_machine,
    print_table,
    report,
    run_job,
    time_interleaved,
    within,
)

MEGABITS = 500
ALGORITHMS = ("auto", "halving_doubling", "ring", "native")
OURS, BY_HAND = "bluefog-lite", "by hand"


def allreduces(repeats: int) -> dict:
    import peers
    import torch

    import bluefog_lite as bf

    results = {}
    for size in ("4 KiB", "1 MiB", "19 MB"):
        x = torch.randn(SIZES[size] // 4)
        contenders = {
            f"`{name}`": lambda x=x, name=name: bf.allreduce_(x, algorithm=name)
            for name in ALGORITHMS
        }
        contenders |= {"MPI's own": peers.mpi_allreduce(x), "gloo's own": peers.gloo_allreduce(x)}
        results[size] = time_interleaved(contenders, repeats)
    return results


def one_peer(size: str, by_hand: str, repeats: int) -> dict:
    import peers
    import torch

    import bluefog_lite as bf

    x, peer = torch.randn(SIZES[size] // 4), [1 - bf.rank()]
    average = peers.gloo_average if by_hand == "gloo" else peers.mpi4py_average
    contenders = {OURS: lambda: bf.neighbor_allreduce(x), BY_HAND: average(x, peer, peer)}
    torch.testing.assert_close(*(call() for call in contenders.values()))
    return time_interleaved(contenders, repeats)


def worker(case: str, backend: str, folder: str, repeats: int) -> None:
    import peers

    import bluefog_lite as bf

    bf.init(backend=backend)
    peers.start_gloo(folder, bf.rank(), bf.size())
    report(allreduces(repeats) if case == "allreduce" else one_peer(case, backend, repeats))


def main(repeats: int) -> None:
    def measure(ranks: int | list, case: str, backend: str, **variables: str) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            return run_job(
                ranks, __file__, case, backend, folder, f"--repeats={repeats}", **variables
            )

    print_machine()
    columns, targets = {}, []
    for ranks in (2, 4):
        sizes = measure(ranks, "allreduce", "mpi")
        columns |= {f"{size}, {ranks} ranks": times for size, times in sizes.items()}
        times, case = sizes["19 MB"], f"`allreduce_`, 19 MB, {ranks} ranks"
        targets.append(within(case, times["`auto`"], times["MPI's own"], "MPI's own", 1))
        targets.append(faster(case, times["`auto`"], times["gloo's own"], "gloo's own", 2))
    rows = [[name, *(duration(each[name]) for each in columns.values())] for name in times]
    print_table(["`allreduce_`", *columns], rows)

    times = measure(2, "4 KiB", "gloo", BLUEFOG_SHARED_MEMORY="0")
    rows = [["4 KiB on gloo, loopback", duration(times[OURS]), duration(times[BY_HAND]), ""]]
    targets.append(within("4 KiB on gloo", times[OURS], times[BY_HAND], "isend/irecv", 1.5))
    if reason := namespaces.why_unavailable():
        print(f"The slow link is left out: {reason}.\n")
    else:
        wire = SIZES["19 MB"] * 8 / (MEGABITS * 1e6)
        with namespaces.cluster(2, MEGABITS) as cluster:
            bfrun = cluster.bfrun(Path(sys.executable).with_name("bfrun"), [1, 1])
            for backend, name in (("mpi", "MPI"), ("gloo", "gloo")):
                times = measure(bfrun, "19 MB", backend, GLOO_SOCKET_IFNAME=namespaces.INTERFACE)
                case = f"19 MB on {name}, {MEGABITS} Mbit/s"
                rows.append([case, *map(duration, (times[OURS], times[BY_HAND], wire))])
                targets.append(within(case, times[OURS], wire, "its bytes on the wire", 1.1))
    print_table(["One-peer average", OURS, "By hand", "Its bytes on the wire"], rows)
    print_table(["Case", "Target", "Measured", ""], targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(*arguments.worker, arguments.repeats) if arguments.worker else main(arguments.repeats)
