"""One consumer's run over a dataset."""

import itertools
import logging
import math
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from ..errors import UsageError
from ..runtime.portal import Portal
from ..runtime.tasks import CORES, in_thread, shielded
from ..tfrecord.layout import Offsets
from ..tfrecord.scanner import Rules
from ..transfer.ahead import Job, ReadAhead, threaded
from ..transfer.handle import Handle
from .assembly import Assembler, Piece, pieces
from .corpus import Corpus
from .epochs import CountedEpoch, Epoch, needs_counts
from .files import OpenFiles
from .position import Position
from .rows import Origin
from .settings import Settings
from .shares import Stage

_MOST_THREADS = 16

_log = logging.getLogger("aiocontainer")


class Run(NamedTuple):
    """Which consumer this is, and the epochs from `first` up to `end` that it reads."""

    shape: Stage
    rank: int
    worker: int
    first: int
    end: float
    resume: Position | None


class _Mark(NamedTuple):
    """What the positions after a piece's batches are worked out from, when one is asked for."""

    epoch: Epoch
    last_rows: tuple[Origin, Offsets, Offsets] | None


#: A batch, its mark, its step, and how many of the piece's records come after it.
_Ready = tuple[Any, _Mark, int, int]


class Batches(Handle):
    """What `Dataset.open` returns. Use it with `async with` and `async for`, or with `with` and `for`.

    It reads ahead. An error is raised after the batches before it, and again at each later call.
    """

    def __init__(self, settings: Settings, corpus: Corpus, run: Run) -> None:
        super().__init__(settings.limits, settings.storage_options)
        self._settings, self._corpus, self._run = settings, corpus, run
        self._rules = Rules(settings.max_record_size, corpus.report if settings.skip_damaged else None)
        self._files = OpenFiles(self._session, self._rules)
        self._ahead: ReadAhead[tuple[list[_Ready], Exception | None]] | None = None
        self._ready: deque[_Ready] = deque()
        self._failure: Exception | None = None
        self._mark: _Mark | None = None
        self._step = self._rows_after = 0
        self._portal: Portal | None = None

    @property
    def epoch(self) -> int:
        """Of the latest batch."""
        return self._opened(self._mark).epoch.position.epoch

    @property
    def dropped(self) -> int:
        """How many records no rank gets in this epoch, under `remainder="drop"`."""
        return self._opened(self._mark).epoch.dropped

    @property
    def steps_left(self) -> int | None:
        """In this epoch, on this rank. `None` where the records have not been counted."""
        steps = self._opened(self._mark).epoch.steps
        return None if steps is None else steps - self._step

    def position(self) -> dict[str, Any]:
        """Where the batches received so far end, as JSON-serializable data. It is the same on every rank."""
        epoch, last_rows = self._opened(self._mark)
        at = epoch.position.at
        if last_rows:
            (origin, starts, ends), last = last_rows, -1 - self._rows_after
            at = origin.place_after(int(starts[last]), int(ends[last]))
        return epoch.position.after(self._step, at).as_json()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._ready or await self._make_ready():
            return self._take()
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        portal = Portal()
        try:
            portal.call(self.__aenter__)
        except BaseException:
            portal.close()
            raise
        self._portal = portal
        return self

    def __exit__(self, *details: Any) -> None:
        if self._portal and not self._portal.inherited:
            with self._portal as portal:
                portal.call(partial(self.__aexit__, *details))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._portal is None:
            raise UsageError("`for` needs `with dataset.open()`, and `async with` needs `async for`")
        if len(self._ready) or self._portal.call(self._make_ready):
            return self._take()
        raise StopIteration

    def _take(self) -> Any:
        batch, self._mark, self._step, self._rows_after = self._ready.popleft()
        return batch

    async def _make_ready(self) -> bool:
        while not self._ready:
            if self._failure:
                raise self._failure
            try:
                ready, self._failure = await anext(self._opened(self._ahead))
            except StopAsyncIteration:
                return False
            except Exception as error:
                self._failure = error
                raise
            self._ready += ready
        return True

    async def _open(self) -> None:
        try:
            await self._begin()
        except BaseException as error:
            await self._finish(error)
            raise

    async def _begin(self) -> None:
        settings, corpus, run = self._settings, self._corpus, self._run
        await corpus.look(self._files)
        self._assembler = await in_thread(Assembler, settings, corpus, run.rank)
        self._rules = replace(self._rules, walk=self._assembler.walk)
        if run.resume:
            run.resume.check_against(self._start_of(run.first))
        epoch = await self._epoch(run.resume or self._start_of(run.first))
        self._mark, self._step = _Mark(epoch, None), epoch.position.stages[-1].steps
        threads = settings.threads or max(1, min(CORES // run.shape.workers, _MOST_THREADS))
        self._ahead = ReadAhead(self._jobs(epoch), self._session.limits, threads + (settings.threads is None))

    def _start_of(self, epoch: int) -> Position:
        settings, blocks = self._settings, self._corpus.blocks
        shuffle = [settings.seed, settings.shuffle_bytes] if settings.shuffle else None
        return Position(self._corpus.fingerprint, shuffle, epoch, (), blocks.records if blocks else None)

    async def _epoch(self, start: Position) -> Epoch:
        run, corpus = self._run, self._corpus
        position = start.entering(run.shape)
        if corpus.blocks is None and not needs_counts(position):
            return Epoch(position, corpus, self._files, self._rules)
        phase = (run.rank + run.worker / run.shape.workers) / run.shape.ranks
        blocks = await corpus.count(self._files, self._rules, phase)
        position.check_against(self._start_of(position.epoch))
        position = position._replace(records=blocks.records, at=None)
        epoch = await in_thread(CountedEpoch, position, corpus, self._files, self._rules, blocks, run.rank, run.worker)
        if epoch.dropped and not run.worker:
            level = logging.INFO if epoch.steps else logging.WARNING
            _log.log(level, "epoch %d leaves out %d of %d records", position.epoch, epoch.dropped, blocks.records)
        return epoch

    async def _jobs(self, epoch: Epoch) -> AsyncGenerator[Job[tuple[list[_Ready], Exception | None]]]:
        run = self._run
        for number in itertools.count(epoch.position.epoch):
            empty, singly = True, self._settings.map is not None
            async with aclosing(epoch.rows()) as rows, aclosing(pieces(rows, epoch.slots(), singly)) as cut:
                async for piece in cut:
                    if number < run.first:
                        raise UsageError(f"the position is within epoch {number}, not epoch {run.first}")
                    empty = False
                    yield threaded(partial(self._assemble, epoch, piece))
                    del piece
            if number + 1 >= run.end:
                return
            if (
                empty
                and run.end == math.inf
                and not (epoch.steps or any(stage.steps for stage in epoch.position.stages))
            ):
                raise UsageError("an epoch has no batch at all, so repeating it would never give one")
            epoch = await self._epoch(self._start_of(number + 1))

    def _assemble(self, epoch: Epoch, piece: Piece) -> tuple[list[_Ready], Exception | None]:
        batches, error = self._assembler.batches(piece, epoch.position)
        last = piece.parts[-1] if epoch.steps is None else None
        mark = _Mark(epoch, last and (last.origin, last.starts, last.ends))
        ready, rows_after = [], sum(slot.size for slot in piece.slots)
        for batch, slot in zip(batches, piece.slots, strict=False):
            rows_after -= slot.size
            ready.append((batch, mark, slot.step + 1, rows_after))
        return ready, error

    async def _finish(self, error: BaseException | None) -> None:
        self._ready.clear()
        self._failure = UsageError("the batches are closed")
        await shielded(self._close())

    async def _close(self) -> None:
        try:
            if self._ahead:
                await self._ahead.aclose()
        finally:
            await self._files.aclose()
