"""Describes the public interface as plain data, in the same way for a release and for today."""

import argparse
import collections.abc
import enum
import inspect
import os
import pkgutil
import sys
import tomllib
import typing
from pathlib import Path
from unittest import mock

import torch

import bluefog_lite as bf

ALIASES = [
    "bluefog.common.topology_util",
    "bluefog.torch",
    "bluefog.torch.mpi_ops",
    "bluefog.torch.optimizers",
    "bluefog.torch.topology_util",
    "bluefog.torch.utility",
]
BLUEFOG_OPTIMIZERS = [
    "DistributedAdaptThenCombineOptimizer",
    "DistributedAdaptWithCombineOptimizer",
    "DistributedAllreduceOptimizer",
    "DistributedGradientAllreduceOptimizer",
    "DistributedHierarchicalNeighborAllreduceOptimizer",
    "DistributedNeighborAllreduceOptimizer",
    "DistributedPullGetOptimizer",
    "DistributedPushSumOptimizer",
    "DistributedWinPutOptimizer",
]
# The classes from other packages that a program may test for with `isinstance` or `except`.
FOREIGN_BASES = {
    "Enum": enum.Enum,
    "Exception": Exception,
    "Optimizer": torch.optim.Optimizer,
    "Sequence": collections.abc.Sequence,
    "TimeoutError": TimeoutError,
    "ValueError": ValueError,
    "tuple": tuple,
}


def is_simple(value):
    if isinstance(value, tuple | list):
        return all(map(is_simple, value))
    return value is None or isinstance(value, bool | int | float | str | enum.Enum | os.PathLike)


def plain(value):
    """Return a simple value as JSON would give it back."""
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    return str(value) if isinstance(value, enum.Enum | os.PathLike) else value


def parameters(function):
    """Return the parameters in order, with `**options: Unpack[...]` spelled out as keywords."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # An exception class that keeps the built-in constructor has none.
        return [{"name": "args", "kind": "VAR_POSITIONAL"}]
    found = []
    for each in signature.parameters.values():
        if each.kind is each.VAR_KEYWORD and (options := _unpacked(function, each.annotation)):
            keyword = {"kind": "KEYWORD_ONLY", "optional": True}
            found += [{"name": name, **keyword} for name in options]
            continue
        found.append({"name": each.name, "kind": each.kind.name})
        if each.default is not each.empty:
            found[-1]["optional"] = True
            if is_simple(each.default):
                found[-1]["default"] = plain(each.default)
    return found


def _unpacked(function, annotation):
    if isinstance(annotation, str) and "Unpack" in annotation:
        annotation = eval(annotation, inspect.unwrap(function).__globals__)
    is_unpacked = typing.get_origin(annotation) is typing.Unpack
    return list(typing.get_args(annotation)[0].__annotations__) if is_unpacked else []


def bases(value):
    """Name the public classes that this class derives from, or that this object belongs to."""
    classes = {name: getattr(bf, name) for name in bf.__all__}
    classes |= {name: getattr(bf.topology, name) for name in bf.topology.__all__}
    belongs = issubclass if inspect.isclass(value) else isinstance
    return sorted(
        name
        for name, base in (classes | FOREIGN_BASES).items()
        if inspect.isclass(base) and _is_testable(base) and belongs(value, base)
    )


def _is_testable(base):
    return typing.Protocol not in base.__bases__


def member(owner, name):
    """Describe a method or an attribute of a class or an object."""
    value = getattr(owner, name)
    if inspect.isroutine(value):
        found = parameters(value)
        is_unbound = inspect.isclass(owner) and found and found[0]["name"] == "self"
        return {"parameters": found[1:] if is_unbound else found}
    if isinstance(value, enum.Enum) and inspect.isclass(owner):
        return {"value": value.value}
    return {"value": plain(value)} if is_simple(value) else {}


def visit_objects(visit):
    """Return `visit(name, value)` by name, for one of each object that the library hands out."""

    class Visitor(bf.UpdateRule):
        def step(self, step):
            self.found = visit("Step", step)

    def wrap(name, **options):
        model = torch.nn.Linear(1, 1)
        return getattr(bf, name)(torch.optim.SGD(model.parameters(), lr=0.1), model, **options)

    def main():
        ring, rule = bf.topology.build("ring", 4), Visitor()
        wrap("DistributedOptimizer", algorithm=rule).step()
        bf.wait(handle := bf.allreduce_nonblocking(torch.ones(1)))
        network = bf.topology.Network(["a", "b"], {(0, 1): (1e9, 1e-3)})
        objects = {
            "allreduce_nonblocking()": handle,
            "stats()[peer]": bf.stats()[1 - bf.rank()],
            "load_schedule()": bf.load_schedule(),
            "topology.build()": ring,
            "topology.build()[0]": ring[0],
            "topology.properties()": bf.topology.properties(ring),
            "topology.Network()": network,
            "topology.choose()": bf.topology.choose(network),
            "new_group()": bf.new_group([0, 1]),
            "ElasticSampler()": bf.ElasticSampler(4, 1),
            "topology.Projection()": bf.topology.Projection(1e6, 0.1, 1e9),
            "Fault()": bf.Fault("kill", 0, 1),
            "PeerLostError()": bf.PeerLostError("lost", [1]),
            "StallError()": bf.StallError("late", [1]),
        }
        for name in ("Int8", "Sign", "TopK", "DecentLaM", "QuasiGlobalMomentum"):
            objects[f"{name}()"] = getattr(bf, name)()
        for name in ("DistributedOptimizer", *BLUEFOG_OPTIMIZERS):
            objects[f"{name}()"] = wrap(name)
        return {"Step": rule.found} | {name: visit(name, each) for name, each in objects.items()}

    return bf.simulate(main, 2, ranks_per_machine=1)[0]


def console_script(name):
    """Return the function behind a command, which `pyproject.toml` names wherever it lives."""
    project = tomllib.loads((Path(bf.__file__).parents[1] / "pyproject.toml").read_text())
    return pkgutil.resolve_name(project["project"]["scripts"][name])


def run_command(words):
    """Run a command in this process, as its console script would, and return the exit code."""
    with mock.patch.object(sys, "argv", list(map(str, words))):
        try:
            return console_script(words[0])() or 0
        except SystemExit as stop:
            return stop.code or 0


def parser_of(name):
    """Return the parser that a command builds."""
    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with parse as spy:
        run_command([name])
    return spy.call_args.args[0]


def commands():
    """Return the flags of each command and subcommand, which its `--help` lists."""
    return _arguments("bfrun", parser_of("bfrun")) | _arguments("bluefog", parser_of("bluefog"))


def _arguments(command, parser):
    found = {command: {}}
    for action in parser._actions:  # argparse has no public way to list them.
        if action.nargs == argparse.PARSER:
            for name, subparser in action.choices.items():
                found |= _arguments(f"{command} {name}", subparser)
        for flag in action.option_strings:
            choices = list(action.choices or ())
            found[command][flag] = {"required": action.required, "choices": choices}
    return found
