"""Damaged and diverged checkpoints, folders of earlier runs, and hosts with their own disks."""

import shutil
from functools import partial

import pytest
import torch

import bluefog_lite as bf
from tests.checkpoint.support import (
    alter_a_weight,
    as_released,
    close,
    export,
    names_in,
    resume,
    save_steps,
    start,
)
from tests.support.data import same
from tests.support.training import flat, network, sgd, train


def truncate(file):
    file.write_bytes(file.read_bytes()[:-20])


def rewrite(file, value=7.0):
    """Change a weight, and leave a valid archive."""
    state = torch.load(file, weights_only=True)
    state["models"][0]["0.weight"][0, 0] = value
    torch.save(state, file)


def claim_a_lost_rank(file):
    file.write_text(file.read_text().replace('"lost": []', '"lost": [1]'))


HARMS = {
    "altered": ("*/rank1.pt", alter_a_weight, False),
    "altered in an old file": ("*/rank1.pt", alter_a_weight, True),
    "rewritten": ("*/rank1.pt", rewrite, False),
    "truncated": ("*/rank1.pt", truncate, False),
    "old and truncated": ("*/rank0.pt", truncate, True),
    "old and not finite": ("*/rank1.pt", lambda file: rewrite(file, torch.nan), True),
    "old and infinite": ("*/rank1.pt", lambda file: rewrite(file, torch.inf), True),
    "truncated manifest": ("checkpoint.json", truncate, False),
    "altered manifest": ("checkpoint.json", claim_a_lost_rank, False),
    "missing manifest": ("checkpoint.json", lambda file: file.unlink(), False),
}


@pytest.mark.parametrize("harm", HARMS)
def test_resume_and_export_go_on_from_the_latest_whole_checkpoint(tmp_path, harm):
    pattern, damage, is_old = HARMS[harm]
    saved = bf.simulate(lambda: save_steps(tmp_path, [1, 2]), 2)
    if is_old:
        as_released(tmp_path)
    damage(file := next((tmp_path / "step-2").glob(pattern)))
    with pytest.warns(match="0.weight" if "finite" in harm else file.name):
        resumed = bf.simulate(lambda: resume(tmp_path), 2)
    same(resumed, [(1, each[1]) for each in saved])
    close(export(tmp_path)["0.weight"].flatten(), (saved[0][1] + saved[1][1])[:9] / 2)

    def refuse():
        model, _, manager = start(tmp_path)
        with pytest.raises((ValueError, FileNotFoundError), match="is whole"):
            manager.resume()
        same(flat(model), flat(network()))

    shutil.rmtree(tmp_path / "step-1")
    bf.simulate(refuse, 2)


def test_every_rank_names_the_damaged_file_and_loads_nothing(tmp_path):
    def main():
        model, optimizer, _ = start(tmp_path)
        with pytest.raises(ValueError, match=r"rank1\.pt is damaged"):
            bf.load_checkpoint(tmp_path / "step-1", model, optimizer)
        same(flat(model), flat(network()))

    bf.simulate(lambda: save_steps(tmp_path, [1]), 2)
    alter_a_weight(next(tmp_path.glob("*/*/rank1.pt")))
    bf.simulate(main, 3)


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    bf.simulate(lambda: save_steps(tmp_path, [1, 2], keep_last=2), 2)
    truncate(next(tmp_path.glob("step-2/*/rank1.pt")))
    bf.simulate(lambda: save_steps(tmp_path, [3], keep_last=2), 2)
    assert names_in(tmp_path) == ["step-1", "step-2", "step-3"]
    bf.simulate(lambda: save_steps(tmp_path, [4], keep_last=2), 2)
    assert names_in(tmp_path) == ["step-3", "step-4"]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("where", ["parameter", "infinity", "buffer", "momentum"])
def test_a_diverged_run_replaces_no_checkpoint(tmp_path, where, background):
    def main():
        model = network()
        model.register_buffer("mask", torch.zeros(2))
        optimizer = sgd(model)
        optimizer.state[model[0].bias]["momentum_buffer"] = momentum = torch.zeros(3)
        manager = bf.CheckpointManager(
            tmp_path / "run", model, optimizer, keep_last=1, background=background
        )
        bf.save_checkpoint(tmp_path / "one", model, optimizer, step=0)
        model.mask[0] = -torch.inf
        bf.save_checkpoint(tmp_path / "one", model, optimizer, step=1)
        manager.save(1)
        target = {"buffer": model.mask, "momentum": momentum}.get(where, model[0].bias.data)
        if bf.rank() == 1:
            target[1] = torch.inf if where == "infinity" else torch.nan
        manager.save(2)  # One rank may yet recover.
        for save in (
            lambda: manager.save(3),
            lambda: bf.save_checkpoint(tmp_path / "one", model, optimizer),
        ):
            with pytest.raises(FloatingPointError, match=r"ranks \[1\]"):
                save()
        assert manager.resume() == bf.load_checkpoint(tmp_path / "one", model) == {"step": 1}

    with pytest.warns(match="nothing was saved to .*step-2"):
        bf.simulate(main, 2)


def test_a_placeholder_of_nan_can_be_saved(tmp_path):
    def main():
        model = network()
        model.register_buffer("threshold", torch.tensor(torch.nan))
        manager = bf.CheckpointManager(tmp_path, model, sgd(model))
        manager.save(1)
        manager.save(2)
        assert manager.resume() == {"step": 2}

    with pytest.warns(match="step-1 gets NaN or infinity in threshold"):
        bf.simulate(main, 2)


def test_an_older_checkpoint_with_a_placeholder_or_a_bound_opens(tmp_path):
    def main():
        model = network()
        model.register_buffer("threshold", torch.tensor(torch.nan))
        model.bound = torch.nn.Parameter(torch.tensor([0, -torch.inf]))
        manager = bf.CheckpointManager(tmp_path, model, sgd(model))
        step = (manager.resume() or {"step": 0})["step"] + 1
        manager.save(step)
        return step

    for step in (1, 2):
        with pytest.warns(match="gets NaN or infinity in bound, threshold"):
            assert bf.simulate(main, 2) == [step, step]
        as_released(tmp_path)
    assert export(tmp_path)["threshold"].isnan()


def test_a_run_that_goes_back_is_resumed_and_spares_the_higher_steps(tmp_path):
    first = bf.simulate(lambda: save_steps(tmp_path, [20, 30]), 2)
    with pytest.warns(match="holds step 30 of an earlier run"):
        second = bf.simulate(lambda: save_steps(tmp_path, [1, 2, 3], keep_last=2), 2)
    assert names_in(tmp_path) == ["step-2", "step-20", "step-3", "step-30"]
    with pytest.warns(match=r"after the steps \[20, 30\]"):
        same(bf.simulate(lambda: resume(tmp_path), 2), [(3, each[3]) for each in second])
    close(export(tmp_path / "step-30")["0.weight"].flatten(), (first[0][30] + first[1][30])[:9] / 2)


@pytest.mark.parametrize("is_old", [False, True])
def test_hosts_with_their_own_disks_return_in_any_order(tmp_path, is_old):
    def on(hosts, function, *arguments, **options):
        def main():
            return function(tmp_path / hosts[bf.rank()], *arguments, **options)

        return bf.simulate(main, len(hosts), ranks_per_machine=1)

    saved = on("abc", save_steps, [1, 2], keep_last=1, background=not is_old)
    if is_old:
        for host in "bc":
            (tmp_path / host / "step-2" / "checkpoint.json").unlink(missing_ok=True)
        as_released(tmp_path)
    same(on("cab", resume), [(2, each[2]) for each in saved])
    with pytest.warns(match="from 3 ranks, not 4"):
        close(on("dbca", resume), [(2, sum(each[2] for each in saved) / 3)] * 4)
    with pytest.raises(FileNotFoundError) if is_old else pytest.warns(match=r"ranks \[0\]"):
        close(on("dbc", resume), [(2, (saved[1][2] + saved[2][2]) / 2)] * 3)
    saved = on("bca", save_steps, [3], keep_last=1)
    assert [names_in(tmp_path / host) for host in "abc"] == [["step-3"]] * 3
    same(on("abc", resume), [(3, each[3]) for each in saved])


def test_a_job_that_has_grown_goes_on_from_any_host_and_each_can_export(tmp_path, capsys):
    def evening():
        model, optimizer, manager = start(tmp_path / "abc"[bf.rank()])
        while (step := optimizer.steps_taken) < 12:
            train(model, optimizer, [step], bf.rank())
            if step % 4 == 0 or step == 11:
                manager.save(step)
        return flat(model)

    joins = [bf.Fault("join", rank, after_messages=20) for rank in (1, 2)]
    saved = bf.simulate(evening, 3, ranks_per_machine=1, faults=joins)
    for host, values in zip("abc", saved, strict=True):
        with pytest.warns(match="no host has the files"):
            same(bf.simulate(partial(resume, tmp_path / host), 1), [(11, values)])
    same(export(tmp_path / "b")["0.weight"].flatten(), saved[1][:9])
    assert "mean of the ranks [1]. The files of [0, 2] are not here" in capsys.readouterr().out


def test_a_file_that_would_call_a_function_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    bf.simulate(lambda: save_steps(tmp_path / "run", [1]), 1)
    as_released(tmp_path)
    file = next(tmp_path.glob("run/*/*/rank0.pt"))
    torch.save(torch.load(file, weights_only=True) | {"extra": {"step": Trap()}}, file)
    with pytest.raises(Exception, match=r"io\.open"):
        bf.simulate(lambda: resume(tmp_path / "run"), 1)
    assert not (tmp_path / "opened").exists()
