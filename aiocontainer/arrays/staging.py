"""Copies between host bytes and torch tensors on any device, through bounded pinned buffers.

Copies are queued on the caller's stream, so they follow the work that it had already queued. The CPU has
torch's stand-in streams and events, and runs the same code.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from .payloads import PIECE, memory_at
from .streams import callers_stream
from .strided import View, slabs

_COPIES_AHEAD = 4


def is_host(device: torch.device) -> bool:
    """Whether file bytes can go straight to and from this device's memory."""
    return device.type == "cpu"


def resolve_device(device: str | int | torch.device) -> torch.device:
    """`cuda` means the caller's current GPU, which a worker thread does not share."""
    device = torch.device(device)
    stream = callers_stream(device) if device.index is None else None
    return torch.device(stream.device) if stream else device


def _has_streams(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "current_stream")


@contextmanager
def on_callers_stream(device: torch.device) -> Iterator[None]:
    stream = callers_stream(device)
    with torch.get_device_module(device).stream(stream) if stream else nullcontext():
        yield


def _queue_copy(out: torch.Tensor, source: torch.Tensor, device: torch.device) -> Callable[[], None]:
    """Start a copy, and return the function that waits for it."""
    # Inference mode may write to parameters and to inference tensors alike.
    with on_callers_stream(device), torch.inference_mode():
        # A copy to the host would apply these bits there, before the bytes have arrived.
        out.copy_(source.resolve_conj().resolve_neg(), non_blocking=_has_streams(device))
        if not _has_streams(device):
            return lambda: None
        backend = torch.get_device_module(device)
        event = backend.Event()
        event.record(backend.current_stream(device))
    wait: Callable[[], None] = event.synchronize
    return wait


def _pinned(size: int, device: torch.device) -> torch.Tensor:
    pin = device.type != "cpu" and _has_streams(device)
    with on_callers_stream(device):  # pinning makes a context on the current GPU
        return torch.empty(size, dtype=torch.uint8, pin_memory=pin)


def pinned_bytes(size: int, device: torch.device) -> memoryview:
    buffer = _pinned(size, device)
    return memory_at(buffer.data_ptr(), size, buffer)


def fill_tensor(view: View, target: torch.Tensor, position: int, window: memoryview) -> None:
    """Copy the elements of `view` that lie in this window of its storage, and wait until the window is free."""
    window = window[: len(window) - len(window) % view.dtype.size]
    elements, waits = None, []
    for box, part in view.within(position, len(window)):
        if elements is None:
            raw = torch.frombuffer(window, dtype=torch.uint8)
            raw = raw.clone() if raw.data_ptr() % view.dtype.size else raw
            elements = raw.view(getattr(torch, view.dtype.name))
        source = elements.as_strided(part.shape, part.stride, part.offset)
        source = source.conj() if view.conj else source
        waits.append(_queue_copy(target[box], -source if view.neg else source, target.device))
    for wait in waits:
        wait()


def tensor_pieces(tensor: torch.Tensor) -> Iterator[bytes]:
    """The tensor's elements in C order. The next copies from its device run while one piece is consumed."""
    size = min(PIECE, tensor.nbytes)
    free: list[torch.Tensor] = []
    queued: deque[tuple[torch.Tensor, int, Callable[[], None]]] = deque()

    def oldest() -> bytes:
        buffer, length, wait = queued.popleft()
        wait()
        free.append(buffer)
        return bytes(memory_at(buffer.data_ptr(), length, buffer))

    for index in slabs(tuple(tensor.shape), PIECE // tensor.element_size()) if size else ():
        if len(queued) == _COPIES_AHEAD:
            yield oldest()
        part, buffer = tensor[index], free.pop() if free else _pinned(size, tensor.device)
        out = buffer[: part.nbytes].view(part.dtype).view(part.shape)
        queued.append((buffer, part.nbytes, _queue_copy(out, part, tensor.device)))
    while queued:
        yield oldest()
