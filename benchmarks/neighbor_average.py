"""Times one neighbor average against what one would write by hand."""

import argparse
import tempfile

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

CHAINED, OWN = "`x = bf.neighbor_allreduce(x)`", "`bf.neighbor_allreduce(own_tensor)`"
MPI_CHAINED, MPI_OWN = "mpi4py, chained", "mpi4py, own tensor"
COPY = "one `Tensor.copy_`"
MANY = "1,000 outstanding averages of 256 bytes"
MANY_OURS, MANY_MPI, MANY_MOVED = "bluefog-lite", "mpi4py", "mpi4py, without the averaging"


def time_size(nbytes: int, repeats: int) -> dict[str, float]:
    import peers
    import torch

    import bluefog_lite as bf

    sources, targets = bf.in_neighbor_ranks(), bf.out_neighbor_ranks()
    own = torch.randn(nbytes // 4, generator=torch.Generator().manual_seed(bf.rank()))
    x, copy = own.clone(), torch.empty_like(own)

    def chained() -> None:
        nonlocal x
        x = bf.neighbor_allreduce(x)

    contenders = {
        CHAINED: chained,
        OWN: lambda: bf.neighbor_allreduce(own),
        MPI_CHAINED: peers.mpi4py_chained(own, sources, targets),
        MPI_OWN: peers.mpi4py_average(own, sources, targets),
        "gloo, own tensor": peers.gloo_average(own, sources, targets),
        "MPI allreduce": peers.mpi_allreduce(own),
        "gloo allreduce": peers.gloo_allreduce(own),
        COPY: lambda: copy.copy_(own),
    }
    torch.testing.assert_close(contenders[OWN](), contenders[MPI_OWN]())
    return time_interleaved(contenders, repeats)


def time_many(repeats: int) -> dict[str, float]:
    import peers
    import torch

    import bluefog_lite as bf

    tensors, peer = [torch.randn(64) for _ in range(1000)], 1 - bf.rank()

    def ours() -> list:
        handles = [bf.neighbor_allreduce_nonblocking(x) for x in tensors]
        return [bf.wait(handle) for handle in handles]

    contenders = {
        MANY_OURS: ours,
        MANY_MPI: peers.mpi4py_outstanding(tensors, peer, peer, mixes=True),
        MANY_MOVED: peers.mpi4py_outstanding(tensors, peer, peer, mixes=False),
    }
    torch.testing.assert_close(ours(), contenders[MANY_MPI]())
    return time_interleaved(contenders, repeats)


def worker(arguments: argparse.Namespace) -> None:
    import peers

    import bluefog_lite as bf

    bf.init()
    peers.start_gloo(arguments.folder, bf.rank(), bf.size())
    repeats = arguments.repeats
    report(
        {
            size: time_many(repeats) if size == MANY else time_size(SIZES[size], repeats)
            for size in arguments.sizes
        }
    )


def measure(ranks: int, sizes: list[str], repeats: int, **variables: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--folder", folder, "--repeats", str(repeats), "--sizes", *sizes]
        return run_job(ranks, __file__, *flags, **variables)


def main(repeats: int) -> None:
    pair = measure(2, [*SIZES, MANY], repeats)
    many = pair.pop(MANY)
    four = measure(4, ["19 MB"], repeats)["19 MB"]
    network = measure(2, ["19 MB"], repeats, BLUEFOG_SHARED_MEMORY="0")["19 MB"]
    columns = {**pair, "19 MB, 4 ranks": four, "19 MB, shared memory off": network}
    print_machine()
    rows = [[name, *(duration(times[name]) for times in columns.values())] for name in four]
    print_table(["", *columns], rows)

    print_table(["", MANY], [[name, duration(seconds)] for name, seconds in many.items()])

    targets = []
    for size in ("19 MB", "100 MiB"):
        times = pair[size]
        targets += [
            faster(f"chained, {size}", times[CHAINED], times[MPI_CHAINED], "mpi4py", 2.3),
            within(f"chained, {size}", times[CHAINED], times[COPY], "the copy", 1.2),
            faster(f"own tensor, {size}", times[OWN], times[MPI_OWN], "mpi4py", 1.25),
        ]
    medium, small = pair["1 MiB"], pair["4 KiB"]
    targets += [
        faster("chained, 1 MiB", medium[CHAINED], medium[MPI_CHAINED], "mpi4py", 2),
        within("chained, 4 KiB", small[CHAINED], small[MPI_CHAINED], "mpi4py", 1),
        within("1,000 outstanding", many[MANY_OURS], many[MANY_MPI], "mpi4py", 1),
        faster("chained, 4 ranks, 19 MB", four[CHAINED], four[MPI_CHAINED], "mpi4py", 2),
        within("chained, shared memory off", network[CHAINED], network[MPI_CHAINED], "mpi4py", 1.1),
    ]
    print_table(["Case", "Target", "Measured", ""], targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parser.add_argument("--sizes", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments) if arguments.worker else main(arguments.repeats)
