"""Runs trainings of the language model on namespace hosts, with one rank on each.

The ranks split one global batch, which is the same for every method and number of ranks. A rank
only copies its parameters while it trains. The validation loss of the ranks' mean is computed
afterwards, so evaluation takes no part in the measured time.
"""

import contextlib
import importlib
import itertools
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import namespaces
import psutil
from record import Link, Point, Result, Run

GLOBAL_BATCH, POINTS_OF_A_CURVE = 32, 5
PADDING_SECONDS, FORWARD_SHARE = 0.36, 1 / 3
# Without these, each gradient is mapped anew, and faults on every page.
REUSE_MEMORY = {f"MALLOC_{each}_THRESHOLD_": str(1 << 30) for each in ("MMAP", "TRIM")}
_POLL_SECONDS = 0.1

Perform = Callable[[Run], Result]


@contextlib.contextmanager
def performer() -> Iterator[Perform]:
    """Give a function that does a run. It keeps the ranks for as long as the next run fits them."""
    started: dict[tuple, Perform] = {}

    def perform(run: Run) -> Result:
        if (hosts := (run.ranks, run.link)) not in started:
            stack.close()
            started.clear()
            started[hosts] = stack.enter_context(_ranks(*hosts))
        start, result = time.monotonic(), started[hosts](run)
        took = f"{time.monotonic() - start:.0f} s"
        print(json.dumps(run), "loss", result.points[-1].loss, took, file=sys.stderr, flush=True)
        return result

    with contextlib.ExitStack() as stack:
        yield perform


@contextlib.contextmanager
def _ranks(count: int, link: Link | None) -> Iterator[Perform]:
    with namespaces.cluster(count, *link or ()) as cluster, tempfile.TemporaryDirectory() as name:
        folder, bfrun = Path(name), Path(sys.executable).with_name("bfrun")
        variables = [f"GLOO_SOCKET_IFNAME={namespaces.INTERFACE}", "OMP_NUM_THREADS=1"]
        variables += ["LOGURU_LEVEL=ERROR", "LOCAL_WORLD_SIZE=1"]
        variables += map("=".join, REUSE_MEMORY.items())
        command = [*cluster.bfrun(bfrun, [1] * count), "env", *variables, sys.executable, __file__]
        with (folder / "log").open("w") as log:
            ranks = subprocess.Popen([*map(str, command), name], stdout=log, stderr=log)
        numbers = itertools.count()

        def perform(run: Run) -> Result:
            _publish(folder / f"run {(number := next(numbers))}", run)
            while not (result := folder / f"result {number}").exists():
                if ranks.poll() is not None:
                    raise RuntimeError(f"{run} failed:\n{(folder / 'log').read_text()[-4000:]}")
                time.sleep(_POLL_SECONDS)
            return pickle.loads(result.read_bytes())

        try:
            yield perform
        finally:
            ranks.terminate()
            ranks.wait(60)


def _publish(file: Path, value: object) -> None:
    draft = file.with_name("draft")
    draft.write_bytes(pickle.dumps(value))
    draft.rename(file)


def period_of(setting: dict) -> int:
    return setting.get("period") or setting.get("local_steps", 1)


def _pad(model) -> None:
    """Fill each block's forward and backward pass up to a fixed time, as on an accelerator."""
    seconds, start = PADDING_SECONDS / len(model.blocks), 0.0

    def before_forward(_block, _inputs) -> None:
        nonlocal start
        start = time.perf_counter()

    def after_forward(_block, _inputs, output) -> None:
        rest = max(seconds * FORWARD_SHARE - (time.perf_counter() - start), 0)
        time.sleep(rest)
        # The backward pass is not timed, since that would hide the methods' own work in it.
        output.register_hook(lambda _: time.sleep(rest * (1 - FORWARD_SHARE) / FORWARD_SHARE))

    for block in model.blocks:
        block.register_forward_pre_hook(before_forward)
        block.register_forward_hook(after_forward)


class _Meter:
    """Feeds a trainer its batches, and reads the clock and the interface's counter."""

    def __init__(self, batches: Iterator) -> None:
        self._batches, self._start = batches, self._read()
        self.step, self.rows = 0, []

    @staticmethod
    def _read() -> tuple[float, int]:
        counters = psutil.net_io_counters(pernic=True)[namespaces.INTERFACE]
        return time.perf_counter(), counters.bytes_sent

    def train(self, trainer, steps: int) -> None:
        for batch in itertools.islice(self._batches, steps):
            trainer.train(batch)
        self.step += steps

    def mark(self) -> None:
        since = (now - start for now, start in zip(self._read(), self._start, strict=True))
        self.rows.append([self.step, *since, 0.0])


def _train_a_window(run: Run, trainer, meter: _Meter) -> None:
    while trainer.setting() is None:
        meter.train(trainer, 1)
    period = period_of(trainer.setting())
    meter.train(trainer, min(period + 2, period * run.window))  # The first exchange is not typical.
    meter.mark()
    meter.train(trainer, period * math.ceil(run.window / period))
    meter.mark()
    if trainer.finish:
        meter.train(trainer, -meter.step % period)  # A whole run ends with a period too.
    meter.mark()
    if trainer.finish:
        trainer.finish()
    meter.mark()


def _train_to_the_end(run: Run, trainer, meter: _Meter, model) -> list:
    """Return a copy of the parameters for each mark."""
    from torch.nn.utils import parameters_to_vector

    copies, marks = [], POINTS_OF_A_CURVE if run.ranks <= 8 else 1
    for mark in range(1, marks + 1):
        meter.train(trainer, run.steps * mark // marks - meter.step)
        if mark == marks and trainer.finish:
            trainer.finish()
        meter.mark()
        copies.append(parameters_to_vector(model.parameters()).detach())
    return copies


def _train(run: Run, folder: Path) -> Result:
    import language_model
    import torch
    import torch.distributed as dist
    from trainers import PACKAGES, TRAINERS, Inner

    if run.trainer in PACKAGES:
        importlib.import_module(PACKAGES[run.trainer])  # This is no part of the timed start-up.
    rank, copies, options = dist.get_rank(), [], run.setting | run.tuned
    torch.manual_seed(run.seed)
    model = language_model.Transformer()
    if run.link:
        _pad(model)
    inner = Inner(model, run.optimizer, options.pop("lr"), run.steps, bool(run.window))
    batches = language_model.batches(run.seed, GLOBAL_BATCH)
    dist.barrier()
    meter = _Meter(each.chunk(run.ranks)[rank] for each in batches)
    with TRAINERS[run.trainer](model, inner, **options) as trainer:
        if run.window:
            _train_a_window(run, trainer, meter)
        else:
            copies = _train_to_the_end(run, trainer, meter, model)
        setting = trainer.setting()
    dist.barrier()
    torch.save(copies, folder / f"copies {rank}")  # Files are quicker than a slow link.
    dist.barrier()
    by_rank = [torch.load(folder / f"copies {each}", mmap=True) for each in range(run.ranks)]
    model = language_model.Transformer()
    for index in range(rank, len(copies), run.ranks):
        mean = torch.stack([each[index] for each in by_rank]).mean(0)
        torch.nn.utils.vector_to_parameters(mean, model.parameters())
        meter.rows[index][-1] = language_model.validation_loss(model)
    table = torch.tensor(meter.rows, dtype=torch.float64)
    tables = [torch.empty_like(table) for _ in range(run.ranks)]
    dist.all_gather(tables, table)
    points = [
        Point(
            int(steps[0]),
            round(seconds.max().item(), 3) if run.link else None,
            round(sent.mean().item()),
            None if run.window else round(losses.sum().item(), 4),
        )
        for steps, seconds, sent, losses in torch.stack(tables, -1)
    ]
    return Result(points, setting, language_model.HAS_BFLOAT16)


def _be_a_rank(folder: Path) -> None:
    # A rank has a session of its own, and Linux may apply `nice` only within a session.
    if (niceness := os.nice(0)) > 0 and (group := Path("/proc/self/autogroup")).exists():
        group.write_text(str(niceness))

    import language_model
    import peers

    import bluefog_lite as bf

    bf.init()
    peers.start_gloo(str(folder), bf.rank(), bf.size())
    # A process's first step loads much of torch, which must not count against the first method.
    model = language_model.Transformer()
    model(next(language_model.batches(0, GLOBAL_BATCH // bf.size()))).backward()
    language_model.adamw(model.parameters(), 0).step()
    del model
    for number in itertools.count():
        while not (file := folder / f"run {number}").exists():
            time.sleep(_POLL_SECONDS)
        result = _train(pickle.loads(file.read_bytes()), folder)
        if bf.rank() == 0:
            _publish(folder / f"result {number}", result)


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
