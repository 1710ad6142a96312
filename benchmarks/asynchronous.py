"""Times a put against a copy, and training beside a slow rank."""

import argparse
import statistics
import time

from harness import (
    SIZES,
    duration,
    print_machine,
    print_table,
    report,
    run_job,
    time_interleaved,
    verdict,
    within,
)

STEP_SECONDS, SLOWDOWN, BATCH_SECONDS = 0.02, 5, 2.0
ALGORITHMS = ("async_push_sum", "awc", "gradient_allreduce")
COPY = "one `Tensor.copy_`"


def puts(repeats: int) -> dict:
    """In the first column rank 1 only serves, from its wait for the end of the batch."""
    import torch

    import bluefog_lite as bf

    x, out = torch.randn(2, SIZES["19 MB"] // 4)
    bf.win_create(x, "x")
    contenders = {
        "`win_put`": lambda: bf.win_put(x, "x"),
        "`win_accumulate`": lambda: bf.win_accumulate(x, "x"),
        "`win_get`": lambda: bf.win_get("x"),
        "`win_update`": lambda: bf.win_update("x"),
        COPY: lambda: out.copy_(x),
    }
    both = time_interleaved(contenders, repeats)
    one = time_interleaved(dict.fromkeys(contenders, bool) if bf.rank() else contenders, repeats)
    return {"one rank, to an idle one": one, "both ranks at once": both}


def step_rates(repeats: int) -> dict:
    """Steps a second of the slowest of the ranks 0 to 2, without and with a slow rank 3."""
    import torch

    import bluefog_lite as bf

    def rate(algorithm: str, slowdown: int) -> float:
        model, inputs = torch.nn.Linear(256, 256), torch.randn(8, 256)
        inner = torch.optim.SGD(model.parameters(), lr=1e-3)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm=algorithm)
        steps, start = 0, time.perf_counter()
        with optimizer.join():
            while (elapsed := time.perf_counter() - start) < BATCH_SECONDS:
                optimizer.zero_grad()
                loss = model(inputs).square().mean()
                time.sleep(STEP_SECONDS * (slowdown if bf.rank() == 3 else 1))
                loss.backward()
                optimizer.step()
                steps += 1
        return bf.allgather(torch.tensor(steps / elapsed))[:3].min().item()

    cases = [(algorithm, slowdown) for algorithm in ALGORITHMS for slowdown in (1, SLOWDOWN)]
    runs = [[rate(*case) for case in cases] for _ in range(min(repeats, 3))]
    return {f"{a} {s}": statistics.median(each) for (a, s), *each in zip(cases, *runs, strict=True)}


def worker(case: str, repeats: int) -> None:
    import bluefog_lite as bf

    bf.init()
    report({"puts": puts, "rates": step_rates}[case](repeats))


def main(repeats: int) -> None:
    print_machine()
    flag = f"--repeats={repeats}"
    columns = run_job(2, __file__, "puts", flag)
    names = next(iter(columns.values()))
    rows = [[name, *(duration(each[name]) for each in columns.values())] for name in names]
    print_table(["19 MB", *columns], rows)
    targets = [
        within(f"put, {case}", times["`win_put`"], times[COPY], "the copy", 1.5)
        for case, times in columns.items()
    ]

    rates = run_job(4, __file__, "rates", flag)
    kept = {each: rates[f"{each} {SLOWDOWN}"] / rates[f"{each} 1"] for each in ALGORITHMS}
    rows = [
        [f"`{each}`", *(f"{rates[f'{each} {s}']:.1f}" for s in (1, SLOWDOWN)), f"{kept[each]:.0%}"]
        for each in ALGORITHMS
    ]
    print_table(["Steps a second", "No slow rank", "Beside a slow rank", "Kept"], rows)
    share = kept["async_push_sum"]
    targets.append(
        ["`async_push_sum`", "keeps 90% of its rate", f"{share:.0%}", verdict(share >= 0.9)]
    )
    print_table(["Case", "Target", "Measured", ""], targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments.worker, arguments.repeats) if arguments.worker else main(arguments.repeats)
