"""Every option with every rule: it is refused with a reason, or it works."""

import re

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.optim.plan import RULES
from tests.support import jobs
from tests.support.data import close, mine, of_all, same
from tests.support.dense import nesterov
from tests.support.parts import under_stress
from tests.support.rules import UNBALANCED, Threshold
from tests.support.training import flat, network, sgd, train

OPTIONS = {
    "local_steps": {"local_steps": 3},
    "hierarchical": {"hierarchical": True},
    "global_average_every": {"global_average_every": 3},
    "compression": {"compression": "4bit"},
    "delay": {"delay": 2},
    "fragments": {"fragments": 2},
    "outer_optimizer": {"outer_optimizer": nesterov},
    "deadline": {"deadline": 60},
    "extra_steps": {"extra_steps": 2},
}


def refusal(**options):
    try:
        bf.DistributedOptimizer(sgd(model := network()), model, **options)
    except ValueError as error:
        return str(error)


def test_the_manuals_table_says_which_pairs_are_refused_and_each_has_a_reason():
    text = (jobs.ROOT / "docs" / "algorithms.md").read_text().partition("## What combines")[2]
    lines = (line for line in text.partition("\n## ")[0].splitlines() if "|" in line)
    head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    listed = {
        (name, option): cell == "no"
        for row in rows
        for name in re.findall(r'"(\w+)"', row[0])
        for option, cell in zip(head[1:], row[1:], strict=True)
    }

    def main():
        return {(a, o): refusal(algorithm=a, **OPTIONS[o]) for a in RULES for o in OPTIONS}

    (found,) = bf.simulate(main, 1)
    assert {pair: bool(text) for pair, text in found.items()} == listed
    assert len(found) == 90 and sum(listed.values()) <= 33
    for (name, option), text in found.items():
        assert text is None or text.startswith(f"{name} takes no {option}, because ")


@pytest.mark.parametrize(
    ("algorithm", "topology"),
    [("exact_diffusion", None), ("gradient_tracking", None), ("push_diging", UNBALANCED)],
)
@pytest.mark.parametrize(
    "option", ["compression", "delay", *under_stress("fragments", "outer_optimizer")]
)
def test_an_exact_rule_stays_exact(algorithm, topology, option):
    """The other options follow the dense equations in test_random_mishaps.py."""
    options = {"algorithm": algorithm, **OPTIONS[option]}
    options["topology"] = topology if option == "delay" else None

    def main():
        if refusal(**options):
            return 0
        curvatures, optima = of_all(6, seed=2).abs() / 40 + 0.6, of_all(6, seed=1) / 10
        model = torch.nn.ParameterList([torch.zeros(3).double() for _ in range(2)])
        inner = torch.optim.SGD(model, lr=0.03 if option == "outer_optimizer" else 0.1)
        optimizer = bf.DistributedOptimizer(inner, model, **options)
        for _ in range(130):
            gradient = curvatures[bf.rank()] * (flat(model) - optima[bf.rank()])
            model[0].grad, model[1].grad = gradient.chunk(2)
            optimizer.step()
        return (flat(model) - (curvatures * optima).sum(0) / curvatures.sum(0)).abs().max()

    assert max(bf.simulate(main, 4)) < 3e-3  # Plain gossip stops a hundred times farther away.


class InTwoMixes(bf.UpdateRule):
    """Adapt-then-combine, with a second mix of tensors that are not the parameters."""

    def step(self, step):
        step.adapt()
        step.mix_(step.parameters)
        (count,) = step.state.setdefault("count", [mine(2)])
        step.mix_([count])


@pytest.mark.parametrize("option", sorted(OPTIONS.keys() - {"extra_steps"}))
def test_a_rule_of_ones_own_gets_every_option_and_resumes(option, tmp_path):
    def start(algorithm):
        model = network()
        timing = {"local_steps": 3} if option == "delay" else {}
        options = OPTIONS[option] | timing | {"algorithm": algorithm, "drift_correction": False}
        return model, bf.DistributedOptimizer(sgd(model), model, **options)

    def main():
        built_in, first, second = start("atc"), start(InTwoMixes()), start(InTwoMixes())
        train(*built_in, range(14), bf.rank())
        train(*first, range(7), bf.rank())
        bf.save_checkpoint(tmp_path, *first)
        bf.load_checkpoint(tmp_path, *second)
        train(*second, range(7, 14), bf.rank())
        same(flat(second[0]), flat(built_in[0]))
        (count,) = second[1].state_dict()["bluefog"]["rule"]["count"]
        close(bf.allreduce(count), of_all(2).mean(0))
        assert (count - of_all(2).mean(0)).abs().max() < 0.2

    bf.simulate(main, 4, ranks_per_machine=2)


def test_a_rule_of_ones_own_may_refuse_options():
    class Picky(InTwoMixes):
        refuses = ("local_steps",)

    (text,) = bf.simulate(lambda: refusal(algorithm=Picky(), delay=1), 1)
    assert text.startswith("Picky takes no delay")


def test_loaded_weights_stay_under_delayed_push_sum():
    def main():
        model = torch.nn.ParameterList([mine(3), mine(2, seed=1)])
        options = {"algorithm": "push_sum", "topology": UNBALANCED, "delay": 1, "broadcast": False}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, **options)
        for step in range(8):
            if step == 2:
                model.load_state_dict({"0": torch.ones(3), "1": torch.ones(2)})
            optimizer.step()
        close(flat(model), torch.ones(5).double())

    bf.simulate(main, 4)


def test_a_compressor_of_ones_own_works_with_link_references_on_a_changing_graph():
    class Larger(Threshold):
        gamma = None

    def main():
        model = torch.nn.ParameterList([torch.zeros(50).double()])
        optimizer = bf.DistributedOptimizer(
            torch.optim.SGD(model, lr=1), model, compression=Larger()
        )
        for step in range(12):
            model[0].grad = -10 * mine(50) * (step == 0)
            optimizer.step()
        close(bf.allreduce(model[0]), 10 * of_all(50).mean(0))
        return bf.consensus_distance(model)

    assert 0 < bf.simulate(main, 5)[0] < 5 * 50**0.5  # It sends only differences above 5.


def test_a_delay_that_lowers_the_number_of_rounds_says_so(caplog):
    def main(**options):
        optimizer = bf.DistributedOptimizer(sgd(model := network()), model, **options)
        train(model, optimizer, range(6))
        return optimizer.gossip_stats()["round"]

    assert bf.simulate(lambda: main(delay=1, algorithm="atc"), 2) == [6, 6]
    assert bf.simulate(lambda: main(delay=1, local_steps=2), 2) == [3, 3]
    assert not caplog.messages
    assert bf.simulate(lambda: main(delay=1), 2) == [3, 3]
    (message,) = caplog.messages
    assert "communicate only every 2 steps" in message
