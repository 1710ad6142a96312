"""How `bfrun` uses ssh. A stand-in runs every host's command here, and keeps a record."""

import os
import signal

import pytest

from tests.support import jobs

# A login takes a moment, during which its file in `pending` exists. The user's configuration has
# a keepalive for 127.0.0.3.
SSH = """#!/bin/sh
case "$*" in
    -G*127.0.0.3) echo serveraliveinterval 7; exit;;
    -G*) echo serveraliveinterval 0; exit;;
esac
here=$(dirname "$0")
while [ "${1#-}" != "$1" ]; do options="$options $1"; shift; done
touch "$here/pending/$$"
echo "$1 $$ $(ls "$here/pending" | wc -l) $options" >> "$here/logins"
sleep 0.2
rm "$here/pending/$$"
shift
eval "exec $*"
"""


@pytest.fixture
def logins(tmp_path, monkeypatch):
    """A function that returns the words that the stand-in has recorded for each login."""
    (tmp_path / "pending").mkdir()
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda: [line.split() for line in (tmp_path / "logins").read_text().splitlines()]


def in_a_folder(tmp_path):
    return ["--on-failure", "continue", "--store", f"file://{tmp_path}/store"]


def test_each_host_gets_one_login_in_its_turn(logins, tmp_path):
    hosts = [f"127.0.0.{number}" for number in range(2, 13)]
    bfrun = jobs.bfrun(13, "-H", ",".join([hosts[0], hosts[0], *hosts]), *in_a_folder(tmp_path))
    large = "x" * 100_000  # One request does not fit into a pipe.
    output = jobs.succeed([*bfrun, "sh", "-c", "echo $BLUEFOG_RANK ${#LARGE}"], LARGE=large)
    assert sorted(output.splitlines()) == sorted(f"{rank} 100000" for rank in range(13))
    assert sorted(host for host, *_ in logins()) == sorted(hosts)
    for host, _, in_progress, *options in logins():
        assert int(in_progress) < 10
        assert any("ServerAlive" in option for option in options) == (host != "127.0.0.3")


RANK = """
import os, signal, sys, time
from bluefog_lite.runtime.supervision import report
report("initialized to continue")
is_restart, done = "BLUEFOG_JOIN" in os.environ, sys.argv[1]
if is_restart:
    open(done, "w").close()
elif os.environ["BLUEFOG_RANK"] == "1":
    if number := int(sys.argv[3]):
        os.kill(int(open(sys.argv[2]).read().split()[1]), number)
    if number == signal.SIGKILL:  # The whole host has died.
        os.killpg(0, number)
    sys.exit(3)
while not os.path.exists(done):
    time.sleep(0.01)
report("left")
"""


@pytest.mark.parametrize(
    ("fate_of_login", "count"),
    [(0, 1), (signal.SIGKILL, 2), pytest.param(signal.SIGSTOP, 2, marks=pytest.mark.stress)],
)
def test_a_restart_logs_in_again_only_if_it_must(logins, tmp_path, fate_of_login, count):
    hosts = "localhost,127.0.0.2" if fate_of_login else "127.0.0.2:2"
    bfrun = jobs.bfrun(2, "-H", hosts, "--max-restarts", "1", *in_a_folder(tmp_path))
    arguments = [tmp_path / "done", tmp_path / "logins", int(fate_of_login)]
    job = jobs.run([*bfrun, "--network-interface", "lo", *jobs.python(RANK), *arguments])
    assert job.returncode == 0 and "restart 1 of 1" in job.stderr, job.stderr
    assert len(logins()) == count


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        ({}, "", "ARGS='-oConnectTimeout=30 -oServerAliveInterval=30"),
        ({"HYDRA_LAUNCHER_EXTRA_ARGS": "-i key"}, "-launcher ssh", "ARGS='-i key -oConnect"),
        ({"SLURM_JOB_ID": "1"}, "", None),  # srun would get the options.
    ],
)
def test_the_ssh_of_mpich_gets_our_options_after_the_users(logins, variables, flags, expected):
    bfrun = jobs.bfrun(1, "-H", "127.0.0.2", "--backend", "mpi", f"--extra-mpi-flags={flags}")
    command = jobs.succeed([*bfrun, "--dry-run", "true"], **variables)
    assert expected in command if expected else "ServerAlive" not in command
