"""Each rule against its dense equation, in float64."""

import json

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support import jobs
from tests.support.data import close, mine, of_all, of_rank, same
from tests.support.everywhere import everywhere
from tests.support.internals import set_hosts
from tests.support.training import Quadratic

RATE, MOMENTUM = 0.1, 0.5


def check(algorithm, matrix_of, length=7, steps=6, local_steps=1, **options):
    model = Quadratic(length)
    inner = torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM)
    optimizer = bf.DistributedOptimizer(
        inner, model, algorithm=algorithm, local_steps=local_steps, broadcast=False, **options
    )
    x, targets, velocity = of_all(length), of_all(length, seed=1), 0
    for step in range(steps):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

        round, left = divmod(step + 1, local_steps)
        w = torch.as_tensor(np.eye(bf.size()) if left else matrix_of(round - 1))
        gradients = w @ (x - targets) if algorithm == "gradient_allreduce" else x - targets
        velocity = MOMENTUM * velocity + gradients
        x = w @ x - RATE * velocity if algorithm == "awc" else x - RATE * velocity
        x = w @ x if algorithm == "atc" else x
        close(model.x().detach(), x[bf.rank()])


def named(name):
    return bf.topology.build(name, bf.size()).matrix


def mean(round):
    return np.full((bf.size(), bf.size()), 1 / bf.size())


@everywhere
def test_every_rule():
    for length in (7, 50_000):
        check("awc", named("base2"), length)
        check("awc", named("exponential"), length, topology="exponential")
        check("atc", named("ring"), length, topology=bf.RingGraph(4))
        check("gradient_allreduce", mean, length)


@pytest.mark.parametrize("size", [1, 3, 6])
@pytest.mark.parametrize("algorithm", ["awc", "atc"])
def test_settings_on_any_number_of_ranks(size, algorithm):
    def main():
        check(algorithm, named("base2"), steps=12, local_steps=4)
        sometimes = lambda t: mean(t) if t % 3 == 2 else named("base2")(t)  # noqa: E731
        check(algorithm, sometimes, steps=12, local_steps=2, global_average_every=3)
        bf.set_topology("directed_ring")
        check(algorithm, named("directed_ring"))

    bf.simulate(main, size)


@pytest.mark.parametrize("with_closure", [False, True])
def test_awc_mixes_before_the_weight_decay(with_closure):
    def main():
        model = Quadratic(5)
        inner = torch.optim.SGD(model.parameters(), lr=RATE, weight_decay=0.3)
        optimizer = bf.DistributedOptimizer(inner, model, broadcast=False)
        closure = lambda: model().backward()  # noqa: E731
        optimizer.step(closure if with_closure else closure())
        close(
            model.x().detach(),
            (1 - RATE * 0.3) * of_all(5).mean(0) - RATE * (mine(5) - model.target),
        )

    bf.simulate(main, 2)


def test_many_large_sources_are_mixed_as_they_come():
    bf.simulate(lambda: check("awc", mean, 2_200_000, steps=1, topology="full"), 4)


@pytest.mark.parametrize("algorithm", ["awc", "atc"])
def test_between_machines(algorithm):
    def main():
        set_hosts("aabbcc")
        between = bf.topology.build("base2", 3).matrix
        check(algorithm, lambda t: np.kron(between(t), np.full((2, 2), 0.5)), hierarchical=True)

    bf.simulate(main, 6)


class ExactDiffusion(bf.UpdateRule):
    """The example of docs/algorithms.md."""

    def step(self, step):
        last = step.state.get("last") or [x.clone() for x in step.parameters]
        change = [x - p for x, p in zip(step.parameters, last, strict=True)]
        step.adapt()
        step.state["last"] = [x.clone() for x in step.parameters]
        for x, c in zip(step.parameters, change, strict=True):
            x += c
        step.mix_(step.parameters)


def test_a_rule_of_the_users_own():
    def main():
        lazy = bf.Schedule([(np.eye(4) + named("ring")(0)) / 2])
        model = Quadratic(5)
        inner = torch.optim.SGD(model.parameters(), lr=0.3)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm=ExactDiffusion(), topology=lazy)
        for _ in range(300):
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
        close(model.x().detach(), of_all(5, seed=1).mean(0))
        assert len(optimizer.state_dict()["bluefog"]["rule"]["last"]) == 3

    bf.simulate(main, 4)


REFERENCE = json.loads((jobs.ROOT / "tests" / "bluefog_reference.json").read_text())["optimizers"]


@pytest.mark.parametrize("case", REFERENCE)
def test_bluefogs_optimizers_give_its_values(case):
    factory, passes, mode = case.split()

    def main():
        model = torch.nn.Linear(2, 1, bias=False).double()
        model.weight.data = torch.tensor([[1.0, -1.0]], dtype=torch.float64)
        inner = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        optimizer = getattr(bf, factory)(inner, model, num_steps_per_communication=int(passes[-1]))
        assert isinstance(optimizer, torch.optim.SGD)
        for t in range(6):
            x = torch.tensor([1 + bf.rank() / 4, t / 5], dtype=torch.float64)
            with torch.no_grad():
                model(x)
            loss = (model(x) - bf.rank()).square().sum() / 2
            if mode != "accumulate" or t % 3 == 0:
                optimizer.zero_grad()
            loss.backward()
            if mode != "accumulate" or t % 3 == 2:
                optimizer.step()
        return model.weight.flatten().tolist()

    np.testing.assert_allclose(
        bf.simulate(main, 4), np.reshape(REFERENCE[case], (4, 2)), atol=1e-12
    )


def test_bluefogs_attributes_and_methods(monkeypatch):
    def main():
        rank, model = bf.rank(), Quadratic(4)
        inner = torch.optim.SGD(model.parameters(), lr=0)
        optimizer = bf.DistributedNeighborAllreduceOptimizer(inner, model)

        def after_a_step():
            for part, start in zip(model.parts, mine(4).tensor_split(3), strict=True):
                part.data.copy_(start)
            model().backward()
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                optimizer.step()
            return model.x().detach()

        optimizer.self_weight, optimizer.neighbor_weights = 0.25, {(rank - 1) % 4: 0.5}
        optimizer.send_neighbors = {(rank + 1) % 4: 2}
        assert optimizer.src_weights is optimizer.neighbor_weights
        close(after_a_step(), 0.25 * mine(4) + of_rank((rank - 1) % 4, 4))
        optimizer.communication_type = bf.CommunicationType.allreduce
        close(after_a_step(), of_all(4).mean(0))
        optimizer.communication_type = bf.CommunicationType.empty
        same(after_a_step(), mine(4))
        optimizer.communication_type = bf.CommunicationType.hierarchical_neighbor_allreduce
        optimizer.self_weight, optimizer.src_machine_weights = 1, {}
        close(after_a_step(), of_all(4).view(2, 2, 4)[rank // 2].mean(0))

        kind = bf.CommunicationType.allreduce
        other = bf.DistributedAdaptThenCombineOptimizer(torch.optim.AdamW(model.parts), model, kind)
        other.register_step_function(lambda optimizer, x, gradient, group: x.fill_(rank))
        optimizer.communication_type = bf.CommunicationType.empty
        model().backward()
        other.step()
        close(model.x().detach(), torch.full((4,), 1.5).double())

    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "2")
    bf.simulate(main, 4)
