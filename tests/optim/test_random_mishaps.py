"""A seeded property test: whatever goes wrong in a script, training is right or all ranks raise.

Each case draws a rule, its options, a machine layout and a sequence of mishaps, and runs on
simulated ranks. A hang would end the simulation with an error of its own, and so fail the test.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import of_rank
from tests.support.dense import MOMENTUM, Inputs, dense_model, nesterov, unbalanced
from tests.support.quantizing import FORMATS
from tests.support.training import TEXTBOOK

pytestmark = pytest.mark.filterwarnings("ignore:the ranks have taken a step with different")

ITERATIONS, CLIP = 7, 20.0
RATES = [0.1, 0.1, 0.2, 0.05, 0.1, 0.02, 0.1]
IN_THE_PASS = ["forward", "backward", "hook"]
IN_THE_STEP = ["before the update", "after the update"]
ALLREDUCE, ASYNCHRONOUS = "gradient_allreduce", "async_push_sum"


class Mishap(Exception):
    pass


@dataclass
class Iteration:
    """What happens to one rank in one turn of its loop."""

    fails: str | None = None
    then: str | None = None  # after a failed pass: "retry", "step" without a gradient, or "skip"
    loads: bool = False
    collective: str | None = None
    signal_after: int | None = None  # function calls within `step()`; the handler tries to save


@dataclass
class Case:
    size: int
    ranks_per_machine: int
    options: dict
    length: int
    traits: set
    script: list = field(default_factory=list)  # for each rank, its iterations


def draw_options(draw, size):
    plain, stateful = ["awc", "atc"], ["exact_diffusion", "decentlam", "gradient_tracking"]
    stateful += ["quasi_global_momentum", "push_sum", "push_diging"]
    algorithm = draw.choice([*plain * 4, *[ALLREDUCE] * 3, ASYNCHRONOUS, *stateful])
    options, topologies, extras = {"algorithm": algorithm}, ["base2", "ring", "full"], {}
    if algorithm == ALLREDUCE:
        return options
    extras["local_steps"] = draw.choice([2, 3])
    if algorithm != ASYNCHRONOUS:
        extras["hierarchical"] = True
    if algorithm not in (ASYNCHRONOUS, "exact_diffusion", "decentlam"):
        extras["global_average_every"] = 3
    if algorithm in (*plain, ASYNCHRONOUS):
        topologies.append("exponential")
    if "push" in algorithm:
        topologies.append(unbalanced(size))
    if algorithm in plain:
        codec = draw.choice(["bf16", bf.TopK(0.3), bf.Sign(), bf.Int8(), *FORMATS])
        chances = [("outer_optimizer", nesterov, 0.4), ("compression", codec, 0.5)]
        chances += [("delay", draw.choice([1, 2]), 0.3), ("fragments", 3, 0.2)]
        options |= {key: value for key, value, chance in chances if draw.random() < chance}
        if "delay" in options:
            options["local_steps"] = options["delay"] + draw.choice([1, 2])
            del extras["local_steps"]
        if options.get("compression") in list(FORMATS):
            topologies.remove("exponential")
            topologies.remove("full")  # Its random rotations are left to test_compressed_means.py.
    is_choco = isinstance(options.get("compression"), bf.Compressor)
    if is_choco or algorithm in ("exact_diffusion", "decentlam"):
        topologies = ["ring", "full"]
    options["topology"] = draw.choice(topologies)
    if not isinstance(options["topology"], str):  # That graph is one of ranks.
        extras.pop("hierarchical", None)
    return options | {key: value for key, value in extras.items() if draw.random() < 0.4}


def draw_case(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 5)
    options, length = draw_options(draw, size), draw.choice([11, 11, 9001])  # inline, or lent
    traits = ["closure", "clips", "joins", "hookless", "streams", "continues", "watched"]
    traits.append("loads by hand")
    traits = {trait for trait in traits if draw.random() < 0.3}
    if options["algorithm"] == ASYNCHRONOUS:
        traits -= {"continues", "clips"}
    case = Case(size, draw.randint(1, size), options, length, traits)
    case.script = [[Iteration() for _ in range(ITERATIONS)] for _ in range(size)]
    for _ in range(draw.randint(1, 4)):
        iteration = draw.choice(draw.choice(case.script))
        iteration.fails = draw.choice([*IN_THE_PASS, *IN_THE_STEP, "scheduler"])
        answers = ["retry", "retry", "skip", *["step"] * ("closure" not in traits)]
        iteration.then = draw.choice(answers) if iteration.fails in IN_THE_PASS else None
    if draw.random() < 0.5 and options["algorithm"] != ASYNCHRONOUS:
        at, is_alone = draw.randrange(1, ITERATIONS), draw.random() < 0.3
        for iterations in [draw.choice(case.script)] if is_alone else case.script:
            # After a pass, adapt-with-combine has sent the old values already.
            iterations[at].loads = iterations[at - 1].then != "skip"
    for _ in range(draw.randint(0, 2)):
        draw.choice(draw.choice(case.script)).signal_after = draw.randrange(1, 400)
    for collective in () if "joins" in traits else ("checkpoint", "evaluation"):
        if draw.random() < 0.3:
            at = draw.randrange(ITERATIONS)
            for iterations in case.script:
                iterations[at].collective = collective
    return case


def start_of(case, rank):
    return of_rank(0 if case.options["algorithm"] == ALLREDUCE else rank, case.length)


def loaded_weights(case):
    return 100 * of_rank(0, case.length, seed=2)


def gradient_of(case, x, rank):
    """Asynchronous runs have no dense equation, but their mean follows a constant gradient."""
    return x * (case.options["algorithm"] != ASYNCHRONOUS) - of_rank(rank, case.length, seed=1)


class Trainer(torch.nn.Module):
    """One rank's model and loop."""

    def __init__(self, case, folder):
        super().__init__()
        self.case, self.folder, self.armed = case, folder, None
        self.parts = torch.nn.ParameterList(start_of(case, bf.rank()).tensor_split(3))
        self.parts[1].register_hook(lambda _: self.may_fail("hook"))
        self.wrap()

    def wrap(self):
        inner = torch.optim.SGD(self.parameters(), lr=1, momentum=MOMENTUM)
        if "watched" in self.case.traits:  # such hooks change the order within adapt-with-combine
            inner.register_step_pre_hook(lambda *_: None)
        real_step = inner.step

        def step():
            self.may_fail("before the update")
            real_step()
            self.may_fail("after the update")

        inner.step = step
        options = {"broadcast": False, **TEXTBOOK, **self.case.options}
        self.optimizer = bf.DistributedOptimizer(inner, self, **options)

    def may_fail(self, place):
        if self.armed == place:
            self.armed = None
            raise Mishap(place)

    def x(self):
        return torch.cat(list(self.parts)).detach()

    def forward(self):
        self.may_fail("forward")
        gradients, loss = gradient_of(self.case, self.x(), bf.rank()).tensor_split(3), 0
        for index, (part, gradient) in enumerate(zip(self.parts, gradients, strict=True)):
            loss = loss + part @ gradient
            if index == 0:  # reached last, when the other parts have their gradients
                loss.register_hook(lambda _: self.may_fail("backward"))
        return loss

    def compute_gradients(self):
        self.optimizer.zero_grad()
        (self.forward() if "hookless" in self.case.traits else self()).backward()
        if "clips" in self.case.traits:
            torch.nn.utils.clip_grad_value_(self.parameters(), CLIP)

    def try_a_step(self):
        if "closure" in self.case.traits:
            return self.step(self.compute_gradients)
        self.compute_gradients()
        return self.step()

    def step(self, *closure):
        def handler(number, frame):
            with pytest.raises(bf.BluefogError, match="set a flag"):
                bf.save_checkpoint(self.folder, self, self.optimizer)

        def count_calls(frame, event, _):
            if event == "call" and next(calls) == self.signal_after:
                handler(int(signal.SIGUSR1), frame)

        calls = itertools.count()
        sys.setprofile(self.signal_after and count_calls)
        try:
            self.optimizer.step(*closure)
        finally:
            sys.setprofile(None)

    def run(self):
        scheduled = 0
        for iteration in self.case.script[bf.rank()]:
            self.take_part_in(iteration.collective)
            self.signal_after = iteration.signal_after
            if iteration.loads:
                values = loaded_weights(self.case).tensor_split(3)
                if "loads by hand" in self.case.traits:
                    for part, loaded in zip(self.parts, values, strict=True):
                        part.data.copy_(loaded)
                else:
                    self.parts.load_state_dict(dict(zip("012", values, strict=True)))
            self.optimizer.param_groups[0]["lr"], self.armed = RATES[scheduled], iteration.fails
            try:
                self.try_a_step()
                self.may_fail("scheduler")
                scheduled += 1
            except Mishap:
                if iteration.then == "retry":
                    self.try_a_step()
                elif iteration.then == "step":
                    self.optimizer.zero_grad()
                    self.optimizer.step()
            assert self.armed is None

    def take_part_in(self, collective):
        if collective == "checkpoint":
            bf.save_checkpoint(self.folder, self, self.optimizer)
            self.wrap()
            bf.load_checkpoint(self.folder, self, self.optimizer)
        elif collective == "evaluation":
            with bf.averaged(self):
                self()


def run_rank(case, folder):
    trainer, is_asynchronous = Trainer(case, folder), case.options["algorithm"] == ASYNCHRONOUS
    try:
        with trainer.optimizer.join() if "joins" in case.traits else contextlib.nullcontext():
            trainer.run()
        bf.barrier()
    except bf.BluefogError as error:
        return error
    with bf.averaged(trainer) if is_asynchronous else contextlib.nullcontext():
        return trainer.x()


def steps_of(iterations):
    """Return the iterations that reach `step()` with their rates, and whether a load follows."""
    steps, scheduled, loads = [], 0, False
    for each in iterations:
        loads |= each.loads
        if each.then != "skip":
            steps.append((Iteration(each.fails, each.then, loads), RATES[scheduled]))
            loads = False
        scheduled += each.fails is None
    return steps, loads


def column(values):
    return torch.tensor(list(values))[:, None]


def expected_result(case):
    ranks, algorithm = range(case.size), case.options["algorithm"]
    plans, loads_last = zip(*map(steps_of, case.script), strict=True)
    start = torch.stack([start_of(case, rank) for rank in ranks])
    dense = dense_model(start, case.options, [rank // case.ranks_per_machine for rank in ranks])
    rates, missed = torch.zeros(case.size, 1).double(), column([False] * case.size)
    for index in range(max(map(len, plans))):
        is_active = column(index < len(plan) for plan in plans)
        steps = [plan[index][0] if index < len(plan) else Iteration() for plan in plans]
        loads = column(step.loads for step in steps)
        for rank, plan in enumerate(plans):
            if index < len(plan):
                rates[rank] = plan[index][1]
            elif index == len(plan):  # it has run out, and keeps its last iteration's settings
                loads[rank] = loads_last[rank]
                rates[rank] = RATES[sum(each.fails is None for each in case.script[rank][:-1])]
        before = dense.x = torch.where(loads, loaded_weights(case), dense.x)
        has_gradient = is_active & column(step.then != "step" for step in steps)
        gradients = has_gradient * torch.stack([gradient_of(case, before[r], r) for r in ranks])
        if algorithm == ALLREDUCE:
            gradients = gradients.mean(0).expand_as(before)
            has_gradient = has_gradient.any().expand_as(has_gradient)
        if "clips" in case.traits:
            gradients = gradients.clamp(-CLIP, CLIP)
        updates = is_active & column(step.fails != "before the update" for step in steps)
        inputs = Inputs(gradients, rates.clone(), has_gradient, updates, loads & (index > 0))
        if algorithm == ASYNCHRONOUS:
            dense.inputs = inputs
            dense.x = dense.x - dense.update()
            continue
        dense.step(inputs)
        if algorithm == ALLREDUCE:
            needs_repair = (missed & is_active).any()
            missed = missed | column(step.fails in IN_THE_STEP for step in steps)
            if needs_repair:
                if len(dense.x[is_active[:, 0]].unique(dim=0)) > 1:
                    take_over(dense, int((is_active.long() + (is_active & ~missed)).argmax()))
                missed = missed & ~is_active
        elif "joins" not in case.traits:
            dense.x = torch.where(is_active, dense.x, before)
    if algorithm == ASYNCHRONOUS:
        return dense.x.mean(0).expand_as(start)
    is_longest = column(len(plan) == index + 1 for plan in plans)
    return torch.where(is_longest & column(loads_last), loaded_weights(case), dense.x)


def take_over(dense, root):
    dense.x = dense.x[root].expand_as(dense.x)
    dense.velocity = dense.velocity[root].expand_as(dense.x)


def check(seed, folder):
    """Return how the case has ended."""
    case = draw_case(seed)
    shares_memory = "0" if "streams" in case.traits else "1"
    results = [None] * case.size  # `simulate` drops the result of a rank that leaves early

    def main():
        results[bf.rank()] = run_rank(case, folder)

    with mock.patch.dict(os.environ, BLUEFOG_SHARED_MEMORY=shares_memory):
        bf.simulate(
            main,
            case.size,
            ranks_per_machine=case.ranks_per_machine,
            faults=[] if "continues" in case.traits else None,
        )
    skips = [[each.then == "skip" for each in iterations] for iterations in case.script]
    if not all(isinstance(result, torch.Tensor) for result in results):
        if "continues" in case.traits:  # The ranks that have raised leave, and others may go on.
            results = [each for each in results if not isinstance(each, torch.Tensor)]
        assert all(isinstance(result, bf.BluefogError) for result in results), results
        # Only a rank that leaves out a step, outside `join`, gives a reason for an error.
        assert any(map(any, skips)) and "joins" not in case.traits, results
        assert not any(isinstance(result, bf.StallError) for result in results), results
        return "error"
    expected, counts = expected_result(case), [ITERATIONS - sum(each) for each in skips]
    if case.options["algorithm"] == ALLREDUCE and "joins" in case.traits and len(set(counts)) > 1:
        expected = expected[counts.index(max(counts))].expand_as(expected)
    torch.testing.assert_close(torch.stack(results), expected, rtol=1e-8, atol=1e-8)
    return "result"


def check_all(seeds, folder):
    endings = collections.Counter()
    for seed in seeds:
        try:
            endings[check(seed, folder)] += 1
        except BaseException as error:
            error.add_note(f"Seed {seed}: {draw_case(seed)}")
            raise
    assert endings["result"] > endings["error"] > 0
    return endings


def test_every_run_ends_with_the_dense_result_or_with_an_error_on_all_ranks(tmp_path):
    check_all([*range(50), 4393, 5422], tmp_path)


@pytest.mark.stress
@pytest.mark.timeout(3600)
def test_the_same_at_length(tmp_path):
    print(check_all(range(50, 10_000), tmp_path))
