"""Which places of an epoch's order each consumer takes, and in which steps. No I/O.

An epoch goes through a stage for each way of sharing it. Ranks take equal spans of what earlier stages left. A
rank's steps are dealt in turn to its workers, and each worker has a span of its own.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

type Remainder = Literal["keep", "drop", "pad"]
REMAINDERS = get_args(Remainder.__value__)
#: Ascending ranges of places.
type Runs = list[tuple[int, int]]


class Stage(NamedTuple):
    ranks: int
    workers: int
    batch_size: int
    remainder: Remainder
    steps: int = 0

    @property
    def shape(self) -> Stage:
        return self._replace(steps=0)


class _Line:
    """Runs, laid end to end."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._totals = [0, *itertools.accumulate(end - start for start, end in runs)]
        self.size = self._totals[-1]

    def part(self, start: int, end: int) -> Runs:
        found, number = [], bisect.bisect_right(self._totals, start) - 1
        while start < end:
            stop, shift = min(end, self._totals[number + 1]), self._runs[number][0] - self._totals[number]
            found.append((start + shift, stop + shift))
            start, number = stop, number + 1
        return found


class Deal:
    """One stage's sharing of `runs`."""

    def __init__(self, runs: Runs, stage: Stage, epoch: int) -> None:
        self._stage, line, self._dropped = stage, _Line(runs), list[tuple[int, int]]()
        self.dropped = line.size % (stage.ranks * stage.batch_size) if stage.remainder == "drop" else 0
        if self.dropped:
            # It moves with the epoch, so that no record is always left out.
            start = -self.dropped * (epoch + 1) % line.size
            end, wrapped = min(start + self.dropped, line.size), max(0, start + self.dropped - line.size)
            self._dropped = line.part(0, wrapped) + line.part(start, end)
            line = _Line(line.part(wrapped, start) + line.part(end, line.size))
        self._line = line
        self.steps = -(-line.size // (stage.ranks * stage.batch_size))

    def size(self, rank: int, step: int) -> int:
        return self._taken(rank, step + 1) - self._taken(rank, step)

    def share(self, rank: int, worker: int, step: int) -> Runs:
        """What a worker has left once its rank has taken `step` steps."""
        before = sum(self._taken_by(rank, other, self.steps) for other in range(worker))
        start = self._rank_start(rank) + before
        return self._line.part(
            start + self._taken_by(rank, worker, step), start + self._taken_by(rank, worker, self.steps)
        )

    def starts(self) -> list[int]:
        return [share[0][0] for share in self._shares(0) if share]

    def left(self, step: int) -> Runs:
        """What a later stage shares. That includes what this one would drop, unless it has come to its end."""
        return sorted(itertools.chain(self._dropped, *self._shares(step))) if step < self.steps else []

    def any_place(self) -> Runs:
        return self._line.part(0, 1)

    def _shares(self, step: int) -> Iterator[Runs]:
        consumers = itertools.product(range(self._stage.ranks), range(self._stage.workers))
        return (self.share(rank, worker, step) for rank, worker in consumers)

    def _rank_start(self, rank: int) -> int:
        each, more = divmod(self._line.size, self._stage.ranks)
        return rank * each + min(rank, more)

    def _taken(self, rank: int, steps: int) -> int:
        """A rank that would have nothing for the last step holds one record back for it."""
        count, batch_size = self._rank_start(rank + 1) - self._rank_start(rank), self._stage.batch_size
        return count if steps >= self.steps else min(steps * batch_size, max(0, count - (batch_size > 1)))

    def _taken_by(self, rank: int, worker: int, steps: int) -> int:
        own = range(worker, steps, self._stage.workers)
        # Only the last two steps can be short.
        return len(own[:-2]) * self._stage.batch_size + sum(self.size(rank, step) for step in own[-2:])
