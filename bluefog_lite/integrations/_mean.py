"""Puts the mean of the ranks' models in place while a stack evaluates or saves.

Unlike a plain `bf.averaged` block, this must leave the user's hooks their effect. They may swap
other weights in or out, or prune the model for good. So a tensor gets its own values back only if
it still holds the mean, and the mean is taken again after a hook has swapped weights in.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import bluefog_lite as bf
from bluefog_lite.integrations import _sharding
from bluefog_lite.replica.agreement import checksum
from bluefog_lite.replica.sharding import local, reshard
from bluefog_lite.replica.values import is_wrapper, tensors_in

Modules = Sequence[torch.nn.Module]

_ROUNDING = 4  # An edit of at most this many times the dtype's epsilon has only been rounded.


def parameters_of(modules: Modules) -> list[torch.Tensor]:
    """Return the plain parameters. Edits of sharded or quantized ones are not followed."""
    reshard(list(modules))
    return [each for module in modules for each in module.parameters() if _is_dense(each)]


def buffers_of(modules: Modules) -> list[torch.Tensor]:
    return [each for module in modules for each in module.buffers() if _is_dense(each)]


def trained_parameters(modules: Modules) -> list[torch.Tensor]:
    return [each for each in parameters_of(modules) if each.requires_grad]


def frozen_checksum(modules: Modules) -> int:
    return checksum(each for each in parameters_of(modules) if not each.requires_grad)


def whole_checksum(modules: Modules) -> int:
    return checksum([*parameters_of(modules), *buffers_of(modules)])


def differs_between_ranks(value: object, group: Any = None) -> bool:
    own = torch.tensor([zlib.crc32(repr(value).encode())], device="cpu")
    return len(set(bf.allgather(own, group=group).tolist())) > 1


def holds_on_any_rank(flags: list[bool], group: Any = None) -> list[bool]:
    own = torch.tensor(flags, dtype=torch.int32, device="cpu")
    return [count > 0 for count in bf.allreduce(own, average=False, group=group).tolist()]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _is_dense(tensor: torch.Tensor) -> bool:
    has_values = not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
    return has_values and tensor.layout is torch.strided and not is_wrapper(tensor)


def _has_layout_of(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


class _Block:
    """An open `bf.averaged` block that keeps the edits which are made inside it."""

    def __init__(self, modules: Modules, group: Any, exact: bool = False) -> None:
        self.modules = modules
        self._exit, frozen = contextlib.ExitStack(), frozen_checksum(modules)
        block = bf.averaged(list(modules), group=group, restore_frozen=False, exact=exact)
        self._exit.enter_context(block)
        parameters = trained_parameters(modules)
        if frozen_checksum(modules) != frozen:  # Otherwise the block leaves the frozen ones alone.
            parameters = parameters_of(modules)
        tensors = [*parameters, *buffers_of(modules)]
        self.means = {each: each.detach().to("cpu", copy=True) for each in tensors}

    def is_edited(self, tensor: torch.Tensor) -> bool:
        mean = self.means[tensor]
        return not (_has_layout_of(tensor, mean) and _bytes_of(tensor).cpu().equal(_bytes_of(mean)))

    def close(self) -> None:
        edited = {each: each.data for each in self.means if self.is_edited(each)}
        parts = [part for module in self.modules for part in module.modules()]
        buffers = [dict(part._buffers) for part in parts]
        for tensor in edited:  # The rank's own values go to this spare memory.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = torch.empty_like(self.means[tensor], device=tensor.device)
                tensor.data.copy_(self.means[tensor])
        self._exit.close()
        for part, bound in zip(parts, buffers, strict=True):
            part._buffers.clear()
            part._buffers.update(bound)
        for tensor, values in edited.items():
            with torch.inference_mode(tensor.is_inference()):
                own, mean = tensor.data, self.means[tensor].to(tensor.device)
                if _is_only_rounded(values, mean):  # As by a schedule-free eval() and train().
                    values += own - mean
                tensor.data = values


def _is_only_rounded(values: torch.Tensor, mean: torch.Tensor) -> bool:
    if not (_has_layout_of(values, mean) and mean.is_floating_point() and mean.isfinite().all()):
        return False
    limit = _ROUNDING * torch.finfo(mean.dtype).eps * mean.abs().max()
    return bool((values - mean).abs().max() <= limit)


class Mean:
    """The averaged blocks that one stack has open. All ranks must call its methods together."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._levels: list[tuple[Modules, _Block | None]] = []

    @property
    def depth(self) -> int:
        return len(self._levels)

    @property
    def open_blocks(self) -> int:
        return sum(block is not None for _, block in self._levels)

    def covers(self, modules: Modules) -> bool:
        """Return whether the modules are averaged now, without communicating."""
        return all(self._latest_block_of(each) for each in modules)

    def enter(self, modules: Modules) -> None:
        """Average those modules that do not hold their mean already."""
        stale = list(modules)
        if self._levels and modules:
            flags = holds_on_any_rank([not self._holds_mean(x) for x in modules], self._group)
            stale = [each for each, is_stale in zip(modules, flags, strict=True) if is_stale]
        self._levels.append((modules, _Block(stale, self._group) if stale else None))

    def exit(self) -> None:
        """Undo the latest `enter`, without communicating."""
        if block := self._levels.pop()[1]:
            block.close()

    def exit_all(self) -> None:
        while self._levels:
            self.exit()

    @contextlib.contextmanager
    def of(self, modules: Modules) -> Iterator[None]:
        self.enter(modules)
        try:
            yield
        finally:
            self.exit()

    @contextlib.contextmanager
    def of_copies(self, state: Any, modules: Modules) -> Iterator[None]:
        """Average the copies of the modules' weights in a state, such as a moving average.

        They are known by their shapes. Nothing is averaged if the ranks hold different kinds.
        """
        addresses = {each.data_ptr() for each in (*parameters_of(modules), *buffers_of(modules))}
        shapes = {each.shape for each in trained_parameters(modules)}
        holder = torch.nn.Module()
        for each in filter(_is_dense, tensors_in(state)):
            is_copy = each.is_floating_point() and each.shape in shapes
            if is_copy and each.data_ptr() not in addresses:
                addresses.add(each.data_ptr())
                holder.register_buffer(f"copy {len(holder._buffers)}", each.detach())
        layout = [(each.shape, each.dtype) for each in holder.buffers()]
        can_average = not differs_between_ranks(layout, self._group) and layout
        with self.of([holder] if can_average else []):
            yield

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Give the modules their own values within a block, and then the mean again."""
        levels = [modules for modules, _ in self._levels]
        self.exit_all()
        try:
            yield
        except BaseException:  # The peers may be gone, so take no mean.
            self._levels = [(modules, None) for modules in levels]
            raise
        for modules in levels:
            self.enter(modules)

    def keep(self, modules: Modules) -> None:
        """Give the modules their mean for good."""
        if _sharding.has_shards(modules):
            tensors = [local(x) for each in modules for x in each.state_dict().values()]
            with bf.averaged(list(modules), group=self._group, exact=True):
                means = [each.to("cpu", copy=True) for each in tensors]
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean)
            return
        if not differs_between_ranks(whole_checksum(modules), self._group):
            return
        block = _Block(modules, self._group, exact=True)
        block.close()
        for tensor, mean in block.means.items():
            if block.is_edited(tensor):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(mean)

    def _latest_block_of(self, module: torch.nn.Module) -> _Block | None:
        for _, block in reversed(self._levels):
            if block and any(module in each.modules() for each in block.modules):
                return block
        return None

    def _holds_mean(self, module: torch.nn.Module) -> bool:
        if (block := self._latest_block_of(module)) is None:
            return False
        return not any(block.is_edited(each) for each in module.parameters() if each in block.means)
