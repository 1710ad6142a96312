"""The compressors, which pack a flat tensor into fewer bytes for CHOCO or for link references."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch

from bluefog_lite.compute.fixed_point import widened
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.quantizer import HEADER_BYTES, Quantizer, add_to, runs_in_cuda
from bluefog_lite.compute.scattered import Scattered, finite_part
from bluefog_lite.replica.agreement import checksum

_SAMPLE_STRIDE = 61  # A prime, so that the sample covers all columns of a matrix.
_BLOCK = 256  # This many values share a scale. With more, outliers make `Sign` converge slowly.


class Compressor(ABC):
    """A compressor packs a flat tensor into a smaller message, which may lose information.

    To write a compressor, subclass this class, implement `compress` and `decompress`, and pass an
    instance as the `compression` of `DistributedOptimizer` on every rank. A compressor must keep no
    state of its own, but it may draw random numbers from torch.

    The optimizer compresses only the difference from what the neighbors know already, so what is
    lost in one round is sent in a later one. `gamma` chooses between two methods for that.

    Example:
        >>> class Half(bf.Compressor):
        ...     gamma = 1.0
        ...     def compress(self, flat):
        ...         return [flat.half()]
        ...     def decompress(self, message, like):
        ...         return message[0].to(like.dtype)
        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=1.0)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, compression=Half())
        ...     (model[0] * bf.rank()).backward()  # the gradients are 0 and 1
        ...     optimizer.step()
        ...     return model[0].item()
        >>> bf.simulate(main, 2)
        [-0.5, -0.5]
    """

    gamma: float | None = 0.1
    """The step size of CHOCO (Koloskova et al. 2019), or None to use link references instead.

    CHOCO keeps an estimate E of each rank's parameters, which takes two more copies of the model::

        E ← E + Q(X − E);  X ← X + γ(W − I)E

    Q is compression followed by decompression. γ is above 0 and at most 1, and must be the smaller,
    the more Q loses. CHOCO needs a fixed symmetric topology, which is "hypercube" by default.
    Link references, as under "1bit", work on any symmetric schedule, and keep half a copy per peer.
    """

    _bits = 0.0  # About how many bits travel for each value, if that is known.

    @abstractmethod
    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Pack a tensor into a message.

        Args:
            flat: The 1-D tensor to compress.

        Returns:
            A list of 1-D tensors on the same device as `flat`. Their lengths may vary between ranks
            and between calls.
        """

    @abstractmethod
    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        """Unpack a message. All ranks must get the same result from the same message.

        Args:
            message: The tensors that `compress` returned on this rank or on a neighbor.
            like: A tensor with the shape, dtype and device that the result must have.

        Returns:
            A new tensor that approximates the tensor that was compressed.
        """

    def _describe(self) -> str:
        return type(self).__name__

    def _checked_message(self, flat: torch.Tensor) -> list[torch.Tensor]:
        message = list(self.compress(flat))
        if not all(isinstance(each, torch.Tensor) and each.dim() == 1 for each in message):
            raise TypeError("a compressor's message must be a list of 1-D tensors")
        return message

    # Link references use the next three methods, which a compressor with kernels overrides.

    def _encode(self, x: Scattered, reference: torch.Tensor) -> tuple[torch.Tensor, bool | None]:
        """Return the bytes for x − reference, after the reference's checksum, as a `Quantizer`."""
        values = widened(reference, x.length)
        difference = finite_part(x.flat_on(values.device, values.dtype).sub_(values))
        fields = enumerate(self._checked_message(difference))
        data = safetensors.torch.save({str(index): each.clone() for index, each in fields})
        header = torch.tensor([checksum([reference])], device="cpu").view(torch.uint8)
        body = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return torch.cat([header, body]).to(reference.device), None

    def _apply(
        self, x: Scattered, reference: torch.Tensor, messages: Sequence[torch.Tensor], weight: float
    ) -> None:
        """Decode this rank's message and its peer's, and move x and the reference."""
        decoded, like = [], widened(reference, x.length)
        for message in messages:
            fields = safetensors.torch.load(message[HEADER_BYTES:].cpu().numpy().tobytes())
            ordered = [fields[str(index)].to(reference.device) for index in range(len(fields))]
            decoded.append(self.decompress(ordered, like))
        own, other = decoded
        x.add_flat(other - own, weight)
        add_to(reference, (own + other) * 0.5)

    def _compares_checksums(self, reference: torch.Tensor) -> bool:
        """Return whether `_apply` itself does nothing if the checksums differ."""
        return False


@dataclass
class Quantized(Compressor):
    """The compressor of "1bit", "2bit", "4bit", "int8" and "sparse", which has fused kernels."""

    quantizer: Quantizer
    gamma: float | None = None

    def __post_init__(self) -> None:
        self._bits = self.quantizer.bits + 32 / self.quantizer.block

    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [self.quantizer.encode(Scattered([flat], Mixer()), torch.zeros_like(flat))[0]]

    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        return self.quantizer.unpack(message[0].clone(), like)  # The copy is aligned.

    def _describe(self) -> str:
        return f"{self.quantizer.bits} bits in blocks of {self.quantizer.block}"

    def _encode(self, x: Scattered, reference: torch.Tensor) -> tuple[torch.Tensor, bool | None]:
        return self.quantizer.encode(x, reference)

    def _apply(
        self, x: Scattered, reference: torch.Tensor, messages: Sequence[torch.Tensor], weight: float
    ) -> None:
        self.quantizer.apply(x, reference, messages[0], messages[1], weight)

    def _compares_checksums(self, reference: torch.Tensor) -> bool:
        return runs_in_cuda(reference)


@dataclass
class Int8(Compressor):
    """Int8 is a compressor that sends one byte for each value.

    Each block of 256 values shares a scale, which is the block's largest magnitude divided by 127.
    Each value is rounded to the nearest multiple of that scale.
    The name "int8" stands for a faster compressor of that size, which uses link references.

    Args:
        gamma: The size of CHOCO's step toward the neighbors, which is above 0 and at most 1.

    Example:
        >>> compressor, flat = bf.Int8(), torch.tensor([254.0, -100.0, 4.5])
        >>> message = compressor.compress(flat)
        >>> message
        [tensor([127, -50,   2], dtype=torch.int8), tensor([2.])]
        >>> compressor.decompress(message, like=flat).tolist()
        [254.0, -100.0, 4.0]
    """

    gamma: float | None = 1.0

    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        blocks = _in_blocks(flat)
        scales = (blocks.abs().amax(1) / 127).clamp_(min=torch.finfo(flat.dtype).tiny)
        return [(blocks / scales[:, None]).round_().to(torch.int8).view(-1)[: len(flat)], scales]

    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        return _scaled(message[0].to(like.dtype), message[1])


@dataclass
class TopK(Compressor):
    """TopK is a compressor that sends only the values of largest magnitude, with their indices.

    The name "topk:0.01" stands for it, with the fraction after the colon.

    Args:
        fraction: The fraction of the values to send, which is above 0 and at most 1. The number of
            values is rounded up.
        gamma: The size of CHOCO's step toward the neighbors, which is at most 1. The default of 0
            means that the step equals `fraction`.

    Raises:
        ValueError: If `fraction` is out of range.

    Example:
        >>> compressor, flat = bf.TopK(0.5), torch.tensor([1.0, -4.0, 3.0, 2.0])
        >>> compressor.decompress(compressor.compress(flat), like=flat).tolist()
        [0.0, -4.0, 3.0, 0.0]
    """

    fraction: float = 0.01
    gamma: float | None = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise ValueError(f"topk's fraction must be above 0 and at most 1, not {self.fraction}")
        self.gamma = self.fraction if self.gamma == 0 else self.gamma

    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        count = math.ceil(round(self.fraction * len(flat), 6))
        indices = _largest(flat.abs(), count)
        return [flat[indices], indices.int() if len(flat) <= 2**31 else indices]

    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(like).index_put_((message[1],), message[0])


@dataclass
class Sign(Compressor):
    """Sign is a compressor that sends one bit for each value.

    Each value is replaced by its sign times the mean magnitude of its block of 256 values. Zero
    counts as negative. The name "sign" stands for it.

    Args:
        gamma: The size of CHOCO's step toward the neighbors, which is above 0 and at most 1.

    Example:
        >>> compressor, flat = bf.Sign(), torch.tensor([1.0, -4.0, 3.0, 2.0])
        >>> compressor.decompress(compressor.compress(flat), like=flat).tolist()
        [2.5, -2.5, 2.5, 2.5]
    """

    gamma: float | None = 0.2

    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        blocks = _in_blocks(flat)
        counts = len(flat) - _BLOCK * torch.arange(len(blocks), device=flat.device)
        if (is_positive := blocks > 0).is_cpu:
            packed = torch.from_numpy(np.packbits(is_positive.numpy(), bitorder="little"))
        else:
            packed = (is_positive.view(-1, 8) * _bits(flat.device)).sum(1, dtype=torch.uint8)
        return [packed[: -(-len(flat) // 8)], blocks.abs().sum(1) / counts.clamp_(max=_BLOCK)]

    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        packed, scales = message
        codes = torch.arange(256, dtype=torch.uint8, device=like.device)
        signs_of = (codes[:, None] & _bits(like.device)).bool().to(like.dtype).mul_(2).sub_(1)
        padded = torch.nn.functional.pad(packed, (0, -len(packed) % (_BLOCK // 8)))
        blocks = signs_of.index_select(0, padded.int()).view(-1, _BLOCK)
        return blocks.mul_(scales[:, None]).view(-1)[: len(like)]


def _largest(magnitudes: torch.Tensor, count: int) -> torch.Tensor:
    """Return the indices of the largest values. On the host, a sample first rules most out."""
    sample = magnitudes[::_SAMPLE_STRIDE]
    wanted = 3 * count // (2 * _SAMPLE_STRIDE)
    if magnitudes.is_cpu and not magnitudes.is_cuda and 100 < wanted < len(sample) // 2:
        threshold = sample.topk(wanted, sorted=False).values.min()
        candidates = (magnitudes >= threshold).nonzero()[:, 0]
        if len(candidates) >= count:
            return candidates[magnitudes[candidates].topk(count, sorted=False).indices]
    return magnitudes.topk(count, sorted=False).indices


def _in_blocks(flat: torch.Tensor) -> torch.Tensor:
    """Return the values as a matrix with one block in each row, padded with zeros."""
    padding = -len(flat) % _BLOCK
    return (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).reshape(-1, _BLOCK)


def _scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return the values, each multiplied by the scale of its block."""
    return _in_blocks(values).mul_(scales[:, None]).view(-1)[: len(values)]


def _bits(device: torch.device) -> torch.Tensor:
    """Return the masks of the eight bits of a byte."""
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)  # A list would need an upload.
