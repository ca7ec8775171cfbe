"""Carries the caller's current device streams, which are per thread, into the worker threads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_streams: ContextVar[dict[Any, Any] | None] = ContextVar("_streams", default=None)


def _current() -> dict[Any, Any]:
    torch = sys.modules.get("torch")
    accelerator = torch.accelerator.current_accelerator() if torch and hasattr(torch, "accelerator") else None
    if torch is None or accelerator is None:
        return {}
    backend = torch.get_device_module(accelerator)
    # Before initialization there are only default streams, and asking for one would initialize.
    if not hasattr(backend, "is_initialized") or not backend.is_initialized():
        return {}
    devices = [torch.device(accelerator.type, index) for index in range(backend.device_count())]
    streams = {device: backend.current_stream(device) for device in devices}
    return {**streams, torch.device(accelerator.type): streams[devices[backend.current_device()]]}


@contextmanager
def callers_streams() -> Iterator[None]:
    """Note this thread's streams, unless a blocking call has already noted those of the real caller."""
    token = _streams.set(_current() if _streams.get() is None else _streams.get())
    try:
        yield
    finally:
        _streams.reset(token)


def callers_stream(device: Any) -> Any:
    """`None` stands for the default stream."""
    return (_streams.get() or {}).get(device)
