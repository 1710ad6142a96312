"""Matches the names of tensors, whether or not `torch.compile` and DDP have added to them."""

from collections import OrderedDict, defaultdict
from typing import Any

import torch

from bluefog_lite.replica.chain import parameters_of

_WRAPPERS = ("_orig_mod", "module")

# For each module, the optimizer's index and the position in it of each parameter, by bare name.
Positions = list[dict[str, tuple[int, int]]]


def bare(name: str) -> str:
    """Return a name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def renamed(saved: dict[str, Any], own: dict[str, Any], left_out: list[str]) -> dict[str, Any]:
    """Return a saved state dict under a model's own names, with its values for those left out."""
    wanted = dict.fromkeys([*saved, *left_out])
    candidates = defaultdict(list)  # A real submodule may be called "module", so several can match.
    if wanted.keys() != own.keys():
        for name in own:
            candidates[bare(name)].append(name)
    result: Any = OrderedDict()
    for old in wanted:
        new = candidates[bare(old)].pop(0) if candidates[bare(old)] else old
        if old in saved or new in own:
            result[new] = saved[old] if old in saved else own[new]
    metadata = getattr(saved, "_metadata", {})  # This has the version of each submodule.
    versions = {bare(path): version for path, version in metadata.items()}
    result._metadata = {
        path: versions.get(bare(path), {}) for path in getattr(own, "_metadata", ())
    }
    if wanted.keys() == result.keys():
        result._metadata.update(metadata)
    return result  # type: ignore[no-any-return]


def positions_of(
    modules: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
) -> Positions:
    places = {
        id(parameter): (index, position)
        for index, optimizer in enumerate(optimizers)
        for position, parameter in enumerate(parameters_of(optimizer))
    }
    models = (module.state_dict(keep_vars=True).items() for module in modules)
    return [{bare(name): places[id(x)] for name, x in each if id(x) in places} for each in models]
