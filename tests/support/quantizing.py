"""The quantizers' messages, worked out one block at a time from their description."""

import math
import struct

import numpy as np
import torch

FORMATS = {"1bit": (1, 256), "2bit": (2, 256), "4bit": (4, 256), "sparse:0.25": (0, 4)}


def quantized(values, bits, block=256):
    """Return the values that the receiver of a message gets."""
    parts = []
    for index, peak, codes, step in _blocks(values, bits, block):
        parts.append(((codes - 2 ** (bits - 1) + 0.5) * step).astype(np.float32))
        parts[-1][index] = peak
    return torch.from_numpy(np.concatenate(parts)[: len(values)]).to(values.dtype)


def message_of(values, reference, bits, block):
    checksum = reference.abs().numpy().view(np.uint32).sum(dtype=np.uint32)
    sections = [struct.pack("Q", checksum), b"", b"", b""]
    for index, peak, codes, step in _blocks(values - reference, bits, block):
        sections[1] += struct.pack("H", index) + peak.tobytes()[2:]
        if bits:
            rows = enumerate(codes.reshape(-1, 32 * bits))
            sections[2] += bytes(sum(row << (bits * k) for k, row in rows).tolist())
            sections[3] += step.tobytes()[2:]
    return b"".join(sections)


def in_16_bits(values):
    """Return the words of a reference, and the values that they stand for."""
    words, rounded = [], []
    for block in values.double().split(256):
        largest = max(block.abs().max().item(), 2.0**-112)
        power = math.floor(math.log2(largest)) - 14
        own = [max(-32766, min(round(x / 2.0**power), 32766)) for x in block.tolist()]
        own += [0] * (-len(own) % 8)
        own[:8] = [word - word % 2 + (power + 127) // 2**i % 2 for i, word in enumerate(own[:8])]
        words += own
        rounded += [word * 2.0**power for word in own[: len(block)]]
    return torch.tensor(words, dtype=torch.int16), torch.tensor(rounded)


def _blocks(values, bits, block):
    flat = values.float().numpy()
    for start in range(0, len(flat), block):
        count = min(block, len(flat) - start)
        part = np.zeros(block, np.float32)
        part[:count] = flat[start : start + block]
        index = np.abs(_cut_to_bfloat16(part)).argmax()
        step = _cut_to_bfloat16(_step(part, count, index, bits))
        if bits <= 1:
            codes = part >= 0
        else:
            with np.errstate(all="ignore"):
                codes = np.nan_to_num(part / step + 2 ** (bits - 1)).clip(0, 2**bits - 1)
        yield index, _cut_to_bfloat16(part[index]), codes.astype(int), step


def _step(part, count, index, bits):
    if bits not in (1, 2):
        return np.abs(_cut_to_bfloat16(part[index])) / 2 ** (bits - 1) if bits else 0
    sums = np.abs(part)
    sums[index] = 0
    while len(sums) > 1:  # The order of the additions is a part of the format.
        sums = sums[: len(sums) // 2] + sums[len(sums) // 2 :]
    return sums[0] / count * (2 if bits == 1 else 1.25)


def _cut_to_bfloat16(values):
    return (np.asarray(values, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
