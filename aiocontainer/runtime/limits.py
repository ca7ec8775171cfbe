"""The budget of requests and scratch memory that readers and writers share."""

import asyncio
import os
import threading
import weakref
from collections import OrderedDict, deque
from contextlib import suppress

from ..errors import UsageError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


class Limits:
    """Bounds on the reads and writes in flight and on the memory that they hold.

    Pass one instance as `limits=` to many calls, on any threads and event loops, to bound them together.
    Waiters are served in order. Each open stream may always have one block, even over the budget, so a
    reader that feeds a writer cannot deadlock. The arrays that a call returns are not counted.
    """

    def __init__(self, concurrency: int = 32, memory: int = 256 * MiB) -> None:
        if concurrency < 1 or memory < 1:
            raise UsageError(f"limits must be positive, not concurrency={concurrency}, memory={memory}")
        self.concurrency, self.memory = int(concurrency), int(memory)
        self._reset()
        _instances.add(self)

    def __repr__(self) -> str:
        return f"Limits(concurrency={self.concurrency}, memory={self.memory})"

    def __reduce__(self) -> tuple[object, ...]:
        return Limits, (self.concurrency, self.memory)

    def _reset(self) -> None:
        self._slots, self._memory = _Pool(self.concurrency), _Pool(self.memory)


class Lane:
    """One stream's account with a `Limits`. Take memory before a slot, and hold a slot only during I/O."""

    def __init__(self, limits: Limits) -> None:
        self.slots, self.memory = Share(limits._slots), Share(limits._memory)

    async def take(self, memory: int) -> None:
        """Take `memory` and one slot, or neither."""
        await self.memory.take(memory)
        try:
            await self.slots.take(1)
        except BaseException:
            self.memory.give_back(memory)
            raise

    def give_back(self, memory: int) -> None:
        self.slots.give_back(1)
        self.memory.give_back(memory)


class _Pool:
    def __init__(self, capacity: int) -> None:
        self.free = capacity
        self.lock = threading.RLock()  # the collector may finalize a waiting coroutine while it is held
        self.queue: OrderedDict[_Waiter, None] = OrderedDict()


class _Waiter:
    def __init__(self, share: Share, amount: int) -> None:
        self.share, self.amount = share, amount
        self.woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def leave_queue(self) -> None:
        del self.share.pool.queue[self]
        self.share.waiting.remove(self)

    def grant(self) -> None:
        self.leave_queue()
        self.share.charge(self.amount)
        with suppress(RuntimeError):  # its loop has closed
            self.woken.get_loop().call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self.woken.done():
            self.woken.set_result(None)


class Share:
    """What one stream holds of one resource."""

    def __init__(self, pool: _Pool) -> None:
        self.pool = pool
        self.held = 0
        self.waiting: deque[_Waiter] = deque()

    def charge(self, amount: int) -> None:
        self.held += amount
        self.pool.free -= amount

    def try_take(self, amount: int) -> bool:
        with self.pool.lock:
            allowed = not amount or not self.held or (not self.pool.queue and amount <= self.pool.free)
            if allowed:
                self.charge(amount)
            return allowed

    async def take(self, amount: int) -> None:
        with self.pool.lock:
            if self.try_take(amount):
                return
            waiter = _Waiter(self, amount)
            self.pool.queue[waiter] = None
            self.waiting.append(waiter)
        try:
            await waiter.woken
        except BaseException:
            with self.pool.lock:
                granted = waiter not in self.pool.queue
                if not granted:
                    waiter.leave_queue()
                self.give_back(amount if granted else 0)
            raise

    def give_back(self, amount: int) -> None:
        pool = self.pool
        with pool.lock:
            self.charge(-amount)
            while pool.queue and (first := next(iter(pool.queue))).amount <= pool.free:
                first.grant()
            if not self.held and self.waiting:
                self.waiting[0].grant()


_instances: weakref.WeakSet[Limits] = weakref.WeakSet()


def _forget_parents_streams() -> None:
    for limits in _instances:
        limits._reset()


os.register_at_fork(after_in_child=_forget_parents_streams)
