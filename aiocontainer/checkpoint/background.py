"""Saves that return once they hold a private copy. One copy is pending at a time, across the process."""

import asyncio
import atexit
import concurrent.futures
import ctypes
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, Unpack

from ..arrays.memory import allocate
from ..arrays.payloads import Payload, copy_payload
from ..arrays.streams import callers_streams
from ..errors import UsageError
from ..runtime.buffers import ALIGNMENT, slices
from ..runtime.collector import build_in_thread
from ..runtime.limits import MiB
from ..runtime.portal import Portal
from ..runtime.tasks import CORES, gather, in_thread
from ..storage.names import as_text, display_name, scheme_of
from ..storage.store import Path, Stores
from .drafts import Drafts, SaveOptions
from .save import Saving

_COPY_JOB = 16 * MiB

_log = logging.getLogger("aiocontainer")


class PendingSave(concurrent.futures.Future[None]):
    """A save on its way. Await it, or call `result(timeout)`, which a signal handler may do too."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # it cannot be cancelled

    def __await__(self) -> Generator[Any]:
        yield from _ended(self).__await__()
        return self.result()

    async def raise_if_unseen(self) -> None:
        """Wait for it, and raise its failure unless that has been raised or returned before."""
        await _ended(self)
        if self in _queue.unseen:
            self.result()

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _queue.unseen.pop(self, None)
        return error


async def _ended(future: concurrent.futures.Future[None]) -> None:
    """Wait without taking the outcome, which would count as having seen it."""
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(event.set))
    await event.wait()


class _Queue:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last: PendingSave | None = None
        self.unseen: dict[PendingSave, BaseException] = {}
        self.copy = memoryview(bytearray())

    def raise_unseen(self) -> None:
        for save in list(self.unseen):
            if error := self.unseen.pop(save, None):
                error.add_note("This is the failure of an earlier background save, which nobody had checked.")
                raise error


_queue = _Queue()


def _forget_parents_saves() -> None:
    global _queue
    _queue = _Queue()


def _report_unseen() -> None:
    for error in _queue.unseen.values():
        _log.error("exiting after a background save that failed", exc_info=error)
    if _queue.unseen:
        # An exit handler in Python cannot set the status. This one in libc does, once Python has cleaned up.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


os.register_at_fork(after_in_child=_forget_parents_saves)
atexit.register(_report_unseen)


async def save_in_background(state: Any, dest: Path, **options: Unpack[SaveOptions]) -> PendingSave:
    """Like `save`, but return as soon as `state` has been copied, so that it may be changed at once.

    It first waits for the previous background save, and raises that one's failure if nobody has seen it.
    The copy's memory is kept for the next save. The interpreter waits for a pending save before it exits.
    """
    return await start_save(state, dest, options)


async def wait_for_saves(timeout: float | None = None, *, release: bool = False) -> None:
    """Wait until all background saves have landed, and raise any failure that nobody has seen.

    Raises `TimeoutError` after `timeout` seconds; the saves go on. `release` frees the copy's memory.
    """
    if last := _queue.last:
        async with asyncio.timeout(timeout):
            await _ended(last)
    if release:
        with _queue.lock:
            if _queue.last is last:
                _queue.copy = memoryview(bytearray())
    _queue.raise_unseen()


async def start_save(
    state: Any, dest: Path, options: SaveOptions, then: Callable[[], Awaitable[None]] | None = None
) -> PendingSave:
    """`then` runs in the background after the commit, as part of the save."""
    text = as_text(dest)
    if text is None:
        raise UsageError("a background save outlives its caller's loop, so it needs a path or URL")
    if not scheme_of(text):
        text = os.path.abspath(text)  # the caller may change folders meanwhile
    saving, pending = Saving(text, options), PendingSave()
    await Stores.import_for(text)  # some imports fail once the interpreter has begun to exit
    with _queue.lock:
        previous, _queue.last = _queue.last, pending
    try:
        if previous:
            await _ended(previous)
        _queue.raise_unseen()
        with callers_streams():
            drafts = await build_in_thread(saving.draft, state)
            await gather((in_thread(_run_all, job) for job in await build_in_thread(_plan_copies, drafts)), CORES)
        # Not a daemon, so the interpreter waits for it.
        arguments = (saving, drafts, then, pending, display_name(text))
        threading.Thread(target=_write, args=arguments, name="aiocontainer save", daemon=False).start()
    except BaseException:
        if previous:
            previous.add_done_callback(lambda _: pending.set_result(None))
        else:
            pending.set_result(None)
        raise
    return pending


def _plan_copies(drafts: Drafts) -> list[list[Callable[[], None]]]:
    """Point the drafts at the private copy, and return the jobs that fill it."""
    size = sum(payload.nbytes + ALIGNMENT for draft in drafts.all for payload in draft.payloads)
    if len(_queue.copy) < size:
        _queue.copy = memoryview(bytearray())  # the old one goes first
        _queue.copy = allocate([size])[0]
    jobs: list[list[Callable[[], None]]] = [[]]
    position = job_size = 0
    for draft in drafts.all:
        for index, payload in enumerate(draft.payloads):
            out = draft.payloads[index] = _queue.copy[position : position + payload.nbytes]
            position += payload.nbytes + -payload.nbytes % ALIGNMENT
            pairs: list[tuple[Payload, memoryview]] = [(payload, out)]
            if isinstance(payload, memoryview):
                pairs = list(zip(slices(payload, _COPY_JOB), slices(out, _COPY_JOB), strict=True))
            for source, target in pairs:
                if job_size >= _COPY_JOB:
                    jobs.append([])
                    job_size = 0
                jobs[-1].append(partial(copy_payload, source, target))
                job_size += len(target)
    return jobs


def _run_all(job: list[Callable[[], None]]) -> None:
    for copy in job:
        copy()


def _write(
    saving: Saving,
    drafts: Drafts,
    then: Callable[[], Awaitable[None]] | None,
    pending: PendingSave,
    name: str,
) -> None:
    try:
        with Portal() as portal:
            portal.call(partial(saving.write, drafts))
            if then:
                portal.call(then)
    except BaseException as error:
        _log.error("the background save to %r failed: %s", name, error)
        _queue.unseen[pending] = error
        pending.set_exception(error)
    else:
        pending.set_result(None)
