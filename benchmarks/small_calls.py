"""Times what each call costs apart from its bytes: small tensors, long queues, and the timeline."""

import argparse
import tempfile
import time
from functools import partial

from harness import duration, print_table, report, run_job, time_interleaved, verdict, within

OURS, MPI = "bluefog-lite", "mpi4py"
QUEUES = (15_000, 150_000)
LATE_SECONDS = 1.0


def allreduce(repeats: int) -> dict:
    import peers
    import torch

    import bluefog_lite as bf

    x = torch.zeros(1024)
    return time_interleaved({OURS: lambda: bf.allreduce_(x), MPI: peers.mpi_allreduce(x)}, repeats)


def nonblocking(repeats: int, count: int = 300) -> dict:
    import peers
    import torch

    import bluefog_lite as bf

    tensors, peer = [torch.randn(256) for _ in range(count)], 1 - bf.rank()

    def ours() -> list:
        handles = [bf.neighbor_allreduce_nonblocking(x) for x in tensors]
        return [bf.wait(handle) for handle in handles]

    contenders = {OURS: ours, MPI: peers.mpi4py_outstanding(tensors, peer, peer, mixes=True)}
    torch.testing.assert_close(*(call() for call in contenders.values()))
    return time_interleaved(contenders, repeats)


def queue(count: int) -> float:
    """Return the seconds for all calls, if rank 1 begins only when rank 0 has long made its own."""
    import torch

    import bluefog_lite as bf

    x = torch.full((64,), float(bf.rank()))
    bf.barrier()
    start = time.perf_counter()
    if bf.rank() == 0:
        handles = [bf.neighbor_allreduce_nonblocking(x) for _ in range(count)]
        time.sleep(LATE_SECONDS)
    bf.wait(bf.allreduce_nonblocking(x, name="rank 0 is ready"))
    if bf.rank() == 1:
        handles = [bf.neighbor_allreduce_nonblocking(x) for _ in range(count)]
    results = [bf.wait(handle) for handle in handles]
    seconds = time.perf_counter() - start - LATE_SECONDS
    assert torch.stack(results).eq(0.5).all()
    return seconds


def timeline(repeats: int) -> dict:
    import torch

    import bluefog_lite as bf
    from bluefog_lite.runtime.state import current

    engine, x, large = current().engine, torch.zeros(1024), torch.zeros(1 << 15)
    calls = {
        "4 KiB average": lambda: bf.neighbor_allreduce(x),
        "128 KiB average": lambda: bf.neighbor_allreduce(large),
        "barrier": bf.barrier,
    }

    def hundred(call, timeline) -> None:
        engine.record_to(timeline)
        for _ in range(100):
            call()

    results, choices = {}, {"off": None, "on": engine.timeline}
    for name, call in calls.items():
        contenders = {key: partial(hundred, call, each) for key, each in choices.items()}
        results[name] = [
            each / 100 for each in time_interleaved(contenders, repeats, 0.03).values()
        ]
    return results


def worker(case: str, repeats: int) -> None:
    import bluefog_lite as bf

    bf.init()
    if case == "timeline":
        report(timeline(repeats))
    elif case == "queues":
        report({count: queue(count) for count in QUEUES})
    else:
        report({"allreduce": allreduce(repeats), "many": nonblocking(repeats)})


def main(repeats: int, with_queues: bool) -> None:
    found = run_job(2, __file__, "calls", f"--repeats={repeats}")
    cases = {"`allreduce_` of 4 KiB": found["allreduce"], "300 nonblocking averages": found["many"]}
    print_table(["", OURS, MPI], [[n, *map(duration, x.values())] for n, x in cases.items()])
    targets = [
        within(name, times[OURS], times[MPI], MPI, most)
        for (name, times), most in zip(cases.items(), (2, 1), strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        times = run_job(
            2, __file__, "timeline", f"--repeats={repeats}", BLUEFOG_TIMELINE=f"{folder}/"
        )
    rows = [[name, *map(duration, (off, on, on - off))] for name, (off, on) in times.items()]
    print_table(["", "No timeline", "With it", "Its cost"], rows)
    for name, (off, on) in times.items():
        targets.append(
            [f"timeline, {name}", "10 µs", duration(on - off), verdict(on - off <= 1e-5)]
        )
    if with_queues:
        totals = dict(zip(QUEUES, run_job(2, __file__, "queues").values(), strict=True))
        rows = [[f"{n:,}", f"{total:.1f} s", duration(total / n)] for n, total in totals.items()]
        print_table(["Calls that wait for a late peer", "Time", "For each"], rows)
        first, *_, last = (total / count for count, total in totals.items())
        targets.append(within("each of 150,000 calls", last, first, "each of 15,000", 1.25))
    print_table(["Case", "Target", "Measured", ""], targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="leave out the long queues")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        worker(arguments.worker, arguments.repeats)
    else:
        main(arguments.repeats, not arguments.quick)
