"""Writes the record of a release's interface, and the files that its users would have stored.

Run it from the root of this repository, with the path of a checkout of the release:

    git worktree add ../release COMMIT
    .venv/bin/python -m tests.release.record ../release

It imports the library from that checkout, and fills the folder here that is named after the commit.
Then list that commit in `stored.py`, and keep only the sections "topology files" and "stored" in
the previous release's record. Never run it against unreleased code to make a test pass.
"""

import ast
import enum
import importlib
import inspect
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import cached_property, partial
from pathlib import Path

import torch

if __name__ in ("__main__", "__mp_main__"):  # The second name is for the real processes.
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
from tests.release import interface, jobs, runs
from tests.release.processes import Processes

# No function lists these names, so they come from the docs. The tests try each of them.
ACCEPTED = {
    "algorithm": [
        *("awc", "atc", "gradient_allreduce", "async_push_sum", "exact_diffusion"),
        *("gradient_tracking", "push_sum", "push_diging", "quasi_global_momentum", "decentlam"),
    ],
    "compression": [
        *("1bit", "2bit", "4bit", "sparse:0.01", "bf16", "fp16", "int8", "sign", "topk:0.01")
    ],
    "allreduce algorithm": ["auto", "halving_doubling", "ring", "native"],
    "fault": ["kill", "freeze", "cut"],
}
WEIGHT_RULES = ["uniform", "metropolis", "laplacian", "column_stochastic"]
TOPOLOGIES_WITH_PARAMETERS = [
    *("base5", "two_level:3", "equi_static:2", "equi_static_undirected:2", "equi_dynamic:5"),
    *("equi_dynamic_undirected:5", "random_matching:5", "random_regular:3", "erdos_renyi:0.5"),
    "geometric:0.8",
]
# An earlier release has stored these runs, and the others cover what their state has gained since.
STORED_BEFORE = [
    *("atc", "gradient_allreduce", "exact_diffusion", "push_sum", "quasi_global_momentum"),
    *("decentlam", "users_rule", "global_average", "hierarchical", "local_group", "accum_adamw"),
    *("bf16", "fp16", "sign", "users_compressor", "bluefog_atc", "bluefog_gradient_allreduce"),
    *("bluefog_win_put", "gradient_tracking", "bluefog_push_sum", "outer_bfloat16"),
]
RUNS = {name: run for name, run in runs.RUNS.items() if name not in STORED_BEFORE}

OPTIMIZER_METHODS = {"step", "zero_grad", "state_dict", "load_state_dict", "add_param_group"}
OLDER_WEIGHT_NAMES = [
    *("neighbor_weights", "send_neighbors", "neighbor_machine_weights", "send_neighbor_machines")
]


def manual():
    pages = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
    return "".join(page.read_text() for page in pages)


def our_classes(value):
    kind = value if inspect.isclass(value) else type(value)
    return [base for base in kind.__mro__ if base.__module__.startswith("bluefog_lite")]


def docstring(value):
    return "".join(base.__doc__ or "" for base in our_classes(value))


def is_shown(value, name):
    """Return whether the reference has an entry for a member, or its class's text names it."""
    if re.search(rf"`{name}(\(\))?`|\w\.{name}\b|\n +(\w+, )*{name}(, \w+)*: ", docstring(value)):
        return True
    for base in our_classes(value):
        member = vars(base).get(name)
        if inspect.isroutine(member) or isinstance(member, property | cached_property):
            if getattr(base, name).__doc__:
                return True
        elif member is not None and has_a_docstring_below(base, name):
            return True
    return False


def has_a_docstring_below(kind, attribute):
    (definition,) = ast.parse(inspect.getsource(kind)).body
    return any(
        re.match(rf"{attribute}\b", ast.unparse(statement)) and isinstance(below, ast.Expr)
        for statement, below in itertools.pairwise(definition.body)
    )


def shown_members(value):
    """Name the members that the manual shows, without those of torch or of a built-in class."""
    kind = value if inspect.isclass(value) else type(value)
    if issubclass(kind, bf.Handle):  # The reference gives only these. The rest is the engine's.
        return ["poll", "wait"]
    if issubclass(kind, bf.Group):
        return [] if value is kind else ["ranks"]
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    names = {*dir(kind), *getattr(value, "__dict__", ())}
    for base in interface.FOREIGN_BASES.values():
        if issubclass(kind, base):
            names -= set(dir(base)) - OPTIMIZER_METHODS
    names = {name for name in names if not name.startswith("_") and is_shown(value, name)}
    if isinstance(value, torch.optim.Optimizer):  # These are found through `__getattr__`.
        delegated = ["param_groups", "state", "defaults", *OLDER_WEIGHT_NAMES]
        names.update(name for name in delegated if hasattr(value, name))
    return sorted(names)


def shown_bases(value):
    kind = value if inspect.isclass(value) else type(value)
    shown = {kind.__name__, "BluefogError", "Compressor", "Exception", "Optimizer", "UpdateRule"}
    shown |= {name for name in interface.FOREIGN_BASES if name.lower() in docstring(value).lower()}
    return [name for name in interface.bases(value) if name in shown]


def members(value, names):
    """The value of an attribute matters where a script's own class or code starts from it."""
    has_defaults = value in (bf.UpdateRule, bf.Compressor, bf.CommunicationType)
    found = {name: interface.member(value, name) for name in names}
    for name, facts in found.items():
        if not (has_defaults or isinstance(value, torch.optim.Optimizer)):
            facts.pop("value", None)
        if name == "zero_grad":  # Its arguments are those of torch, and depend on its version.
            facts.clear()
    return found


def definition(value):
    if not inspect.isclass(value):
        return {"parameters": interface.parameters(value)}
    found = {"bases": shown_bases(value), "members": members(value, shown_members(value))}
    if inspect.isabstract(value):
        found["abstract"] = sorted(value.__abstractmethods__)
    is_handed_out = (bf.Handle, bf.Step, bf.Group, bf.CommunicationType, bf.topology.Choice)
    if value not in is_handed_out:  # Programs do not construct these.
        found["parameters"] = interface.parameters(value)
    return found


def describe_object(name, value):
    if name == "Step":  # Reading its properties is allowed only for some rules.
        return {"members": {each: {} for each in shown_members(bf.Step) if each != "replaced"}}
    described_by = {"stats()[peer]": bf.stats, "topology.properties()": bf.topology.properties}
    if function := described_by.get(name):
        fields = [each for each in dir(value) if re.search(rf"[`.]{each}\b", function.__doc__)]
        return {"members": {each: {} for each in fields}}
    return {"bases": shown_bases(value), "members": members(value, shown_members(value))}


def documented_variables():
    text = manual()
    names = set(re.findall(r"BLUEFOG_[A-Z_]+", text))
    row = next(line for line in text.splitlines() if line.startswith("| `BLUEFOG_BACKEND`"))
    return sorted(names | {f"BLUEFOG{ending}" for ending in re.findall(r"`(_[A-Z_]+)`", row)})


def documented_command_lines():
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", manual())).replace("\\\n", "")
    return sorted(set(re.findall(r"(?m)^(?:bfrun|bluefog) .*", blocks)))


def matrices(schedule):
    return [each.matrix().tolist() for each in schedule]


def named_topology(name):
    """The matrices of a random topology are left out, because NumPy may change its streams."""
    first, *others = (matrices(bf.topology.build(name, 6, seed)) for seed in range(8))
    is_random = any(other != first for other in others)
    return {"period": len(first)} | ({} if is_random else {"matrices": first})


def describe_interface():
    values = {f"topology.{name}": getattr(bf.topology, name) for name in bf.topology.__all__}
    values |= {name: getattr(bf, name) for name in bf.__all__ if name != "topology"}
    mesh = bf.MeshGrid2DGraph(6)
    return {
        "modules": {module.__name__: module.__all__ for module in (bf, bf.topology)},
        "definitions": {name: definition(value) for name, value in sorted(values.items())},
        "objects": interface.visit_objects(describe_object),
        "commands": interface.commands(),
        "documented": {"variables": documented_variables(), "lines": documented_command_lines()},
        "accepted": ACCEPTED,
        "topologies": {
            name: named_topology(name) for name in bf.topology.names() + TOPOLOGIES_WITH_PARAMETERS
        },
        "weight rules": {rule: matrices(bf.topology.weighted(mesh, rule)) for rule in WEIGHT_RULES},
    }


def save_run(name, folder, label=None, **options):
    """Train, save, and return the values of the ranks that train on without stopping."""
    run = runs.RUNS[name]

    def main():
        training = runs.Training(run, seed=0)
        training.train(0, run.steps_before)
        runs.draws()
        model, optimizers, extras = training.model, training.optimizers, training.extras()
        bf.save_checkpoint(folder / "checkpoints" / (label or name), model, optimizers, **extras)
        if name in runs.STATE_DICTS and not label:
            file = folder / "state_dicts" / name / f"rank{bf.rank()}.pt"
            file.parent.mkdir(parents=True, exist_ok=True)
            states = {"model": model.state_dict(), "optimizer": training.optimizer.state_dict()}
            torch.save(states | {"extras": extras}, file)
        return runs.draws(), training.finish(extras)

    results = filter(None, runs.simulate(run, main, runs.RANKS, seed=1, **options))
    draws, values = zip(*results, strict=True)
    return list(draws), torch.stack(values)


def store_training(folder):
    expected = {}
    for name, run in RUNS.items():
        draws, unbroken = save_run(name, folder)
        resumed = runs.resume(run, folder / "checkpoints" / name, runs.RANKS)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6, msg=name)
        expected[name] = {"draws": draws, "resumed": resumed}
        if name in runs.STATE_DICTS:
            states = folder / "state_dicts" / name
            expected[name]["state_dict"] = runs.resume_from_state_dicts(run, states)
    name, label = "gradient_tracking", "after_a_loss"
    draws, _ = save_run(name, folder, label, faults=[bf.Fault("kill", 1, after_messages=16)])
    assert len(draws) == runs.RANKS - 1
    resumed = runs.resume(runs.RUNS[name], folder / "checkpoints" / label, runs.RANKS - 1)
    expected[label] = {"draws": draws, "resumed": resumed}
    return expected


def store_managers(folder):
    """The folder "unconfirmed" is as a kill leaves it, just after a save in the background."""

    def main(name, **options):
        training = runs.Training(runs.MANAGED, seed=0)
        saved = folder / name, training.model, training.optimizer
        with bf.CheckpointManager(*saved, keep_last=2, **options) as manager:
            for first, step in itertools.pairwise([0, 3, 5, runs.STEPS_BEFORE]):
                training.train(first, step - first)
                manager.save(step, lr=training.scheduler.state_dict())
            bf.barrier()  # Simulated ranks take turns, so all must have begun to write.
            if name == "background" and bf.rank() == 0:
                while len([*(folder / name).glob(f"step-{step}/*/*.pt")]) < runs.RANKS:
                    time.sleep(0.01)
                shutil.copytree(folder / name, folder / "unconfirmed")
        return training.finish(training.extras())

    options = {"plain": {}, "background": {"background": True}}
    options["skip_frozen"] = {"skip_frozen": True}
    results = [bf.simulate(partial(main, name, **options[name]), runs.RANKS) for name in options]
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)
    return torch.stack(results[0])


def store_sampler(file):
    """Stop in the middle of the second epoch, and return the samples that it has trained on."""

    def main():
        optimizer = runs.Training(runs.RUNS["awc"], seed=0).optimizer
        sampler, trained = runs.sampler(), []
        for batch, _prefetched in itertools.islice(itertools.pairwise(sampler), 9):
            optimizer.step()
            trained += batch
        if bf.rank() == 0:
            torch.save(sampler.state_dict(), file)
        return trained[runs.SAMPLES // runs.RANKS :]

    return sorted(itertools.chain(*bf.simulate(main, runs.RANKS, seed=1)))


def store_jobs(folder):
    expected = {}
    with Processes() as processes:
        for name, job in jobs.JOBS.items():
            saving = partial(jobs.run, job, folder / name, is_saving=True)
            values = processes.run_as_under_torchrun(saving, runs.RANKS)
            expected[name] = torch.tensor(values, dtype=torch.float64)
    return expected


def store_networks(folder):
    links = [[0, 1, 1e10, 1e-4], [1, 2, 1e8, 0.02]]
    networks = {
        "routed.json": {"links": links, "host_of_rank": [2, 0, 1, 0], "routed": True},
        "cabled.json": {"links": links, "host_of_rank": [0, 1, 2], "routed": False},
    }
    for name, facts in networks.items():
        facts["hosts"] = ["oslo", "bern", "graz"]
        by_pair = {(u, v): (rate, delay) for u, v, rate, delay in facts["links"]}
        bf.topology.Network(**facts | {"links": by_pair}).save(folder / "networks" / name)
    return networks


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
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True)[:7]
    target = Path(__file__).parent / commit
    target.mkdir(exist_ok=True)
    record = describe_interface()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        expected = store_training(folder)
        expected["managers"] = store_managers(folder / "managers")
        expected["sampler"] = store_sampler(folder / "sampler.pt")
        expected["jobs"] = store_jobs(folder / "jobs")
        torch.save(expected, folder / "expected.pt")
        record["topology files"] = store_topologies(folder)
        record["network files"] = store_networks(folder)
        record["stored"] = {"checkpoints": list(RUNS), "state_dicts": runs.STATE_DICTS}
        record["stored"]["torch"] = torch.__version__.partition("+")[0]
        write_archive(folder, target / "stored.tar.xz")
    write_json(record, target / "record.json")
    print(f"recorded {Path(bf.__file__).parent} in {target}")


if __name__ == "__main__":
    main()
