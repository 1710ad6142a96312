"""Describes the processes of an *elastic* job, whose ranks may be restarted or added later.

A *slot* is one of this `bfrun`'s own places for a rank. Its number is the rank, unless `bfrun`
joins a running job, which then chooses the ranks. A *replica* is a run of consecutive slots that
share a world of torch.distributed. One world of all ranks could not survive the loss of any.
"""

import os
import re
import secrets
import shlex
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from bluefog_lite.cli.arguments import Hosts
from bluefog_lite.cli.launch import addresses
from bluefog_lite.cli.launch.launchers import ProcessSpec
from bluefog_lite.cli.launch.shim import OUTLIVES_LAUNCHER
from bluefog_lite.runtime.settings import SHORTEST_SECRET

FLAGS = ("max_restarts", "max_ranks", "join", "store", "secret_file", "replica_size")

_LONGEST_SECRET = 4096
_STORE_URL = re.compile(r"file:///.*|(rediss?|tcp)://.+")


class ElasticJob:
    """Makes the `ProcessSpec`s for the first start of each replica, and for any later one.

    Attributes:
        is_joining: Whether this `bfrun` adds ranks to a job that another has started.
        invitation: The command with which others can join, if they can.
    """

    def __init__(
        self,
        arguments: Namespace,
        hosts: Hosts | None,
        shim: ProcessSpec,
        cleanup: ExitStack,
    ) -> None:
        self.size: int = arguments.num_proc
        self.replica_size: int = arguments.replica_size or 1
        self.max_restarts: int = arguments.max_restarts or 0
        self.is_joining = arguments.join is not None
        _check(arguments, shim.environment)
        slots = (hosts or {"localhost": self.size}).items()
        self._places = [(host, index, count) for host, count in slots for index in range(count)]
        self._command = shim.command
        self._interfaces = interfaces = shim.environment.get("BLUEFOG_INTERFACE", "")
        given = arguments.join or arguments.store or shim.environment.get("BLUEFOG_RENDEZVOUS")
        is_open = arguments.max_ranks is not None
        self._url = given or addresses.provide_store(hosts, interfaces, cleanup, is_open)
        file = arguments.secret_file
        secret = None if file else shim.environment.get("BLUEFOG_SECRET")
        if self.is_joining and not (file or secret):
            raise ValueError("--join needs the job's secret, in --secret-file or BLUEFOG_SECRET")
        if not (file or secret):
            file = Path(cleanup.enter_context(TemporaryDirectory(prefix="bfrun-")), "secret")
        self._environment = shim.environment | {
            "BLUEFOG_SECRET": secret or _secret_in(file, may_create=not self.is_joining),
            "BLUEFOG_ON_FAILURE": "continue",
            "BLUEFOG_REPLICA_SIZE": str(self.replica_size),
            "BLUEFOG_RUN_ID": secrets.token_hex(8),
            "BLUEFOG_MAX_RANKS": str(arguments.max_ranks or ""),
            OUTLIVES_LAUNCHER: "1" if given and not self.is_joining else "",
            "PMI_SIZE": str(self.size),
        }
        words = ["bfrun", "--join", without_password(self._url)]
        words += ["--secret-file", str(file)] * bool(file)
        words += ["--replica-size", str(self.replica_size)] * (self.replica_size > 1)
        can_be_joined = (is_open or given) and not self.is_joining
        self.invitation = f"{shlex.join(words)} -np N COMMAND" if can_be_joined else None

    def replicas(self) -> list[range]:
        size = self.replica_size
        return [range(first, first + size) for first in range(0, self.size, size)]

    def first_specs(self) -> list[ProcessSpec]:
        ranks = {} if self.is_joining else {slot: slot for slot in range(self.size)}
        replicas = (self.specs(each, ranks, self.is_joining) for each in self.replicas())
        return [spec for replica in replicas for spec in replica]

    def specs(self, replica: range, ranks: dict[int, int], is_late: bool) -> list[ProcessSpec]:
        """Return the processes of a replica. A slot that `ranks` lacks takes any free rank."""
        hosts = list(dict.fromkeys(self._places[slot][0] for slot in replica))
        shared = self._environment | addresses.master_variables(hosts, self._interfaces)
        if is_late:
            shared |= {"BLUEFOG_JOIN": self._url}
        else:
            shared |= {"BLUEFOG_RENDEZVOUS": self._url, "BLUEFOG_WORLD_SIZE": str(self.size)}
        specs, name = [], secrets.token_hex(8)
        for place, slot in enumerate(replica):
            host, index, count = self._places[slot]
            own = {"PMI_RANK": slot, "MPI_LOCALRANKID": index, "MPI_LOCALNRANKS": count}
            variables = {key: str(value) for key, value in own.items()}
            variables["BLUEFOG_RANK"] = str(ranks.get(slot, ""))
            variables["BLUEFOG_REPLICA"] = f"{name}:{place}"
            other = None if addresses.is_local(host) else host
            specs.append(ProcessSpec(self._command, shared | variables, host=other))
        return specs


def without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*:).*@", r"\1PASSWORD@", url)


def _check(arguments: Namespace, environment: dict[str, str]) -> None:
    used = next(
        f"--{name.replace('_', '-')}" for name in FLAGS if vars(arguments)[name] is not None
    )
    mode = environment.get("BLUEFOG_ON_FAILURE", "continue" if arguments.join else "stop")
    if mode != "continue":
        raise ValueError(f"{used} needs --on-failure continue")
    if arguments.join and (arguments.store or arguments.max_ranks):
        raise ValueError("--join takes the store and the number of ranks from the running job")
    for url in filter(None, [arguments.join, arguments.store]):
        if not _STORE_URL.fullmatch(url):
            raise ValueError("a store is file:///shared/dir, redis://host:port or tcp://host:port")
    most = arguments.max_ranks or arguments.num_proc
    if most < arguments.num_proc:
        raise ValueError("--max-ranks is less than -np")
    if any(each % (arguments.replica_size or 1) for each in (most, arguments.num_proc)):
        raise ValueError("-np and --max-ranks must be multiples of --replica-size")


def _secret_in(file: Path, may_create: bool) -> str:
    """Read a secret, after writing a new one that only this user can read if there is none."""
    try:
        if may_create and not file.exists():
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
                print(secrets.token_hex(32), file=new)
        with file.open(encoding="utf-8-sig") as stream:
            secret = stream.read(_LONGEST_SECRET + 1).strip()
    except OSError as error:
        raise ValueError(f"cannot use the secret file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the secret file {file} is not UTF-8 text") from None
    if not SHORTEST_SECRET <= len(secret) <= _LONGEST_SECRET or not secret.isprintable():
        limits = f"{SHORTEST_SECRET} to {_LONGEST_SECRET} printable characters"
        raise ValueError(f"the secret file {file} must hold one line of {limits}")
    return secret
