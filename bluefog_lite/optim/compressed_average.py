"""Averages a model in a quarter of the bytes, if its optimizer compresses too.

The ranks keep their last mean in the words of `fixed_point`, and average the differences from it in
8 bits. All get the same result. A tensor travels exactly unless the error would be far below the
distance between the ranks.
"""

from collections.abc import Sequence

import torch

from bluefog_lite.api.parameters import allreduce_parameters, in_buckets
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.api.two_stage import PendingMean
from bluefog_lite.compute.fixed_point import narrowed, stored_length, widened
from bluefog_lite.compute.rotation import Rotation
from bluefog_lite.compute.scattered import Scattered
from bluefog_lite.group.group import Group
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.replica.agreement import gather_rows
from bluefog_lite.replica.tensors import fingerprint, layout_checksum

Tensors = dict[str, torch.Tensor]

_BITS, _RELATIVE_ERROR = 8, 0.012  # That is the error of both stages together.
_TOLERANCE = 0.1  # As a share of the ranks' distance from the mean.
_FEWEST_VALUES, _SAMPLES = 1 << 14, 128
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def average(tensors: Tensors, group: Group, training: Sequence[Synchronizer]) -> None:
    """Overwrite the tensors with their mean. `training` lists the optimizers that train any."""
    large = {name: x.detach() for name, x in tensors.items() if _is_large_parameter(x)}
    if not large:
        return allreduce_parameters(tensors, group=group)
    keeper = next((each for each in training if not each.plan.codec.is_exact), None)
    last = {} if keeper is None else keeper.last_mean
    last = {n: last[n] for n, x in large.items() if n in last and _fits(last[n], x)}
    may_be_equal = any(each.has_equal_replicas for each in training)
    values = fingerprint(large) if may_be_equal else -1 - group.rank
    rows = gather_rows(group, [values, layout_checksum(large), keeper is None, fingerprint(last)])
    same_values, same_layout, same_choice, same_last = (
        len(set(column)) == 1 for column in zip(*rows.values(), strict=True)
    )
    done: Tensors = large if same_values else {}
    if keeper is not None and same_layout and same_choice and not same_values:
        last = last if same_last else {}
        done = _precise_enough(large, last, group)
        _average_differences(done, last, group)
    allreduce_parameters({name: x for name, x in tensors.items() if name not in done}, group=group)
    if keeper is not None:
        keeper.last_mean = {
            name: narrowed(x.float().flatten(), torch.int16).cpu() for name, x in large.items()
        }


def _is_large_parameter(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) and x.dtype in _DTYPES and x.numel() >= _FEWEST_VALUES


def _fits(words: torch.Tensor, x: torch.Tensor) -> bool:
    return len(words) == stored_length(x.numel(), torch.int16)


def _values(words: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return widened(words.to(like.device), like.numel()).view(like.shape)


def _difference(x: torch.Tensor, last: torch.Tensor | None) -> torch.Tensor:
    difference = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return difference if last is None else difference.sub_(_values(last, x))


def _precise_enough(tensors: Tensors, last: Tensors, group: Group) -> Tensors:
    """Return the tensors that may be compressed. A sample shows how far the ranks are apart."""
    generator, rows = torch.Generator("cpu").manual_seed(0), []
    for name, x in tensors.items():
        difference = _difference(x, last.get(name))
        places = torch.randint(x.numel(), (_SAMPLES,), generator=generator, device="cpu")
        sample = difference.take(places.to(x.device)).cpu().double()
        square = difference.square_().mean().cpu().double()
        rows.append(torch.cat([square[None], sample.square().mean()[None], sample]))
    means = allreduce(torch.stack(rows), group=group)
    variances = means[:, 1] - means[:, 2:].square().mean(1)
    is_precise = means[:, 0] * _RELATIVE_ERROR**2 < variances * _TOLERANCE**2  # NaN gives False.
    return {name: x for (name, x), flag in zip(tensors.items(), is_precise, strict=True) if flag}


def _average_differences(tensors: Tensors, last: Tensors, group: Group) -> None:
    rotation, last_of = Rotation(0), {id(x): last.get(name) for name, x in tensors.items()}

    def average_rows(given: torch.Tensor, out: torch.Tensor, divisor: float, *at: int) -> None:
        rotation.average(given, out, divisor, at[0])

    for bucket in in_buckets(list(tensors.values())):
        differences = [_difference(x, last_of[id(x)]) for x in bucket]
        flat = Scattered(differences, group.engine.mixer)
        rows = rotation.encode(flat, _BITS)
        means = PendingMean(group, "the mean model", bucket, rows, _BITS, average_rows).wait()
        assert means is not None
        rotation.decode(means, flat)
        for x, mean in zip(bucket, differences, strict=True):
            x.copy_(mean if (old := last_of[id(x)]) is None else mean.add_(_values(old, x)))
