"""What users stored with each release opens whole, and training goes on as it did there."""

import copy
import itertools
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import bluefog_lite as bf
from tests.release import interface, jobs, runs
from tests.release.stored import RECORDS

# These allow for another CPU or another order of the sums. In bfloat16 they also allow for
# state that is kept with more precision than the release had.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-6, torch.bfloat16: 0.02}
# On a sparse graph, the outer optimizer's equations have changed since these runs were saved.
OTHER_EQUATIONS = ["outer_gossip", "outer_adam", "outer_before_its_first_round"]
# The mean of these runs depends on the push-sum weights.
PUSH_RULES = ["push_sum", "push_diging", "async_push_sum", "bluefog_push_sum"]
# `make test` takes these runs, which have each kind of state, and `make stress` takes the rest.
RESUMED = {
    "16f8652": RECORDS["16f8652"]["stored"]["checkpoints"],
    "25b9c1f": [
        *("several_optimizers", "groups", "int8", "outer_full", "async_push_sum", "1bit", "4bit"),
        *("sparse", "1bit_hierarchical", "1bit_in_its_first_period", "fragments", "1bit_delay"),
        *("outer_delay", "outer_4bit"),
    ],
}
RESIZED = {
    "16f8652": ["atc", "push_diging", "outer_full"],
    "25b9c1f": ["several_optimizers", "1bit_delay", "outer_gossip", "async_push_sum"],
}
STATE_DICTS = {"16f8652": RECORDS["16f8652"]["stored"]["state_dicts"], "25b9c1f": ["1bit_delay"]}


def stored(kind, usual, but=None):
    return [
        pytest.param(commit, name, marks=() if name in usual[commit] else pytest.mark.stress)
        for commit, record in RECORDS.items()
        for name in record["stored"][kind]
        if name != but
    ]


def listed(section):
    return [(commit, name) for commit in RECORDS for name in RECORDS[commit].get(section, ())]


@pytest.fixture(scope="module")
def expected(release_files):
    read = partial(torch.load, weights_only=True)
    return {commit: read(folder / "expected.pt") for commit, folder in release_files.items()}


def assert_close(run, values, released):
    torch.testing.assert_close(values, released, rtol=0, atol=TOLERANCES[run.dtype])


def saved_states(folder):
    """Read the ranks' files, whose layout the release's manual gives."""
    manifest = json.loads((folder / "checkpoint.json").read_text())
    files = sorted((folder / manifest["folder"]).glob("rank*.pt"))
    states = [torch.load(file, weights_only=False) for file in files]  # That is much faster.
    return [{"optimizers": [state.get("optimizer")]} | state for state in states]


def mean_of(values):
    """Average the floating-point tensors in nested dicts, and take all else from the first."""
    first = values[0]
    if isinstance(first, dict):
        return {key: mean_of([each[key] for each in values]) for key in first}
    if torch.is_tensor(first) and first.is_floating_point():
        return torch.stack(values).double().mean(0).to(first.dtype)
    return first


def assert_holds(training, extras, states):
    """Compare with one rank's state exactly, or else with the mean of several."""
    tolerance = 0 if len(states) == 1 else TOLERANCES[training.run.dtype]
    assert_equal = partial(torch.testing.assert_close, rtol=0, atol=tolerance)
    assert extras == states[0]["extra"]
    assert_equal(training.model.state_dict(), mean_of([each["models"][0] for each in states]))
    for index, optimizer in enumerate(training.optimizers):
        inner = optimizer.optimizer.state_dict()
        saved = [each["optimizers"][index] for each in states]
        assert_equal(inner["state"], mean_of([each["state"] for each in saved]))
        for group, old in zip(inner["param_groups"], saved[0]["param_groups"], strict=True):
            assert {key: group[key] for key in old} == old


def assert_holds_the_weighted_mean(training, states):
    owns = [each["optimizers"][0]["bluefog"] for each in states]
    weights = [
        float(own["weights"][0] if "weights" in own else own["rule"]["weight"]) for own in owns
    ]
    for name, x in training.model.named_parameters():
        terms = [w * each["models"][0][name] for w, each in zip(weights, states, strict=True)]
        torch.testing.assert_close(x.detach(), sum(terms) / sum(weights))


def resume_whole(run, folder, released):
    states = saved_states(folder)

    def inspect(training, extras):
        assert_holds(training, extras, [states[bf.rank()]])
        assert runs.draws() == released["draws"][bf.rank()]
        if hasattr(training.optimizer, "steps_taken"):  # Bluefog's optimizers do not have it.
            assert training.optimizer.steps_taken == run.steps_before

    return runs.resume(run, folder, len(states), inspect)


def assert_exports(folder, mean, tmp_path):
    assert interface.run_command(["bluefog", "export", folder, tmp_path / "mean.safetensors"]) == 0
    torch.testing.assert_close(load_file(tmp_path / "mean.safetensors"), mean)


@pytest.mark.parametrize(("commit", "name"), stored("checkpoints", RESUMED))
def test_a_checkpoint_resumes(commit, name, release_files, expected):
    run, released = runs.RUNS[name], expected[commit][name]
    values = resume_whole(run, release_files[commit] / "checkpoints" / name, released)
    if name not in [*OTHER_EQUATIONS, "int8"]:  # "int8" was CHOCO on a fixed graph.
        assert_close(run, values, released["resumed"])


@pytest.mark.parametrize("commit", RECORDS)
def test_a_checkpoint_of_the_survivors_resumes(commit, release_files, expected):
    run, released = runs.RUNS["gradient_tracking"], expected[commit]["after_a_loss"]
    values = resume_whole(run, release_files[commit] / "checkpoints" / "after_a_loss", released)
    assert_close(run, values, released["resumed"])


@pytest.mark.parametrize(("commit", "name"), stored("checkpoints", RESIZED, but="groups"))
def test_a_checkpoint_resumes_on_another_number_of_ranks(commit, name, release_files):
    folder = release_files[commit] / "checkpoints" / name
    states, loaded = saved_states(folder), {}

    def inspect(training, extras):
        loaded[bf.rank()] = runs.flat(training.model).detach()
        if name in PUSH_RULES:
            assert_holds_the_weighted_mean(training, states)
        else:
            assert_holds(training, extras, states)

    with pytest.warns(UserWarning, match="mean"):
        values = runs.resume(runs.RUNS[name], folder, runs.OTHER_RANKS, inspect)
    for rank, trained in enumerate(values):
        assert 0 < (trained - loaded[rank]).abs().max() < 10


@pytest.mark.parametrize(("commit", "name"), stored("state_dicts", STATE_DICTS))
def test_a_state_dict_resumes(commit, name, release_files, expected):
    run, folder = runs.RUNS[name], release_files[commit]
    values = runs.resume_from_state_dicts(run, folder / "state_dicts" / name)
    if name in OTHER_EQUATIONS:
        assert_close(run, values, runs.resume(run, folder / "checkpoints" / name, runs.RANKS))
    else:
        assert_close(run, values, expected[commit][name]["state_dict"])


@pytest.mark.parametrize("name", OTHER_EQUATIONS)
@pytest.mark.parametrize("commit", RECORDS)
def test_the_outer_optimizer_gets_its_anchors_and_its_state(commit, name, release_files):
    """The user's outer optimizer sees both in its first step."""
    folder, models, seen = release_files[commit] / "checkpoints" / name, {}, {}

    def inspect(training, extras):
        models[bf.rank()] = set(training.model.parameters())

    def look(optimizer, *_):
        anchors = optimizer.param_groups[0]["params"]
        if models[bf.rank()].isdisjoint(anchors) and bf.rank() not in seen:
            values = {index: anchor.detach() for index, anchor in enumerate(anchors)}
            seen[bf.rank()] = copy.deepcopy((values, optimizer.state_dict()["state"]))

    with register_optimizer_step_pre_hook(look):
        runs.resume(runs.RUNS[name], folder, runs.RANKS, inspect)
    anchors, states = zip(*(seen[rank] for rank in range(runs.RANKS)), strict=True)
    saved = [each["optimizers"][0]["bluefog"]["rule"] for each in saved_states(folder)]
    outer_states = [each["outer"]["state"] if "outer" in each else {} for each in saved]
    torch.testing.assert_close(list(states), outer_states, rtol=0, atol=0)
    torch.testing.assert_close(list(anchors), [each["start"] for each in saved], rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [pytest.param("plain", marks=pytest.mark.stress), "background", "unconfirmed", "skip_frozen"],
)
def test_a_manager_resumes_and_saves_on(name, release_files, expected, tmp_path):
    folder = shutil.copytree(release_files["25b9c1f"] / "managers" / name, tmp_path / name)
    models = [each["models"][0] for each in saved_states(folder / "step-7")]
    assert_exports(folder, mean_of(models), tmp_path)

    def main():
        is_partial = name == "skip_frozen"  # The script then provides the frozen layer.
        training = runs.Training(runs.MANAGED, seed=0 if is_partial else 50)
        saved = folder, training.model, training.optimizer
        manager = bf.CheckpointManager(*saved, keep_last=2, skip_frozen=is_partial)
        assert manager.steps()[-2:] == [5, 7]
        values = training.finish(manager.resume())
        manager.save(13)
        assert manager.steps() == [7, 13]
        return values

    values = torch.stack(bf.simulate(main, runs.RANKS))
    assert_close(runs.MANAGED, values, expected["25b9c1f"]["managers"])


@pytest.mark.parametrize("ranks", [runs.RANKS, runs.OTHER_RANKS])
def test_a_sampler_finishes_its_epoch(ranks, release_files, expected):
    trained = expected["25b9c1f"]["sampler"]
    steps = (runs.SAMPLES - len(trained)) // (ranks * runs.BATCH_SIZE)

    def main():
        sampler = runs.sampler()
        state = torch.load(release_files["25b9c1f"] / "sampler.pt", weights_only=True)
        sampler.load_state_dict(state)
        assert sampler.epoch == 1
        return list(itertools.islice(sampler, steps))

    rest = np.ravel(bf.simulate(main, ranks, seed=2))
    assert sorted([*trained, *rest]) == list(range(runs.SAMPLES))


with_the_recorded_torch = pytest.mark.skipif(
    torch.__version__ < RECORDS["25b9c1f"]["stored"]["torch"],
    reason="torch does not promise to read the files of its later versions",
)


@with_the_recorded_torch
@pytest.mark.parametrize(
    "name", ["sharded", "torch_checkpoint", pytest.param("accelerate", marks=pytest.mark.stress)]
)
def test_a_job_of_real_processes_resumes(name, release_files, expected, processes):
    resuming = partial(jobs.run, jobs.JOBS[name], release_files["25b9c1f"] / "jobs" / name)
    values = torch.tensor(processes.run_as_under_torchrun(resuming, runs.RANKS), dtype=torch.double)
    assert_close(jobs.COMPRESSED, values, expected["25b9c1f"]["jobs"][name])


@with_the_recorded_torch
def test_a_sharded_checkpoint_loads_without_shards_and_exports(release_files, expected, tmp_path):
    folder = release_files["25b9c1f"] / "jobs" / "sharded"

    def main():
        training = runs.Training(jobs.COMPRESSED, seed=50)
        bf.load_checkpoint(folder, training.model, training.optimizer)
        return training.model

    with pytest.warns(UserWarning, match="mean"):
        (model,) = bf.simulate(main, 1)
    saved = expected["25b9c1f"]["jobs"]["sharded"][:, 0]
    assert_close(jobs.COMPRESSED, runs.flat(model), saved.mean(0))
    assert_exports(folder, model.state_dict(), tmp_path)


@pytest.mark.filterwarnings("ignore:.*keep the mean")
@pytest.mark.parametrize(("commit", "name"), listed("topology files"))
def test_a_topology_file_gives_its_weights(commit, name, release_files):
    file = release_files[commit] / "topologies" / name
    matrices = RECORDS[commit]["topology files"][name]
    loaded = [each.matrix() for each in bf.topology.load(file)]
    np.testing.assert_allclose(loaded, matrices, rtol=0, atol=1e-15)

    def rows():
        bf.set_topology(str(file))
        own = torch.eye(bf.size(), dtype=torch.float64)[bf.rank()]
        return [bf.neighbor_allreduce(own, round=t).tolist() for t in range(len(matrices))]

    mixed = np.swapaxes(bf.simulate(rows, len(matrices[0])), 0, 1)
    np.testing.assert_allclose(mixed, matrices, rtol=0, atol=1e-15)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("commit", "name"), listed("network files"))
def test_a_network_file_gives_its_links(commit, name, release_files):
    network = bf.topology.load_network(release_files[commit] / "networks" / name)
    assert RECORDS[commit]["network files"][name] == {
        "hosts": list(network.hosts),
        "links": [[*pair, *figures] for pair, figures in sorted(network.links.items())],
        "host_of_rank": list(network.host_of_rank),
        "routed": network.routed,
    }
