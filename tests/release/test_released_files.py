"""What users stored with the release opens whole, and training goes on as it did there."""

import json

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.release import runs
from tests.release.stored import RECORD

# These allow for another CPU or another order of the sums. In bfloat16 they also allow for
# state that is kept with more precision than the release had.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-6, torch.bfloat16: 0.02}


@pytest.fixture(scope="module")
def expected(release_files):
    return torch.load(release_files / "expected.pt", weights_only=True)


def assert_close(name, values, released):
    torch.testing.assert_close(values, released, rtol=0, atol=TOLERANCES[runs.RUNS[name].dtype])


def assert_holds(training, extras, folder):
    """Compare with this rank's file, whose layout the docs give."""
    manifest = json.loads((folder / "checkpoint.json").read_text())
    saved_ranks = [rank for rank in range(manifest["ranks"]) if rank not in manifest["lost"]]
    file = folder / manifest["folder"] / f"rank{saved_ranks[bf.rank()]}.pt"
    saved, inner = torch.load(file, weights_only=True), training.optimizer.optimizer.state_dict()
    assert extras == saved["extra"]
    torch.testing.assert_close([training.model.state_dict()], saved["models"], rtol=0, atol=0)
    torch.testing.assert_close(inner["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    for group, old in zip(inner["param_groups"], saved["optimizer"]["param_groups"], strict=True):
        assert {key: group[key] for key in old} == old


def resume_whole(name, folder, released):
    def inspect(training, extras):
        assert_holds(training, extras, folder)
        assert runs.draws() == released["draws"][bf.rank()]

    values = runs.resume(name, folder, len(released["resumed"]), inspect)
    assert_close(name, values, released["resumed"])


def test_every_stored_run_is_tested(expected):
    assert set(expected) == {*runs.RUNS, "after_a_loss"}
    assert set(RECORD["accepted"]["algorithm"]) <= set(runs.RUNS)
    assert {name.partition(":")[0] for name in RECORD["accepted"]["compression"]} <= set(runs.RUNS)


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_checkpoint_resumes(name, release_files, expected):
    resume_whole(name, release_files / "checkpoints" / name, expected[name])


def test_a_checkpoint_of_the_survivors_resumes(release_files, expected):
    folder = release_files / "checkpoints" / "after_a_loss"
    resume_whole("gradient_tracking", folder, expected["after_a_loss"])


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_checkpoint_resumes_on_another_number_of_ranks(name, release_files, expected):
    with pytest.warns(UserWarning, match="mean"):
        values = runs.resume(name, release_files / "checkpoints" / name, runs.OTHER_RANKS)
    assert_close(name, values, expected[name]["resized"])


@pytest.mark.parametrize("name", runs.STATE_DICTS)
def test_a_state_dict_resumes(name, release_files, expected):
    values = runs.resume_from_state_dicts(name, release_files / "state_dicts" / name)
    assert_close(name, values, expected[name]["state_dict"])


@pytest.mark.filterwarnings("ignore:.*keep the mean")
@pytest.mark.parametrize("name", RECORD["topology files"])
def test_a_topology_file_gives_its_weights(name, release_files):
    file, matrices = release_files / "topologies" / name, RECORD["topology files"][name]
    loaded = [each.matrix() for each in bf.topology.load(file)]
    np.testing.assert_allclose(loaded, matrices, rtol=0, atol=1e-15)

    def rows():
        bf.set_topology(str(file))
        own = torch.eye(bf.size(), dtype=torch.float64)[bf.rank()]
        return [bf.neighbor_allreduce(own, round=t).tolist() for t in range(len(matrices))]

    mixed = np.swapaxes(bf.simulate(rows, len(matrices[0])), 0, 1)
    np.testing.assert_allclose(mixed, matrices, rtol=0, atol=1e-15)
