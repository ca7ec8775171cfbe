"""What a call might leave behind in the process."""

import asyncio
import gc
import os
import sys
import threading

from .helpers import ROOT, until


def descriptors():
    return len(os.listdir("/dev/fd"))


def threads_in_our_code():
    def is_ours(frame):
        return frame is not None and (frame.f_code.co_filename.startswith(package) or is_ours(frame.f_back))

    package, frames = str(ROOT / "aiocontainer"), sys._current_frames()
    return [thread for thread, frame in frames.items() if thread != threading.get_ident() and is_ours(frame)]


def assert_idle(limits):
    assert (limits._slots.free, limits._memory.free) == (limits.concurrency, limits.memory)


class Baseline:
    def __init__(self):
        self._tasks, self._descriptors = asyncio.all_tasks(), descriptors()

    async def check(self, limits):
        assert asyncio.all_tasks() <= self._tasks
        assert gc.isenabled()
        assert_idle(limits)
        # The mock's ends of connections close a moment later. So does a look-up that touches nothing of the caller's.
        await until(lambda: descriptors() <= self._descriptors and not threads_in_our_code(), 10)
