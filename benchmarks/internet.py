"""Measures the encrypted transport in network namespaces. It needs root, iproute2 and nftables."""

import argparse
import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import namespaces
import psutil
from harness import (
    duration,
    parse_report,
    print_machine,
    print_table,
    report,
    run_job,
    time_interleaved,
    verdict,
)

BFRUN = Path(sys.executable).with_name("bfrun")
SECRET = "a secret that only the benchmark uses"
OURS, GLOO = "bluefog-lite, encrypted", "gloo by hand, not encrypted"
FAST_BYTES, SLOW_BYTES = 64_000_000, (100_000, 1_000_000, 4_000_000)
MEGABITS, MILLISECONDS = 100, 40
STEPS, RESETS, STRAYS = 400, 1000, 10_000


def exchanges(folder: str, *sizes: str) -> dict:
    """Time an average of two ranks, in which both send, or only rank 0."""
    import peers
    import torch

    import bluefog_lite as bf

    peers.start_gloo(folder, bf.rank(), bf.size())
    times, other = {}, [1 - bf.rank()]
    one_way = ([], other) if bf.rank() == 0 else (other, [])
    for size in sizes:
        x, cases = torch.randn(int(size) // 4), {size: (other, other)}
        cases |= {"one way": one_way} if int(size) == FAST_BYTES else {}
        for case, (sources, targets) in cases.items():
            weights = {"src_weights": dict.fromkeys(sources, 0.5), "dst_weights": targets}
            contenders = {
                OURS: lambda x=x, w=weights: bf.neighbor_allreduce(x, self_weight=0.5, **w),
                GLOO: peers.gloo_average(x, sources, targets),
            }
            times[case] = time_interleaved(contenders, 5, batch_seconds=0.6)
    return times


def train(steps: str) -> dict:
    """Train the small language model with the wrapper's defaults."""
    import language_model
    import torch

    import bluefog_lite as bf
    from bluefog_lite.runtime.state import current

    torch.manual_seed(0)
    model, batches = language_model.small_transformer(), language_model.batches(bf.rank(), 8)
    optimizer = bf.DistributedOptimizer(language_model.adamw(model.parameters(), 0.003), model)
    for _ in range(int(steps)):
        optimizer.zero_grad()
        model(next(batches)).backward()
        optimizer.step()
    weights = bf.allgather(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    with bf.averaged(model):
        loss = language_model.validation_loss(model)
    transport = current().network.transport
    made = bf.allreduce(torch.tensor(transport.connections if transport else 0), average=False)
    return {
        "loss": loss,
        "digest": hashlib.sha256(weights.numpy()).hexdigest()[:12],
        "repairs": max(0, int(made) // 2 - 3),  # Both ends count, and three pairs connect once.
        "route": _route_between_1_and_2(),
    }


def _route_between_1_and_2() -> str:
    import bluefog_lite as bf
    from bluefog_lite.backends.host.gathering import allgather_json
    from bluefog_lite.runtime.state import current

    own = current().engine.router.route(2) if bf.rank() == 1 else ""
    return allgather_json(current().world, own, "of the benchmark")[1]


def train_on(net: namespaces.Cluster, hosts: list[str], steps: int, **more: str) -> dict:
    """Start each rank by itself, with nothing but variables."""
    place = f"tcp://{net.hosts[0]}:{namespaces.FORWARDED_PORT}"
    variables = {"RENDEZVOUS": place, "SECRET": SECRET, "WORLD_SIZE": "3", **more}
    shared = os.environ | {f"BLUEFOG_{name}": value for name, value in variables.items()}
    command = [sys.executable, __file__, "--worker", "train", str(steps)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            own = shared | {"BLUEFOG_RANK": str(rank), "OMP_NUM_THREADS": "1"}
            ranks.append(subprocess.Popen(net.on(host, command), env=own, stdout=subprocess.PIPE))
            stack.callback(ranks[-1].kill)
        outputs = [each.communicate(timeout=900)[0] for each in ranks]
    return parse_report(outputs[0].decode())


def speed() -> None:
    def measure(cluster: namespaces.Cluster, *sizes: int) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            flags, interface = ["exchanges", folder, *map(str, sizes)], namespaces.INTERFACE
            return run_job(
                cluster.bfrun(BFRUN, [1, 1]), __file__, *flags, GLOO_SOCKET_IFNAME=interface
            )

    with namespaces.cluster(2) as cluster:
        times = measure(cluster, 4096, FAST_BYTES)
    rows = [["4 KiB, both ways", *map(duration, times.pop("4096").values()), "", ""]]
    for case, each in zip(["both ways, in each", "one way"], times.values(), strict=True):
        rates = [8 * FAST_BYTES / seconds / 1e9 for seconds in each.values()]
        cells = [f"{rate:.1f} Gbit/s" for rate in rates]
        rows.append([f"64 MB, {case}", *cells, "5 Gbit/s", verdict(rates[0] >= 5)])
    with namespaces.cluster(2, MEGABITS, MILLISECONDS) as cluster:
        times = measure(cluster, *SLOW_BYTES)
    for size, each in zip(SLOW_BYTES, times.values(), strict=True):
        ideal = 8 * size / (MEGABITS * 1e6) + MILLISECONDS / 1e3
        case = f"{size / 1e6:g} MB at {MEGABITS} Mbit/s and {MILLISECONDS} ms"
        target = f"its wire time and one delay: {duration(ideal)}"
        rows.append([case, *map(duration, each.values()), target, f"{each[OURS] / ideal:.2f}×"])
    print_table(["An average of two hosts", OURS, GLOO, "Target", ""], rows)


def training() -> None:
    results = {"One machine": run_job(3, __file__, "train", str(STEPS), BLUEFOG_BACKEND="tls")}
    for title, is_defeated in [("Three homes", False), ("The same, with punching defeated", True)]:
        with namespaces.homes(3, is_defeated) as net:
            results[title] = train_on(net, ["home0", "home1", "home2"], STEPS)
    with namespaces.cluster(3) as net:
        for host in net.hosts:
            net.disturb(host, reset_one_in=60)
        title = "Three hosts, with resets and 1% of the packets lost"
        results[title] = disturbed = train_on(net, net.hosts, STEPS, ON_FAILURE="continue")
    rows = [
        [title, each["route"], str(each["repairs"]), f"{each['loss']:.4f}", each["digest"]]
        for title, each in results.items()
    ]
    head = ["From rank 1 to 2", "Connections replaced", "Loss", "Digest of all weights"]
    print_table([f"{STEPS} steps on 3 ranks", *head], rows)
    if disturbed["repairs"] < RESETS or len({each["digest"] for each in results.values()}) > 1:
        sys.exit(f"The runs differ, or fewer than {RESETS} connections were replaced.")


def strangers() -> None:
    import strays

    from bluefog_lite.net.addresses import LOOPBACK, listen_on
    from bluefog_lite.net.credentials import credentials_for
    from bluefog_lite.net.hub import HubProcess

    hub = HubProcess(listen_on(LOOPBACK), credentials_for(SECRET))
    process, rows, kinds = psutil.Process(hub.process.pid), [], [*strays.KINDS, "idle"]
    for count in range(3 * STRAYS + 1):
        if count % STRAYS == 0 or count == STRAYS // 10:
            time.sleep(4)  # The idle ones are dropped meanwhile.
            rows.append(
                [f"{count:,}", str(process.num_fds()), f"{process.memory_info().rss / 1e6:.1f} MB"]
            )
            idle = []
        if (kind := kinds[count % len(kinds)]) == "idle":
            idle = [*idle[-500:], socket.create_connection(hub.address)]
        else:
            strays.visit(hub.address, kind)
    hub.release()
    print_table(["Stray connections to a job's port", "Descriptors", "Memory"], rows)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, training, strangers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        import bluefog_lite as bf

        bf.init()
        name, *words = arguments.worker
        report({"exchanges": exchanges, "train": train}[name](*words))
    elif reason := namespaces.why_unavailable():
        parser.error(reason)
    else:
        print_machine()
        for name in [arguments.only] if arguments.only else parts:
            parts[name]()
