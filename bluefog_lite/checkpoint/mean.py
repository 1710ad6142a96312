"""The mean of the saved ranks' states, from which a job of another size starts."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bluefog_lite.api.parameters import WRAPPER_KEY
from bluefog_lite.checkpoint.names import Positions, bare
from bluefog_lite.checkpoint.shards import ModelFor, Place, State, key_of, owner, read_shards
from bluefog_lite.replica.values import copy_to_host, decoded, is_plain, tensors_in

Weights = defaultdict[tuple[int, str], float]  # By the model's index and the tensor's bare name.


def mean_state(
    states: list[State],
    path_of: Callable[[str], Path],
    model_for: ModelFor,
    positions: Positions | None = None,
) -> State:
    """Return the mean models and inner optimizers, and everything else of the first state.

    Args:
        path_of: Returns the folder of a replica's shards.
        positions: The parameters' positions in the optimizers, which older files do not record.
            With None, the optimizers are left out.
    """
    weights = [_weights_of(state, state.get("positions", positions)) for state in states]
    result = states[0] | {"models": list(map(copy.copy, states[0]["models"])), "optimizers": []}
    for index, model in enumerate(result["models"]):
        saved = [state["models"][index] for state in states]
        for name in dict.fromkeys(name for each in saved for name in each):
            ranks = [rank for rank, each in enumerate(saved) if name in each]
            factors = [weights[rank][index, bare(name)] for rank in ranks]
            model[name] = mean([saved[rank][name] for rank in ranks], factors)
    if positions is not None:
        for each in zip(*(state["optimizers"] for state in states), strict=True):
            inner = {key: value for key, value in each[0].items() if key != WRAPPER_KEY}
            result["optimizers"].append(inner | mean([{"state": x["state"]} for x in each]))
    if "sharded" in result:
        replicas = {state["replica"]: own for state, own in zip(states, weights, strict=True)}
        _add_mean_shards(result, {path_of(name): own for name, own in replicas.items()}, model_for)
    return result


def _add_mean_shards(state: State, replicas: dict[Path, Weights], model_for: ModelFor) -> None:
    def weight_of(folder: Path, place: Place) -> float:
        return replicas[folder][place[1], bare(place[2])] if place[0] == "models" else 1.0

    totals: dict[str, Any] = {}
    for folder in replicas:  # Only one is in memory at a time.
        for place, tensor in read_shards(state, folder, model_for):
            key = key_of(place)
            if len(replicas) > 1 and tensor.is_floating_point():
                part = tensor.double() * weight_of(folder, place)
                totals[key] = totals[key] + part if key in totals else part
            else:
                owner(state, place).setdefault(place[-1], tensor)
    for place, _, dtype in state["sharded"]:
        if key_of(place) in totals:
            mass = sum(weight_of(folder, place) for folder in replicas)
            owner(state, place)[place[-1]] = (totals.pop(key_of(place)) / mass).to(dtype)


def mean(values: Sequence[Any], weights: Sequence[float] | None = None) -> Any:
    """Average the floating-point tensors in matching dicts. Take anything else from the first."""
    first = values[0]
    if isinstance(first, dict):
        result = first.copy()
        for key in dict.fromkeys(key for each in values for key in each):
            entries = [each[key] for each in values if key in each]
            if key == "state" and isinstance(entries[0], dict):
                entries = _without_indivisible(entries)
            result[key] = entries[0] if key == "step" else mean(entries)
        return result
    if not isinstance(first, torch.Tensor) or not (first.is_floating_point() or first.is_complex()):
        return first
    if len(values) == 1 or any(each.shape != first.shape for each in values):
        return first
    if is_plain(first):
        return _mean_tensor(values, weights or [1.0] * len(values))
    try:
        plain = list(map(decoded, values))
        if all(each.equal(plain[0]) for each in plain):  # Encoding them again could change them.
            return first
        result = copy_to_host(first)
        with torch.no_grad():
            result.copy_(mean(plain, weights))
        return result
    except (NotImplementedError, TypeError):  # The class cannot take other values.
        return first


def _mean_tensor(values: Sequence[torch.Tensor], weights: Sequence[float]) -> torch.Tensor:
    wide = torch.complex128 if values[0].is_complex() else torch.float64
    total = values[0].detach().to(wide) * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total.add_(value.detach().to(wide), alpha=weight)
    return (total / sum(weights)).to(values[0].dtype)


def _without_indivisible(states: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """Leave each parameter's state to one rank, if its parts make sense only together.

    Examples are the codes and scales of bitsandbytes, and the history of L-BFGS.
    """

    def is_indivisible(value: Any) -> bool:
        if isinstance(value, dict):
            return any(map(is_indivisible, value.values()))
        if isinstance(value, torch.Tensor):
            return value.numel() > 1 and not (value.is_floating_point() or value.is_complex())
        return bool(tensors_in(value))

    taken: set[Any] = set()
    result = []
    for state in states:
        result.append({key: value for key, value in state.items() if key not in taken})
        taken.update(key for key, value in state.items() if is_indivisible(value))
    return result


def _weights_of(state: State, positions: Positions | None) -> Weights:
    """Return a rank's weights in the mean. They are 1, except under push-sum.

    Push-sum preserves the weighted mean of the parameters that gossip. Its asynchronous form has a
    weight for each of their dtypes.
    """
    weights: Weights = defaultdict(lambda: 1.0)
    dtypes = {
        (index, bare(name)): getattr(value, "dtype", None)
        for index, model in enumerate(state["models"])
        for name, value in model.items()
    }
    for number, optimizer in enumerate(state["optimizers"]):
        own = optimizer.get(WRAPPER_KEY, {})
        weight = own.get("rule", {}).get("weight")
        is_weight = isinstance(weight, torch.Tensor) and weight.ndim == 0
        if not (by_dtype := [float(weight)] if is_weight else own.get("weights")):
            continue
        if positions is None:  # Nothing tells the parameters from the buffers.
            return defaultdict(partial(float, by_dtype[0]))
        gossiping = sorted(
            (position, (index, name))
            for index, names in enumerate(positions)
            for name, (holder, position) in names.items()
            if holder == number and any(own["trained"][position : position + 1])
        )
        order = dict.fromkeys(dtypes.get(key) for _, key in gossiping)
        of_dtype = dict(zip(order, by_dtype, strict=False))
        weights.update({key: of_dtype.get(dtypes.get(key), by_dtype[0]) for _, key in gossiping})
    return weights
