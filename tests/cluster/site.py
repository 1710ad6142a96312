"""A small real cluster: two hosts with sshd, munge and SLURM, and a user other than root.

Each host has its own network, mounts, processes and name. It sees its own users, host names and
keys, so nothing on this machine is changed. The host "a" also runs SLURM's controller.
"""

import contextlib
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import namespaces
from tests.support import jobs

USER, OTHER_USER, UID = "alice", "bob", 4321
PROGRAMS = ("/usr/sbin/sshd", "/usr/sbin/munged", "/usr/sbin/slurmctld", "/usr/sbin/slurmd")
NODES = {"a": "node1", "b": "node2"}  # Only SLURM can resolve the names of its nodes.

_SLURM = """
ClusterName=test
SlurmctldHost=a({a})
SlurmUser=root
StateSaveLocation={folder}/slurm
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=cred_expire=5
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=node1 NodeHostname=a NodeAddr={a} CPUs=2
NodeName=node2 NodeHostname=b NodeAddr={b} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
_SSHD = """
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
StrictModes no
UsePAM no
PidFile none
SetEnv UCX_TLS=tcp,self
"""
_INIT = """set -e
trap "tail {folder}/*.log /run/munge/log >&2" EXIT
hostname {name}
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -p /run/sshd /run/munge /run/slurmd /run/kept
{uncover}
for file in passwd group; do mount --bind {folder}/$file /etc/$file; done
mount --bind {folder}/hosts-{name} /etc/hosts
mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
mount --bind {folder}/etc-slurm /etc/slurm
/usr/sbin/munged --force --key-file {folder}/munge.key --log-file /run/munge/log --seed-file /run/s
/usr/sbin/sshd -f {folder}/sshd_config -E {folder}/sshd-{name}.log
{controller}
/usr/sbin/slurmd -N {node}
echo ready
while sleep 1000; do :; done
"""


def why_unavailable():
    missing = [each for each in (*PROGRAMS, "nsenter", "setpriv", "ssh") if not shutil.which(each)]
    return namespaces.why_unavailable() or (missing and f"not installed: {', '.join(missing)}")


class Site:
    """The running cluster. `home` is the user's folder, which both hosts share."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.home = cluster, folder, folder / USER
        self.addresses = dict(zip(NODES, cluster.hosts, strict=True))
        self.inits = {}

    def start(self, script, scripts, host="a", uid=UID, **variables):
        """Start a line of shell as the user, with the environment in `scripts` activated."""
        variables |= {"HOME": self.home, "USER": USER, "PATH": f"{scripts}:/usr/bin:/bin"}
        # The hosts really share a kernel, and UCX would go round the link through its memory.
        variables |= {"UCX_TLS": "tcp,self", "OMP_NUM_THREADS": "1"}
        enter = ["nsenter", "--target", self.inits[host], "--all", f"--wdns={self.home}"]
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        environment = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        return jobs.start([*enter, *become, *environment, "bash", "-c", script])

    def run(self, script, scripts, timeout=60, **variables):
        return jobs.finish(self.start(script, scripts, **variables), timeout)

    def bytes_sent(self):
        return [self.cluster.bytes_sent(address) for address in self.cluster.hosts]

    def logins(self, name):
        return (self.folder / f"sshd-{name}.log").read_text().count("Accepted publickey")

    def write_hosts(self, name, known, aliases=()):
        """The `aliases` are more names of the host "b"."""
        lines = ["127.0.0.1 localhost", *(f"{self.addresses[each]} {each}" for each in known)]
        lines += [f"{self.addresses['b']} {alias}" for alias in aliases]
        (self.folder / f"hosts-{name}").write_text("\n".join(lines) + "\n")

    def write_known_hosts(self, names):
        key = (self.folder / "host_key.pub").read_text()
        lines = (f"{name},{self.addresses[name]} {key}" for name in names)
        (self.home / ".ssh" / "known_hosts").write_text("".join(lines))

    def reset(self):
        for name in NODES:
            self.write_hosts(name, NODES)
        self.write_known_hosts(NODES)
        (self.home / ".ssh" / "config").unlink(missing_ok=True)
        self.wait_for(f'scancel -u {USER}; test "$(sinfo -h -o %D%T)" = 2idle')

    def wait_for(self, script, timeout=60, **options):
        deadline = time.monotonic() + timeout
        while (job := self.run(script, jobs.BIN, **options)).returncode:
            if time.monotonic() > deadline:
                state = self.run("tail log; scontrol show job; sinfo -R", jobs.BIN).stdout
                raise TimeoutError(f"{script}: {job.stdout}{job.stderr}\n{state}")
            time.sleep(0.2)


@contextlib.contextmanager
def running_site():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="site-")))
        site = Site(stack.enter_context(namespaces.cluster(2)), folder)
        _configure(site)
        for name, node in NODES.items():
            controller = "/usr/sbin/slurmctld" if name == "a" else ""
            fields = {"name": name, "node": node, "folder": folder, "controller": controller}
            script = _INIT.format(uncover=_uncover(folder), **fields)
            unshare = ["unshare", "--mount", "--ipc", "--pid", "--kill-child", "--mount-proc"]
            command = site.cluster.on(site.addresses[name], [*unshare, "sh", "-c", script])
            init = stack.enter_context(jobs.start(command))
            stack.callback(init.kill)  # That ends all processes of the host.
            assert init.stdout.readline() == "ready\n", init.stderr.read()
            site.inits[name] = psutil.Process(init.pid).children()[0].pid
        site.reset()
        yield site


def _configure(site):
    folder = site.folder
    folder.chmod(0o755)
    for key in ("host_key", "user_key"):
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(command, check=True, timeout=20)
    users = {USER: UID, OTHER_USER: UID + 1}
    for name, uid in users.items():
        (folder / name / ".ssh").mkdir(parents=True)
        shutil.copy(folder / "user_key", folder / name / ".ssh" / "id_ed25519")
        for path in (folder / name, *(folder / name).rglob("*")):
            os.chown(path, uid, uid)
    accounts = (f"{name}:*:{uid}:{uid}::{folder}/{name}:/bin/bash\n" for name, uid in users.items())
    groups = (f"{name}:x:{uid}:\n" for name, uid in users.items())
    for name in ("slurm", "etc-slurm"):
        (folder / name).mkdir()
    files = {
        "passwd": Path("/etc/passwd").read_text() + "".join(accounts),
        "group": Path("/etc/group").read_text() + "".join(groups),
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        "sshd_config": _SSHD.format(folder=folder),
        "etc-slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # This one needs no cgroups to load.
        "etc-slurm/slurm.conf": _SLURM.format(folder=folder, **site.addresses),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    for name in NODES:
        site.write_hosts(name, NODES)


def _uncover(folder):
    """Return commands that give a host its own /tmp, and let users reach a Python in /root."""
    lines, hidden = [], {}
    for path in {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, jobs.ROOT, folder)}:
        closed = [each for each in path.parents if not each.stat().st_mode & stat.S_IXOTH]
        closed += [each for each in path.parents if each == Path("/tmp")]
        if closed:
            hidden[path] = closed[-1]
    for index, path in enumerate(sorted(hidden)):
        lines.append(f"mkdir /run/kept/{index}; mount --bind {_quoted(path)} /run/kept/{index}")
    lines += [f"mount -t tmpfs tmpfs {_quoted(top)}" for top in {Path("/tmp"), *hidden.values()}]
    for index, path in enumerate(sorted(hidden)):
        lines.append(f"mkdir -p {_quoted(path)}; mount --bind /run/kept/{index} {_quoted(path)}")
    return "\n".join(lines)


def _quoted(path):
    return shlex.quote(str(path))
