"""Every name, parameter and default in the release's manual is still there. More may be added."""

import importlib
import inspect
import operator

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.release import interface
from tests.release.stored import RECORD, RECORDS

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
# The changelog has an upgrade step for each of these.
CHANGED_DEFAULTS = {"on_nonfinite": "repair"}


def broken_calls(released, today):
    """Say how a call that fitted the released parameters could fail or change its meaning."""
    places = {each["name"]: place for place, each in enumerate(today)}
    for place, old in enumerate(released):
        name, kind = old["name"], old["kind"]
        if kind in VARIADIC:
            if kind not in [each["kind"] for each in today]:
                yield f"the variadic parameter {name} is gone"
        elif name not in places:
            yield f"{name} is gone"
        else:
            new = today[places[name]]
            if new["kind"] not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} has become {new['kind']}"
            elif kind in POSITIONAL and places[name] != place:
                yield f"{name} has moved"
            if old.get("optional") and not new.get("optional"):
                yield f"{name} is now required"
            elif "default" in old:
                allowed = old["default"], CHANGED_DEFAULTS.get(name, old["default"])
                if "default" not in new or new["default"] not in allowed:
                    yield f"the default of {name} is no longer {old['default']!r}"
    known = {each["name"] for each in released}
    for new in today:
        if new["name"] not in known and new["kind"] not in VARIADIC and not new.get("optional"):
            yield f"{new['name']} is new and required"


def breaks(released, value):
    """Say how a function, a class or an object differs from the record in a way that matters."""
    if "parameters" in released:
        yield from broken_calls(released["parameters"], interface.parameters(value))
    if "bases" in released:
        for base in set(released["bases"]) - set(interface.bases(value)):
            yield f"it is no longer a {base}"
    if inspect.isabstract(value):
        for name in value.__abstractmethods__ - set(released.get("abstract", ())):
            yield f"subclasses must now define {name}"
    for name, old in released.get("members", {}).items():
        if not hasattr(value, name):
            yield f"{name} is gone"
        elif "parameters" in old:
            today = interface.member(value, name).get("parameters")
            found = ["no method"] if today is None else broken_calls(old["parameters"], today)
            yield from (f"{name}(): {each}" for each in found)
        elif "value" in old and interface.member(value, name) != old:
            yield f"{name} is no longer {old['value']!r}"


@pytest.mark.parametrize("name", RECORD["modules"])
def test_a_module_has_its_names(name):
    assert set(RECORD["modules"][name]) - set(importlib.import_module(name).__all__) == set()


@pytest.mark.parametrize("name", interface.ALIASES)
def test_bluefogs_module_is_an_alias(name):
    exec(f"from {name} import *", starred := {})
    released = RECORD["modules"]["bluefog_lite"]
    assert [each for each in released if starred.get(each) is not getattr(bf, each)] == []


def test_both_packages_have_a_version():
    assert isinstance(bf.__version__, str)
    assert importlib.import_module("bluefog").__version__ == bf.__version__


@pytest.mark.parametrize("name", RECORD["definitions"])
def test_a_function_or_class_is_compatible(name):
    assert list(breaks(RECORD["definitions"][name], operator.attrgetter(name)(bf))) == []


def test_the_objects_that_the_library_hands_out_are_compatible():
    released = RECORD["objects"]
    found = interface.visit_objects(lambda name, value: list(breaks(released[name], value)))
    assert found == {name: [] for name in released}


@pytest.mark.parametrize(
    ("today", "is_compatible"),
    [
        (lambda a, b=1, *, c=None: 0, True),
        (lambda a, b=1, d=2, *, e=3, c=None, **more: 0, True),
        (lambda a=0, b=1, c=None: 0, True),
        (lambda a, b=1: 0, False),
        (lambda x, b=1, *, c=None: 0, False),
        (lambda a, d=2, b=1, *, c=None: 0, False),
        (lambda a, *, b=1, c=None: 0, False),
        (lambda a, /, b=1, *, c=None: 0, False),
        (lambda a, b=2, *, c=None: 0, False),
        (lambda a, b=1, *, c=print: 0, False),
        (lambda a, b, *, c=None: 0, False),
        (lambda a, b=1, *, c=None, d: 0, False),
    ],
)
def test_the_comparison_allows_only_additions(today, is_compatible):
    released = {"parameters": interface.parameters(lambda a, b=1, *, c=None: 0)}
    assert (list(breaks(released, today)) == []) == is_compatible


@pytest.mark.parametrize(
    ("name", "sources", "destinations"),
    [
        (f"{kind}neighbor_allreduce{ending}", *keywords)
        for kind, endings, spellings in [
            (
                "",
                ["", "_", "_nonblocking", "_nonblocking_"],
                [("src_weights", "dst_weights"), ("neighbor_weights", "send_neighbors")],
            ),
            (
                "hierarchical_",
                ["", "_nonblocking"],
                [
                    ("src_machine_weights", "dst_machine_weights"),
                    ("neighbor_machine_weights", "send_neighbor_machines"),
                ],
            ),
        ]
        for ending in endings
        for keywords in spellings
    ],
)
def test_the_keyword_options_have_their_effect(name, sources, destinations):
    """The signatures only declare these options, so each is also used."""

    def average(**options):
        result = getattr(bf, name)(torch.tensor([float(bf.rank())]), **options)
        return (bf.wait(result) if "nonblocking" in name else result).item()

    def main():
        bf.set_topology("one_peer_exponential")
        bf.set_machine_topology("one_peer_exponential")
        weights = {sources: {(bf.rank() + 1) % 3: 0.25}, destinations: [(bf.rank() - 1) % 3]}
        return average(self_weight=2.0, enable_topo_check=True, **weights), average(round=1)

    assert bf.simulate(main, 3, ranks_per_machine=1) == [(0.25, 0.5), (2.5, 1.5), (4.0, 1.0)]


def test_each_algorithm_and_compression_has_a_stored_run():
    """Resuming those runs shows that the optimizer still takes the names."""
    names = RECORD["accepted"]["algorithm"] + RECORD["accepted"]["compression"]
    stored = {name for each in RECORDS.values() for name in each["stored"]["checkpoints"]}
    assert {name.partition(":")[0] for name in names} <= stored


@pytest.mark.parametrize("name", RECORD["accepted"]["allreduce algorithm"])
def test_allreduce_takes_an_algorithm(name):
    def main():
        return bf.allreduce(torch.tensor(float(bf.rank())), algorithm=name).item()

    assert bf.simulate(main, 3) == [1, 1, 1]


@pytest.mark.parametrize("kind", RECORD["accepted"]["fault"])
def test_a_fault_has_its_kind(kind):
    assert bf.Fault(kind, 0, 1).kind == kind


@pytest.mark.parametrize("name", RECORD["topologies"])
def test_a_name_gives_the_same_topology(name):
    """A checkpoint stores only the round, so each round must keep its place in the period."""
    released, schedule = RECORD["topologies"][name], bf.topology.build(name, 6, 0)
    assert (schedule.size, len(schedule)) == (6, released["period"])
    assert name.partition(":")[0] in [*bf.topology.names(), "base5"]
    for round, matrix in enumerate(released.get("matrices", ())):
        np.testing.assert_allclose(schedule.matrix(round), matrix, rtol=0, atol=1e-12)


@pytest.mark.parametrize("rule", RECORD["weight rules"])
def test_a_weight_rule_gives_the_same_weights(rule):
    matrix = bf.topology.weighted(bf.MeshGrid2DGraph(6), rule).matrix()
    np.testing.assert_allclose([matrix], RECORD["weight rules"][rule], rtol=0, atol=1e-12)
