"""Turns the topology "auto" into a schedule that all ranks share.

One rank chooses and sends the result to the others, because rounding may differ between hosts. The
ranks remember each choice, so that a newcomer can ask for it instead of measuring.
"""

import json
import sys
from typing import Any

from bluefog_lite.api.links import measure_links
from bluefog_lite.backends.host.gathering import allgather_bytes
from bluefog_lite.errors import JoinError
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import SETUP, Call, Group
from bluefog_lite.topology.auto.choice import DEFAULT_MODEL_BYTES, choose
from bluefog_lite.topology.named import FAMILIES
from bluefog_lite.topology.network import Network
from bluefog_lite.topology.schedule import Round, Schedule

_SCOPE = "of the automatic topology"


def automatic_topology(
    group: Group,
    user: str,
    model_bytes: float = DEFAULT_MODEL_BYTES,
    *,
    of_machines: bool = False,
    fixed: bool = False,
    everyone: Group | None = None,
) -> str | Schedule:
    """Measure the links, and return the name or the schedule that suits them best.

    All ranks of `everyone`, which is `group` by default, must call this. If they are in several
    groups of equal size, all of those get the topology that suits the first rank's group. `user`
    names the function or the optimizer that asks, and tells a newcomer which choice it needs.
    """
    everyone = everyone or group
    request = f'the topology "auto" for {model_bytes:.0f} bytes'
    if of_machines:
        request += " between machines"
    if fixed:
        request += ", with a fixed graph"
    subject = f"{request} of {user} {everyone.id}".rstrip()
    if everyone.is_alone:
        answer = _ask_the_job(everyone, subject)
    else:
        with Call(everyone, scope=SETUP) as call:
            agree(call, f"{user} with {request}")
        network, answer = measure_links(everyone), b""
        while not answer:  # The rank that chooses may be lost before it has told the others.
            own = b""
            if everyone.rank == everyone.view.ranks[0]:
                network = _as_seen_by(group, everyone, network, of_machines)
                choice = choose(network, model_bytes, fixed=fixed)
                print(f'bluefog: topology="auto"\n{choice}', file=sys.stderr, flush=True)
                rounds = [list(each.edges()) for each in choice.schedule]
                own = json.dumps([choice.schedule.name, choice.schedule.labels, rounds]).encode()
            answer = next(filter(None, allgather_bytes(everyone, own, _SCOPE)), b"")
    everyone.engine.requests.serve(subject, lambda _: memoryview(answer))
    fields: tuple[str, list[str], list[Any]] = json.loads(answer)
    name, labels, rounds = fields
    if name in FAMILIES:  # A topology with a name is rebuilt when ranks come and go.
        return name
    tables = ([(u, v, weight) for u, v, weight in edges] for edges in rounds)
    return Schedule((Round(len(labels), edges) for edges in tables), name, labels)


def _as_seen_by(group: Group, everyone: Group, network: Network, of_machines: bool) -> Network:
    """Return the part of everyone's network that joins a group's ranks, or its machines."""
    if group is everyone and not of_machines:
        return network
    host_of = dict(zip(everyone.ranks, network.host_of_rank, strict=True))
    nodes = group.latest_machines().members if of_machines else [[rank] for rank in group.ranks]
    hosts = sorted({host_of[ranks[0]] for ranks in nodes if ranks})
    links = {
        (i, j): (float(network.bandwidth[u, v]), float(network.latency[u, v]))
        for i, u in enumerate(hosts)
        for j, v in enumerate(hosts)
        if i < j
    }
    names, places = [network.hosts[host] for host in hosts], []
    for ranks in nodes:
        if ranks:
            places.append(hosts.index(host_of[ranks[0]]))
        else:  # All ranks of this machine have moved to others. Without links, it counts as slow.
            places.append(len(names))
            names.append(f"absent/{len(places) - 1}")
    return Network(names, links, places)


def _ask_the_job(group: Group, subject: str) -> bytes:
    """Return what the job has chosen, for a newcomer that is still alone."""
    assert group.membership is not None
    live = group.membership.history.views[-1]
    for peer in sorted(set(live).intersection(group.ranks) - {group.engine.rank}):
        if answer := group.engine.requests.ask(peer, subject, memoryview(b"?")):
            return answer
    raise JoinError(f"rank {group.engine.rank} cannot join the job, as no live rank has {subject}")
