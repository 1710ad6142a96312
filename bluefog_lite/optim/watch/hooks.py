"""The PyTorch hooks by which the wrapper watches the user's model.

The hooks do not keep the wrapper alive. A model that is copied, saved or scripted leaves them out.
"""

import contextlib
import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from bluefog_lite.replica.sharding import is_sharded, local


class _Hook:
    """A hook that calls a method for as long as the method's object exists."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, subject: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():  # See `Hooks.before_compiled_forward`.
            return
        if method := self._method and self._method():
            method(subject)


class _CallWithHook:
    """Takes the place of the function that `Module.compile` has made, and calls a hook first."""

    def __init__(self, module: torch.nn.Module, hook: _Hook) -> None:
        self._module, self._hook = weakref.ref(module), hook
        self.call: Any = module._compiled_call_impl
        module._compiled_call_impl = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._hook(self._module())
        return self.call(*args, **kwargs)

    def remove(self) -> None:
        self._hook = _Hook()  # A later optimizer may have wrapped this object, which then stays.
        if (module := self._module()) is not None and module._compiled_call_impl is self:
            module._compiled_call_impl = self.call


class Hooks:
    """The hooks of one optimizer. They are removed when this object is dropped."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._hooked: set[int] = set()
        self._loadable: weakref.WeakSet[Any] = weakref.WeakSet()
        self._compiled: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_removed = False
        weakref.finalize(self, _remove, self._handles).atexit = False  # No need at process exit.

    def remove(self) -> None:
        """Remove all hooks, and add no more gradient hooks."""
        self._is_removed = True
        _remove(self._handles)

    def before_forward(
        self, modules: Iterable[torch.nn.Module], method: Callable[..., None]
    ) -> None:
        """Call the method with a module before each forward pass of that module."""
        for module in modules:
            with contextlib.suppress(RuntimeError):  # A TorchScript module accepts no hooks.
                self._handles.append(module.register_forward_pre_hook(_Hook(method)))
                _hide_from_copies(module._forward_pre_hooks)
                _hide_from_torchscript(module._forward_pre_hooks)

    def before_compiled_forward(
        self, modules: Iterable[torch.nn.Module], method: Callable[..., None]
    ) -> None:
        """Call the method before each forward pass of the modules' present compiled forms.

        A module's own hooks are traced into the compiled graph, where they cannot communicate. So
        these hooks go outside the graph. Calling this method again adds only what is new.
        """
        if self._is_removed:
            return
        modules = list(modules)
        for module in modules:
            if (call := module._compiled_call_impl) is not None and call not in self._compiled:
                self._handles.append(handle := _CallWithHook(module, _Hook(method)))
                self._compiled.add(handle)
        for wrapper in _results_of_compile():
            if wrapper not in self._compiled and not set(wrapper.modules()).isdisjoint(modules):
                self._compiled.add(wrapper)
                self.before_forward([wrapper], method)

    def after_load(self, modules: Iterable[torch.nn.Module], method: Callable[..., None]) -> None:
        """Call the method with each loaded submodule, since a script may load just one part."""
        parts = {part for module in modules for part in module.modules() if part._parameters}
        for part in () if self._is_removed else parts.difference(self._loadable):
            self._loadable.add(part)
            with contextlib.suppress(RuntimeError):
                hookable: Any = part
                self._handles.append(hookable.register_load_state_dict_post_hook(_Hook(method)))
                _hide_from_copies(part._load_state_dict_post_hooks)

    def after_gradient(
        self, parameters: Iterable[torch.Tensor], method: Callable[..., None]
    ) -> None:
        """Call the method with a parameter when its gradient is ready. Each is hooked only once."""
        for parameter in parameters:
            if (
                id(parameter) not in self._hooked
                and parameter.requires_grad
                and not self._is_removed
            ):
                self._hooked.add(id(parameter))
                hookable: Any = parameter
                self._handles.append(hookable.register_post_accumulate_grad_hook(_Hook(method)))


class LastingStateDicts:
    """Lets the state dicts that are taken from now on keep their values when the model changes.

    Args:
        changing: The ids of the parameters and buffers that are going to change.
    """

    def __init__(self, modules: list[torch.nn.Module], changing: set[int]) -> None:
        self._changing, self._handles = changing, []
        self._taken: list[weakref.ref[Any]] = []
        for part in {part for module in modules for part in module.modules()}:
            if part._parameters or part._buffers:
                hookable: Any = part
                self._handles.append(hookable._register_state_dict_hook(_StateHook(self._note)))
                _hide_from_copies(part._state_dict_hooks)

    def _note(self, module: torch.nn.Module, state: dict[str, Any], prefix: str) -> None:
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
            entry = state.get(prefix + key)
            if entry is not None and entry is not tensor and id(local(tensor)) in self._changing:
                self._taken.append(weakref.ref(entry))

    def detach_from_the_model(self) -> None:
        """Give each entry that is still in use memory of its own, which tied weights share."""
        _remove(self._handles)
        copies: dict[Any, torch.Tensor] = {}
        for entry in (each for reference in self._taken if (each := reference()) is not None):
            values = entry._local_tensor if is_sharded(entry) else entry
            key = values.data_ptr(), values.shape, values.stride(), values.dtype
            with torch.inference_mode(values.is_inference()):
                copies[key] = copies[key] if key in copies else values.detach().clone()
                if is_sharded(entry):
                    entry._local_tensor = copies[key]
                else:
                    entry.data = copies[key]


class _StateHook(_Hook):
    def __call__(self, subject: Any, *arguments: Any) -> None:
        if method := self._method and self._method():
            method(subject, *arguments[:2])


# The next two functions replace methods on a module's dict of hooks. A dict of another class cannot
# take its place, because the handles of the user's own hooks refer to the original dict.


def _hide_from_copies(hooks: Any) -> None:
    """Make pickling and copying see only the user's own hooks."""
    original = weakref.proxy(hooks)
    hooks.__reduce_ex__ = lambda _: (OrderedDict, (), None, None, iter(_users_hooks(original)))


def _hide_from_torchscript(hooks: Any) -> None:
    """Make TorchScript see only the user's own hooks.

    A module calls its forward hooks through `items()`, while TorchScript compiles `values()`.
    """
    original = weakref.proxy(hooks)
    hooks.values = lambda: [hook for _, hook in _users_hooks(original)]


def _users_hooks(hooks: Any) -> list[tuple[int, Any]]:
    return [(key, hook) for key, hook in hooks.items() if not isinstance(hook, _Hook)]


def _results_of_compile() -> list[torch.nn.Module]:
    """Return all modules that `torch.compile` has made. The originals do not refer to them."""
    dynamo: Any = sys.modules.get("torch._dynamo.eval_frame")
    # Making any optimizer puts None among the backends.
    if dynamo is None or not any(getattr(dynamo, "cached_backends", {0: True}).values()):
        return []  # Nothing was compiled, so the slow search is needless.
    kind = dynamo.OptimizedModule
    return [
        each for each in gc.get_referrers(kind) if type(each) is kind and "forward" in vars(each)
    ]


def is_in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> Callable[[], bool]:
    """From a hook, arrange for the callback to run when the outermost backward pass ends.

    Returns a function that tells whether that pass is still running. A pass that raises never runs
    its callbacks, but it drops them, which a weak reference shows.
    """
    owned_by_the_pass = partial(callback)
    _queue_in_outermost_pass(owned_by_the_pass)
    reference = weakref.ref(owned_by_the_pass)
    return lambda: reference() is not None


def _queue_in_outermost_pass(callback: Callable[[], None]) -> None:
    """Queue the callback, skipping the nested passes that reentrant checkpointing runs.

    If an autograd node is still running when a pass ends, that pass was nested in the node. The
    callback is then queued again from the first of the outer pass's next nodes that runs.
    """

    def when_this_pass_ends() -> None:
        outer = torch._C._current_autograd_node()
        later = [node for node, _ in outer.next_functions if node is not None] if outer else []
        if not later:
            callback()
            return

        def back_in_the_outer_pass(_: Any) -> None:
            _remove(handles)
            _queue_in_outermost_pass(callback)

        handles = [node.register_prehook(back_in_the_outer_pass) for node in later]

    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(when_this_pass_ends)


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
