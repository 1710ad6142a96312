import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support import jobs
from tests.support.data import close, same
from tests.support.training import flat, network, train

RESUMABLE = """
import os, random, sys, numpy, torch, bluefog_lite as bf
from tests.support.training import train
folder, mode = sys.argv[1:]
bf.init()

def begin():
    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(bf.rank())
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.BatchNorm1d(9), torch.nn.Dropout())
    optimizer = bf.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model, local_steps=2)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

def advance(model, optimizer, scheduler, steps):
    def loss():
        return model(torch.randn(4, 9) * numpy.random.randn() + random.random()).sin().sum()

    for step in range(steps):
        train(model, optimizer, [step], loss=loss)
        scheduler.step()
    return model.state_dict()

model, optimizer, scheduler = parts = begin()
if mode == "save":
    advance(*parts, 5)
    bf.save_checkpoint(folder, model, optimizer, scheduler=scheduler.state_dict())
    advance(*parts, 1)
    if bf.rank() == 1:
        torch.save = lambda state, stream: (stream.write(b"half"), stream.flush(), os.abort())
    bf.save_checkpoint(folder, model, optimizer)
else:
    scheduler.load_state_dict(bf.load_checkpoint(folder, model, optimizer)["scheduler"])
    torch.testing.assert_close(advance(*parts, 5), advance(*begin(), 10), rtol=0, atol=0)
"""


def test_a_restart_after_a_kill_in_mid_save_continues_bit_for_bit(tmp_path):
    command = [*jobs.bfrun(3), *jobs.warm_python(RESUMABLE), tmp_path]
    assert "rank 1 was killed" in jobs.run([*command, "save"]).stderr
    jobs.succeed([*command, "load"])


def trained():
    model = network()
    optimizer = bf.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
    train(model, optimizer, range(2), bf.rank())
    return model, optimizer


def test_another_number_of_ranks_starts_from_the_mean(tmp_path):
    def save():
        model, optimizer = trained()
        for epoch in range(2):
            bf.save_checkpoint(tmp_path, model, optimizer, epoch=epoch, rank=bf.rank())
        return flat(model), optimizer.state[model[0].bias]["exp_avg"]

    def load():
        model, optimizer = trained()
        assert bf.load_checkpoint(tmp_path, model, optimizer) == {"epoch": 1, "rank": 0}
        close((flat(model)), means[0])
        close(optimizer.state[model[0].bias]["exp_avg"], means[1])
        train(model, optimizer, [0])

    means = [torch.stack(each).mean(0) for each in zip(*bf.simulate(save, 3), strict=True)]
    files = list(tmp_path.glob("*/*"))
    assert [torch.load(file, weights_only=True)["format"] for file in files] == [1] * 3
    with pytest.warns(UserWarning, match="from 3 ranks, not 2"):
        bf.simulate(load, 2)


def test_faults_reach_every_rank_and_spare_the_last_checkpoint(tmp_path):
    def main():
        model, optimizer = trained()
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            bf.load_checkpoint(tmp_path, model, optimizer)
        bf.save_checkpoint(tmp_path, model, optimizer, good=np.float64(1))
        with pytest.raises((TypeError, bf.MismatchError), match=r"bad= cannot.*only tensors"):
            bf.save_checkpoint(tmp_path, model, optimizer, bad=model if bf.rank() else None)
        assert bf.load_checkpoint(tmp_path, model, optimizer) == {"good": 1}
        assert len(list(tmp_path.glob("ranks-*"))) == 1

    bf.simulate(main, 2)
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="upgrade"):
        bf.simulate(lambda: bf.load_checkpoint(tmp_path, *trained()), 2)


def test_plain_and_wrapped_states_load_into_each_other():
    def main():
        model, wrapped = trained()
        plain = torch.optim.Adam(model.parameters(), lr=7)
        plain.load_state_dict(wrapped.state_dict())
        plain.param_groups[0]["lr"] = 3 + bf.rank()
        wrapped.load_state_dict(plain.state_dict())
        same(wrapped.state_dict()["state"], plain.state_dict()["state"])
        bf.broadcast_optimizer_state(wrapped, 1)
        assert wrapped.optimizer.param_groups[0]["lr"] == 4

    bf.simulate(main, 2)


@pytest.mark.parametrize("faults", [None, []], ids=["stop", "continue"])
@pytest.mark.parametrize(("rank", "file"), [(1, "rank1.draft"), (0, "manifest0.draft")])
def test_every_rank_learns_whose_disk_is_full(tmp_path, monkeypatch, faults, rank, file):
    real_open = Path.open

    def open_on_a_full_disk(path, *args, **kwargs):
        return real_open(Path("/dev/full") if path.name == file else path, *args, **kwargs)

    def main():
        model, optimizer = trained()
        with pytest.raises(OSError, match=f"rank {rank} on .*No space left") as caught:
            bf.save_checkpoint(tmp_path, model, optimizer, large=torch.ones(50_000))
        assert caught.value.errno == errno.ENOSPC
        assert sorted(tmp_path.rglob("*")) == before
        assert bf.load_checkpoint(tmp_path, model, optimizer) == {"epoch": 1}

    bf.simulate(lambda: bf.save_checkpoint(tmp_path, *trained(), epoch=1), 3)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    bf.simulate(main, 3, faults=faults)


def test_a_save_that_fails_after_replacing_the_manifest_keeps_its_files(tmp_path, monkeypatch):
    real_fsync = os.fsync

    def fail_on_the_top_folder(descriptor):
        if os.path.samestat(os.fstat(descriptor), tmp_path.stat()):
            raise OSError(errno.EIO, "the disk is failing")
        real_fsync(descriptor)

    def main():
        with pytest.raises(OSError, match=r"rank 0 on .*Input/output error"):
            bf.save_checkpoint(tmp_path, *trained(), epoch=2)
        assert bf.load_checkpoint(tmp_path, *trained()) == {"epoch": 2}

    monkeypatch.setattr(os, "fsync", fail_on_the_top_folder)
    bf.simulate(main, 2)


def test_peers_learn_of_an_interrupt_while_a_rank_writes(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def main():
        model, optimizer = trained()
        hook = model.register_state_dict_pre_hook(interrupt if bf.rank() else lambda *_: None)
        with pytest.raises(KeyboardInterrupt if bf.rank() else bf.MismatchError):
            bf.save_checkpoint(tmp_path, model, optimizer)
        hook.remove()
        bf.save_checkpoint(tmp_path, model, optimizer)

    bf.simulate(main, 2)


def test_a_round_that_only_some_ranks_have_finished_is_not_saved(tmp_path):
    def main():
        model, optimizer = trained()
        model(torch.ones(3).double()).sum().backward()
        if bf.rank() == 0:
            optimizer.step()
        with pytest.raises(bf.MismatchError, match=r"ranks \[1\] have begun.*optimizer.join"):
            bf.save_checkpoint(tmp_path, model, optimizer)
        if bf.rank() == 1:
            optimizer.step()
        bf.save_checkpoint(tmp_path, model, optimizer)

    bf.simulate(main, 2)
