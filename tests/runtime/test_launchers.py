"""One script under every launcher."""

import json
import re
import sys

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime.discovery.launchers import find_launch
from bluefog_lite.runtime.discovery.slurm import first_host
from bluefog_lite.runtime.settings import Options
from tests.support import jobs, parts
from tests.support.forked import Ranks

NETWORK = {"BLUEFOG_SHARED_MEMORY": "0", "BLUEFOG_LOG_LEVEL": "info"}
CHECK = """
import json, psutil, torch, bluefog_lite as bf

def check():
    x = torch.full((200_000,), float(bf.rank()), dtype=torch.bfloat16)
    mean = (bf.size() - 1) / 2
    assert bf.neighbor_allreduce(x).eq(mean).all()
    assert bf.allreduce(x, algorithm="native").eq(mean).all()
    own = [psutil.Process(), *psutil.Process().children()]
    listeners = [c.laddr.ip for each in own for c in each.net_connections() if c.status == "LISTEN"]
    report = json.dumps({"rank": bf.rank(), "seed": bf.seed(), "listeners": listeners})
    print(report + "\\n", end="")
"""
PLAIN = CHECK + "bf.init()\ncheck()\n"


def reports(output):
    found = sorted(map(json.loads, re.findall(r"{.*}", output)), key=lambda each: each["rank"])
    assert [each["rank"] for each in found] == [0, 1] and found[0]["seed"] == found[1]["seed"]
    return found


def test_bfrun_without_any_mpi_uses_tls_on_loopback(tmp_path):
    scripts = parts.environment_without_mpi(tmp_path / "environment")
    command = [*parts.bfrun_in(scripts), "-np", "2", "python", "-c", PLAIN]
    inherited = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}  # as in a pod
    job = jobs.run(command, PATH="/nowhere", TMPDIR=str(tmp_path), **inherited, **NETWORK)
    assert (
        job.returncode == 0
        and "without MPI: 0 peers by shared memory, and 1 by tls (encrypted)" in job.stderr
    )
    assert {ip for each in reports(job.stdout) for ip in each["listeners"]} == {"127.0.0.1"}
    assert not list(tmp_path.glob("bfrun-*"))


def test_torchrun_and_then_its_process_group(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        PLAIN
        + """
import torch.distributed as dist
dist.init_process_group("gloo")
bf.shutdown()
bf.init(seed=5 + dist.get_rank())
total = torch.ones(1)
work = dist.all_reduce(total, async_op=True)
assert bf.allreduce(total.new_ones(1), False) == 2 and bf.seed() == 5
work.wait()
dist.destroy_process_group()
assert total == 2 and bf.allgather(torch.tensor(bf.rank())).tolist() == [0, 1]
"""
    )
    port = ["--master-addr", "127.0.0.1", "--master-port", str(parts.free_port())]
    torchrun = jobs.warm(jobs.BIN / "torchrun", "--nproc-per-node", "2", *port, "--no-python")
    command = [*torchrun, *jobs.warm(script)]
    job = jobs.run(command, GLOO_SOCKET_IFNAME="lo", **NETWORK)
    assert job.returncode == 0 and reports(job.stdout), job.stderr
    assert "torchrun's variables" in job.stderr and "torch.distributed is initialized" in job.stderr
    assert job.stderr.count("rank 1 asked for the seed 6, but the job's is rank 0's: 5") == 1


RESTARTED = """
import os, pathlib, time
count = os.environ["TORCHELASTIC_RESTART_COUNT"]
node = os.environ["NODE"]
if not os.path.exists(node):  # the first attempt
    pathlib.Path(node).touch()
    while node == "0" or not os.path.exists("0"):  # node 0 is restarted, and does not count that
        time.sleep(0.05)
    raise SystemExit(1)
import torch, bluefog_lite as bf
bf.init(timeout=40)
print("counts", sorted(bf.allgather(torch.tensor(int(count))).tolist()))
"""


@pytest.mark.stress
def test_two_torchrun_agents_meet_after_a_failure_on_one(tmp_path):
    (tmp_path / "script.py").write_text(RESTARTED)
    command = [jobs.BIN / "torchrun", "--nnodes", "2", "--max-restarts", "1", "--rdzv-id", "job"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{parts.free_port()}"]
    command += ["--local-addr", "127.0.0.1", "script.py"]
    agents = [jobs.start(command, cwd=tmp_path, NODE=node) for node in "01"]
    for job in [jobs.finish(agent, timeout=80) for agent in agents]:
        assert (job.returncode, job.stdout) == (0, "counts [0, 1]\n"), job.stderr


def test_torchruns_restart_count_does_not_keep_ranks_apart(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    before = find_launch(Options()).run_id
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert find_launch(Options()).run_id == before


def sum_both_ways():
    return [bf.allreduce(torch.ones(1), False, algorithm=a).item() for a in ("auto", "native")]


def test_gloo_with_torchs_lazy_connections_switched_on(tmp_path):
    variables = {"TORCH_GLOO_LAZY_INIT": "1", "BLUEFOG_SHARED_MEMORY": "0"}
    place = {"rendezvous": f"file://{tmp_path}", "backend": "gloo"}
    with Ranks(sum_both_ways, 2, variables=variables, **place) as ranks:
        assert ranks.outcomes([0, 1]) == [[2, 2]] * 2


def test_a_launcher_that_sets_only_pmi_id():
    assert reports(
        jobs.succeed([jobs.BIN / "mpiexec", "-pmi-port", "-n", "2", *jobs.warm_python(PLAIN)])
    )


@pytest.mark.stress
@pytest.mark.parametrize("ranks", [1, 2])
def test_launchers_that_give_no_size_with_either_mpi(open_mpi, ranks):
    script = ["-c", "import bluefog_lite as bf; bf.init(); print(f'size {bf.size()}')"]
    hydra = [jobs.BIN / "mpiexec", "-pmi-port", "-n", ranks]
    prrte = [open_mpi / "mpiexec", "--allow-run-as-root", "--oversubscribe", "-n", ranks]
    pmix = [*prrte, "env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"]
    for launcher, variable, its_own, other in [
        (hydra, "PMI_ID", sys.executable, open_mpi / "python"),
        (pmix, "PMIX_RANK", open_mpi / "python", sys.executable),
    ]:
        assert jobs.succeed([*launcher, its_own, *script]).count(f"size {ranks}") == ranks
        job = jobs.run([*launcher, other, *script])
        assert job.returncode and f"a launcher has set {variable}=" in job.stderr, job.stderr
    assert "size 1" in jobs.succeed([*prrte[:-1], 1, sys.executable, *script])


@pytest.mark.parametrize("rank", ["0", "3"])
@pytest.mark.parametrize("variable", ["PMI_ID", "PMIX_RANK", "PALS_RANKID", "PMI_RANK"])
def test_a_rank_without_a_size_is_refused_or_meets_at_a_rendezvous(monkeypatch, variable, rank):
    monkeypatch.setenv(variable, rank)
    with pytest.raises(bf.BluefogError, match=f"has set {variable}={rank}, but not the number"):
        find_launch(Options())
    options = {"rendezvous": "tcp://127.0.0.1:1", "world_size": 4}
    assert find_launch(Options(**options)).rank == int(rank)
    assert find_launch(Options(**options, rank=1)).rank == 1


def test_bfrun_hides_the_rank_that_an_outer_launcher_gave_it():
    command = [*jobs.bfrun(1), "sh", "-c", "echo $PMI_ID$PMIX_RANK$PALS_RANKID"]
    assert jobs.succeed(command, PMI_ID="3", PMIX_RANK="3", PALS_RANKID="3") == "\n"


def test_sruns_variables():
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_ID": "0"}
    step |= {"SLURM_JOB_ID": "1234", "MASTER_PORT": str(parts.free_port()), **NETWORK}
    tasks = [jobs.start(jobs.warm_python(PLAIN), SLURM_PROCID=str(rank), **step) for rank in (0, 1)]
    ended = [jobs.finish(task) for task in tasks]
    assert [each.returncode for each in ended] == [0, 0], ended
    assert reports("".join(each.stdout for each in ended)) and "srun's" in ended[0].stderr


def test_sub_communicators_and_gloo_under_mpiexec():
    script = """
from mpi4py import MPI
world = MPI.COMM_WORLD
pair = world.Split(world.rank < 2, -world.rank)
bf.init(comm=pair, backend="gloo" if world.rank < 2 else "mpi")
assert (bf.rank(), bf.size()) == (1 - world.rank % 2, 2)
assert bf.allreduce(torch.tensor(world.rank), False) == (1 if world.rank < 2 else 5)
if world.rank < 2:
    check()
assert pair.allreduce(1) == 2
MPI.Finalize()
"""
    job = jobs.run([*jobs.bfrun(4), *jobs.warm_python(CHECK + script)], **NETWORK)
    assert job.returncode == 0 and reports(job.stdout), job.stderr
    assert job.stderr.count("1 by gloo") == job.stderr.count("1 by mpi") == 2


def test_open_mpi(open_mpi):
    script = PLAIN + "from mpi4py import MPI\nassert MPI.get_vendor()[0] == 'Open MPI'"
    job = jobs.run([*parts.bfrun_in(open_mpi), "-np", "2", "python", "-c", script], **NETWORK)
    assert job.returncode == 0 and reports(job.stdout), job.stderr
    assert "1 by mpi" in job.stderr


def test_the_other_mpis_launcher_is_refused(open_mpi, tmp_path):
    command = [jobs.BIN / "mpiexec", "-n", "2", open_mpi / "python", "-c", PLAIN]
    # Open MPI leaves these files behind when it aborts, and other tests check /dev/shm for leaks.
    job = jobs.run(command, OMPI_MCA_btl_sm_backing_directory=str(tmp_path))
    assert job.returncode != 0 and "Open MPI cannot talk to this launcher" in job.stderr


def test_ranks_with_different_protocol_versions_refuse_each_other():
    script = """
        import os, bluefog_lite as bf
        from bluefog_lite.runtime import bootstrap as joining
        joining.PROTOCOL_VERSION = 7 + int(os.environ["PMI_RANK"])
        bf.init()
    """
    job = jobs.run([*jobs.bfrun(2, "--backend", "gloo"), *jobs.warm_python(script)])
    assert job.returncode == 1 and "version is 7 on rank 0, but 8 on rank 1" in job.stderr


OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
ONE_TASK = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
SLURM_STEP = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "n[07-08]"}


@pytest.mark.parametrize(
    ("variables", "place", "has_mpi", "host"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1), False, None),  # the batch script
        (SLURM_STEP, (3, 8), False, "n07"),
        (SLURM_STEP | {"PMIX_RANK": "3"}, (3, 8), True, "n07"),
        (SLURM_STEP | {"PMI_RANK": "5", "PMI_SIZE": "16"}, (5, 16), True, None),
        (SLURM_STEP | {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m"}, (1, 2), False, "m"),
        (OPEN_MPI, (1, 2), True, None),
        (OPEN_MPI | {"PMIX_RANK": "1"}, (1, 2), True, None),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, (0, 1), False, None),
        (
            {
                "OMPI_COMM_WORLD_RANK": "0",
                "OMPI_COMM_WORLD_SIZE": "1",
                "PMIX_RANK": "0",
                "PMIX_NAMESPACE": "prterun-n07-9@1",
            },
            (0, 1),
            False,
            None,
        ),
        (ONE_TASK | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.12.0"}, (0, 1), False, None),
        (ONE_TASK | {"PALS_RANKID": "0"}, (0, 1), False, None),
        (OPEN_MPI | {"PMI_RANK": "0", "PMI_SIZE": "1"}, (1, 2), True, None),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, place, has_mpi, host):
    monkeypatch.setattr("bluefog_lite.runtime.discovery.slurm.address_of_node", str)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    launch = find_launch(Options())
    assert ((launch.rank, launch.size), launch.has_mpi, launch.store_host) == (place, has_mpi, host)


def test_the_first_host_of_a_node_list():
    lists = {"a": "a", "a,b": "a", "gpu[03-05,9],cpu1": "gpu03", "r[1-2]n[4,6]": "r1n4"}
    assert {text: first_host(text) for text in lists} == lists


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"backend": "nccl"}, ValueError, "auto, mpi, tls, gloo"),
        ({"transport": "ib"}, ValueError, "auto, tcp, ibverbs"),
        ({"comm": 3}, TypeError, "communicator"),
        ({"seed": -1}, ValueError, "seed"),
        ({"rank": 0, "world_size": 2}, ValueError, "need a rendezvous"),
        ({"rendezvous": "tcp://localhost:1"}, ValueError, "rank= and world_size="),
        ({"rendezvous": "tcp://localhost:1", "rank": 2, "world_size": 2}, ValueError, "0 to 1"),
        ({"rendezvous": "/tmp", "rank": 0, "world_size": 2}, ValueError, "file:///shared/dir"),
        ({"rendezvous": "tcp://localhost", "rank": 0, "world_size": 2}, ValueError, "a port"),
        ({"rendezvous": "redis://:se/cret@localhost", "rank": 0, "world_size": 2}, ValueError, "%"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text) as caught:
        find_launch(Options(**options))
    assert "cret" not in str(caught.value)
