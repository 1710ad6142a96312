"""The wrapper's hooks on the user's model. They neither keep it alive nor follow a copied model."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


class _Hook:
    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, subject: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():  # a compiled model then trains without overlap
            return
        if method := self._method and self._method():
            method(subject)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Hooks:
    """Removes its hooks when it is dropped."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._hooked: set[int] = set()
        weakref.finalize(self, _remove, self._handles).atexit = False

    def before_forward(
        self, modules: Iterable[torch.nn.Module], method: Callable[..., None]
    ) -> None:
        for module in modules:
            with contextlib.suppress(RuntimeError):  # TorchScript takes no hooks
                self._handles.append(module.register_forward_pre_hook(_Hook(method)))

    def after_gradient(
        self, parameters: Iterable[torch.Tensor], method: Callable[..., None]
    ) -> None:
        """On each parameter once, as soon as it can have a gradient."""
        for parameter in parameters:
            if id(parameter) not in self._hooked and parameter.requires_grad:
                self._hooked.add(id(parameter))
                hookable: Any = parameter
                self._handles.append(hookable.register_post_accumulate_grad_hook(_Hook(method)))


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
