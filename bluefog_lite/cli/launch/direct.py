"""Describes the processes of a job whose ranks `bfrun` starts itself, without mpiexec.

A *slot* is one of this `bfrun`'s places for a rank. Its number is the rank, unless `bfrun` joins a
running job, which then chooses the ranks. Consecutive slots that share a world of torch.distributed
are started, and restarted, together. By default that world has all slots. It could not survive a
loss, so with any of `_REPLICA_FLAGS` it has only those of one replica.
"""

import re
import secrets
import shlex
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from bluefog_lite.cli.arguments import Hosts
from bluefog_lite.cli.launch import addresses
from bluefog_lite.cli.launch.children import ProcessSpec
from bluefog_lite.cli.launch.secret import secret_in
from bluefog_lite.cli.launch.shim import OUTLIVES_LAUNCHER
from bluefog_lite.net.hub import HubProcess

_REPLICA_FLAGS = (
    "listen",
    "join",
    "max_restarts",
    "max_ranks",
    "store",
    "secret_file",
    "replica_size",
)
_STORE_URL = re.compile(r"file:///.*|(rediss?|tcp)://.+")


class DirectJob:
    """Makes the `ProcessSpec`s for the first start of each replica, and for any later one."""

    def __init__(
        self, arguments: Namespace, hosts: Hosts | None, shim: ProcessSpec, cleanup: ExitStack
    ) -> None:
        self.size: int = arguments.num_proc
        self.max_restarts: int = arguments.max_restarts or 0
        self.is_joining = arguments.join is not None  # Whether another has started the job.
        self._has_replicas = bool(_replica_flags(arguments))
        self.replica_size: int = (arguments.replica_size or 1) if self._has_replicas else self.size
        slots = (hosts or {"localhost": self.size}).items()
        self._places = [(host, index, count) for host, count in slots for index in range(count)]
        self._shim = shim
        self._interfaces = shim.environment.get("BLUEFOG_INTERFACE", "")
        self._variables: dict[str, object] = {"PMI_SIZE": self.size}
        self.invitation = ""  # The command with which others can join, if they can.
        self.hub: HubProcess | None = None  # The store, if this `bfrun` serves it to other hosts.

        continues = survives_losses(arguments, shim.environment)
        secret, file = self._find_secret(arguments, continues, cleanup)
        given = arguments.join or arguments.store or shim.environment.get("BLUEFOG_RENDEZVOUS")
        # Whether other launchers' ranks are expected.
        self.is_open = bool(arguments.max_ranks or arguments.listen or given)
        if arguments.listen or (not given and (self.is_open or addresses.other_hosts(hosts))):
            secret = secret or secrets.token_hex(32)
            given, self.hub = addresses.start_hub(arguments.listen, hosts, self._interfaces, secret)
            cleanup.callback(self.hub.release)
        self._url: str = given or temporary_store(cleanup)
        if secret:
            self._variables["BLUEFOG_SECRET"] = secret
        if arguments.dashboard is not None:
            self._variables["BLUEFOG_STATUS_URL"] = self._url
        self._choose_encryption(arguments)
        if continues:
            self._set_up_joining(arguments, file)

    def _find_secret(
        self, arguments: Namespace, continues: bool, cleanup: ExitStack
    ) -> tuple[str | None, Path | None]:
        """Return the secret and its file. A job that others may join gets both if it has none."""
        file = arguments.secret_file
        secret = None if file else self._shim.environment.get("BLUEFOG_SECRET")
        if self.is_joining and not (file or secret):
            raise ValueError("--join needs the job's secret, in --secret-file or BLUEFOG_SECRET")
        # Whether the job's other hosts may be training already, since this host was only restarted.
        self.may_return = bool(arguments.listen and (secret or (file and file.exists())))
        if continues and not (file or secret):
            file = Path(_new_folder(cleanup), "secret")
        return secret_in(file, may_create=not self.is_joining) if file else secret, file

    def _choose_encryption(self, arguments: Namespace) -> None:
        """Tell the ranks whether nothing at all may cross between hosts in plain text."""
        name = "BLUEFOG_ALWAYS_ENCRYPT"
        self._variables[name] = 1 if _is_public(arguments) else self._shim.environment.get(name, 0)
        hosts_of_replicas = ({self._places[slot][0] for slot in each} for each in self.replicas())
        if _is_public(arguments) and any(len(hosts) > 1 for hosts in hosts_of_replicas):
            raise ValueError(
                "with --listen or --join a replica must stay on one host, "
                "because torch.distributed does not encrypt"
            )

    def _set_up_joining(self, arguments: Namespace, file: Path | None) -> None:
        """Set the variables of a job that goes on after a loss, and write the invitation."""
        self._variables["BLUEFOG_ON_FAILURE"] = "continue"
        if (self.hub or self.is_open) and not self.is_joining:
            self._variables[OUTLIVES_LAUNCHER] = 1
        if self._has_replicas:
            self._variables["BLUEFOG_REPLICA_SIZE"] = self.replica_size
            # With the same name, the ranks of a `--listen` that is run again return to their job.
            self._variables["BLUEFOG_RUN_ID"] = (
                "listen" if arguments.listen else secrets.token_hex(8)
            )
        if not self.is_joining:
            words = ["bfrun", "--join", without_password(self._url)]
            if file:
                words += ["--secret-file", str(file)]
            if (arguments.replica_size or 1) > 1:
                words += ["--replica-size", str(self.replica_size)]
            self.invitation = f"{shlex.join(words)} -np N COMMAND"

    def replicas(self) -> list[range]:
        size = self.replica_size
        return [range(first, first + size) for first in range(0, self.size, size)]

    def first_ranks(self) -> dict[int, int]:
        """Return the rank of each slot, as far as it is known at the start."""
        return {} if self.is_joining else {slot: slot for slot in range(self.size)}

    def first_specs(self) -> list[ProcessSpec]:
        ranks = self.first_ranks()
        replicas = (self.specs(each, ranks, self.is_joining) for each in self.replicas())
        return [spec for replica in replicas for spec in replica]

    def specs(self, replica: range, ranks: dict[int, int], is_late: bool) -> list[ProcessSpec]:
        """Return the processes of a replica. A slot that `ranks` lacks takes any free rank."""
        shared, name = dict(self._variables), secrets.token_hex(8)
        if self._has_replicas:
            hosts = list(dict.fromkeys(self._places[slot][0] for slot in replica))
            shared |= addresses.master_variables(hosts, self._interfaces)
        if is_late:
            shared["BLUEFOG_JOIN"] = self._url
        elif self._has_replicas:  # The shim hides the launcher's own variables from such a rank.
            shared |= {"BLUEFOG_RENDEZVOUS": self._url, "BLUEFOG_WORLD_SIZE": self.size}
        else:
            shared["BLUEFOG_STORE_URL"] = self._url
        specs = []
        for place, slot in enumerate(replica):
            host, index, count = self._places[slot]
            own = shared | {"PMI_RANK": slot, "MPI_LOCALRANKID": index, "MPI_LOCALNRANKS": count}
            if self._has_replicas:
                own |= {"BLUEFOG_RANK": ranks.get(slot, ""), "BLUEFOG_REPLICA": f"{name}:{place}"}
            environment = self._shim.environment | {key: str(each) for key, each in own.items()}
            other = None if addresses.is_local(host) else host
            specs.append(ProcessSpec(self._shim.command, environment, host=other))
        return specs


def _new_folder(cleanup: ExitStack) -> str:
    return cleanup.enter_context(TemporaryDirectory(prefix="bfrun-"))


def temporary_store(cleanup: ExitStack) -> str:
    return f"file://{quote(_new_folder(cleanup))}"


def without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*:).*@", r"\1PASSWORD@", url)


def survives_losses(arguments: Namespace, environment: dict[str, str]) -> bool:
    mode = environment.get("BLUEFOG_ON_FAILURE", "continue" if _is_public(arguments) else "stop")
    return mode == "continue"


def _is_public(arguments: Namespace) -> bool:
    """Return whether the job's hosts may be anywhere on the internet."""
    return arguments.listen is not None or arguments.join is not None


def _replica_flags(arguments: Namespace) -> list[str]:
    given = [name for name in _REPLICA_FLAGS if vars(arguments)[name] is not None]
    return [f"--{name.replace('_', '-')}" for name in given]


def check_flags(arguments: Namespace, environment: dict[str, str]) -> None:
    """Raise a ValueError if the flags about lost ranks and newcomers do not fit together."""
    if not survives_losses(arguments, environment):
        if flags := _replica_flags(arguments):
            raise ValueError(f"{flags[0]} needs --on-failure continue")
        return
    if (backend := environment.get("BLUEFOG_BACKEND", "auto")) not in ("auto", "tls"):
        raise ValueError(f"--on-failure continue runs on tls, as {backend} cannot reconnect")
    if arguments.listen and (arguments.join or arguments.store):
        raise ValueError("--listen serves the store, so it takes neither --join nor --store")
    if (arguments.min_ranks or 1) > arguments.num_proc:
        raise ValueError("--min-ranks is more than -np")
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
