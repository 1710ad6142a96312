"""CUDA streams: the library's own, on which transfers run, and reading from the user's.

An operation on CUDA tensors has three steps. `take_over` marks the point on the user's stream at
which the inputs are ready. Within `working`, transfers are queued on the library's stream.
`hand_back` gives the received tensors to the user's stream.

The streams wait for each other through events. torch's allocator is told about every tensor that
both streams use, so that it does not reuse the memory too early.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

Event = Any  # torch's stubs leave streams and events untyped.
_cuda: Any = torch.cuda


class Gpu:
    """A stream of the library's on one GPU."""

    def __init__(self, device: torch.device) -> None:
        import cupy

        self.device = device
        self._stream = _cuda.Stream(device, priority=-1)  # High, so training cannot starve it.
        self.stream: int = self._stream.cuda_stream  # The raw handle of that stream.
        # MIG instances of one GPU share a PCI address, so prefer the UUID (since torch 2.5).
        uuid = getattr(_cuda.get_device_properties(device), "uuid", None)
        # A text that differs between any two GPUs of a host.
        self.identity = str(uuid or cupy.cuda.Device(device.index).pci_bus_id)

    def take_over(self, tensors: Sequence[torch.Tensor]) -> Event:
        """Return the event after which the library's stream may use the tensors.

        Call this while the user's stream is current.
        """
        for tensor in tensors:
            tensor.record_stream(self._stream)
        return _cuda.current_stream(self.device).record_event()

    def hand_back(self, tensors: Sequence[torch.Tensor], done: Event | None = None) -> None:
        """Let the current stream use tensors of another stream, once `done` has passed."""
        current = _cuda.current_stream(self.device)
        if done is not None:
            current.wait_event(done)
        for tensor in tensors:
            tensor.record_stream(current)

    @contextlib.contextmanager
    def working(self, after: Event | None = None) -> Iterator[None]:
        """Make the library's stream the current one, and let it wait for `after`."""
        with _cuda.device(self.device), _cuda.stream(self._stream):
            if after is not None:
                self._stream.wait_event(after)
            yield

    def adopt_thread(self) -> None:
        """Make this GPU the calling thread's device. A new thread would otherwise use GPU 0."""
        _cuda.set_device(self.device)

    def mark(self) -> Event:
        """Return an event that completes when all work queued so far on the stream has finished."""
        return self._stream.record_event()

    def empty(self, nbytes: int) -> torch.Tensor:
        """Return uninitialized bytes for the library's stream. Any thread may call this."""
        with self.working():
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)


def without_waiting(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Return a block that reads tensors on this one's GPU as they are, whatever work is queued."""
    if tensor.device.type != "cuda":
        return contextlib.nullcontext()
    block: contextlib.AbstractContextManager[object] = _cuda.stream(_side_stream(tensor.device))
    return block


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return _cuda.Stream(device)


class Readback:
    """Copies a small tensor to the host when the current stream gets there, without waiting."""

    def __init__(self, tensor: torch.Tensor) -> None:
        is_on_gpu = tensor.is_cuda
        self._copy = tensor.to("cpu", non_blocking=is_on_gpu)
        self._done = _cuda.current_stream(tensor.device).record_event() if is_on_gpu else None

    def is_ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def get(self) -> torch.Tensor:
        """Return the copy. This waits only for work that was queued before it."""
        if self._done is not None:
            self._done.synchronize()
        return self._copy
