"""Engines on one thread, whose frames and time move only when a test says so."""

from collections import Counter

import torch

from bluefog_lite.compute.buffer import EMPTY, Buffer, bytes_of
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.task import Exchange, Mix, Task
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.transport.base import Router, Transport

TICK = 0.25


class Wire(Transport):
    def __init__(self, cluster, rank):
        super().__init__()
        self.cluster, self.rank, self.inbox = cluster, rank, []

    def send(self, peer, head, body=EMPTY):
        self.cluster.frames[self.rank, head[0]] += 1
        self.cluster.wires[peer].inbox.append((self.rank, head + body))

    def poll(self):
        arrivals, self.inbox = self.inbox, []
        return arrivals

    def sleep(self, seconds, idle):
        """A rank that blocks lets time pass for the others."""
        if seconds:
            self.cluster.run(TICK)

    def close(self):
        pass


class Cluster:
    """`frames` counts the frames sent, by rank and kind. A rank in `frozen` is never polled."""

    def __init__(self, size):
        self.now, self.frames, self.frozen = 0.0, Counter(), set()
        self.wires = [Wire(self, rank) for rank in range(size)]
        self.engines = [
            Engine(rank, size, Router(wire), Pool(), Mixer(), lambda: self.now, threaded=False)
            for rank, wire in enumerate(self.wires)
        ]

    def run(self, seconds=0.0):
        """Deliver all frames, and go on doing so while the clock advances by `seconds`."""
        until = self.now + seconds
        while True:
            while self._step_all():
                pass
            if self.now >= until:
                return
            self.now += TICK

    def _step_all(self):
        awake = [engine for engine in self.engines if engine.rank not in self.frozen]
        for engine in awake:
            engine.progress.poll_once()
        return any(self.wires[each.rank].inbox or each._matcher.runnable for each in awake)

    def disconnect(self, rank):
        self.frozen.add(rank)
        for wire in self.wires:
            wire.inbox.append((rank, None))

    def start(self, rank, value=1.0, to=(), sources=(), length=4, key=OpKey(), awaited=True):  # noqa: B008
        """Start an operation whose result is the sum of `value` and the values of the sources."""
        operation = self.engines[rank].start(key, sum_task(value, to, sources, length))
        operation.is_awaited = awaited
        return operation


def sum_task(value, to, sources, length=4):
    own, out = torch.full((length,), float(value)), torch.empty(length)
    payload, weights = Buffer(bytes_of(own), own), ((1.0,) * (len(sources) + 1), 1.0)
    sink = Mix(Buffer(bytes_of(out), out), payload, 0, weights, [(own.dtype, own.nbytes)])
    exchange = Exchange([(peer, payload, 1.0) for peer in to], sources, sink)
    exchange.substitute = payload, 0
    return Task(f"sum of {length}", [exchange], lambda: out.unique().item())
