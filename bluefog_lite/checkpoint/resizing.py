"""What carries over when a rank does not get its own saved state among the same peers."""

import re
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
# These entries of a rule's state mean the same on any ranks: momenta, and the outer optimizer.
# Without "due", the buffers in "change" are only room for the next exchange.
_PORTABLE = re.compile(r"momentum|start|outer|outer_size|fragment .*|change")
# These belong to a link or to an exchange. The pending changes sum to zero over the ranks.
_DROPPED = re.compile(r"references .*|choco.*|due|replaced.*")


def group_entry(optimizer: Wrapper) -> list[int] | None:
    """Return what the wrapper's state says of its group."""
    group = optimizer._synchronizer.group
    return list(group.ranks) if group.id else None


def wrapper_state(owns: list[State], rules: list[State], optimizer: Wrapper) -> State:
    """Return what is valid among any ranks, of some wrappers' states and their rules' states."""
    result = {key: owns[0][key] for key in ("version", "copies", *COUNTERS) if key in owns[0]}
    result["trained"] = list(map(any, zip(*(own.get("trained", ()) for own in owns), strict=False)))
    rule = mean([_only(each, _DROPPED, False) for each in rules or [{}]])
    portable = _only(rule, _PORTABLE, True)
    optimizer._rule.restart(rule)  # Of anything else, the rule keeps what outlives a lost rank.
    return result | {"rule": rule | portable, "group": group_entry(optimizer)}


def _only(rule: State, pattern: re.Pattern[str], matches: bool) -> State:
    return {key: x for key, x in rule.items() if bool(pattern.fullmatch(str(key))) == matches}


def for_own_shard(
    rules: list[State], states: list[State], index: int, optimizer: Wrapper, shard: str | None
) -> list[State]:
    """Return each saved replica's rule state for this rank's shard, or none if it cannot be cut.

    A rule keeps plain tensors that have the shapes of its rank's shards.
    """
    pairs = list(zip(rules, states, strict=True))
    if alike := [rule for rule, state in pairs if shard and state.get("shard") == shard]:
        return alike
    replicas: dict[str, dict[Any, State]] = {}
    for rule, state in pairs:
        held = state["rows"][index] if "rows" in state else None
        if held is None or rule.get("fragment of") != rules[0].get("fragment of"):
            return []
        replicas.setdefault(state["replica"], {})[held] = _only(rule, _PORTABLE, True)
    if (rows := rows_held(optimizer)) is None:
        return []

    def join(*parts: Any) -> Any:
        return torch.cat(parts) if getattr(parts[0], "ndim", 0) else parts[0]

    def cut(whole: torch.Tensor) -> torch.Tensor:
        if not whole.ndim:
            return whole
        length = -(-len(whole) // rows[1])
        return whole[rows[0] * length :][:length].clone()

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
