"""A small blocking average, with no operation to set up and no copy of what arrives.

It sends the very messages that the engine would, so a peer need not take it too. If each source's
message is the next in its ring, with the expected header, it is mixed where it lies. Whatever
else happens is left to the engine, which takes the call over.
"""

from collections.abc import Sequence

import torch

from bluefog_lite.compute.buffer import view_at
from bluefog_lite.compute.mixing import Factors
from bluefog_lite.engine import frames
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.link import MESSAGE_COST


class Shortcut:
    """For one set of peers and weights. The inputs are the sources, with ours at `position`."""

    def __init__(
        self,
        engine: Engine,
        destinations: Sequence[int],
        sources: Sequence[int],
        position: int,
        factors: Factors,
        addressed: bool,
    ) -> None:
        self._engine = engine
        self._destinations = destinations
        self._out = [engine.link(peer) for peer in destinations]
        self._in = [engine.link(peer) for peer in sources]
        self._position = position
        self._factors = factors
        self._addressed = addressed

    def average(self, key: str, description: str, tensor: torch.Tensor) -> torch.Tensor | bool:
        """The result, or else whether the messages were sent. Hold the engine's lock."""
        engine, nbytes = self._engine, tensor.nbytes
        count = engine.counts.get(key, 0) + 1
        identity, cost = (key, count), nbytes + MESSAGE_COST
        if identity in engine.early or engine.stalls.is_alert:
            return False
        for link in self._out:
            if link.credit < cost:
                return False

        label = frames.make_label(key, description)
        head = (
            frames.HEADER.pack(
                frames.INLINE, self._addressed, len(label), 0, count, nbytes, 0, 0, 1.0
            )
            + label
        )
        own = view_at(tensor.data_ptr(), nbytes)
        engine.counts[key] = count  # an interrupt from here on uses it up
        for link in self._out:
            link.credit -= cost
            link.transport.send(link.peer, head, own)
        result = torch.empty_like(tensor)

        inputs = []
        for link in self._in:
            body = link.transport.peek(link.peer, head)
            if body is None:
                engine.counts[key] = count - 1
                return True
            inputs.append(body)
        inputs.insert(self._position, own)
        engine.mixer.mix(view_at(result.data_ptr(), nbytes), inputs, self._factors, tensor.dtype)
        for link in self._in:
            link.transport.skip(link.peer)
            link.repay(nbytes)
        engine.history.append((identity, description, self._destinations))
        return result
