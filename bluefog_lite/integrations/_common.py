"""What all integrations do in the same way."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import bluefog_lite as bf
from bluefog_lite.integrations import _sharding
from bluefog_lite.integrations._mean import Mean, differs_between_ranks, parameters_of
from bluefog_lite.replica.agreement import checksum
from bluefog_lite.replica.chain import members_of
from bluefog_lite.replica.sharding import is_sharded

_HAS_GOSSIPED = "_bluefog_has_gossiped"
_MOST_REPORTED = 4


def require_names(package: str, owner: Any, *names: str) -> None:
    """Refuse a version of a stack that lacks a private name, whose override would never run."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(
            f"bluefog_lite does not support this version of {package}, which lacks "
            f"{', '.join(missing)}. Upgrade bluefog-lite, or install another {package}."
        )


def surround(owner: Any, method: str, block: Callable[..., Any]) -> None:
    """Make one object run a method inside `with block(...)`, which gets the same arguments."""
    setattr(owner, method, partial(_call_within, block, getattr(type(owner), method), owner))


def _call_within(block: Any, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with block(*args, **kwargs):
        return method(owner, *args, **kwargs)


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Refuse unknown options at once, and not only when training starts."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"gossip must be a dict of options, not {type(options).__name__}")
    known = list(inspect.signature(bf.DistributedOptimizer).parameters)[2:]
    if name := min(set(options or ()).difference(known), default=None):
        raise TypeError(f"{name!r} is not an option of gossip. The options are {', '.join(known)}.")
    if (options or {}).get("extra_steps"):
        raise ValueError(
            "extra_steps needs a loop that runs until optimizer.steps_taken reaches its end, "
            "but the training stacks count every batch. Use bf.DistributedOptimizer itself."
        )
    return dict(options or {})


def count_samples(optimizers: Iterable[Any], loader: Any, batches: int = 1) -> None:
    """Weigh the coming step by its loader's batch size. All ranks must give some number."""
    owners = getattr(loader, "batch_sampler", None), loader
    sizes = (getattr(each, "batch_size", None) for each in owners)
    samples = batches * next((each for each in sizes if isinstance(each, int)), 1)
    for each in optimizers:
        each.set_samples(samples)


def join_job(processes: int) -> None:
    """Call `bf.init` unless the script has, and check that the stack sees the same processes."""
    if not bf.is_initialized():
        bf.init()
    if bf.size() == processes:
        return
    if bf.is_elastic() and processes > 1:
        raise ValueError("with --replica-size, ranks that come and go need a loop of your own")
    if not bf.is_elastic():
        raise ValueError(
            f"the job has {bf.size()} ranks, but the training stack sees {processes}, so the ranks "
            "would not get their own data. Start the script with bfrun or torchrun."
        )


def modules_trained_by(optimizer: Any, modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    return [each for each in modules if not trained.isdisjoint(map(id, each.parameters()))]


@contextlib.contextmanager
def no_sync(optimizers: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as blocks:
        for optimizer in optimizers:
            blocks.enter_context(optimizer.no_sync())
        yield


def schedule_free_weights(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    """Return the weights from which such optimizers' `eval()` computes the model to evaluate."""
    return [
        each.state[parameter]["z"] if "z" in each.state.get(parameter, ()) else parameter.clone()
        for optimizer in optimizers
        for each in members_of(optimizer)
        if hasattr(each, "eval")
        for group in each.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and group.get("gossip", True)
    ]


def figures_to_log(optimizers: Sequence[Any]) -> dict[str, float]:
    """Return the optimizers' `gossip_stats`, with names such as "gossip/round"."""
    return {
        f"gossip{index or ''}/{name}": value
        for index, optimizer in enumerate(optimizers)
        for name, value in optimizer.gossip_stats().items()
        if name != "step" and not math.isnan(value)
    }


def report_figures(figures: Mapping[str, Any]) -> None:
    """Show the losses and accuracies that a stack logs on the dashboard too."""
    names = [name for name in figures if "loss" in name or "acc" in name]
    for name in names[:_MOST_REPORTED]:  # The script may want to report some of its own.
        with contextlib.suppress(TypeError, ValueError):
            bf.report({name: figures[name]})


def wrap(optimizer: Any, modules: list[torch.nn.Module], options: dict[str, Any]) -> Any:
    """Make the optimizer distributed. A model that has gossiped before starts from its mean."""
    if options.get("broadcast", True):  # Otherwise all ranks but the first would lose their work.
        trained = [each for each in parameters_of(modules) if hasattr(each, _HAS_GOSSIPED)]
        if trained and differs_between_ranks(checksum(trained), options.get("group")):
            bf.allreduce_parameters(trained, group=options.get("group"))
        shards = (x for module in modules for x in module.parameters() if is_sharded(x))
        if any(hasattr(each, _HAS_GOSSIPED) for each in shards):
            Mean(options.get("group")).keep(modules)
    _sharding.accept_whole_states(optimizer)
    wrapper = bf.DistributedOptimizer(optimizer, modules, **options)
    for group in optimizer.param_groups:
        for each in group["params"] if group.get("gossip", True) else ():
            if each.requires_grad:
                setattr(each, _HAS_GOSSIPED, True)
    return wrapper


def warn_of_unused_options(optimizer: Any, options: dict[str, Any]) -> None:
    if options and isinstance(optimizer, bf.DistributedOptimizer):
        problem = f"this optimizer is distributed already, so it does not get {', '.join(options)}"
        warnings.warn(problem, stacklevel=3)


def warn_if_nothing_gossips(optimizers: Iterable[Any], advice: str) -> None:
    if not list(optimizers) and bf.size() > 1:
        problem = f"no optimizer gossips, so each rank trains a model of its own. {advice}"
        warnings.warn(problem, stacklevel=3)
