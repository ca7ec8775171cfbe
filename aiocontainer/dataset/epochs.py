"""What one consumer reads of one epoch."""

import itertools
from collections.abc import AsyncGenerator, Iterator

from ..errors import UsageError
from ..tfrecord.scanner import Rules
from ..transfer.sequential import chunk_size
from .assembly import Slot
from .corpus import Corpus
from .files import OpenFiles
from .in_order import rows_in_order
from .order import Blocks, Order
from .position import Place, Position
from .rows import Rows
from .shares import Deal, Stage
from .windows import WindowReader

ALONE = Stage(1, 1, 0, "keep")


def needs_counts(position: Position) -> bool:
    """Whether it is more than one consumer reading all in order."""
    alone = all(stage.shape._replace(batch_size=0) == ALONE for stage in position.stages)
    begun = any(stage.steps for stage in position.stages)
    return bool(position.shuffle) or not alone or (begun and position.at is None)


class Epoch:
    """An epoch that is read in order, with no counts."""

    dropped = 0
    #: Of the last stage, if known.
    steps: int | None = None

    def __init__(self, position: Position, corpus: Corpus, files: OpenFiles, rules: Rules) -> None:
        self.position, self._corpus, self._files, self._rules = position, corpus, files, rules
        self._stage = position.stages[-1]

    def slots(self) -> Iterator[Slot]:
        return (Slot(step, self._stage.batch_size) for step in itertools.count(self._stage.steps))

    def rows(self) -> AsyncGenerator[Rows]:
        return rows_in_order(self._corpus, self._files, self._rules, self.position.at or Place())


class CountedEpoch(Epoch):
    """Make it off the loop: it works out the order."""

    steps: int

    def __init__(
        self, position: Position, corpus: Corpus, files: OpenFiles, rules: Rules, blocks: Blocks, rank: int, worker: int
    ) -> None:
        super().__init__(position, corpus, files, rules)
        self._reader, self._rank = WindowReader(corpus, blocks, files, rules), rank
        runs, deals = [(0, blocks.records)] if blocks.records else [], list[Deal]()
        for stage in position.stages:
            if deals:
                runs = deals[-1].left(position.stages[len(deals) - 1].steps)
            deals.append(Deal(runs, stage, position.epoch))
            if stage.steps > deals[-1].steps:
                raise UsageError("the position lies outside the data")
        self._deal, done = deals[-1], self._stage.steps
        self.steps, self.dropped = self._deal.steps, self._deal.dropped
        self._own_steps = range(done + (worker - done) % self._stage.workers, self.steps, self._stage.workers)
        self._share = self._deal.share(rank, worker, done)
        seed, window = position.shuffle or (None, chunk_size(files.session.limits, corpus.width(files)))
        self._order = Order(blocks, seed, position.epoch, window, deals[0].starts())

    def slots(self) -> Iterator[Slot]:
        for step in self._own_steps:
            yield Slot(step, 1, True) if self._borrows(step) else Slot(step, self._deal.size(self._rank, step))

    def rows(self) -> AsyncGenerator[Rows]:
        windows = self._order.windows(self._share)
        if self._own_steps and self._borrows(self._own_steps[-1]):
            windows = itertools.chain(windows, self._order.windows(self._deal.any_place()))
        return self._reader.rows(windows, bool(self.position.shuffle))

    def _borrows(self, step: int) -> bool:
        """Only a last step can be empty."""
        return self._stage.remainder == "pad" and not self._deal.size(self._rank, step)
