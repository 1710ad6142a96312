"""Times every feature beside its nearest peer, on small and large inputs, and lists the ratios."""

import argparse
import cProfile
import functools
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import duration, print_table, report, run_job, time_interleaved

BIN = Path(sys.executable).parent
SIZES = {"3 kB": 750, "700 kB": 175_000, "30 MB": 7_500_000}  # In float32 values.
# The number of layers, and their width.
MODELS = {"4M": (4, 1000), "5,000 tensors": (2500, 8), "100M": (16, 2500)}
SETTINGS = {
    "awc": {},
    "atc": {"algorithm": "atc"},
    "gradient_allreduce": {"algorithm": "gradient_allreduce"},
    "1bit": {"compression": "1bit"},
    "4-bit means": {"algorithm": "gradient_allreduce", "compression": "4bit"},
}
RULES = (
    *("async_push_sum", "exact_diffusion", "gradient_tracking", "push_sum", "push_diging"),
    *("quasi_global_momentum", "decentlam"),
)
COMPRESSIONS = "4bit", "8bit", "bf16", "lowrank:0.04", "sparse:0.01", "sign", "topk:0.01"

Case = tuple[str, str, Callable[[], object], Callable[[], object]]  # Names, ours, and the peer.


def operations(size: str) -> Iterator[Case]:
    import peers
    import torch
    from mpi4py import MPI

    import bluefog_lite as bf

    x, world, rank, n = torch.zeros(SIZES[size]), MPI.COMM_WORLD, bf.rank(), bf.size()
    values, gathered = x.numpy(), x.repeat(n).numpy()
    part, where = x[: len(x) // n].clone().numpy(), f"{size}, {n} ranks"
    yield f"`allreduce_`, {where}", "MPI", lambda: bf.allreduce_(x), peers.mpi_allreduce(x)
    if n > 2:
        return
    inbox = x.clone()

    def swap() -> None:
        world.Sendrecv(values, 1 - rank, recvbuf=inbox.numpy(), source=1 - rank)

    def average() -> torch.Tensor:
        swap()
        return torch.lerp(x, inbox, 0.5, out=inbox)

    cases = {
        "neighbor_allreduce": (lambda: bf.neighbor_allreduce(x), average),
        "neighbor_allreduce_": (lambda: bf.neighbor_allreduce_(x), average),
        "pair_gossip": (lambda: bf.pair_gossip(x, 1 - rank), average),
        "neighbor_allgather": (lambda: bf.neighbor_allgather(x), swap),
        "broadcast_": (lambda: bf.broadcast_(x, 0), lambda: world.Bcast(values)),
        "allgather": (lambda: bf.allgather(x), lambda: world.Allgather(values, gathered)),
        "reduce_scatter": (
            lambda: bf.reduce_scatter(x),
            lambda: world.Reduce_scatter_block(values, part),
        ),
    }
    for name, (ours, peer) in cases.items():
        yield f"`{name}`, {where}", "MPI", ours, peer
    if size == "3 kB":
        yield "`barrier`", "MPI", bf.barrier, world.Barrier
    bf.win_create(x, "x")
    window = f"`win_put` and `win_update`, {where}"
    yield window, "MPI", lambda: (bf.win_put(x, "x"), bf.win_update("x")), average


def new_model(name: str):
    import torch

    torch.manual_seed(0)
    layers, width = MODELS[name]
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))


def trainer(name: str, options: dict | None, uses_adam: bool = False):
    """Return a step with these options, or for None under DDP, and its model and optimizer."""
    import torch

    import bluefog_lite as bf

    model = module = new_model(name)
    if uses_adam:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    if options is None:
        module = torch.nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = bf.DistributedOptimizer(optimizer, model, **options)
    generator = torch.Generator().manual_seed(bf.rank())

    def step() -> None:
        optimizer.zero_grad()
        module(torch.randn(16, MODELS[name][1], generator=generator)).square().mean().backward()
        optimizer.step()

    return step, model, optimizer


def steps(name: str) -> Iterator[Case]:
    settings = dict(SETTINGS)
    if name == "4M":
        settings |= {rule: {"algorithm": rule} for rule in RULES}
        settings |= {each: {"compression": each} for each in COMPRESSIONS}
    elif name == "100M":
        settings = {key: settings[key] for key in ("awc", "1bit")}
    peer = trainer(name, None)[0]
    for title, options in settings.items():
        yield f"A step of {name}, {title}", "DDP", trainer(name, options)[0], peer


def overheads(name: str) -> Iterator[Case]:
    """Time `step()` alone. With gradients that differ for good, the drift correction is at work."""
    import torch

    import bluefog_lite as bf

    def stepper(options: dict | None, is_iid: bool = True) -> Callable[[], object]:
        model = new_model(name)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        torch.manual_seed(0 if is_iid else bf.rank())
        for each in model.parameters():
            each.grad = torch.randn_like(each)
        if options is not None:
            optimizer = bf.DistributedOptimizer(optimizer, model, **options)
            for _ in range(3 if is_iid else 14):
                optimizer.step()
            assert bool(optimizer.gossip_stats()["drift_correction"]) != is_iid
        return optimizer.step

    options, plain = {"compression": "1bit"} if name == "100M" else {}, stepper(None)
    for data, is_iid in {"IID": True, "non-IID": False}.items():
        title = ", ".join([f"`step()` alone of {name}", *options.values(), data])
        yield title, "fused AdamW", stepper(options, is_iid), plain


def states(name: str) -> Iterator[Case]:
    import torch
    import torch.distributed as dist

    import bluefog_lite as bf

    step, model, optimizer = trainer(name, {}, uses_adam=True)
    step()
    folder, ddp = Path(os.environ["SCRATCH"]), torch.nn.parallel.DistributedDataParallel
    file = folder / f"{bf.rank()}.pt"

    def save_plainly() -> None:
        with file.open("wb") as stream:
            torch.save([model.state_dict(), optimizer.optimizer.state_dict()], stream)
            stream.flush()
            os.fsync(stream.fileno())

    def load_plainly() -> None:
        for owner, state in zip([model, optimizer.optimizer], torch.load(file), strict=True):
            owner.load_state_dict(state)

    def average() -> None:
        with bf.averaged(model):
            pass

    def average_plainly() -> None:
        own = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        dist.all_reduce(mean := own / bf.size())
        for values in (mean, own):
            sizes = [each.numel() for each in model.parameters()]
            for each, part in zip(model.parameters(), values.split(sizes), strict=True):
                each.detach().copy_(part.view_as(each))

    state = folder / "checkpoint", model, optimizer
    yield f"`averaged`, {name}", "gloo by hand", average, average_plainly
    save, load = (functools.partial(f, *state) for f in (bf.save_checkpoint, bf.load_checkpoint))
    yield f"`save_checkpoint`, {name}", "`torch.save`", save, save_plainly
    yield f"`load_checkpoint`, {name}", "`torch.load`", load, load_plainly
    other = new_model(name)

    def wrap() -> None:
        bf.DistributedOptimizer(torch.optim.SGD(other.parameters()), other)

    yield f"Wrapping {name}", "DDP", wrap, lambda: ddp(model)


def integrations(name: str) -> Iterator[Case]:
    import stacks

    return stacks.cases(name, functools.partial(new_model, name), Path(os.environ["SCRATCH"]))


def worker(kind: str, name: str, only: str, is_profiled: bool) -> None:
    import torch.distributed as dist

    import bluefog_lite as bf

    bf.init()
    if kind != "operations":
        dist.init_process_group("gloo")
    rows = []
    for title, peer_name, ours, peer in globals()[kind](name):
        if only not in title:
            continue
        if is_profiled:
            profile(title, ours, time_interleaved({"": ours}, 1, 0.01, long_seconds=0.1)[""])
        else:
            times = time_interleaved({0: ours, 1: peer}, 3, 0.04, long_seconds=0.1)
            rows.append([title, peer_name, *times.values()])
            if bf.rank() == 0:
                print(title, *map(duration, times.values()), sep="; ", file=sys.stderr)
    report({"rows": rows})


def profile(title: str, call: Callable[[], object], seconds: float) -> None:
    import bluefog_lite as bf

    calls = max(1, round(0.3 / seconds))
    with cProfile.Profile() as profiler:
        for _ in range(calls):
            call()
    if bf.rank() == 0:
        print(f"{title}: {duration(seconds)}, {calls} calls", file=sys.stderr)
        for order in ("tottime", "cumtime"):
            pstats.Stats(profiler, stream=sys.stderr).strip_dirs().sort_stats(order).print_stats(28)


def commands(folder: Path) -> Iterator[tuple[str, str, list, list]]:
    python = [sys.executable, "-c"]
    start = "import bluefog_lite as bf; bf.init(); bf.barrier()"
    in_torch = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    for n in ("2", "8"):
        ours, peer = [BIN / "bfrun", "-np", n], [*torchrun, "--nproc-per-node", n]
        yield f"Starting {n} ranks", "torchrun", [*ours, *python, start], [*peer, *python, in_torch]
    fork = [sys.executable, __file__, "--fork"]
    yield "Starting 256 forked ranks", "gloo", [*fork, "bluefog"], [*fork, "gloo"]
    saved = folder / "checkpoint"
    load = f"""if True:
        import glob, torch, safetensors.torch as s
        a, b = (torch.load(x)["models"][0] for x in glob.glob("{saved}/*/rank*.pt"))
        s.save_file({{k: (a[k] + b[k]) / 2 for k in a}}, "{folder}/a.safetensors")"""
    export = [BIN / "bluefog", "export", saved, folder / "b.safetensors"]
    yield "`bluefog export`, 100M", "torch by hand", export, [*python, load]


def fork_ranks(library: str, count: int = 256) -> None:
    """Import once and fork, since so many imports of torch would need too much memory."""
    import multiprocessing

    import torch.distributed as dist

    import bluefog_lite as bf

    def run(rank: int, url: str, init: Callable) -> None:
        if library == "gloo":
            dist.init_process_group("gloo", f"{url}/store", rank=rank, world_size=count)
            dist.barrier()
        else:
            init(rendezvous=url, rank=rank, world_size=count)
            bf.barrier()
            bf.shutdown()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        new = multiprocessing.get_context("fork").Process
        ranks = [new(target=run, args=[r, f"file://{folder}", bf.init]) for r in range(count)]
        for method in ("start", "join"):
            for each in ranks:
                getattr(each, method)()
    sys.exit(any(each.exitcode for each in ranks))


def seconds_of(command: list) -> float:
    start, variables = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, capture_output=True, timeout=300, env=variables)
    return time.perf_counter() - start


def main(kinds: list[str], only: str, is_profiled: bool) -> None:
    jobs = [(n, "operations", size) for n in (2, 4) for size in SIZES]
    jobs += [(2, kind, name) for kind in ("steps", "states") for name in MODELS]
    rows, flags = [], [f"--only={only}", *["--profile"] * is_profiled]
    jobs += [(2, "overheads", name) for name in ("5,000 tensors", "100M")]
    jobs += [(2, "integrations", name) for name in ("4M", "5,000 tensors")]
    with tempfile.TemporaryDirectory() as folder:
        for ranks, kind, name in jobs:
            is_ruled_out = any(x in only for x in {*SIZES, *MODELS} - {name})
            if kind in kinds and not is_ruled_out:
                rows += run_job(ranks, __file__, kind, name, *flags, SCRATCH=folder)["rows"]
        for title, peer, *pair in commands(Path(folder)) if "commands" in kinds else ():
            if only in title and ("export" not in title or Path(folder, "checkpoint").exists()):
                runs = [list(map(seconds_of, pair)) for _ in range(1 if "256" in title else 3)]
                rows.append([title, peer, *map(statistics.median, zip(*runs, strict=True))])
    rows.sort(key=lambda row: -row[2] / row[3])
    cells = [[a, duration(x), b, duration(y), f"{x / y:.2f}×"] for a, b, x, y in rows]
    print_table(["Work", "Time", "Peer", "Its time", "Ratio"], cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    all_kinds = ["operations", "steps", "overheads", "states", "integrations", "commands"]
    parser.add_argument("--kinds", nargs="+", choices=all_kinds, default=all_kinds)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    parser.add_argument("--profile", action="store_true", help="show where rank 0 spends its time")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--fork", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.fork:
        fork_ranks(given.fork)
    elif given.worker:
        worker(*given.worker, given.only, given.profile)
    else:
        main(given.kinds, given.only, given.profile)
