"""An event loop in a thread of its own, for code that does not await."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, Self

import uvloop

from ..errors import UsageError
from .fork import keep_after_fork


class Portal:
    """Runs coroutines for a blocking caller, also where the caller's thread already runs a loop."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        # A daemon, so that a handle that was never closed cannot hang interpreter exit.
        self._thread = threading.Thread(target=self._serve, name="aiocontainer loop", daemon=True)
        self._thread.start()
        keep_after_fork(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def inherited(self) -> bool:
        """Whether its thread is gone: in a forked child, or when the interpreter is exiting."""
        return self._pid != os.getpid() or sys.is_finalizing()

    def call[T](self, work: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `work()`. Ctrl-C cancels it and waits for its clean-up."""
        if self.inherited:
            raise UsageError("this was opened before fork(); open it inside the child process")
        if self._loop.is_closed():
            raise UsageError("this is already closed")
        if threading.current_thread() is self._thread:
            raise UsageError("a callback cannot call the reader or writer that is calling it")
        outcome: Future[T] = Future()
        started: list[asyncio.Task[Any]] = []

        async def run() -> None:
            try:
                outcome.set_result(await work())
            except BaseException as error:  # SystemExit from a callback must not end the loop
                outcome.set_exception(error)

        def start() -> None:
            started.append(self._loop.create_task(run()))
            started[0].add_done_callback(never_ran)

        def never_ran(_: object = None) -> None:
            if not outcome.done():
                outcome.set_exception(InterruptedError())

        def cancel() -> None:
            if started:
                started[0].cancel()
            else:
                never_ran()

        try:
            self._loop.call_soon_threadsafe(start)
            wait([outcome])
        except BaseException:
            self._loop.call_soon_threadsafe(cancel)
            wait([outcome])
            raise
        return outcome.result()

    def close(self) -> None:
        if not self.inherited and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
