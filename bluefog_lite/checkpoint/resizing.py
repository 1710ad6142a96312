"""What carries over when a rank does not get its own saved state among the same peers."""

import math
import zlib
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from bluefog_lite.checkpoint.mean import mean
from bluefog_lite.checkpoint.names import Positions, bare
from bluefog_lite.checkpoint.shards import State, rows_held
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime import generators

COUNTERS = ("steps", "rounds", "passes")
# The rest of the pipeline's state belongs to links, or is changes that sum to zero over the ranks.
_PORTABLE = ("anchors", "outer", "fragment of")


def group_entry(optimizer: Wrapper) -> list[int] | None:
    """Return what the wrapper's state says of its group."""
    group = optimizer._synchronizer.group
    return list(group.ranks) if group.id else None


def portable(own: State) -> State:
    """Return the rule's state, and the part of the pipeline's that is valid among any ranks."""
    pipeline = {key: value for key, value in own.get("pipeline", {}).items() if key in _PORTABLE}
    return {"rule": own.get("rule", {}), "pipeline": pipeline}


def wrapper_state(owns: list[State], parts: list[State], optimizer: Wrapper) -> State:
    """Return what is valid among any ranks, of some wrappers' states and their `portable` parts."""
    shared = ("version", "copies", "corrections", *COUNTERS)
    result = {key: owns[0][key] for key in shared if key in owns[0]}
    result["trained"] = list(map(any, zip(*(own.get("trained", ()) for own in owns), strict=False)))
    result |= mean(parts or [portable({})])
    momentum = _momentum_of(result)
    optimizer._plan.rule.restart(result["rule"])  # It keeps what outlives a lost rank.
    return result | {"rule": result["rule"] | momentum, "group": group_entry(optimizer)}


def _momentum_of(part: State) -> State:
    """Return the rule's momentum, if it has one, which means the same on any ranks."""
    return {key: value for key, value in part["rule"].items() if key == "momentum"}


def for_own_shard(
    parts: list[State], states: list[State], index: int, optimizer: Wrapper, shard: str | None
) -> list[State]:
    """Return each saved replica's `portable` part for this rank's shard, if it can be cut.

    A part holds plain tensors that have the shapes of its rank's shards.
    """
    pairs = list(zip(parts, states, strict=True))
    if alike := [part for part, state in pairs if shard and state.get("shard") == shard]:
        return alike
    replicas: dict[str, dict[Any, State]] = {}
    fragment_of = parts[0]["pipeline"].get("fragment of")
    for part, state in pairs:
        held = state["rows"][index] if "rows" in state else None
        if held is None or part["pipeline"].get("fragment of") != fragment_of:
            return []
        replicas.setdefault(state["replica"], {})[held] = part | {"rule": _momentum_of(part)}
    if (rows := rows_held(optimizer)) is None:
        return []
    number, count = rows

    def join(*shards: Any) -> Any:
        return torch.cat(shards) if getattr(shards[0], "ndim", 0) else shards[0]

    def cut(whole: torch.Tensor) -> torch.Tensor:
        if not whole.ndim:
            return whole
        length = math.ceil(len(whole) / count)
        return whole[number * length : (number + 1) * length].clone()

    wholes = (tree_map(join, *map(each.get, sorted(each))) for each in replicas.values())
    return [tree_map_only(torch.Tensor, cut, each) for each in wholes]


def restore_local_groups(result: State, own: State, positions: Positions) -> None:
    """Give a mean state a rank's own values in the parameter groups that do not gossip."""
    local = {
        (index, position)
        for index, optimizer in enumerate(own["optimizers"])
        for group in optimizer["param_groups"]
        if not group.get("gossip", True)
        for position in group["params"]
    }
    for model, values, places in zip(result["models"], own["models"], positions, strict=True):
        model.update({name: x for name, x in values.items() if places.get(bare(name)) in local})
    for index, optimizer in enumerate(result["optimizers"]):
        saved = own["optimizers"][index]["state"]
        optimizer["state"].update({key: x for key, x in saved.items() if (index, key) in local})


def reseed(saved: generators.State) -> None:
    """Start new random streams, so that the run does not draw its first numbers again.

    The seeds depend on the generators' present states, so those that the script has seeded alike on
    several ranks stay alike.
    """

    def digest(state: Any) -> int:
        plain = tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, state)
        return zlib.crc32(repr(plain).encode())

    state = generators.get_state()
    for kind, present in state.items():
        generators.seed_all(digest(saved), digest(present))
        state[kind] = generators.get_state()[kind]
    generators.set_state(state)
