from itertools import combinations

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.api import automatic, links
from bluefog_lite.group.view import Machines
from bluefog_lite.simulation import simulator
from bluefog_lite.topology.schedule import fingerprint
from tests.support.parts import under_stress

SITE_OF = [0, 1, 1, 0, 1, 0, 0, 1]


@pytest.fixture
def two_sites(monkeypatch):
    """Simulated links take no time, so put the figures of two sites in place of theirs."""
    time_link, timed = links.time_link, []

    def with_sites(group, peer):
        own, other = group.engine.rank, group.ranks[peer]
        timed.append((own, other))
        return time_link(group, peer) and (1e9 if SITE_OF[own] == SITE_OF[other] else 1e6, 0.0)

    monkeypatch.setattr(links, "time_link", with_sites)
    return timed


def crossings(schedule, ranks=range(8)):
    edges = (edge for each in schedule for edge in each.edges())
    return sum(SITE_OF[ranks[u]] != SITE_OF[ranks[v]] for u, v, _ in edges)


@pytest.mark.parametrize("count", [2, 3, 8, 15, 16, 17, 64, 1000])
def test_hosts_meet_in_few_rounds_of_disjoint_pairs(count):
    rounds = links.pairings(list(range(count)))
    assert all(len({host for pair in each for host in pair}) == 2 * len(each) for each in rounds)
    pairs = {pair for each in rounds for pair in each}
    assert pairs >= set(zip(range(count), range(1, count), strict=False))
    assert count > 16 or pairs == set(combinations(range(count), 2))
    assert len(rounds) <= min(count, 39)


def test_all_ranks_get_one_schedule_and_rank_0_says_why(two_sites, capsys):
    def main():
        bf.init("auto")
        x = torch.tensor(float(bf.rank()))
        for t in range(len(bf.load_schedule())):
            x = bf.neighbor_allreduce(x, round=t)
        return x.item(), crossings(bf.load_schedule())

    assert bf.simulate(main, 8, ranks_per_machine=1) == [(3.5, 4)] * 8
    assert capsys.readouterr().err.count('The choice is "by site"') == 1
    assert two_sites.count((0, 1)) == 2  # The slow link is timed once more, alone.


def test_groups_and_machines_have_their_own_choice(two_sites):
    def main():
        group = bf.new_group([0, 1, 2, 3] if bf.rank() < 4 else [4, 5, 6, 7])
        bf.set_topology("auto", group=group)
        bf.set_machine_topology("auto")
        return crossings(bf.load_schedule(group), group.ranks), len(bf.load_machine_topology())

    assert bf.simulate(main, 8, ranks_per_machine=1) == [(2, 8)] * 8


def error_after_training(steps=50, **options):
    """Minimize a sum of squares whose terms differ by rank. The optimum is 3.5 everywhere."""
    torch.manual_seed(0)
    model, scales = torch.nn.Linear(2000, 1, bias=False), torch.rand(2000) + 0.5
    inner = torch.optim.SGD(model.parameters(), lr=0.05)
    optimizer = bf.DistributedOptimizer(inner, model, **options)
    while optimizer.steps_taken < steps:
        inner.param_groups[0]["lr"] = 0.1 * (1 - optimizer.steps_taken / steps) ** 2 + 1e-3
        optimizer.zero_grad()
        (0 * model(scales) + (scales * (model.weight - bf.rank()).square()).sum()).backward()
        optimizer.step()
    return float((model.weight.detach() - 3.5).square().mean().sqrt())


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "1bit"},
        {"compression": "int8", "hierarchical": True},
        {"compression": "1bit", "delay": 1, "local_steps": 2},
        {"algorithm": "exact_diffusion"},
        {"algorithm": "push_sum"},
        *under_stress({"algorithm": "gradient_tracking"}, {"algorithm": "atc", "deadline": 5.0}),
    ],
    ids=str,
)
def test_training_on_two_sites_reaches_the_optimum(two_sites, options):
    machines = 2 if "hierarchical" in options else 1
    errors = bf.simulate(
        lambda: error_after_training(topology="auto", **options), 8, ranks_per_machine=machines
    )
    assert max(errors) < 0.4  # Without gossip, the worst rank would be 3.5 away.


@pytest.mark.parametrize(("kind", "where"), [("join", "init"), ("kill", "optimizer")])
def test_a_late_rank_takes_the_choice_of_the_job(two_sites, kind, where, capsys):
    def main():
        bf.init("auto" if where == "init" else None)
        error = error_after_training(**({"topology": "auto"} if where == "optimizer" else {}))
        return bf.joined_late(), error, fingerprint(bf.load_schedule())

    fault = (
        bf.Fault("join", 5, 2300) if kind == "join" else bf.Fault("kill", 5, 440, restart_after=9)
    )
    late, errors, schedules = zip(
        *bf.simulate(main, 8, ranks_per_machine=1, faults=[fault]), strict=True
    )
    assert late == tuple(rank == 5 for rank in range(8))
    assert max(errors) < 0.3 and len(set(schedules)) == 1
    assert capsys.readouterr().err.count("The choice is") == 1


@pytest.mark.parametrize("hosts", [[0, 1, 1, 2], [0, 1, 2, 2]], ids=["shared", "left empty"])
def test_each_machine_keeps_its_host_after_a_rank_has_moved(hosts, monkeypatch):
    """A simulated rank returns on host 0, so rank 1 no longer speaks for machine 1."""

    def main():
        error_after_training(steps=60)
        bf.set_machine_topology("auto")
        return bf.machine_rank()

    def choose(network, *arguments, **options):
        seen.append(network)
        return bf.topology.choose(network, *arguments, **options)

    seen, fault = [], bf.Fault("kill", 1, 40, restart_after=9)
    monkeypatch.setattr(simulator, "Machines", lambda *_: Machines(hosts))
    monkeypatch.setattr(automatic, "choose", choose)
    assert bf.simulate(main, 4, faults=[fault]) == [0, 0, *hosts[2:]]
    (network,) = seen
    assert len(network.host_of_rank) == len(set(network.host_of_rank)) == 3


def test_a_late_rank_tells_the_choices_of_two_equal_optimizers_apart(monkeypatch):
    def main():
        models, optimizers = [torch.nn.Linear(500, 1) for _ in range(2)], []
        for slow in (1e3, 1e9):
            speeds[bf.rank()], model = slow, models[len(optimizers)]
            inner = torch.optim.SGD(model.parameters())
            optimizers.append(bf.DistributedOptimizer(inner, model, topology="auto"))
        while optimizers[0].steps_taken < 60:
            for model, optimizer in zip(models, optimizers, strict=True):
                model(torch.ones(500)).backward()
                optimizer.step()
        return bf.joined_late()

    def time_link(group, peer):
        return 1e9 if SITE_OF[group.rank] == SITE_OF[peer] else speeds[group.rank], 0.0

    speeds, fault = {}, bf.Fault("kill", 3, 100, restart_after=9)
    monkeypatch.setattr(links, "time_link", time_link)
    assert bf.simulate(main, 4, ranks_per_machine=1, faults=[fault]) == [False] * 3 + [True]


@pytest.mark.parametrize("messages", [20, 320, *under_stress(120, 220, 420)])
def test_the_survivors_agree_if_rank_0_dies_while_they_choose(two_sites, messages):
    def main():
        bf.set_topology("auto")
        for _ in range(100):
            bf.barrier()
        return fingerprint(bf.load_schedule()), bf.load_schedule().keeps_mean()

    results = bf.simulate(main, 8, ranks_per_machine=1, faults=[bf.Fault("kill", 0, messages)])
    assert results[0] is None and len(set(results[1:])) == 1 and results[1][1]
