"""Saving and resuming through torch.distributed.checkpoint."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import bluefog_lite as bf
from tests.support.data import same
from tests.support.forked import Ranks
from tests.support.parts import under_stress
from tests.support.rules import CASES
from tests.support.training import flat, network, train


def begin(options):
    model, needs_sgd = (
        network(bf.rank()),
        options in (CASES["decentlam"][1], CASES["quasi_global"][1]),
    )
    inner = (torch.optim.SGD if needs_sgd else torch.optim.AdamW)(model.parameters(), lr=0.01)
    optimizer = bf.DistributedOptimizer(inner, model, broadcast=False, **options)
    return model, optimizer


def uninterrupted(options):
    model, optimizer = begin(options)
    train(model, optimizer, range(7), bf.rank())
    return flat(model)


def restore(model, optimizer, state, **options):
    set_state_dict(
        model, optimizer, model_state_dict=state[0], optim_state_dict=state[1], **options
    )


@pytest.mark.parametrize(
    "option", ["strict", *under_stress("full_state_dict", "flatten_optimizer_state_dict")]
)
def test_resuming_equals_not_stopping(option, monkeypatch):
    form, is_full = {"options": StateDictOptions(**{option: True})}, option == "full_state_dict"
    cases = [{}, {"local_steps": 2}, *(options for _, options in CASES.values())]
    # torch asks for a process group here, although no tensor is sharded.
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_group", lambda: None)

    def main():
        for options in cases if option != "flatten_optimizer_state_dict" else cases[1:4]:
            model, optimizer = begin(options)
            if is_full and isinstance(optimizer, torch.optim.SGD):
                continue  # torch refuses an optimizer without state
            torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
            train(model, optimizer, range(3), bf.rank())
            optimizer.zero_grad()
            if bf.rank() == 0:  # nothing in it communicates
                get_state_dict(model, optimizer)
            state = copy.deepcopy(get_state_dict(model, optimizer, **form))
            model, optimizer = begin(options)
            scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)  # it wraps `step`
            restore(model, optimizer, state, **form)
            train(model, scheduler.optimizer, range(3, 7), bf.rank())
            same(flat(model), uninterrupted(options))
            assert "bluefog" not in optimizer.param_groups[0]

    with warnings.catch_warnings(action="error"):
        bf.simulate(main, 4)


def test_state_that_cannot_be_right_gets_a_warning():
    states = {}

    def load_rank_0s():
        model, optimizer = begin({"algorithm": "gradient_tracking"})
        train(model, optimizer, [0], bf.rank())
        states[bf.rank()] = get_state_dict(model, optimizer)
        bf.barrier()
        restore(model, optimizer, states[0])

    def load_the_inner_state():
        model, optimizer = begin({})
        restore(model, optimizer, get_state_dict(model, optimizer.optimizer))

    with pytest.warns(match="rank 1 is loading the optimizer state of rank 0"):
        bf.simulate(load_rank_0s, 2)
    with pytest.warns(match="starts again from round 0"):
        bf.simulate(load_the_inner_state, 1)


def test_a_new_rank_takes_the_steps_from_another_ranks_state():
    def save():
        train(*(parts := begin({"algorithm": "push_sum"})), range(3), bf.rank())
        return get_state_dict(*parts)

    def load():
        model, optimizer = begin({"algorithm": "push_sum"})
        restore(model, optimizer, copy.deepcopy(states[bf.rank() % 2]))
        train(model, optimizer, [3], bf.rank())
        return optimizer.steps_taken

    states = bf.simulate(save, 2)
    with warnings.catch_warnings(action="ignore"):
        assert bf.simulate(load, 3) == [4] * 3


def test_values_in_flight_are_refused():
    def main():
        model, optimizer = begin({"algorithm": "async_push_sum"})
        get_state_dict(model, optimizer)
        train(model, optimizer, [0], bf.rank())
        with pytest.raises(ValueError, match="in flight"):
            get_state_dict(model, optimizer)

    bf.simulate(main, 2)


class ThroughFiles:
    """The manual's recipe, on real ranks."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self):
        dist.init_process_group("gloo", f"file://{self.folder}/store", rank=bf.rank(), world_size=2)
        key = f"rank{bf.rank()}"
        for index, name in enumerate(["gradient_tracking", "diloco", "sign"]):
            options, folder = CASES[name][1], self.folder / name
            model, optimizer = begin(options)
            train(model, optimizer, range(3), bf.rank())
            state = {key: list(get_state_dict(model, optimizer))}
            if index:
                dcp.save(state, checkpoint_id=folder)
            else:
                dcp.async_save(state, checkpoint_id=folder).result()
            model, optimizer = begin(options)
            state = {key: list(get_state_dict(model, optimizer))}
            dcp.load(state, checkpoint_id=folder)
            restore(model, optimizer, state[key])
            train(model, optimizer, range(3, 7), bf.rank())
            same(flat(model), uninterrupted(options))
            assert b"bluefog_lite" not in b"".join(each.read_bytes() for each in folder.iterdir())
        saves = (dcp.save, lambda *args, **options: dcp.async_save(*args, **options).result())
        for save in saves if torch.__version__ >= "2.5" else ():  # torch 2.4 has no hook for this.
            with pytest.raises(dcp.CheckpointException, match="would be a patchwork"):
                save({"all": list(get_state_dict(model, optimizer))}, checkpoint_id=folder)
        equal = begin({"algorithm": "gradient_allreduce"})
        dcp.save({"all": list(get_state_dict(*equal))}, checkpoint_id=self.folder / "equal")
        return "resumed"  # Destroying the group now could deadlock within torch 2.4.


def test_each_rank_saves_and_loads_under_its_own_key(tmp_path):
    variables, place = {"GLOO_SOCKET_IFNAME": "lo"}, f"file://{tmp_path}/rendezvous"
    with Ranks(ThroughFiles(tmp_path), 2, variables=variables, rendezvous=place) as ranks:
        assert ranks.outcomes([0, 1]) == ["resumed"] * 2
