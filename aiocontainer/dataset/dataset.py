"""The description of a dataset, from which runs are opened."""

import math
import operator
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from typing import Any

from ..errors import UsageError
from ..runtime.limits import Limits, MiB
from ..runtime.portal import Portal
from ..storage.store import Path
from ..tfrecord.features import Features, checked
from ..tfrecord.scanner import LARGEST_RECORD, Damage, Rules
from ..transfer.session import Session
from . import ranks
from .batches import Batches, Run
from .corpus import Corpus
from .files import OpenFiles
from .patterns import as_patterns
from .position import Position
from .settings import IS_PADDING, Map, Settings
from .shares import REMAINDERS, Deal, Remainder, Stage


class Dataset:
    """Batches of records from TFRecord files. Across all ranks, each record comes once in an epoch.

    It holds nothing open and can be pickled. The files are listed on first use, and must not change after that.

    Args:
        sources: A path, URL, glob, folder or `name@N`, or a list of them. Globs pass over index and hidden files.
        features: The columns of a batch, by name. With `None` a batch is a list of raw records.
        batch_size: On one rank.
        shuffle: Permute blocks of records across all files, and shuffle within windows of them.
        seed: Of the shuffle, and of the generators that `map` gets.
        shuffle_bytes: The size of a window. Up to four are in memory.
        rank: By default that of a torch or JAX process group, or `RANK`.
        world_size: Likewise, or `WORLD_SIZE`.
        remainder: What to do with the records that do not fill a batch on every rank. `keep` them in short
            batches, the default for one rank; `drop` them, the default for several; or `pad` the batches with
            repeated rows, which `is_padding` marks.
        map: Called in worker threads as `map(batch, rng)`, and its result takes the batch's place. The numpy
            generator depends only on the seed, the rank and the position.
        threads: For decoding and `map`. By default, about one a core.
        skip_damaged: Leave out records with wrong CRCs, and list what was lost in `damage`.
        max_record_size: A longer record is a `LimitError`.
    """

    def __init__(
        self,
        sources: Path | Iterable[Path],
        features: Features | None = None,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_bytes: int = 64 * MiB,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder | None = None,
        map: Map | None = None,
        threads: int | None = None,
        skip_damaged: bool = False,
        max_record_size: int = LARGEST_RECORD,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if remainder not in (None, *REMAINDERS):
            raise UsageError(f"remainder is 'keep', 'drop' or 'pad', not {remainder!r}")
        if remainder == "pad" and IS_PADDING in (features or {}):
            raise UsageError(f"padding adds {IS_PADDING!r} to the batch; rename that feature with key=")
        self._settings = Settings(
            None if features is None else checked(features),
            _at_least(1, "batch_size", batch_size),
            shuffle,
            operator.index(seed),
            _at_least(1, "shuffle_bytes", shuffle_bytes),
            map,
            None if threads is None else _at_least(1, "threads", threads),
            skip_damaged,
            max_record_size,
            limits,
            storage_options,
        )
        self._corpus, self._remainder = Corpus(as_patterns(sources), self._settings.shuffle_bytes), remainder
        self._rank = None if rank is None else _at_least(0, "rank", rank)
        self._world_size = None if world_size is None else _at_least(1, "world_size", world_size)
        self._parents_group: tuple[int, int] | None = None
        if rank is not None and world_size is not None:
            self._ranks()

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    @property
    def damage(self) -> list[Damage]:
        """What `skip_damaged` has passed over in this process."""
        return list(self._corpus.damage)

    def open(
        self,
        epoch: int | None = None,
        resume: Mapping[str, Any] | None = None,
        *,
        epochs: int | None = 1,
        worker: int = 0,
        workers: int = 1,
    ) -> Batches:
        """Begin a run. Use the result with `async with`, or with `with`.

        Args:
            epoch: The run's first. The default is 0, or in a run of one epoch that of `resume`.
            resume: A `position()` within the run, or at the end of the epoch before it. The numbers of ranks and
                workers and the batch size may have changed.
            epochs: How many the whole run has, or `None` for no end.
            worker: Which of the rank's `workers` processes this is. Worker `w` takes steps `w`, `w + workers`, ...
        """
        position = None if resume is None else Position.parse(resume)
        implied = position.epoch if position and epochs == 1 else 0
        first = implied if epoch is None else _at_least(0, "epoch", epoch)
        end = math.inf if epochs is None else first + _at_least(1, "epochs", epochs)
        if position and not first - 1 <= position.epoch < end:
            raise UsageError(f"the position is in epoch {position.epoch}, and this run begins with epoch {first}")
        if not 0 <= worker < workers:
            raise UsageError(f"worker={worker} and workers={workers} do not fit")
        return Batches(self._settings, self._corpus, Run(self.shape(workers), self.rank, worker, first, end, position))

    async def count(self) -> int:
        """The number of records in all files. After this, `len` has no need to wait."""
        settings, corpus = self._settings, self._corpus
        rules = Rules(settings.max_record_size, corpus.report if settings.skip_damaged else None)
        async with (
            Session(settings.limits, settings.storage_options) as session,
            aclosing(OpenFiles(session, rules)) as files,
        ):
            return (await corpus.count(files, rules, self.rank / self.world_size)).records

    def __len__(self) -> int:
        """The batches of an epoch on each rank. It blocks while the records are first counted."""
        if self._corpus.blocks is None:
            with Portal() as portal:
                records = portal.call(self.count)
        else:
            records = self._corpus.blocks.records
        return Deal([(0, records)], self.shape(), 0).steps

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group.
        return vars(self) | {"_parents_group": ranks.process_group() or self._parents_group}

    def shape(self, workers: int = 1) -> Stage:
        """How an epoch is shared out."""
        world_size = self.world_size
        remainder = self._remainder or ("keep" if world_size == 1 else "drop")
        return Stage(world_size, workers, self._settings.batch_size, remainder)

    def _ranks(self) -> tuple[int, int]:
        return ranks.resolve(self._rank, self._world_size, self._parents_group)


def _at_least(least: int, name: str, value: int) -> int:
    if (number := operator.index(value)) < least:
        raise UsageError(f"{name} must be at least {least}, not {value}")
    return number
