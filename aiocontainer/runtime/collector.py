"""Holds off the cyclic garbage collector while a worker thread builds many small objects.

Each full collection walks the whole process, which takes a tenth of a second once torch is imported, and
20,000 tensors set off several. What is built here holds no garbage for them to find.
"""

import gc
import os
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from .tasks import in_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Only one pause at a time, so that overlapping ones cannot keep the collector off for good.
_pause = threading.Lock()


def _paused(function: Callable[[*Args], T], *args: *Args) -> T:
    if not gc.isenabled() or not _pause.acquire(blocking=False):
        return function(*args)
    try:
        gc.disable()
        return function(*args)
    finally:
        gc.enable()
        _pause.release()


async def build_in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """`in_thread` for CPU work that waits for no I/O."""
    return await in_thread(_paused, function, *args)


def _resume_in_child() -> None:
    global _pause
    if _pause.locked():
        gc.enable()
    _pause = threading.Lock()


os.register_at_fork(after_in_child=_resume_in_child)
