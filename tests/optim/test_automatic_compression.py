"""`compression="auto"`. The simulator's links take no time, so the tests state their speed."""

import contextlib
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import bluefog_lite as bf
from bluefog_lite.optim.auto import trial
from tests.support.data import of_rank, same
from tests.support.training import ALLREDUCE, bytes_sent, flat, network, seeded, train

EXACT = {"algorithm": ALLREDUCE, "compression": None}
FAST, SLOW, SLOWER, SLOWEST = 0.01, 14, 80, 1000


@pytest.fixture
def links(monkeypatch):
    """Let a step compute for a second, and one float32 model take `links.seconds` to send."""

    def time_links(group, live, model_bytes, gpu):
        real(group, live, model_bytes, gpu)
        time_links.calls += 1
        return model_bytes / time_links.seconds, time_links.latency

    def after_step(timer):
        timer.samples.append((1.0, 0.6, 1))

    real, time_links.calls, time_links.latency = trial.time_links, 0, 0.0
    monkeypatch.setattr(trial, "time_links", time_links)
    monkeypatch.setattr(trial.StepTimer, "after_step", after_step)
    return time_links


def wrap(model, **options):
    inner = torch.optim.AdamW(model.parameters(), 0.01)
    return bf.DistributedOptimizer(inner, model, compression="auto", **options)


def chosen(optimizer):
    choice = optimizer.state_dict()["bluefog"]["choice"]
    return choice["options"] if choice["is_made"] else None


def run(steps=6, **options):
    model = network(bf.rank())
    train(model, optimizer := wrap(model, **options), range(steps), bf.rank())
    return model, optimizer


@pytest.mark.parametrize(
    ("seconds", "latency", "expected"),
    [
        (FAST, 0, EXACT),
        (0.3, 0, {"algorithm": ALLREDUCE, "compression": "8bit"}),
        (1.5, 0, {"algorithm": ALLREDUCE, "compression": "4bit"}),
        (SLOW, 0, {"compression": "1bit", "topology": "full"}),
        (44, 0, {"compression": "1bit", "topology": None, "delay": None}),
        (SLOW, 0.5, {"compression": "1bit", "delay": 1}),
        (SLOWEST, 0, {"topology": "full", "local_steps": 30}),
    ],
)
def test_slower_links_get_lower_rungs_and_one_message(links, caplog, seconds, latency, expected):
    links.seconds, links.latency = seconds, latency
    first, *others = bf.simulate(lambda: chosen(run(4)[1]), 4)
    assert {name: first.get(name) for name in expected} == expected and others == [first] * 3
    (message,) = caplog.messages
    assert f"compression={first['compression']!r}".replace("'", '"') in message.splitlines()[0]
    assert "computes for 1000 ms" in message


@pytest.mark.parametrize(
    ("has_muon", "work", "is_low_rank"), [(False, 0, True), (True, 0, False), (False, 9, False)]
)
def test_low_rank_is_chosen_unless_the_optimizer_or_its_own_time_rules_it_out(
    links, monkeypatch, has_muon, work, is_low_rank
):
    class Muon(torch.optim.SGD):
        pass

    def main():
        model = seeded(nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(2))))
        inner = [torch.optim.AdamW(model[0].parameters(), 0.01)]
        inner.append((Muon if has_muon else torch.optim.SGD)(model[1].parameters(), 0.01))
        optimizer = bf.DistributedOptimizer(inner, model, compression="auto")
        inputs = of_rank(bf.rank(), 8, 128).float()
        train(model, optimizer, range(3), loss=lambda: model(inputs).square().mean())
        same(flat(model), bf.broadcast(flat(model), 0))  # The timing has changed nothing.
        train(model, optimizer, range(2), loss=lambda: model(inputs).square().mean())
        return chosen(optimizer)["compression"].startswith("lowrank")

    links.seconds, real = SLOWER, trial.time_low_rank
    monkeypatch.setattr(trial, "time_low_rank", lambda *arguments: real(*arguments) + work)
    assert bf.simulate(main, 3) == [is_low_rank] * 3


def test_the_simulators_own_links_get_the_first_rung():
    assert bf.simulate(lambda: chosen(run(4)[1]), 3) == [EXACT] * 3


@pytest.mark.parametrize("seconds", [SLOW, SLOWER, SLOWEST])
@pytest.mark.parametrize("options", [{}, {"algorithm": "awc"}])
def test_the_change_of_rung_sends_no_model_and_training_goes_on(links, seconds, options):
    links.seconds = seconds

    def main():
        model = seeded(nn.Sequential(*(nn.Linear(64, 64) for _ in range(5))))
        optimizer, inputs = wrap(model, **options), of_rank(bf.rank(), 8, 64).float()
        losses, sent = [], []
        for step in range(34):
            train(model, optimizer, [step], loss=lambda: model(inputs).square().mean())
            losses.append(model.eval()(inputs).square().mean().item())
            model.train()
            sent.append(bytes_sent())
        assert optimizer.steps_taken == 34 and losses[-1] < losses[2] / 2
        rounds = 31 // chosen(optimizer).get("local_steps", 1) + 1
        assert 0 < sent[-1] - sent[2] < 0.15 * rounds * 4 * len(flat(model))

    bf.simulate(main, 3)


@pytest.mark.parametrize(
    ("seconds", "options", "check"),
    [
        (FAST, {"algorithm": "atc"}, lambda x: type(x.rule).__name__ == "AdaptThenCombine"),
        (FAST, {"algorithm": "awc"}, lambda x: x.overlaps and x.codec.is_exact),
        (FAST, {"topology": "ring"}, lambda x: x.overlaps),
        (FAST, {"local_steps": 4}, lambda x: x.period == 4),
        (FAST, {"deadline": 9}, lambda x: x.deadline == 9),
        (SLOWEST, {"local_steps": 1}, lambda x: x.period == 1 and not x.codec.is_exact),
        (SLOWEST, {"delay": 0}, lambda x: x.lag == 0 and x.period > 1),
        (SLOWEST, {"algorithm": ALLREDUCE}, lambda x: x.rule.averages_gradients),
        (SLOWEST, {"topology": "directed_ring"}, lambda x: x.codec.is_exact),
        (SLOWEST, {"hierarchical": True}, lambda x: x.hierarchical),
        (SLOWEST, {"algorithm": "async_push_sum"}, lambda x: x.codec.is_exact),
    ],
)
def test_other_options_narrow_the_ladder(links, seconds, options, check):
    links.seconds = seconds

    def main():
        optimizer = run(**options)[1]
        return chosen(optimizer) is not None and check(optimizer._plan)

    assert all(bf.simulate(main, 4, ranks_per_machine=2))


def test_the_jobs_topology_and_replicas_that_differ_rule_out_gradient_means(links):
    links.seconds = FAST

    def main():
        assert chosen(run(broadcast=False)[1]) == {"compression": None}
        group = bf.new_group([0, 1] if bf.rank() < 2 else [2])
        assert chosen(run(group=group)[1]) == EXACT
        bf.set_topology("ring")
        assert chosen(run()[1]) == {"compression": None}
        assert chosen(run(algorithm=ALLREDUCE)[1]) == EXACT
        with pytest.raises(ValueError, match="gradient_allreduce takes no local_steps"):
            run(algorithm=ALLREDUCE, local_steps=2)

    bf.simulate(main, 3)


@pytest.mark.parametrize("seconds", [FAST, SLOW, SLOWER, 300])
def test_a_checkpoint_keeps_the_choice_unless_the_job_is_resized(links, seconds, tmp_path):
    def first():
        model, optimizer = run()
        bf.save_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, range(6, 13), bf.rank())
        return chosen(optimizer), flat(model)

    def resumed():
        optimizer = wrap(model := network(7))
        with warnings.catch_warnings(action="ignore"):
            bf.load_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, range(optimizer.steps_taken, 13), bf.rank())
        return chosen(optimizer), flat(model)

    links.seconds = seconds
    choice, values = bf.simulate(first, 2)[1]
    links.seconds, links.calls = FAST, 0
    again = bf.simulate(resumed, 2)[1]
    assert again[0] == choice and not links.calls
    same(again[1], values)
    assert bf.simulate(resumed, 3)[2][0] == EXACT


def test_the_survivors_of_a_loss_resume_with_their_choice(links, tmp_path):
    def first():
        model, optimizer = run(20)
        bf.save_checkpoint(tmp_path, model, optimizer)
        assert bf.live_ranks() == [0, 2]
        return chosen(optimizer)

    def resumed():
        bf.load_checkpoint(tmp_path, model := network(), optimizer := wrap(model))
        return chosen(optimizer)

    links.seconds = SLOW
    choice = bf.simulate(first, 3, faults=[bf.Fault("kill", rank=1, after_messages=60)])[0]
    assert choice and bf.simulate(resumed, 2) == [choice] * 2


def test_a_run_from_before_the_gain_gets_none_from_a_later_choice(links):
    def main():
        state = run(1)[1].state_dict()
        for key in ("choice", "corrections", "own corrections"):
            del state["bluefog"][key]
        (optimizer := wrap(model := network())).load_state_dict(state)
        train(model, optimizer, range(12), bf.rank())
        return chosen(optimizer)["compression"], optimizer.gossip_stats()["gain"]

    links.seconds = SLOW
    assert bf.simulate(main, 2) == [("1bit", 1)] * 2


@pytest.mark.parametrize("seconds", [FAST, SLOWER])
@pytest.mark.parametrize("kind", ["join", "kill"])
def test_ranks_come_and_go_during_the_trial_and_after_it(links, seconds, kind):
    def main():
        optimizer = wrap(model := network(bf.rank()))
        train(model, optimizer, range(optimizer.steps_taken, 24), bf.rank())
        return chosen(optimizer), optimizer.steps_taken

    links.seconds = seconds
    for messages in (14, 30, 60):
        results = bf.simulate(main, 3, faults=[bf.Fault(kind, rank=2, after_messages=messages)])
        assert results[0][0] and results[1:] == [results[0], results[0] if kind == "join" else None]


@pytest.mark.parametrize("seconds", [FAST, SLOWER])
@pytest.mark.parametrize("batches", [(8, 1), (8, 3), (8, 5), (2, 1)])
def test_the_trial_ends_within_a_join(links, seconds, batches):
    def main():
        optimizer = wrap(model := network(bf.rank()))
        for _ in range(2):
            with optimizer.join():
                train(model, optimizer, range(batches[bf.rank()]), bf.rank())
        return chosen(optimizer), optimizer.steps_taken

    links.seconds = seconds
    first, second = bf.simulate(main, 2)
    assert first == second and first[0] and first[1] == 2 * batches[0]


def test_the_timer_counts_passes_and_closures_but_no_waiting(monkeypatch):
    def main():
        now, model = [0.0], network()
        monkeypatch.setattr(trial, "_TRIAL_STEPS", 9)
        optimizer = wrap(model)
        timer, averager = optimizer._choice._timer, optimizer._synchronizer._averager

        def spend(seconds, result=None):
            now[0] += seconds
            return result

        timer._now, timer._start, finish = lambda: now[0], 0.0, averager.finish
        averager.finish = lambda status: spend(100, finish(status))
        model[0].weight.register_hook(lambda gradient: spend(2, gradient))

        def one_pass():
            spend(1, model(torch.ones(3).double())).sum().backward()

        for block in (optimizer.no_sync, contextlib.nullcontext):
            with block():
                one_pass()
            one_pass()
            optimizer.step()
        optimizer.step(one_pass)
        return timer.samples

    assert bf.simulate(main, 1) == [[(6, 2, 1), (6, 2, 2), (3, 2, 1)]]


def test_a_dropped_optimizer_is_freed_at_once(links):
    def main():
        gc.disable()
        try:
            _, optimizer = run()
            references = [weakref.ref(optimizer), weakref.ref(optimizer._synchronizer)]
            del optimizer
            return [each() for each in references]
        finally:
            gc.enable()

    links.seconds = SLOW
    assert bf.simulate(main, 2) == [[None, None]] * 2


def test_a_job_with_gradient_means_measures_again_when_it_grows(links):
    def main():
        optimizer, seen = wrap(model := network(bf.rank())), []
        for step in range(optimizer.steps_taken, 30):
            train(model, optimizer, [step], bf.rank())
            links.seconds = FAST if len(bf.live_ranks()) == 2 else SLOWER
            seen.append(chosen(optimizer))
        return seen

    first, _, late = bf.simulate(main, 3, faults=[bf.Fault("join", rank=2, after_messages=150)])
    assert EXACT in first and first[-1] == late[-1] and late[-1]["compression"] == "1bit"
