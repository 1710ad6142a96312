"""Every synchronous rule as a dense equation, in which row i belongs to rank i.

A rank may lack a gradient, miss its update or have other weights loaded in any step.
"""

import itertools
from dataclasses import dataclass

import networkx as nx
import numpy as np
import torch

import bluefog_lite as bf
from tests.support.quantizing import FORMATS, quantized

MOMENTUM, OUTER_RATE, OUTER_MOMENTUM = 0.5, 0.7, 0.9


def nesterov(parameters):
    return torch.optim.SGD(parameters, lr=OUTER_RATE, momentum=OUTER_MOMENTUM, nesterov=True)


def unbalanced(size):
    """A directed ring, in which rank 0 also sends to all others."""
    ring = [(rank, (rank + 1) % size) for rank in range(size)]
    return nx.DiGraph(ring + [(0, rank) for rank in range(1, size)])


@dataclass
class Inputs:
    """One step. All but `gradients` are columns, with an entry for each rank."""

    gradients: torch.Tensor  # zero where a rank has none
    rates: torch.Tensor
    has_gradient: torch.Tensor
    updates: torch.Tensor  # False where the inner optimizer does not run
    is_replaced: torch.Tensor


class Dense:
    def __init__(self, x, options, machines):
        self.x, self.options, self.machines, self.steps = x, options, machines, 0
        self.velocity, self.memory = torch.zeros_like(x), torch.zeros_like(x)
        self.anchor, self.weights, self.last_rates = None, torch.ones_like(x[:, :1]), 0
        self.was_replaced = torch.zeros(len(x), 1, dtype=torch.bool)
        self.moves = 0
        self.references = {}  # By the sender and the receiver.
        self.origins, self.missing, self.renewed = list(x), {}, set()

    def step(self, inputs):
        self.inputs = inputs
        self.round, left = divmod(self.steps, self.options.get("local_steps", 1))
        self.communicates = left + 1 == self.options.get("local_steps", 1)
        self.was_replaced |= inputs.is_replaced
        name, compression = self.options["algorithm"], self.options.get("compression")
        if isinstance(compression, bf.Compressor):
            name = "atc"
        self.period = self.options.get("local_steps", 1)
        self.x = getattr(self, name)(self.x, inputs.gradients, self.matrix())
        self.steps += 1

    def is_global_round(self):
        return (self.round + 1) % self.options.get("global_average_every", np.inf) == 0

    def matrix(self):
        size, topology = len(self.x), self.options.get("topology", "full")
        if not self.communicates:
            return torch.eye(size).double()
        is_diloco = "outer_optimizer" in self.options and "compression" not in self.options
        if self.is_global_round() or (topology == "full" and is_diloco):
            return torch.full((size, size), 1 / size, dtype=torch.float64)
        if isinstance(topology, nx.DiGraph):
            links = nx.to_numpy_array(topology, range(size)).T + np.eye(size)
            return torch.tensor(links / links.sum(0))
        if not self.options.get("hierarchical"):
            return torch.tensor(bf.topology.build(topology, size).matrix(self.round))
        members = np.eye(max(self.machines) + 1)[self.machines]
        sizes, identity = members.sum(0)[:, None], np.eye(members.shape[1])
        between = bf.topology.build(topology, len(sizes)).matrix(self.round)
        between = identity + sizes.min() / sizes * (between - identity)
        return torch.tensor(members @ between @ (members.T / sizes))

    def update(self, direction=None, momentum=MOMENTUM):
        """What SGD subtracts. A rule that hands it a direction does so with no gradient too."""
        runs = self.inputs.updates & (self.inputs.has_gradient | (direction is not None))
        direction = self.inputs.gradients if direction is None else direction
        self.velocity = torch.where(runs, momentum * self.velocity + direction, self.velocity)
        return runs * self.inputs.rates * self.velocity

    def correction(self, x, w):
        compression = self.options.get("compression")
        if compression is None or not self.is_compressed_round():
            return w @ x - x
        mean = self.machine_means(x)
        if compression == "bf16":
            sent = mean.bfloat16().double()
            return mean - x + w @ sent - sent
        change = (self.by_choco if isinstance(compression, bf.Compressor) else self.by_links)(
            mean, w
        )
        self.was_replaced.fill_(False)
        return mean - x + change

    def slices(self, length):
        count = min(len(self.peers_of(rank)) for rank in range(len(self.x)))
        return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]

    def by_links(self, x, w):
        form, kept = FORMATS.get(self.options["compression"], (8, 256)), self.references
        change, nodes = (
            torch.zeros_like(x),
            sorted({tuple(self.peers_of(r)) for r in range(len(x))}),
        )
        for rank in self.was_replaced.nonzero()[:, 0].tolist():
            self.origins[rank] = None if rank in self.renewed else x[rank]
            self.renewed.add(rank)
            for peer in range(len(x)):
                kept.pop((rank, peer), None)
        for index, part in enumerate(self.slices(x.shape[1])):
            for first, second in itertools.combinations(nodes, 2):
                i, j = first[index], second[index]
                if not w[i, j]:
                    continue
                for a, b in {(i, j), (j, i)} - kept.keys():
                    kept[a, b] = None if self.origins[a] is None else self.origins[a][part]
                    self.missing[a, b] = False
                qi, qj = self.by_link(i, j, x[i, part], x[j, part], form)
                change[list(first), part] += w[i, list(second)].sum() * (qj - qi)
                change[list(second), part] += w[j, list(first)].sum() * (qi - qj)
        return change

    def by_link(self, i, j, xi, xj, form):
        """Return what the two ends mix."""
        kept, missing, links = self.references, self.missing, [(i, j), (j, i)]
        if ((i, j) in missing) != ((j, i) in missing):
            kept[i, j] = kept[j, i] = None
            missing[i, j] = missing[j, i] = False
            return 0, 0
        (r, other), lacks = map(kept.get, links), [missing.pop(each, False) for each in links]
        is_offer = all(each is False for each in lacks)
        if r is not None and other is not None and is_offer and torch.equal(r, other):
            qi, qj = quantized(xi - r, *form), quantized(xj - r, *form)
            kept[i, j] = kept[j, i] = r + (qi + qj) / 2
            return qi, qj
        turn = torch.arange(len(xi)) // 2048 % 2 == 0
        by_i, by_j = turn & lacks[0] | (r is None), ~turn & lacks[1] | (other is None)
        sent = torch.where(by_i & by_j, (xi + xj) / 2, torch.where(by_i, xi, xj))
        for link, draft in zip(links, (r, other), strict=True):
            kept[link] = torch.where(by_i | by_j, sent, 0 if draft is None else draft)
        pieces = (kept[i, j] != kept[j, i]).split(2048)
        if (differs := torch.cat([each.any().expand(len(each)) for each in pieces])).any():
            missing[i, j] = missing[j, i] = differs
        return xi * (by_i & by_j), xj * (by_i & by_j)

    def by_choco(self, x, w):
        compressor = self.options["compression"]
        for rank in range(len(x)):
            for sender, columns in zip(self.peers_of(rank), self.slices(x.shape[1]), strict=False):
                residual = x[rank, columns] - self.memory[rank, columns]
                coarse = compressor.decompress(compressor.compress(residual), residual)
                self.memory[rank, columns] += residual if self.was_replaced[sender] else coarse
        return compressor.gamma * (w @ self.memory - self.memory)

    def is_compressed_round(self):
        return self.communicates and not self.is_global_round()

    def peers_of(self, rank):
        """The ranks that average exactly with this rank before anything is compressed."""
        if not self.options.get("hierarchical"):
            return [rank]
        return [r for r, machine in enumerate(self.machines) if machine == self.machines[rank]]

    def machine_means(self, x):
        return torch.stack([x[self.peers_of(rank)].mean(0) for rank in range(len(x))])

    def awc(self, x, g, w):
        return x + self.correction(x, w) - self.update()

    def atc(self, x, g, w):
        x = x - self.update()
        return x + self.correction(x, w)

    def gradient_allreduce(self, x, g, w):
        return x - self.update()

    def exact_diffusion(self, x, g, w):
        rates = self.inputs.rates
        self.memory *= torch.where(rates < self.last_rates, rates / self.last_rates, 1)
        self.last_rates, adapted = rates, x - self.update()
        pull = (w @ (adapted + self.memory) - (adapted + self.memory)) / 2
        x, self.memory = adapted + self.memory + pull, self.memory + pull / (2 * self.period - 1)
        return x

    def gradient_tracking(self, x, g, w):
        tracked = self.memory + g
        self.memory = w @ tracked - g
        return w @ (x - self.update(tracked))

    def push_sum(self, x, g, w, tracked=None):
        mass, self.weights = w @ (self.weights * x - self.update(tracked)), w @ self.weights
        return mass / self.weights

    def push_diging(self, x, g, w):
        tracked = self.memory + g
        self.memory = w @ tracked - g
        return self.push_sum(x, g, w, tracked)

    def quasi_global_momentum(self, x, g, w):
        new = w @ (x - self.update(g + MOMENTUM * self.memory, momentum=0))
        self.moves += (x - new) / self.inputs.rates / self.period
        if self.communicates:
            self.memory, self.moves = MOMENTUM * self.memory + (1 - MOMENTUM) * self.moves, 0
        return new

    def decentlam(self, x, g, w):
        new = w @ (x - self.update(momentum=0))
        self.moves += (x - new) / self.inputs.rates / self.period
        if self.communicates:
            new = new - self.period * self.inputs.rates * MOMENTUM * self.memory
            self.memory, self.moves = MOMENTUM * self.memory + self.moves, 0
        return new


class DenseStreaming(Dense):
    """Late exchanges. Each fragment is some columns of X, with a `Dense` for its codec's state."""

    def __init__(self, x, options, machines):
        super().__init__(x, options, machines)
        self.has_outer = "outer_optimizer" in options
        is_early = options["algorithm"] == "awc" and not self.has_outer
        self.delay = options.get("delay", 0) + is_early
        self.period = max(options.get("local_steps", 1), self.delay)
        self.columns = torch.arange(x.shape[1]).tensor_split(options.get("fragments", 1))
        self.codecs = [Dense(x[:, each], options, machines) for each in self.columns]
        self.pending = {}  # By the step and the fragment.

    def step(self, inputs):
        self.inputs, self.steps, is_new = inputs, self.steps + 1, inputs.is_replaced
        self.anchor = self.x if self.anchor is None else torch.where(is_new, self.x, self.anchor)
        self.x, self.anchor = self.x - self.update(), self.anchor.clone()
        for number, codec in enumerate(self.codecs):
            codec.was_replaced |= is_new
            codec.is_loaded = is_new | getattr(codec, "is_loaded", False)
            self.apply(number)
            offset = int(np.ceil((number + 1) * self.period / len(self.codecs)))
            if self.steps >= offset and (self.steps - offset) % self.period == 0:
                codec.round, codec.communicates = (self.steps - offset) // self.period, True
                self.start(number, codec)
                self.apply(number)

    def start(self, number, codec):
        part = slice(None), self.columns[number]
        if self.has_outer:
            change = self.anchor[part] - self.x[part]
            self.memory[part] = OUTER_MOMENTUM * self.memory[part] * ~codec.is_loaded + change
            self.anchor[part] -= OUTER_RATE * (change + OUTER_MOMENTUM * self.memory[part])
            self.x[part] = self.anchor[part]
        codec.is_loaded = False
        change = codec.correction(self.x[part], codec.matrix())
        self.pending[self.steps + self.delay, number] = self.share(codec) * change

    def share(self, codec):
        """An outer optimizer takes as much of a round as leaves W no negative eigenvalue."""
        if not self.has_outer:
            return 1
        share, topology = 0.9 if self.delay == self.period else 1, self.options["topology"]
        if codec.is_global_round() or topology == "full":
            return share
        size = max(self.machines) + 1 if self.options.get("hierarchical") else len(self.x)
        w = bf.topology.build(topology, size).matrix(codec.round)
        lowest = np.linalg.eigvals(w).real.min() if (w == w.T).all() else 2 * w.diagonal().min() - 1
        return share / (1 - min(lowest.round(9), 0))

    def apply(self, number):
        if (change := self.pending.pop((self.steps, number), None)) is not None:
            change = change * torch.as_tensor(self.codecs[number].is_loaded).logical_not()
            self.x[:, self.columns[number]] += change
            self.anchor[:, self.columns[number]] += change


def dense_model(x, options, machines):
    is_late = {"delay", "fragments", "outer_optimizer"} & options.keys()
    return (DenseStreaming if is_late else Dense)(x, options, machines)
