"""A topology, a rule, a codec and a transport, each added by one entry as architecture.md says."""

import contextlib
import socket

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.compute.buffer import EMPTY
from bluefog_lite.optim.gossip.codecs import CODECS
from bluefog_lite.optim.gossip.round import Codec, device_of
from bluefog_lite.optim.plan import RULES
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.runtime.settings import NETWORK_BACKENDS
from bluefog_lite.topology import families
from bluefog_lite.topology.named import FAMILIES, Family
from bluefog_lite.transport.base import MAX_BODY_BYTES, MAX_HEAD_BYTES, Transport
from tests.support.forked import Ranks


class Datagrams(Transport):
    """Good for one host and a few frames, as it waits when a peer's queue is full."""

    def __init__(self, rank):
        super().__init__()
        self.rank = rank
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind("")
        self.address = self.socket.getsockname().decode()

    def send(self, peer, head, body=EMPTY):
        with contextlib.suppress(ConnectionRefusedError):
            self.socket.sendto(bytes([self.rank]) + head + body, self.addresses[peer])

    def poll(self):
        arrivals = []
        with contextlib.suppress(BlockingIOError):
            while frame := self.socket.recv(
                1 + MAX_HEAD_BYTES + MAX_BODY_BYTES, socket.MSG_DONTWAIT
            ):
                arrivals.append((frame[0], frame[1:]))
        return arrivals

    def max_sleep(self, idle):
        return 1e-3

    def close(self):
        self.socket.close()


class DatagramNetwork(NetworkBackend):
    def __init__(self, options):
        self.transport = Datagrams(options.endpoint)

    def listen(self, file):
        return self.transport


class MixTwice(bf.UpdateRule):
    def step(self, step):
        step.adapt()
        step.mix_(step.parameters)
        step.mix_(step.parameters)


class WholeNumbers(Codec):
    """Sends each value rounded to a whole number, in one byte."""

    def start(self, bucket, round):
        own = bucket.flat_on(device_of(bucket)).round()

        def apply(received, weights):
            for row, weight in zip(received, weights, strict=True):
                bucket.add_flat(row - own, weight)

        return round.exchange(own.to(torch.int8)[None], apply)


def register(rank):
    FAMILIES["skip"] = Family(
        "to the rank two above", lambda n, *_: [bf.topology.Round(n, families.circulant(n, [2]))]
    )
    RULES["mix_twice"] = MixTwice
    NETWORK_BACKENDS["datagrams"] = f"{__name__}:DatagramNetwork"


def one_step():
    model = torch.nn.Linear(1, 20_000, bias=False)
    torch.nn.init.constant_(model.weight, 4 ** bf.rank())
    inner = torch.optim.SGD(model.parameters(), lr=0)
    options = {"algorithm": "mix_twice", "topology": "skip", "broadcast": False}
    bf.DistributedOptimizer(inner, model, **options).step()
    return model.weight.unique().item()


def test_all_three_at_once(tmp_path):
    place = {"rendezvous": f"file://{tmp_path}", "backend": "datagrams"}
    with Ranks(one_step, 3, register, {"BLUEFOG_SHARED_MEMORY": "0"}, **place) as ranks:
        assert ranks.outcomes(range(3)) == pytest.approx([25 / 4, 37 / 4, 22 / 4])


@pytest.mark.parametrize("algorithm", ["awc", "atc"])
@pytest.mark.parametrize(
    ("hierarchical", "expected"),
    [
        (False, [4.25, 4.25, 4.375, 4.125]),  # The rounded values 0, 2, 5 and 9 have the mean 4.
        (True, [4.25, 4.25, 4.25, 4.25]),  # The machines' means, 1.25 and 7.25, round to 1 and 7.
    ],
)
def test_a_codec(monkeypatch, algorithm, hierarchical, expected):
    monkeypatch.setitem(CODECS, "whole", WholeNumbers)

    def main():
        model = torch.nn.Linear(1, 10, bias=False)
        torch.nn.init.constant_(model.weight, [0.25, 2.25, 5.375, 9.125][bf.rank()])
        inner = torch.optim.SGD(model.parameters(), lr=0)
        options = {"algorithm": algorithm, "hierarchical": hierarchical, "topology": "full"}
        optimizer = bf.DistributedOptimizer(
            inner, model, compression="whole", broadcast=False, **options
        )
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        return model.weight.unique().item()

    assert bf.simulate(main, 4, ranks_per_machine=2) == expected
