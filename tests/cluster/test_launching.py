"""The documented launch commands, on real sshd and SLURM. `make test-cluster` runs these."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster.site import OTHER_USER, USER, running_site, why_unavailable
from tests.support import jobs, parts
from tests.support.parts import OPEN_MPI

pytestmark = pytest.mark.cluster
NBYTES = 4_000_000
SCRIPT = f"""
import getpass, os, socket, sys
if "AS_UNDER_CONDA" in os.environ:
    del os.memfd_create
import torch, bluefog_lite as bf
from bluefog_lite.runtime.state import current
bf.init(timeout=30)
mean = bf.neighbor_allreduce(torch.full(({NBYTES // 4},), float(bf.rank())))
assert bf.size() == 2 and mean.eq(0.5).all()
way = "memory" if current().engine.router.is_local(1 - bf.rank()) else current().network.backend
sys.stdout.write(f"<{{bf.rank()}} {{os.getuid() - 4321}} {{socket.gethostname()}} {{way}}>\\n")
"""
EVERY_MPI = ["mpich", "open mpi", "no mpi"]


@pytest.fixture(scope="module")
def running():
    assert not why_unavailable()
    with running_site() as site:
        (site.folder / "train.py").write_text(SCRIPT)
        (site.home / "train.py").symlink_to(site.folder / "train.py")
        site.environments = {"mpich": jobs.BIN}
        for name in EVERY_MPI[1:]:
            scripts = parts.environment_without_mpi(site.folder / name.replace(" ", "-"))
            text = (jobs.BIN / "bfrun").read_text().partition("\n")[2]
            (scripts / "bfrun").write_text(f"#!{scripts}/python\n{text}")
            (scripts / "bfrun").chmod(0o755)
            site.environments[name] = scripts
        ignored, target = shutil.ignore_patterns("python*"), site.environments["open mpi"].parent
        shutil.copytree(OPEN_MPI, target, symlinks=True, dirs_exist_ok=True, ignore=ignored)
        yield site


@pytest.fixture
def site(running):
    running.reset()
    return running


def bfrun_on(mpi):
    """Return the command that starts ranks on other hosts with an environment's MPI, if any."""
    return "bfrun" if mpi == "no mpi" else "bfrun --backend mpi"


def launch(site, command, mpi, way=None, hosts="ab", users="00", **variables):
    """Run a job that must succeed, and check where its ranks were and how their bytes went."""
    before = site.bytes_sent()
    job = site.run(command, site.environments[mpi], **variables)
    output = job.stdout + job.stderr
    assert job.returncode == 0, output
    way = way or ("tls" if mpi == "no mpi" else "mpi")
    expected = [f"{rank} {users[rank]} {hosts[rank]} {way}" for rank in (0, 1)]
    assert sorted(re.findall(r"<(\d .*?)>", output)) == expected, output
    for old, new in zip(before, site.bytes_sent(), strict=True):
        assert (new - old > NBYTES) == (hosts[0] != hosts[1])


def in_a_terminal(srun, line):
    """Return the command that types a line into the shell of `srun --pty bash`."""
    typed = f"test $SLURM_PROCID != 0 || {{ {line}; }}; exit $?"  # Only task 0 has the terminal.
    inner = f"{srun} --pty bash -c {shlex.quote(typed)}"
    return shlex.join(["script", "--quiet", "--return", "--command", inner, "/dev/null"])


@pytest.mark.parametrize("mpi", EVERY_MPI)
@pytest.mark.parametrize("hosts", ["-H localhost:1,b:1", "--hostfile hosts"])
def test_bfrun_over_ssh(site, mpi, hosts):
    (site.home / "hosts").write_text("a slots=1\nb slots=1\n")
    launch(site, f"{bfrun_on(mpi)} -np 2 {hosts} python train.py", mpi)


@pytest.mark.parametrize("mpi", EVERY_MPI)
def test_another_user_on_the_other_host(site, mpi):
    launch(site, f"{bfrun_on(mpi)} -np 2 -H a,{OTHER_USER}@b python train.py", mpi, users="01")


@pytest.mark.parametrize("mpi", EVERY_MPI)
def test_a_launcher_whose_name_the_other_host_cannot_resolve(site, mpi):
    site.write_hosts("b", ["b"])
    launch(site, f"{bfrun_on(mpi)} -np 2 -H a,b python train.py", mpi)


@pytest.mark.parametrize("mpi", EVERY_MPI)
def test_an_unknown_host_key_and_a_missing_login(site, mpi):
    site.write_known_hosts(["a"])
    job = site.run(f"{bfrun_on(mpi)} -np 2 -H a,b true", site.environments[mpi])
    assert job.returncode == 2 and re.search("key of b is unknown.*`ssh b`", job.stderr)
    site.reset()
    job = site.run(f"{bfrun_on(mpi)} -np 2 -H a,nobody-here@b true", site.environments[mpi])
    assert job.returncode == 2 and "`ssh-copy-id nobody-here@b`" in job.stderr


@pytest.mark.parametrize("mpi", EVERY_MPI)
@pytest.mark.parametrize("config", ["", "ControlMaster auto\nControlPath ~/%C\nControlPersist 1"])
def test_many_ranks_need_one_login_that_is_kept_alive(site, mpi, config):
    (site.home / ".ssh" / "config").write_text(config)
    before = site.logins("b")
    # The rank on the first host shows the ssh processes, and the others are as light as can be.
    show = "test $RANK != 0 || ps -o args= -C ssh; echo ran"
    job = site.run(f"{bfrun_on(mpi)} -np 25 -H a:1,b:24 sh -c '{show}'", site.environments[mpi])
    assert job.returncode == 0 and job.stdout.splitlines().count("ran") == 25, job.stderr
    assert site.logins("b") == before + 1 and "-oServerAliveInterval=30" in job.stdout
    assert not (config and "-oControl" in job.stdout)
    site.wait_for("! pgrep -x ssh")  # The user's own connection persists for a moment.


@pytest.mark.parametrize("mpi", EVERY_MPI)
def test_many_hosts_behind_one_sshd_and_the_users_own_options(site, mpi):
    """All logins meet one limit, as on a jump host. The slow proxy keeps them in progress."""
    hosts = [f"alias{number}" for number in range(24)]
    site.write_hosts("a", "ab", aliases=hosts)
    relay = 'exec 3<>/dev/tcp/b/22; sleep 1; cat <&3 & trap "kill $!" EXIT; cat >&3'
    proxy = f"bash -c '{relay}'"
    config = f"Host alias*\nHostKeyAlias b\nServerAliveInterval 7\nProxyCommand {proxy}\n"
    (site.home / ".ssh" / "config").write_text(config)
    before, show = site.logins("b"), "test $RANK != 0 || ps -o args= -C ssh; echo ran"
    command = f"{bfrun_on(mpi)} -np 25 -H a,{','.join(hosts)} sh -c '{show}'"
    job = site.run(command, site.environments[mpi], timeout=150)
    assert job.returncode == 0 and job.stdout.splitlines().count("ran") == 25, job.stderr
    assert site.logins("b") == before + 24
    assert "alias0" in job.stdout and "ServerAlive" not in job.stdout


def test_a_restarted_rank_uses_the_login_of_its_host(site):
    before = site.logins("b")
    flags = "-np 3 -H b:3 --on-failure continue --max-restarts 1"
    job = site.run(f"bfrun {flags} python {jobs.ROOT}/examples/come_and_go.py", jobs.BIN, 150)
    assert job.returncode == 0 and "on the ranks [0, 1, 2]" in job.stdout, job.stderr
    assert "restart 1 of 1" in job.stderr and site.logins("b") == before + 1


@pytest.mark.parametrize("mpi", EVERY_MPI)
@pytest.mark.parametrize("number", ["TERM", "KILL"])
def test_a_signal_reaches_the_other_host_through_the_login(site, mpi, number):
    rank = "trap 'sleep 1; echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done"
    script = f"""
        : > out; {bfrun_on(mpi)} -np 3 -H a:1,b:2 sh -c {shlex.quote(rank)} >> out &
        until test $(grep -c ready out) = 3; do sleep 0.1; done
        kill -{number} $!; wait; grep -c saved out
    """
    job = site.run(script, site.environments[mpi])
    assert number == "KILL" or job.stdout == "3\n", job.stderr
    for host in "ab":
        site.wait_for(f"test $(pgrep -c -u {USER} 'python|ssh|^sh$|cat|prte|hydra') = 0", host=host)


@pytest.mark.parametrize("start", ["", "salloc -N 2"])
def test_named_hosts_are_encrypted_though_there_is_an_mpi(site, start):
    hosts = "$(scontrol show hostnames | paste -sd,)" if start else "a,b"
    command = shlex.quote(f"bfrun -np 2 -H {hosts} python train.py")
    launch(site, f"{start} sh -c {command}", "mpich", "tls")


def test_a_host_that_does_not_exist(site):
    job = site.run("bfrun -np 2 -H a,c python train.py", site.environments["no mpi"])
    assert job.returncode == 2 and "c cannot be reached (ssh: Could not resolve" in job.stderr


@pytest.mark.parametrize("mpi", EVERY_MPI)
@pytest.mark.parametrize("srun", ["srun -w node1", "srun -w node1 -n 2"])
def test_bfrun_in_an_interactive_step(site, mpi, srun):
    launch(site, in_a_terminal(srun, "bfrun -np 2 python train.py"), mpi, "memory", "aa")


def test_a_lone_script_in_an_interactive_step_says_whom_it_waits_for(site):
    command = in_a_terminal("srun -n 2", "sed s/=30/=3/ train.py | python")
    job = site.run(command, jobs.BIN)
    assert job.returncode and re.search(r"(?s)one task of `srun -n 2`.*ranks \[1\]", job.stdout)


@pytest.mark.parametrize(
    ("mpi", "protocol", "way"),
    [
        *((mpi, "none", "tls") for mpi in EVERY_MPI),
        ("mpich", "pmi2", "mpi"),
        ("mpich", "pmix", "tls"),
        ("open mpi", "pmi2", "tls"),
        ("open mpi", "pmix", "mpi"),
        ("no mpi", "pmix", "tls"),
    ],
)
def test_srun_on_nodes_that_only_slurm_can_resolve(site, mpi, protocol, way):
    launch(site, f"srun -N 2 --mpi={protocol} python train.py", mpi, way)


@pytest.mark.parametrize("mpi", EVERY_MPI[:2])
def test_bfrun_in_an_allocation(site, mpi):
    launch(site, "salloc -N 2 bfrun -np 2 python train.py", mpi)


def test_the_other_mpis_launcher_gets_our_message(site):
    job = site.run(f"mpirun -n 2 {sys.executable} train.py", site.environments["open mpi"])
    assert job.returncode and "MPICH cannot talk to this launcher" in job.stderr


def test_a_python_without_memfd_create_shares_memory(site):
    launch(site, "bfrun -np 2 python train.py", "mpich", "memory", "aa", AS_UNDER_CONDA=1)


@pytest.mark.timeout(400)
def test_the_sbatch_example_saves_on_the_warning_and_resumes_after_the_requeue(site):
    examples, log = Path(jobs.ROOT, "examples"), site.home / "log"
    # One rank is slow to exit, after Python has dropped its signal handlers, as on a busy node.
    (site.home / "slow_exit.py").write_text(
        "import atexit, os, runpy, signal, time\n"
        "atexit.register(time.sleep, 3 * int(os.environ['SLURM_PROCID']))\n"
        "atexit.register(signal.signal, signal.SIGTERM, signal.SIG_DFL)\n"
        f"runpy.run_path('{examples}/save_and_resume.py')\n"
    )
    sbatch = f"sbatch --parsable -o log {examples}/train_on_slurm.sh slow_exit.py"
    number = site.run(f"{sbatch} --steps 10000000", jobs.BIN).stdout.strip()
    site.wait_for("grep 'Starting at step 0' log")
    before = site.bytes_sent()
    site.run(f"scontrol update JobId={number} TimeLimit=2", jobs.BIN)  # The warning is now due.
    site.wait_for("grep Saved log", timeout=90)
    # With the short limit, the next run would be warned as it starts. SLURM may refuse the change
    # while the job is between two runs.
    site.wait_for(f"scontrol update JobId={number} TimeLimit=240", uid=0)
    step = int(re.search(r"Saved step (\d+)", log.read_text())[1])
    site.wait_for(f"grep 'Starting at step {step}' log", timeout=60)
    assert step > 0 and all(
        a > b + 1000 * step for a, b in zip(site.bytes_sent(), before, strict=True)
    )
    site.reset()
    site.wait_for("test -z $(squeue -h -o %i)")
    last = max(map(int, re.findall(r"Saved step (\d+)", log.read_text()))) + 20
    assert site.run(f"{sbatch.replace('-o', '--wait -o')} --steps {last}", jobs.BIN).returncode == 0
    assert log.read_text().endswith(f"Saved step {last}.\n")
