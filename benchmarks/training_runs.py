"""Runs trainings of the language model on namespace hosts, and records their curves.

A rank only copies its parameters while it trains. The validation loss of the ranks' mean is
computed afterwards, so evaluation takes no part in the measured time. If the ranks end with
different models, the time and the bytes of one allreduce are added, which gives them their mean.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import namespaces
import psutil

HOSTS = 4
_POLL_SECONDS = 0.05


class Link(NamedTuple):
    megabits: int
    milliseconds: int  # One way.


class Run(NamedTuple):
    """One training.

    Attributes:
        steps: The length of the learning rate's schedule.
        marks: The steps after which to record the time and the bytes. The run ends at the last.
        evaluates: Whether to record the validation loss at the marks too.
    """

    trainer: str
    options: dict
    steps: int
    seed: int
    marks: list[int]
    evaluates: bool = True


class Point(NamedTuple):
    """The state at a mark: the slowest rank's time, and the mean bytes on a host's interface."""

    step: int
    seconds: float
    bytes_sent: float
    loss: float | None


@contextlib.contextmanager
def job(link: Link | None, record: Path | None = None) -> Iterator[Callable[[Run], list[Point]]]:
    """Give a function that does a run, unless the record has it already. None means fast links."""
    lines = record.read_text().splitlines() if record and record.exists() else []
    known, started = dict(map(json.loads, lines)), []

    def perform(run: Run) -> list[Point]:
        if (key := json.dumps([link, run], sort_keys=True)) not in known:
            if not started:
                started.append(stack.enter_context(_ranks(link)))
            known[key] = started[0](run)
            if record:
                with record.open("a") as file:
                    print(json.dumps([key, known[key]]), file=file)
        return [Point(*each) for each in known[key]]

    with contextlib.ExitStack() as stack:
        yield perform


@contextlib.contextmanager
def _ranks(link: Link | None) -> Iterator[Callable[[Run], list[Point]]]:
    """Start the ranks once, and give a function that has them do a run."""
    with namespaces.cluster(HOSTS, *link or ()) as cluster, tempfile.TemporaryDirectory() as name:
        folder, bfrun = Path(name), Path(sys.executable).with_name("bfrun")
        variables = [f"GLOO_SOCKET_IFNAME={namespaces.INTERFACE}", "OMP_NUM_THREADS=1"]
        variables += ["LOGURU_LEVEL=ERROR", "LOCAL_WORLD_SIZE=1"]
        command = [*cluster.bfrun(bfrun, [1] * HOSTS), "env", *variables, sys.executable, __file__]
        with (folder / "log").open("w") as log:
            ranks = subprocess.Popen([*map(str, command), name], stdout=log, stderr=log)

        def perform(run: Run) -> list[Point]:
            _publish(folder / f"run {len(list(folder.glob('result *')))}", run)
            result = folder / f"result {len(list(folder.glob('run *'))) - 1}"
            while not result.exists():
                if ranks.poll() is not None:
                    raise RuntimeError(f"{run} failed:\n{(folder / 'log').read_text()[-4000:]}")
                time.sleep(_POLL_SECONDS)
            return [Point(*each) for each in json.loads(result.read_text())]

        try:
            yield perform
        finally:
            ranks.terminate()
            ranks.wait(60)


def _publish(file: Path, value: object) -> None:
    draft = file.with_name("draft")
    draft.write_text(json.dumps(value))
    draft.rename(file)


def _bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)[namespaces.INTERFACE].bytes_sent


def _train(run: Run, folder: Path) -> list[Point]:
    import language_model
    import torch
    import torch.distributed as dist
    from trainers import TRAINERS

    rank, rows, copies = dist.get_rank(), [], []
    torch.manual_seed(run.seed)
    model = language_model.Transformer()
    batches = language_model.batches(1 + run.seed * HOSTS + rank)
    with TRAINERS[run.trainer](model, run.steps, **run.options) as train:
        dist.barrier()
        start, bytes_before = time.perf_counter(), _bytes_sent()
        for step in range(1, run.marks[-1] + 1):
            train(next(batches))
            if step in run.marks:
                rows.append([time.perf_counter() - start, _bytes_sent() - bytes_before, 0.0])
                if run.evaluates:
                    copies.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    dist.barrier()
    if run.evaluates:
        sums = [None] * HOSTS
        dist.all_gather_object(sums, copies[-1].double().sum().item())
        if len(set(sums)) > 1:
            start, bytes_before = time.perf_counter(), _bytes_sent()
            dist.all_reduce(copies[-1].clone())
            rows[-1][0] += time.perf_counter() - start
            rows[-1][1] += _bytes_sent() - bytes_before
    torch.save(copies, folder / f"copies {rank}")  # Files are quicker than a slow link.
    dist.barrier()
    by_rank = [torch.load(folder / f"copies {each}", mmap=True) for each in range(HOSTS)]
    model = language_model.Transformer()
    for index in range(rank, len(copies), HOSTS):
        mean = torch.stack([each[index] for each in by_rank]).mean(0)
        torch.nn.utils.vector_to_parameters(mean, model.parameters())
        rows[index][2] = language_model.validation_loss(model)
    tables = [torch.empty(len(rows), 3, dtype=torch.float64) for _ in range(HOSTS)]
    dist.all_gather(tables, torch.tensor(rows, dtype=torch.float64))
    seconds, sent, losses = torch.stack(tables).permute(2, 1, 0)
    columns = seconds.amax(1).tolist(), sent.mean(1).tolist(), losses.sum(1).tolist()
    return [
        Point(step, seconds, sent, loss if run.evaluates else None)
        for step, seconds, sent, loss in zip(run.marks, *columns, strict=True)
    ]


def _be_a_rank(folder: Path) -> None:
    import itertools

    import peers

    import bluefog_lite as bf

    bf.init()
    peers.start_gloo(str(folder), bf.rank(), bf.size())
    for number in itertools.count():
        while not (file := folder / f"run {number}").exists():
            time.sleep(_POLL_SECONDS)
        points = _train(Run(*json.loads(file.read_text())), folder)
        if bf.rank() == 0:
            _publish(folder / f"result {number}", points)


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
