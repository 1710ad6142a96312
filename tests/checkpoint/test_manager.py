"""The checkpoint manager, several optimizers, frozen weights, and `bluefog export`."""

import errno
import json
import threading
from unittest import mock

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.checkpoint.files import RankFiles
from tests.checkpoint.support import export, names_in, start
from tests.support.data import close, same
from tests.support.training import flat, network, seeded, sgd, train


@pytest.mark.parametrize("background", [False, True])
def test_it_keeps_the_last_few_and_resumes_bit_for_bit(tmp_path, background):
    def main():
        model, optimizer, manager = start(tmp_path, keep_last=2, background=background)
        with manager:
            assert manager.resume() is None
            for step in range(12):
                if step % 3 == 1:
                    manager.save(step, rank=bf.rank())
                train(model, optimizer, [step], bf.rank())
        resumed, optimizer, manager = start(tmp_path)
        assert manager.resume() == {"step": 10, "rank": bf.rank()}
        train(resumed, optimizer, [10, 11], bf.rank())
        same(flat(resumed), flat(model))

    (tmp_path / "step-notes").mkdir()
    bf.simulate(main, 3)
    assert names_in(tmp_path) == ["step-10", "step-7", "step-notes"]


def test_training_goes_on_while_the_values_of_the_call_are_written(tmp_path):
    may_write, write = threading.Event(), RankFiles.write

    def main():
        model, optimizer, manager = start(tmp_path, background=True)
        train(model, optimizer, range(2), bf.rank())
        saved = flat(model)
        manager.save(2)
        train(model, optimizer, range(2, 4), bf.rank())
        assert not list(tmp_path.glob("*/*/rank*"))
        bf.barrier()
        may_write.set()
        manager.resume()
        same(flat(model), saved)

    with mock.patch.object(RankFiles, "write", lambda *args: (may_write.wait(20), write(*args))[1]):
        bf.simulate(main, 2)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_reaches_all_ranks_and_costs_no_older_checkpoint(tmp_path, background):
    def write(files, file, real=RankFiles.write):
        if file.match("step-2/*/rank1.pt"):
            raise OSError(errno.ENOSPC, "full")
        return real(files, file)

    def main():
        *_, manager = start(tmp_path, keep_last=1, background=background)
        manager.save(1)
        with pytest.raises(OSError, match=r"rank 1 on .*No space"):
            manager.save(2)
            manager.wait()
        assert manager.resume() == {"step": 1}
        manager.save(3)
        manager.wait()

    with mock.patch.object(RankFiles, "write", write):
        bf.simulate(main, 2)
    assert names_in(tmp_path) == ["step-3"]


def test_in_a_shared_folder_a_checkpoint_that_lacks_a_file_is_passed_over(tmp_path):
    bf.simulate(lambda: [start(tmp_path)[2].save(step) for step in (1, 2)], 2)
    next(tmp_path.glob("step-2/*/rank1.pt")).unlink()
    with pytest.warns(match=r"steps \[2\]") as warned:
        assert bf.simulate(lambda: start(tmp_path)[2].resume(), 2) == [{"step": 1}] * 2
    assert len(warned) == 1 and len(export(tmp_path)) == 4
    next(tmp_path.glob("step-1/*/rank1.pt")).unlink()
    with pytest.warns(match=r"no host has the files of the ranks \[1\]"):
        assert bf.simulate(lambda: start(tmp_path)[2].resume(), 2) == [{"step": 2}] * 2
    for file in tmp_path.glob("step-*/*/rank0.pt"):
        file.unlink()
    with pytest.raises(FileNotFoundError, match="lacks its files"):
        bf.simulate(lambda: start(tmp_path)[2].resume(), 2)


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_the_only_checkpoint_is_given_up_only_if_its_save_never_ended(tmp_path, is_confirmed):
    def save():
        manager = start(tmp_path, background=True)[2]
        manager.save(1)
        unconfirmed = manifest.read_text()
        manager.wait()
        return unconfirmed

    manifest = tmp_path / "step-1" / "checkpoint.json"
    unconfirmed, _ = bf.simulate(save, 2)
    for file in tmp_path.glob("step-1/*/rank*.pt"):
        file.unlink()
    if not is_confirmed:
        manifest.write_text(unconfirmed)
    with pytest.raises(FileNotFoundError) if is_confirmed else pytest.warns(match="unfinished"):
        assert bf.simulate(lambda: start(tmp_path)[2].resume(), 2) == [None, None]


def test_a_damaged_file_and_a_wrong_folder_are_named(tmp_path):
    def main():
        model, optimizer, manager = start(tmp_path)
        manager.save(1)
        with pytest.raises(FileNotFoundError, match="one of its step folders"):
            bf.load_checkpoint(tmp_path, model, optimizer)
        with pytest.raises(ValueError, match="is a single checkpoint"):
            start(tmp_path / "step-1")[2].resume()
        file = next(tmp_path.glob("*/*/rank0.pt"))
        file.write_bytes(file.read_bytes()[:-100])
        with pytest.raises(ValueError, match=r"rank0\.pt is damaged"):
            manager.resume()

    bf.simulate(main, 1)


@pytest.mark.parametrize("restore_frozen", [False, True])
def test_averaged_copies_equal_frozen_weights_only_if_asked(restore_frozen):
    def main():
        model = torch.nn.ParameterList([torch.zeros(()), torch.tensor(float(bf.rank()))])
        model.register_buffer("strided", torch.ones(4, 2, dtype=torch.int64)[:1, 0])
        model[0].requires_grad = False
        with bf.averaged(model, restore_frozen=restore_frozen):
            model[0].add_(1)
            assert model[1].item() == 0.5
        assert [each.item() for each in model] == [0 if restore_frozen else 1, bf.rank()]

    bf.simulate(main, 2)


def test_ranks_must_save_the_same_step(tmp_path):
    with pytest.raises(bf.MismatchError, match="step"):
        bf.simulate(lambda: start(tmp_path)[2].save(bf.rank()), 2)


def test_several_optimizers(tmp_path):
    def make(seed):
        models = [network(seed), network(seed + 1)]
        options = [{"compression": "1bit"}, {"algorithm": "gradient_tracking"}]
        return models, [
            bf.DistributedOptimizer(sgd(m), m, **o) for m, o in zip(models, options, strict=True)
        ]

    def run(models, optimizers, steps):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, steps, bf.rank())
        return torch.cat(list(map(flat, models)))

    def main():
        first, second = make(0), make(5)
        run(*first, range(3))
        bf.save_checkpoint(tmp_path, *first, skip_frozen="an extra", background=1)
        assert bf.load_checkpoint(tmp_path, *second) == {"skip_frozen": "an extra", "background": 1}
        same(run(*second, range(3, 6)), run(*first, range(3, 6)))
        with pytest.raises(ValueError, match="holds 2 optimizers, not 1"):
            bf.load_checkpoint(tmp_path, first[0], first[1][0])

    bf.simulate(main, 3)
    assert json.loads((tmp_path / "checkpoint.json").read_text())["format"] == 2
    assert "1.2.bias" in export(tmp_path)


def with_an_adapter():
    """Return a model with 4.2 MB of frozen weights, and 4 kB to train."""
    model = seeded(torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1)))
    model[0].requires_grad_(False)
    return model


def test_frozen_weights_neither_travel_nor_fill_the_disk(tmp_path, capsys):
    def main():
        model = with_an_adapter()
        optimizer = bf.DistributedOptimizer(sgd(model), model)
        torch.nn.init.constant_(model[1].bias, bf.rank())
        with bf.averaged(model):
            assert model[1].bias.item() == 0.5
        assert bf.consensus_distance(model) == 0.5
        assert optimizer.gossip_stats()["bytes_sent"] < 20_000
        manager = bf.CheckpointManager(tmp_path, model, optimizer, skip_frozen=True)
        manager.save(0)
        expected = flat(model)
        torch.nn.init.zeros_(model[1].weight)
        manager.resume()
        same(flat(model), expected)

    bf.simulate(main, 2)
    assert sum(each.stat().st_size for each in tmp_path.rglob("*.pt")) < 100_000
    values = export(tmp_path)
    assert values.keys() == {"1.weight", "1.bias"} and values["1.bias"].item() == 0.5
    assert "lacks 2 frozen tensors" in capsys.readouterr().out


def test_frozen_weights_that_differ_are_still_averaged_and_broadcast():
    def main():
        model = network(bf.rank()).requires_grad_(False)
        with bf.averaged(model):
            close(flat(model), (flat(network(0)) + flat(network(1))) / 2)
        assert bf.consensus_distance(model) > 0
        bf.DistributedOptimizer(sgd(model), model)
        same(flat(model), flat(network(0)))

    bf.simulate(main, 2)


def test_export_gives_the_mean_of_all_ranks_or_of_one_group(tmp_path, capsys):
    def main():
        model, group = network(bf.rank()), bf.new_group([bf.rank() // 2 * 2, bf.rank() | 1])
        model[2].weight = model[0].weight
        bf.save_checkpoint(tmp_path / "all", model, sgd(model))
        optimizer = bf.DistributedOptimizer(sgd(model), model, group=group, broadcast=False)
        bf.save_checkpoint(tmp_path / "groups", model, optimizer)
        return bf.averaged_state_dict(model), bf.averaged_state_dict(model, group=group)

    everyone, last_group = bf.simulate(main, 4)[3]
    torch.testing.assert_close(export(tmp_path / "all"), everyone)
    torch.testing.assert_close(export(tmp_path / "groups", "--ranks", "2", "3"), last_group)
    for name, flags, text in [
        ("groups", [], "--ranks"),
        ("all", ["--ranks", "9"], "no rank 9"),
        ("nothing", [], "there is no checkpoint"),
    ]:
        with pytest.raises(SystemExit):
            export(tmp_path / name, *flags)
        assert text in capsys.readouterr().err
