"""Two hosts of two ranks each, in network namespaces. The link's own counter is the witness."""

import pytest

import bluefog_lite as bf
from benchmarks import namespaces
from tests.support import jobs, parts

NBYTES = 8_000_000
ARGUMENTS = ["two words", 'it\'s "quoted"', "$HOME;*"]
SCRIPT = f"""
import sys, torch, bluefog_lite as bf
from pathlib import Path
assert sys.argv[1:] == {ARGUMENTS}
bf.init(timeout=60)
assert (bf.size(), bf.local_size(), bf.machine_size()) == (4, 2, 2)

def crossings(call, expected):
    def sent():
        bf.barrier()
        return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())
    before = sent()
    assert call(torch.full(({NBYTES // 4},), float(bf.rank()))).eq(expected).all()
    return (sent() - before) / {NBYTES}

machines = bf.allgather(torch.tensor(bf.machine_rank()))
beside = [r for r, m in enumerate(machines) if m == bf.machine_rank()]
partner = sum(beside) - bf.rank()
counts = [
    crossings(bf.hierarchical_neighbor_allreduce, 1.5),
    crossings(bf.allreduce, 1.5),
    crossings(lambda x: bf.broadcast(x, 0), 0),
    crossings(lambda x: bf.pair_gossip(x, partner), sum(beside) / 2),
]
assert bf.allreduce(torch.ones(5), False, algorithm="native").eq(4).all()
expected = [1, 1, bf.machine_rank() == 0, 0]
# TCP sends some bytes twice. An operation that ignored the hosts would add 0.5 or more.
assert all(0 <= count - due < 0.4 for count, due in zip(counts, expected)), counts
from tests.support.windows import push_sum_with_random_delays
push_sum_with_random_delays(9000)
print("checked")
"""


@pytest.fixture(scope="module")
def cluster():
    parts.require(namespaces.why_unavailable())
    with namespaces.cluster(2) as made:
        yield made


@pytest.mark.parametrize("backend", ["mpi", "auto", *parts.under_stress("gloo")])
def test_bfrun_across_hosts(cluster, backend):
    before = cluster.bytes_sent(cluster.hosts[1])
    bfrun = cluster.bfrun(jobs.BIN / "bfrun", [2, 2], "--backend", backend, "--tag-output")
    job = jobs.run([*bfrun, *jobs.warm("-c", SCRIPT), *ARGUMENTS], BLUEFOG_LOG_LEVEL="info")
    output, used = (
        job.stdout,
        "tls (encrypted)" if backend == "auto" else f"{backend} (not encrypted)",
    )
    assert job.returncode == 0 and job.stderr.count(f"2 by {used}") == 4, job.stderr
    assert sorted(output.splitlines()) == [f"[{rank}] checked" for rank in range(4)]
    assert 2 < (cluster.bytes_sent(cluster.hosts[1]) - before) / NBYTES < 4


@pytest.mark.stress  # `make test-cluster` also starts Open MPI on two hosts.
def test_open_mpi_across_hosts(cluster, open_mpi):
    command = cluster.bfrun("BFRUN", [2, 2], "--prefix", open_mpi.parent, open_mpi=True)
    at = command.index("BFRUN")
    command[at : at + 1] = parts.bfrun_in(open_mpi)
    output = jobs.succeed([*command, "python", "-c", SCRIPT, *ARGUMENTS])
    assert output.count("checked") == 4


def test_a_rendezvous_with_ranks_dealt_round_robin_and_then_a_death(cluster):
    script = (
        SCRIPT
        + """
import os, time
bf.barrier()
if bf.rank() == 3:
    if os.fork() == 0:  # like a DataLoader's worker, it must not hide its parent's death
        os.closerange(1, 3)
        time.sleep(10)
        os._exit(0)
    time.sleep(0.5)
    os._exit(9)
start = time.monotonic()
try:
    bf.allreduce(torch.ones(1))
except bf.PeerLostError as error:
    assert time.monotonic() - start < 8
    print("lost", error.ranks)
    time.sleep(1)
    raise
"""
    )
    place = {"BLUEFOG_RENDEZVOUS": f"tcp://{cluster.hosts[0]}:29500", "BLUEFOG_WORLD_SIZE": "4"}
    command = jobs.warm("-c", script, *ARGUMENTS)
    ranks = [
        jobs.start(cluster.on(cluster.hosts[rank % 2], command), BLUEFOG_RANK=str(rank), **place)
        for rank in range(4)
    ]
    ended = [jobs.finish(rank) for rank in ranks]
    assert [job.stdout for job in ended] == [*["checked\nlost [3]\n"] * 3, "checked\n"], ended
    assert [job.returncode for job in ended] == [1, 1, 1, 9]


@pytest.mark.stress
def test_measuring_two_sites_finds_the_slow_link_and_a_topology_for_it(tmp_path):
    parts.require(namespaces.why_unavailable())
    file, plot = tmp_path / "links.json", tmp_path / "choice.png"
    with namespaces.cluster(4, second_site=[1, 2], megabits_between_sites=20) as sites:
        bfrun = sites.bfrun(jobs.BIN / "bfrun", [1] * 4)
        jobs.succeed([*bfrun, *jobs.warm(jobs.BIN / "bluefog"), "topology", "measure", file])
    network = bf.topology.load_network(file)
    assert network.hosts == tuple(sites.hosts) and len(network.links) == 6
    assert network.bandwidth[0, 1] < 40e6  # The link cannot be faster, however busy the machine is.
    flags = ["--model-size", "100MB", "--save", tmp_path / "chosen.json", "--plot", plot]
    report = jobs.succeed([jobs.BIN / "bluefog", "topology", "choose", file, *flags])
    assert "2 sites: (10.77.0.1, 10.77.0.4), (10.77.0.2, 10.77.0.3)" in report
    schedule = bf.topology.load(tmp_path / "chosen.json")
    assert [each.destinations(0) for each in schedule] == [[3], [1], [3]]
    assert plot.read_bytes().startswith(b"\x89PNG")
