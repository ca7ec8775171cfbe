"""Holds off the cyclic garbage collector while many small objects are built.

Each full collection walks the whole process, which takes a tenth of a second once torch is imported, and
20,000 tensors set off several. What is built here holds no garbage for them to find.
"""

import asyncio
import gc
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from .tasks import in_thread

_FEW, _MANY = 200, 10_000
_LONGEST_EXTENSION = 1.0

# Only one pause at a time, so that overlapping ones cannot keep the collector off for good.
_pause = threading.Lock()
_call: ContextVar[ExitStack | None] = ContextVar("_call", default=None)


def _resume() -> None:
    if _pause.locked():
        gc.enable()
        _pause.release()


@contextmanager
def short_lived_objects() -> Iterator[None]:
    """What is built within dies by its end, so a pause may last until then, or for a second at the most."""
    with ExitStack() as ending:
        ending.callback(_call.reset, _call.set(ending))
        yield


async def build_in_thread[*Args, T](function: Callable[[*Args], T], *args: *Args, items: float = math.inf) -> T:
    """`in_thread` for CPU work that waits for no I/O. A few `items` are done here, sooner than a thread wakes."""
    if items <= _FEW:
        return function(*args)
    with ExitStack() as pause:
        if paused := gc.isenabled() and _pause.acquire(blocking=False):
            gc.disable()
            pause.callback(_resume)
        result = await in_thread(function, *args)
        if paused and (call := _call.get()) and gc.get_count()[0] > _MANY:
            extended = call.enter_context(pause.pop_all())
            call.callback(asyncio.get_running_loop().call_later(_LONGEST_EXTENSION, extended.close).cancel)
        return result


os.register_at_fork(after_in_child=_resume)
