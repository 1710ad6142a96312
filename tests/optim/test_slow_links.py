"""The message about training that mostly waits for its links."""

from types import SimpleNamespace

import pytest
from bluefog_lite.optim.watch.slow_links import WaitMonitor

import bluefog_lite as bf
from benchmarks import namespaces
from bluefog_lite.optim.gossip.codecs import Identity
from bluefog_lite.optim.plan import Plan
from tests.support import jobs, parts

SCRIPT = """
import sys, time, torch, bluefog_lite as bf
from bluefog_lite.optim.watch import slow_links
slow_links._WINDOW_SECONDS = 0.1
bf.init(timeout=60)
auto = {"compression": "auto"}  # With local_steps=1 it has to wait, but must not advise itself.
for options, pause in [({}, 0), (auto, 0), (auto | {"local_steps": 1}, 0), ({"delay": 2}, 0.03)]:
    model = torch.nn.Linear(9, 9)
    optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model, **options)
    for _ in range(28):
        model(torch.ones(9)).sum().backward()
        time.sleep(0.005 + pause * bf.rank())  # A slow peer is not a slow link.
        optimizer.step()
"""
PLAN = Plan(bf.GradientTracking(), Identity())


def step_monitors(shares, steps=40, machines=2, swap_at=None):
    """Step the monitors of ranks that wait for these shares of each second."""
    handlers, now, waited = {}, 0.0, [0.0] * len(shares)

    def monitor(rank):
        control = SimpleNamespace(
            subscribe=lambda kind, handler: handlers.update({rank: handler}),
            send=lambda peer, kind: handlers[peer](rank, {}),
        )
        engine = SimpleNamespace(rank=rank, control=control, clock=lambda: now)
        engine.seconds_waited_outside = lambda local: waited[rank]
        view = SimpleNamespace(machines=range(machines), local=[rank], job_ranks=range(len(shares)))
        made = WaitMonitor(SimpleNamespace(id="", engine=engine, view=view), "optimizer 1", PLAN)
        made.is_done = False
        return made

    monitors = list(map(monitor, range(len(shares))))
    for _ in range(steps):
        now += 1
        shares = shares[::-1] if now == swap_at else shares
        waited = [total + share for total, share in zip(waited, shares, strict=True)]
        for each in monitors:
            each.after_step()


def test_one_message_when_all_ranks_mostly_wait(caplog):
    step_monitors([0.8, 0.6, 0.9])
    (message,) = caplog.messages
    assert "80% of its time" in message and 'compression="auto"' in message


@pytest.mark.parametrize(
    "case", [{"shares": [0.9, 0.9, 0.1]}, {"shares": [0.4] * 3}, {"steps": 5}, {"machines": 1}]
)
def test_no_message_for_a_slow_peer_little_waiting_a_short_run_or_one_machine(caplog, case):
    step_monitors(**{"shares": [0.9] * 3, **case})
    assert not caplog.messages


def test_no_message_if_first_one_rank_is_slow_and_then_another(caplog):
    for swap_at in range(15, 30):
        step_monitors([0.0, 0.8], steps=60, swap_at=swap_at)
    assert not caplog.messages


def test_the_advice_ends_the_waiting_on_a_real_link_with_latency():
    parts.require(namespaces.why_unavailable())
    with namespaces.cluster(2, 50, 50) as cluster:
        bfrun = cluster.bfrun(jobs.BIN / "bfrun", [1, 1])
        job = jobs.run([*bfrun, *jobs.warm("-c", SCRIPT)])
    assert job.returncode == 0, job.stderr
    (advice,) = (line for line in job.stderr.splitlines() if "waiting for the links" in line)
    choice, _ = (line for line in job.stderr.splitlines() if "has chosen" in line)
    assert 'compression="auto"' in advice and "delay=" in choice
