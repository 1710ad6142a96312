"""Writes the record of a release's interface, and the files that its users would have stored.

Run it from the root of this repository, with the path of a checkout of the release:

    git worktree add ../release 16f8652
    .venv/bin/python -m tests.release.record ../release

It imports the library from that checkout, and fills the folder here that is named after its
version. Never run it against unreleased code to make a test pass.
"""

import contextlib
import enum
import importlib
import inspect
import io
import json
import re
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import torch

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    CHECKOUT = Path(sys.argv[1]).resolve()
    # The checkout stays on the path only for these imports, because it has a `tests` folder too.
    sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "compat")]
    for package in map(importlib.import_module, ("bluefog_lite", "bluefog")):
        if not Path(package.__file__).is_relative_to(CHECKOUT):
            sys.exit(f"{CHECKOUT} is not a checkout of bluefog_lite")
    del sys.path[:2]

import bluefog_lite as bf
from tests.release import interface, runs

# No function lists these names, so they come from the docs. The tests try each of them.
ACCEPTED = {
    "algorithm": [
        *("awc", "atc", "gradient_allreduce", "async_push_sum", "exact_diffusion"),
        *("gradient_tracking", "push_sum", "push_diging", "quasi_global_momentum", "decentlam"),
    ],
    "compression": ["bf16", "fp16", "int8", "sign", "topk", "topk:0.01", "topk:.5", "topk:1e-1"],
    "allreduce algorithm": ["auto", "halving_doubling", "ring", "native"],
    "fault": ["kill", "freeze", "cut"],
}
WEIGHT_RULES = ["uniform", "metropolis", "laplacian", "column_stochastic"]
TOPOLOGIES_WITH_PARAMETERS = [
    *("base5", "two_level:3", "equi_static:2", "equi_static_undirected:2", "equi_dynamic:5"),
    *("equi_dynamic_undirected:5", "random_matching:5", "random_regular:3", "erdos_renyi:0.5"),
    "geometric:0.8",
]
REPORTS = [
    "bluefog topology show ring -n 8 --json",
    "bluefog topology show star -n 8 --weights uniform --json",
    "bluefog topology show base2 -n 6 --error 1e-3 --model-size 1MB --ranks-per-machine 2 --json",
    "bluefog topology compare ring base2 -n 8 --model-size 100MB --compute-time 200ms"
    " --bandwidth 1Gbit --latency 50us --ranks-per-machine 2 --no-plot --json",
    "bluefog topology compare mesh -n 6 --weights laplacian --error 1e-2 --no-plot --json",
]

OPTIMIZER_METHODS = {"step", "zero_grad", "state_dict", "load_state_dict", "add_param_group"}
OLDER_WEIGHT_NAMES = [
    *("neighbor_weights", "send_neighbors", "neighbor_machine_weights", "send_neighbor_machines")
]


def public_members(value):
    """Name the members that are ours, and not those of torch or of a built-in class."""
    kind = value if inspect.isclass(value) else type(value)
    if issubclass(kind, bf.Handle):  # The docs give only these. The rest is the engine's.
        return ["poll", "wait"]
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    names = {*dir(kind), *getattr(value, "__dict__", ())}
    for base in interface.FOREIGN_BASES.values():
        if issubclass(kind, base):
            names -= set(dir(base)) - OPTIMIZER_METHODS
    if isinstance(value, torch.optim.Optimizer):  # These are found through `__getattr__`.
        delegated = ["param_groups", "state", "defaults", *OLDER_WEIGHT_NAMES]
        names.update(name for name in delegated if hasattr(value, name))
    return sorted(name for name in names if not name.startswith("_"))


def members(value, names):
    found = {name: interface.member(value, name) for name in names}
    for name in names:
        # The signatures of torch's own methods depend on its version, and measurements vary.
        is_torchs = name in OPTIMIZER_METHODS and (value is bf.AccumAdamW or name == "zero_grad")
        is_measured = name in ("bytes_sent", "seconds_waiting", "spectral_gap")
        # A built-in rule may learn to work with more options.
        may_shrink = name == "refuses" and value is not bf.UpdateRule
        if (is_torchs and name != "step") or is_measured or may_shrink:
            found[name] = {}
    return found


def definition(value):
    if not inspect.isclass(value):
        return {"parameters": interface.parameters(value)}
    found = {"bases": interface.bases(value), "members": members(value, public_members(value))}
    if inspect.isabstract(value):
        found["abstract"] = sorted(value.__abstractmethods__)
    if value not in (bf.Handle, bf.Step, bf.CommunicationType):  # Programs do not construct these.
        found["parameters"] = interface.parameters(value)
    return found


def describe_object(name, value):
    names = public_members(bf.Step if name == "Step" else value)
    found = {"bases": interface.bases(value), "members": members(value, names)}
    if isinstance(value, tuple):
        found["fields"] = list(value._fields)
    return found


def public_names(module):
    names = getattr(module, "__all__", None) or dir(module)
    return sorted(name for name in names if not name.startswith("_"))


def documented_variables():
    text = "".join(page.read_text() for page in sorted((CHECKOUT / "docs").glob("*.md")))
    names = set(re.findall(r"BLUEFOG_[A-Z_]+", text))
    row = next(line for line in text.splitlines() if line.startswith("| `BLUEFOG_BACKEND`"))
    return sorted(names | {f"BLUEFOG{ending}" for ending in re.findall(r"`(_[A-Z_]+)`", row)})


def matrices(schedule):
    return [each.matrix().tolist() for each in schedule]


def named_topology(name):
    """The matrices of a random topology are left out, because NumPy may change its streams."""
    first, *others = (matrices(bf.topology.build(name, 6, seed)) for seed in range(8))
    is_random = any(other != first for other in others)
    return {"period": len(first)} | ({} if is_random else {"matrices": first})


def report(line):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert interface.run_command(line.split()) == 0
    return json.loads(output.getvalue())


def describe_interface():
    modules = {name: importlib.import_module(name) for name in interface.MODULES}
    values = {f"topology.{name}": getattr(bf.topology, name) for name in bf.topology.__all__}
    values |= {name: getattr(bf, name) for name in bf.__all__ if name != "topology"}
    mesh = bf.MeshGrid2DGraph(6)
    return {
        "modules": {name: public_names(module) for name, module in modules.items()},
        "definitions": {name: definition(value) for name, value in sorted(values.items())},
        "objects": interface.visit_objects(describe_object),
        "commands": interface.commands(),
        "reports": {line: report(line) for line in REPORTS},
        "variables": {"documented": documented_variables()},
        "accepted": ACCEPTED,
        "topologies": {
            name: named_topology(name) for name in bf.topology.names() + TOPOLOGIES_WITH_PARAMETERS
        },
        "weight rules": {rule: matrices(bf.topology.weighted(mesh, rule)) for rule in WEIGHT_RULES},
    }


def save_run(name, folder, label=None, **options):
    """Train, save, and return the values of the ranks that train on without stopping."""

    def main():
        training = runs.Training(runs.RUNS[name], seed=0)
        training.train(0, runs.STEPS_BEFORE)
        runs.draws()
        model, optimizer, extras = training.model, training.optimizer, training.extras()
        bf.save_checkpoint(folder / "checkpoints" / (label or name), model, optimizer, **extras)
        if name in runs.STATE_DICTS:
            file = folder / "state_dicts" / name / f"rank{bf.rank()}.pt"
            file.parent.mkdir(parents=True, exist_ok=True)
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(states | {"extras": extras}, file)
        return runs.draws(), training.finish(extras)

    results = filter(None, runs.simulate(name, main, runs.RANKS, seed=1, **options))
    draws, values = zip(*results, strict=True)
    return list(draws), torch.stack(values)


def store_training(folder):
    expected = {}
    for name in runs.RUNS:
        draws, unbroken = save_run(name, folder)
        checkpoint = folder / "checkpoints" / name
        resumed = runs.resume(name, checkpoint, runs.RANKS)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6, msg=name)
        with warnings.catch_warnings(action="ignore"):
            resized = runs.resume(name, checkpoint, runs.OTHER_RANKS)
        expected[name] = {"draws": draws, "resumed": resumed, "resized": resized}
        if name in runs.STATE_DICTS:
            states = folder / "state_dicts" / name
            expected[name]["state_dict"] = runs.resume_from_state_dicts(name, states)
    name, label = "gradient_tracking", "after_a_loss"
    draws, _ = save_run(name, folder, label, faults=[bf.Fault("kill", 1, after_messages=12)])
    assert len(draws) == runs.RANKS - 1
    resumed = runs.resume(name, folder / "checkpoints" / label, runs.RANKS - 1)
    expected[label] = {"draws": draws, "resumed": resumed}
    return expected


def store_topologies(folder):
    fixed = bf.topology.weighted(bf.ExponentialTwoGraph(5), "column_stochastic")
    unbalanced = bf.topology.weighted(bf.StarGraph(5), "uniform")
    changing = bf.topology.build("base2", 5)
    suffixes = ["json", "npy", "csv", "tsv", "txt", "edges", "graphml"]
    files = {f"fixed.{suffix}": fixed for suffix in suffixes}
    files |= {"unbalanced.json": unbalanced, "changing.json": changing, "changing.npy": changing}
    for name, schedule in files.items():
        bf.topology.save(schedule, folder / "topologies" / name)
    return {name: matrices(schedule) for name, schedule in files.items()}


def write_archive(folder, file):
    """One archive is small, because the states of the random generators repeat in every run."""
    with tarfile.open(file, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size = path.stat().st_size
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


def write_json(record, file):
    """Each entry takes one line, so that a search shows it whole."""
    sections = []
    for section, entries in record.items():
        lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        sections.append(f" {json.dumps(section)}: {{\n" + ",\n".join(lines) + "\n }")
    file.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main():
    target = Path(__file__).parent / bf.__version__
    target.mkdir(exist_ok=True)
    record = describe_interface()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        torch.save(store_training(folder), folder / "expected.pt")
        record["topology files"] = store_topologies(folder)
        write_archive(folder, target / "stored.tar.xz")
    write_json(record, target / "record.json")
    print(f"recorded {Path(bf.__file__).parent} in {target}")


if __name__ == "__main__":
    main()
