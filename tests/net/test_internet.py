"""Real jobs in network namespaces: behind NAT, through resets and cuts, and on new addresses."""

import contextlib
import hashlib
import itertools
import os
import shutil
import subprocess
import time
from functools import partial

import psutil
import pytest
import torch

import bluefog_lite as bf
from benchmarks import namespaces
from bluefog_lite.runtime.state import current
from tests.support import jobs, parts
from tests.support.elastic import (
    CONTINUE,
    SECRET,
    invitation_of,
    result_of,
    running,
    script,
    wait_for,
)
from tests.support.forked import Ranks

PORT, PATTERN = namespaces.FORWARDED_PORT, 1234.5678


@pytest.fixture(autouse=True)
def needs_namespaces():
    parts.require(namespaces.why_unavailable() or (not shutil.which("nft") and "no nftables"))


def enter(cluster, hosts, rank):
    cluster.enter(hosts[rank])


def ranks_on(cluster, hosts, main, url=None, **options):
    place = {"rendezvous": url or f"tcp://{cluster.hosts[0]}:{PORT}", "secret": SECRET}
    return Ranks(main, len(hosts), partial(enter, cluster, hosts), **place | options)


def gossip(steps=20, before_step=lambda step: None):
    """Return a digest of all results, which depend on every byte that the ranks have sent."""
    generator, digest = torch.Generator().manual_seed(bf.rank()), hashlib.sha256()
    bf.set_topology("full")
    for step in range(steps):
        before_step(step)
        x = torch.randn([3, 20_000, 300_000][step % 3], generator=generator)
        digest.update(bf.neighbor_allreduce(x).numpy())
        digest.update(bf.allgather(x[: bf.rank() + 1]).numpy())
    return digest.hexdigest()


def routes_after_gossip(wanted):
    digest, router, deadline = gossip(), current().engine.router, time.monotonic() + 30
    while True:  # A direct route may replace a relayed one at any time.
        assert bf.neighbor_allreduce(torch.full((300_000,), PATTERN)).allclose(
            torch.tensor(PATTERN)
        )
        route = router.route(2) if bf.rank() == 1 else wanted
        if bf.allreduce(torch.tensor(float(route == wanted or time.monotonic() > deadline))) == 1:
            return digest, route, current().gpus.own_obstacle


@pytest.mark.parametrize("is_defeated", [False, True], ids=["punched", "relayed"])
def test_three_homes_with_one_forwarded_port(is_defeated):
    with namespaces.homes(3, is_defeated) as net, net.capture() as packets:
        route = (
            f"relayed by {net.hosts[0]}:{PORT}" if is_defeated else "direct, through a hole in NAT"
        )
        with ranks_on(
            net, ["home0", "home1", "home2"], partial(routes_after_gossip, route)
        ) as ranks:
            digests, routes, obstacles = zip(*ranks.outcomes(range(3)), strict=True)
        sent = [net.bytes_sent(router) for router in net.hosts[:3]]
    assert list(digests) == bf.simulate(gossip, 3) and routes[1] == route
    assert all("must encrypt" in each for each in obstacles)
    assert (sent[0] > 1.6 * sent[1]) == is_defeated
    assert len(packets) > 10**7 and torch.full((4,), PATTERN).numpy().tobytes() not in packets


@pytest.mark.stress
def test_the_capture_does_show_what_gloo_sends():
    with namespaces.cluster(3) as net, net.capture() as packets:
        main = partial(routes_after_gossip, "direct")
        with ranks_on(net, net.hosts, main, backend="gloo") as ranks:
            ranks.outcomes(range(3))
    assert torch.full((4,), PATTERN).numpy().tobytes() in packets


def through_every_mishap(net):
    """Resets and losses all along, a new address for rank 2, and then a cut between two ranks."""

    def before_step(step):
        if (bf.rank(), step) == (2, 6):
            net.ip(net.hosts[2], f"address delete {net.hosts[2]}/24 dev eth0")
            net.ip(net.hosts[2], "address add 10.77.0.99/24 dev eth0")
        if (bf.rank(), step) == (1, 12):
            net.cut(net.hosts[1], ["10.77.0.99"])

    digest = gossip(20, before_step)
    return digest, bf.live_ranks(), current().network.transport.connections


@pytest.mark.parametrize("mode", ["continue", *parts.under_stress("stop")])
def test_resets_losses_a_new_address_and_a_cut_change_no_bit(mode):
    with namespaces.cluster(3) as net:
        for host in net.hosts:
            net.disturb(host, reset_one_in=100)
        with ranks_on(net, net.hosts, partial(through_every_mishap, net), on_failure=mode) as ranks:
            digests, lives, connections = zip(*ranks.outcomes(range(3), 150), strict=True)
    assert list(digests) == bf.simulate(gossip, 3) and lives == ([0, 1, 2],) * 3
    assert sum(connections) > 20


def test_an_unreachable_peer_is_named_with_its_address(tmp_path):
    with namespaces.cluster(2) as net:
        net.cut(net.hosts[0], net.hosts[1:])
        with ranks_on(net, net.hosts, bf.size, f"file://{tmp_path}", failure_timeout=1) as ranks:
            for rank, error in enumerate(ranks.outcomes(range(2))):
                assert isinstance(error, bf.PeerLostError) and error.ranks == [1 - rank]
                assert "out of reach" in str(error) and f"({net.hosts[1 - rank]}:" in str(error)


def test_the_doctor_shows_each_link_over_ipv6():
    with namespaces.cluster(3) as net, contextlib.ExitStack() as stack:
        for number, host in enumerate(net.hosts, start=1):
            net.ip(host, "address flush dev eth0 scope global")
            net.ip(host, f"address add fd00::{number}/64 dev eth0 nodad")
        drop = "type filter hook input priority 0; ip6 saddr fd00::3 meta l4proto tcp drop"
        net.add_rules(net.hosts[1], f"table ip6 cut {{ chain a {{ {drop}; }}; }}")
        place = {"BLUEFOG_RENDEZVOUS": f"tcp://[fd00::1]:{PORT}", "BLUEFOG_WORLD_SIZE": "3"}
        doctor = jobs.warm(jobs.BIN / "bluefog", "doctor")
        started = [
            stack.enter_context(running(net.on(host, doctor), BLUEFOG_RANK=str(rank), **place))
            for rank, host in enumerate(net.hosts)
        ]
        ended = [jobs.finish(each) for each in started]
    assert [each.returncode for each in ended] == [0] * 3, ended
    *_, head, first, second, third = ended[0].stdout.splitlines()
    assert head == "3 ranks on 3 machine(s); backend tls, encrypted"
    assert all(": direct" in x and "round trip" in x and "bit/s" in x for x in (first, second))
    assert third.startswith("rank 1 (10.77.0.2) to rank 2 (10.77.0.3): relayed by [fd00::1]:")


def test_homes_join_at_one_port_and_go_on_when_the_first_rank_dies(tmp_path):
    with namespaces.homes(3, defeats_punching=True) as net, contextlib.ExitStack() as stack:

        def start(home, *flags):
            command = [*jobs.bfrun(1, *flags), *script("plain", tmp_path)]
            return stack.enter_context(running(net.on(home, command)))

        first = start("home0", "--listen", f"{net.hosts[0]}:{PORT}", "--max-ranks", "3")
        invitation = invitation_of(first)
        assert invitation[:2] == ["--join", f"tcp://{net.hosts[0]}:{PORT}"]
        (founder,) = wait_for(tmp_path, "rank 0 first *", first)
        others = [start(home, *invitation) for home in ("home1", "home2")]
        wait_for(tmp_path, "rank * late *", first, 2)
        os.kill(founder, 9)
        (tmp_path / "done").touch()
        ended = [jobs.finish(each) for each in (*others, first)]
    assert [each.returncode for each in ended] == [0, 0, 137], ended
    assert "with [1, 2] of 3" in result_of(tmp_path, 2)


@pytest.mark.stress
def test_a_rented_store_serves_homes_without_any_port_though_it_starts_last():
    with namespaces.homes(3, defeats_punching=True) as net:
        url = f"tcp://{net.hosts[3]}:4000"
        with ranks_on(net, ["home0", "home1", "home2"], gossip, url) as ranks:
            time.sleep(8)  # Rank 0 starts a hub of its own meanwhile.
            store = net.on(net.hosts[3], [jobs.BIN / "bluefog", "store", url])
            with running(store, BLUEFOG_SECRET=SECRET):
                assert ranks.outcomes(range(3)) == bf.simulate(gossip, 3)


def until_two_ranks_are_lost(net):
    for step in itertools.count():
        if (bf.rank(), step) == (0, 3):
            net.cut(net.hosts[0], net.hosts[1:])
        if bf.rank() == 1 and 0 not in bf.live_ranks():  # It most likely has the store by now.
            os.kill(os.getpid(), 9)
        count = bf.allreduce(torch.ones(1), average=False).item()
        if len(bf.live_ranks()) == 2:
            return bf.live_ranks(), count


def test_the_majority_goes_on_when_the_host_with_the_store_is_cut_off():
    options = {"on_failure": "continue", "failure_timeout": 2}
    with (
        namespaces.cluster(4) as net,
        ranks_on(net, net.hosts, partial(until_two_ranks_are_lost, net), **options) as ranks,
    ):
        alone, *others = ranks.outcomes([0, 2, 3], 120)
    assert others == [([2, 3], 2)] * 2
    assert isinstance(alone, bf.PeerLostError) and "cut off from the ranks [1, 2, 3]" in str(alone)


@pytest.mark.stress
def test_a_second_job_is_refused_and_a_restarted_rank_returns_to_a_restarted_store(tmp_path):
    url, train = f"tcp://127.0.0.1:{parts.free_port()}", script("plain", tmp_path)
    place = {"RENDEZVOUS": url, "SECRET": SECRET, "WORLD_SIZE": "2", "ON_FAILURE": "continue"}
    variables = {f"BLUEFOG_{name}": value for name, value in place.items()}
    with contextlib.ExitStack() as stack:

        def start(command, **more):
            return stack.enter_context(running(command, **variables, **more))

        def start_store():
            store = start(jobs.warm(jobs.BIN / "bluefog", "store", url))
            assert "holders of the secret" in store.stdout.readline()
            return store

        store, ranks = start_store(), [start(train, BLUEFOG_RANK=rank) for rank in "01"]
        wait_for(tmp_path, "rank * first *", ranks[0], 2)
        second = jobs.run(
            [*jobs.bfrun(1, *CONTINUE, "--store", url), *train], BLUEFOG_SECRET=SECRET
        )
        assert second.returncode == 1 and "is already running" in second.stderr
        store.kill()
        store.wait()
        start_store()
        os.kill(wait_for(tmp_path, "rank 1 *")[0], 9)
        ranks[1] = start(train, BLUEFOG_RANK="1")
        wait_for(tmp_path, "rank 1 late *", ranks[1])
        (tmp_path / "done").touch()
        ended = [jobs.finish(each) for each in ranks]
    assert [each.returncode for each in ended] == [0, 0], ended
    assert "has restored the job's log" in ended[0].stderr
    assert "with [0, 1]" in result_of(tmp_path, 2)


def until_rank_0_is_lost(folder):
    bf.barrier()
    (folder / f"rank {bf.rank()} {os.getpid()}").touch()
    while 0 in bf.live_ranks():
        bf.barrier()
    (folder / f"survivor {bf.rank()} {os.getpid()}").touch()
    while not (folder / "done").exists():
        time.sleep(0.05)
    return bf.live_ranks()


def test_a_suspended_host_with_the_old_store_does_not_wake_up_as_a_job_of_its_own(tmp_path):
    place = {"rendezvous": f"tcp://127.0.0.1:{parts.free_port()}", "secret": SECRET}
    options = {
        "on_failure": "continue",
        "failure_timeout": 1,
        "variables": {"BLUEFOG_SHARED_MEMORY": "0"},
    }
    with Ranks(partial(until_rank_0_is_lost, tmp_path), 3, **place, **options) as ranks:
        wait_for(tmp_path, "rank *", count=3)
        host = [first := psutil.Process(ranks.processes[0].pid), *first.children()]
        try:
            for each in host:
                each.suspend()
            wait_for(tmp_path, "survivor *", count=2)
        finally:
            for each in host:
                each.resume()
        (woken,) = ranks.outcomes([0])
        (tmp_path / "done").touch()
        assert isinstance(woken, bf.PeerLostError) and ranks.outcomes([1, 2]) == [[1, 2]] * 2


@pytest.mark.stress
def test_the_host_with_the_port_returns_after_an_outage_and_after_a_new_start(tmp_path):
    with namespaces.cluster(3) as net, contextlib.ExitStack() as stack:

        def start(host, *flags):
            flags = [*flags, "--secret-file", tmp_path / "secret", "--max-restarts", "9"]
            command = [*jobs.bfrun(1, *flags), *script("plain", tmp_path)]
            return stack.enter_context(running(net.on(host, command)))

        def wait_for_line(job, words):
            assert any(words in line for line in job.stderr)

        port, *joiners = net.hosts
        listen = ["--listen", f"{port}:{PORT}", "--max-ranks", "3", "--failure-timeout", "2"]
        first = start(port, *listen)
        wait_for(tmp_path, "rank 0 first *", first)
        others = [start(host, "--join", f"{port}:{PORT}") for host in joiners]
        wait_for(tmp_path, "rank * late *", first, 2)
        net.cut(port, joiners)
        wait_for_line(first, "restart 2 of 9")
        subprocess.run(net.on(port, ["nft", "flush", "ruleset"]), check=True)
        wait_for(tmp_path, "rank 0 late *", first)
        for each in [*first.children(recursive=True), first]:
            each.kill()
        time.sleep(6)  # The others move the store.
        first = start(port, *listen)
        wait_for(tmp_path, "rank 0 late *", first, 2)
        (tmp_path / "done").touch()
        ended = [jobs.finish(each) for each in (first, *others)]
    assert [each.returncode for each in ended] == [0] * 3, ended
    assert "with [0, 1, 2] of 3" in result_of(tmp_path, 3)


@pytest.mark.stress
def test_a_joiner_keeps_trying_through_an_outage_of_its_own(tmp_path):
    with namespaces.cluster(2) as net, contextlib.ExitStack() as stack:

        def start(host, *flags):
            command = [*jobs.bfrun(1, *flags), *script("plain", tmp_path)]
            return stack.enter_context(running(net.on(host, command)))

        flags = ["--listen", f"{net.hosts[0]}:{PORT}", "--max-ranks", "2", *CONTINUE]
        first = start(net.hosts[0], *flags)
        other = start(net.hosts[1], *invitation_of(first), "--max-restarts", "9")
        wait_for(tmp_path, "rank 1 late *", other)
        net.cut(net.hosts[0], net.hosts[1:])
        assert any("restart 2 of 9" in line for line in other.stderr)
        subprocess.run(net.on(net.hosts[0], ["nft", "flush", "ruleset"]), check=True)
        wait_for(tmp_path, "rank 1 late *", other, 2)
        (tmp_path / "done").touch()
        assert [jobs.finish(each).returncode for each in (first, other)] == [0, 0]
