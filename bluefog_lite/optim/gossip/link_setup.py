"""How the two ends of a new link come to the same reference.

Each end has a draft of the reference, which is cut into pieces. Its message has a hash of each
piece, and its present values for some of them, in the reference's format. For each piece:

- If neither end has sent it, the drafts stand, provided that their hashes are equal.
- If one end has sent it, both take those values.
- If both have, they mix those values, which keeps the mean, and take their average.

So equal weights cost only the hashes. Otherwise the ends take turns with the pieces, and each sends
8 bits for each value, over up to four rounds. The reference is as precise as later ones. A coarser
one would drive apart two ends that are closer to each other than to it.
"""

from collections.abc import Collection
from itertools import accumulate
from math import inf

import torch

from bluefog_lite.backends.buckets import Bucket
from bluefog_lite.compute.fixed_point import BLOCK, narrowed, stored_length, widened
from bluefog_lite.optim.gossip.round import device_of
from bluefog_lite.replica.agreement import digest

_MOST_PIECES, _FEWEST_BLOCKS = 256, 8
_LONGEST_PERIOD, _FEWEST_ROUNDS_BETWEEN_LOADS = 4, 32
_SHARES, _QUICKLY_SENT = 8, 1 << 20  # An eighth of the pieces is two bits for each value.
_COLUMNS = 3  # A piece's row in a message has the two halves of its hash, and whether it is sent.


def piece_length(length: int) -> int:
    """Return the number of values in each piece of a reference, except perhaps the last."""
    return BLOCK * max(_FEWEST_BLOCKS, -(-length // (BLOCK * _MOST_PIECES)))


def is_urgent(period: int, rounds_since_last_setup: float = inf) -> bool:
    """Return whether a setup should send and mix every piece at once.

    The cheapest setup misses up to two rounds. That is too many if rounds are rare, or if the
    script replaces its parameters often.
    """
    return period > _LONGEST_PERIOD or rounds_since_last_setup < _FEWEST_ROUNDS_BETWEEN_LOADS


class Pieces:
    """The pieces of a bucket's reference. Working on one at a time needs little memory."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket, length = bucket, bucket.length
        self._wide = torch.promote_types(bucket.dtype, torch.float32)
        self._size = size = piece_length(length)
        self._spans = [(start, min(start + size, length)) for start in range(0, length, size)]
        self._starts = list(accumulate((each.numel() for each in bucket.tensors), initial=0))
        self.all = range(len(self._spans))

    def blank(self) -> torch.Tensor:
        """Return a draft that holds zeros. Only a model in float64 has a wide one."""
        dtype = torch.int16 if self._wide == torch.float32 else self._wide
        length = stored_length(self._bucket.length, dtype)
        return torch.zeros(length, dtype=dtype, device=device_of(self._bucket))

    def present_values(self) -> torch.Tensor:
        """Return a draft that holds the bucket's values."""
        draft = self.blank()
        for index in self.all:
            self._piece(draft, index).copy_(self._values(index, draft))
        return draft

    def most_at_once(self, draft: torch.Tensor) -> int:
        """Return how many pieces one end sends in a round, so that no step takes much longer."""
        return max(-(-len(self.all) // _SHARES), _QUICKLY_SENT // (self._size * draft.itemsize))

    def message(
        self, draft: torch.Tensor, sent: Collection[int], postponed: Collection[int] = ()
    ) -> torch.Tensor:
        """Return the bytes for the peer. Its header is negative, which a checksum never is."""
        numbers = [-draft.itemsize]
        for index in self.all:
            # Two blank drafts would have equal hashes, and so pass for complete.
            hashed = (0, 0) if index in postponed else digest(self._piece(draft, index))
            numbers += [*hashed, index in sent]
        table = torch.tensor(numbers, device=draft.device)
        values = [self._values(index, draft) for index in self.all if index in sent]
        return torch.cat([each.view(torch.uint8) for each in (table, *values)])

    def take(
        self, draft: torch.Tensor, own: torch.Tensor, other: torch.Tensor, weight: float
    ) -> list[int]:
        """Bring two messages into the draft and the bucket. Return the pieces that still differ."""
        missing, change = [], None
        ends = zip(self._spans, self._read(own, draft), self._read(other, draft), strict=True)
        for index, ((start, stop), (own_hash, mine), (other_hash, theirs)) in enumerate(ends):
            if mine is not None and theirs is not None:
                if change is None:
                    change = draft.new_zeros(self._bucket.length, dtype=self._wide)
                mine, theirs = (widened(each, stop - start) for each in (mine, theirs))
                torch.sub(theirs, mine, out=change[start:stop])
                self._piece(draft, index).copy_(narrowed((mine + theirs) * 0.5, draft.dtype))
            elif (values := theirs if mine is None else mine) is not None:
                self._piece(draft, index).copy_(values)
            elif own_hash != other_hash:
                missing.append(index)
        if change is not None:
            self._bucket.add_flat(change, weight)
        return missing

    def rest_of(self, message: torch.Tensor, draft: torch.Tensor) -> torch.Tensor:
        """Return the bytes that have been appended to a message."""
        sent = (values for _, values in self._read(message, draft) if values is not None)
        return message[self._table_bytes() + sum(each.nbytes for each in sent) :]

    def _table_bytes(self) -> int:
        return 8 * (1 + _COLUMNS * len(self.all))

    def _read(
        self, message: torch.Tensor, draft: torch.Tensor
    ) -> list[tuple[list[int], torch.Tensor | None]]:
        """Return the hash of each piece, and its values if the message has them."""
        offset, pieces = self._table_bytes(), list[tuple[list[int], torch.Tensor | None]]()
        rows = message[:offset].view(torch.int64)[1:].view(-1, _COLUMNS).tolist()
        for index, (*hashed, is_sent) in enumerate(rows):
            start, offset = offset, offset + is_sent * self._piece(draft, index).nbytes
            pieces.append((hashed, message[start:offset].view(draft.dtype) if is_sent else None))
        return pieces

    def _piece(self, draft: torch.Tensor, index: int) -> torch.Tensor:
        return draft[index * self._size : (index + 1) * self._size]

    def _values(self, index: int, draft: torch.Tensor) -> torch.Tensor:
        """Return the bucket's values for a piece, in the draft's format."""
        start, stop = self._spans[index]
        parts = [
            _flat_part(tensor.detach(), max(start - first, 0), stop - first)
            for tensor, first in zip(self._bucket.tensors, self._starts, strict=False)
            if first < stop and start < first + tensor.numel()
        ]
        return narrowed(torch.cat([x.to(draft.device, self._wide) for x in parts]), draft.dtype)


def _flat_part(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Return `tensor.flatten()[start:stop]`, without a copy of a whole tensor that has strides."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    row = tensor[0].numel()
    rows = tensor[start // row : -(-stop // row)]
    return rows.reshape(-1)[start % row :][: stop - start]
