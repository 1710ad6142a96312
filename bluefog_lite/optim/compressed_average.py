"""Averages a model in a quarter or an eighth of the bytes, if its optimizer compresses too.

The ranks average their differences from a *base* that they share, in the words of `fixed_point`.
That is the optimizer's common reference, or else their last mean. All get the same result. A tensor
takes the fewest bits whose error is far below the distance between the ranks, or travels exactly.
"""

from collections.abc import Sequence

import torch

from bluefog_lite.api.parameters import allreduce_parameters, in_buckets
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.api.two_stage import PendingMean
from bluefog_lite.compute.fixed_point import narrowed, stored_length, widened
from bluefog_lite.compute.quantizer import difference
from bluefog_lite.compute.rotation import Rotation
from bluefog_lite.compute.scattered import Scattered
from bluefog_lite.group.group import Group
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.replica.agreement import gather_rows
from bluefog_lite.replica.tensors import fingerprint, layout_checksum

Tensors = dict[str, torch.Tensor]

_RELATIVE_ERRORS = {4: 0.115, 8: 0.0095}  # Those of one stage, by the number of bits.
_TOLERANCE = 0.1  # As a share of the ranks' distance from the mean.
_FEWEST_VALUES, _SAMPLES = 1 << 14, 128
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def average(tensors: Tensors, group: Group, training: Sequence[Synchronizer]) -> None:
    """Overwrite the tensors with their mean. `training` lists the optimizers that train any."""
    large = {name: x.detach() for name, x in tensors.items() if _is_large_parameter(x)}
    if not large:
        return allreduce_parameters(tensors, group=group)
    keeper = next((each for each in training if not each.plan.codec.is_exact), None)
    common = {} if keeper is None else keeper.pipeline.gossip.common_words()
    bases = {} if keeper is None else keeper.last_mean
    bases = bases | {name: common[id(x)] for name, x in tensors.items() if id(x) in common}
    bases = {n: bases[n] for n, x in large.items() if n in bases and _fits(bases[n], x)}
    may_be_equal = any(each.has_equal_replicas for each in training)
    values = fingerprint(large) if may_be_equal else -1 - group.rank
    rows = gather_rows(group, [values, layout_checksum(large), keeper is None, fingerprint(bases)])
    same_values, same_layout, same_choice, same_bases = (
        len(set(column)) == 1 for column in zip(*rows.values(), strict=True)
    )
    done = set(large if same_values else ())
    if keeper is not None and same_layout and same_choice and not same_values:
        bases = bases if same_bases else {}
        for bits, chosen in _by_bits(large, bases, group, len(rows)).items():
            _average_differences(chosen, bases, bits, group)
            done.update(chosen)
    allreduce_parameters({name: x for name, x in tensors.items() if name not in done}, group=group)
    if keeper is not None:
        keeper.last_mean = {
            name: narrowed(x.float().flatten(), torch.int16).cpu()
            for name, x in large.items()
            if id(tensors[name]) not in common
        }


def _is_large_parameter(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) and x.dtype in _DTYPES and x.numel() >= _FEWEST_VALUES


def _fits(words: torch.Tensor, x: torch.Tensor) -> bool:
    return len(words) == stored_length(x.numel(), torch.int16)


def _difference(x: torch.Tensor, base: torch.Tensor | None) -> torch.Tensor:
    if base is None:
        return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(-1)
    return difference(x, base.to(x.device))


def _by_bits(tensors: Tensors, bases: Tensors, group: Group, ranks: int) -> dict[int, Tensors]:
    """Sort the tensors that may be compressed. A sample shows how far the ranks are apart."""
    generator, rows = torch.Generator("cpu").manual_seed(0), []
    for name, x in tensors.items():
        values = _difference(x, bases.get(name))
        places = torch.randint(x.numel(), (_SAMPLES,), generator=generator, device="cpu")
        sample = values.take(places.to(x.device)).cpu().double()
        square = values.square_().mean().cpu().double()
        rows.append(torch.cat([square[None], sample.square().mean()[None], sample]))
    means = allreduce(torch.stack(rows), group=group)
    squares = means[:, 0]
    variances = (means[:, 1] - means[:, 2:].square().mean(1)).minimum(squares)
    # The errors of the first stage average out, and the second stage sends only the mean.
    quantized = squares / ranks + squares - variances
    ratios = (variances / quantized).sqrt().tolist()
    sorted_out: dict[int, Tensors] = {bits: {} for bits in _RELATIVE_ERRORS}
    for (name, x), ratio in zip(tensors.items(), ratios, strict=True):
        enough = [bits for bits, error in _RELATIVE_ERRORS.items() if error < _TOLERANCE * ratio]
        if enough:  # NaN gives none.
            sorted_out[min(enough)][name] = x
    return sorted_out


def _average_differences(tensors: Tensors, bases: Tensors, bits: int, group: Group) -> None:
    rotation, base_of = Rotation(0), {id(x): bases.get(name) for name, x in tensors.items()}

    for bucket in in_buckets(list(tensors.values())):
        differences = [_difference(x, base_of[id(x)]) for x in bucket]
        flat = Scattered(differences, group.engine.mixer)
        rows = rotation.encode(flat, bits)
        average = rotation.average_without_errors
        means = PendingMean(group, "the mean model", bucket, rows, bits, average).wait()
        assert means is not None
        rotation.decode(means, flat)
        for x, mean in zip(bucket, differences, strict=True):
            if (base := base_of[id(x)]) is not None:
                mean.add_(widened(base.to(x.device), len(mean)))
            x.copy_(mean.view(x.shape))
