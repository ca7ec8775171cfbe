"""A place in a run over a dataset, and its form as plain data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import UsageError
from .shares import REMAINDERS, Stage

VERSION = 1
_MOST_CONSUMERS = 1 << 20


class Place(NamedTuple):
    """Where a record is, or would be."""

    file: int = 0
    offset: int = 0
    record: int = 0


class Position(NamedTuple):
    data: list[str]
    #: The seed and the window's size, if shuffled.
    shuffle: list[int] | None
    epoch: int
    stages: tuple[Stage, ...] = ()
    #: Of the whole dataset, if they were counted.
    records: int | None = None
    #: The next record, if they were not.
    at: Place | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "data": list(self.data),
            "shuffle": self.shuffle and list(self.shuffle),
            "epoch": self.epoch,
            "stages": [list(stage) for stage in self.stages if stage.steps],
            "records": self.records,
            "at": self.at and list(self.at),
        }

    @classmethod
    def parse(cls, saved: Mapping[str, Any]) -> Position:
        try:
            if saved["version"] != VERSION:
                raise UsageError(f"the position is of version {saved['version']!r}, and this release reads {VERSION}")
            stages = tuple(Stage(*stage) for stage in saved["stages"])
            at, shuffle = saved["at"] and Place(*saved["at"]), saved["shuffle"] and list(saved["shuffle"])
            position = cls(list(saved["data"]), shuffle, saved["epoch"], stages, saved["records"], at)
            if position.data and _are_counts(0, position.epoch, *(at or ())) and all(map(_is_sound, stages)):
                return position
        except KeyError, TypeError, IndexError:
            pass
        raise UsageError("resume= takes what position() returned, and this is something else")

    def check_against(self, own: Position) -> None:
        counts = {self.records, own.records} - {None}
        if len(counts) > 1 or any(theirs != ours for theirs, ours in zip(self.data, own.data, strict=False)):
            raise UsageError("the position is from other data: the files, their order or their content differ")
        if self.shuffle != own.shuffle:
            raise UsageError(f"the position was saved with {_order(self.shuffle)}, not {_order(own.shuffle)}")

    def entering(self, shape: Stage) -> Position:
        """With a last stage of this shape."""
        continues = self.stages and self.stages[-1].shape == shape
        return self if continues else self._replace(stages=(*self.stages, shape))

    def after(self, steps: int, at: Place | None) -> Position:
        return self._replace(stages=(*self.stages[:-1], self.stages[-1]._replace(steps=steps)), at=at)


def _are_counts(least: int, *values: object) -> bool:
    return all(type(value) is int and least <= value < 1 << 63 for value in values)


def _is_sound(stage: Stage) -> bool:
    counted = _are_counts(1, stage.ranks, stage.workers, stage.batch_size, stage.steps)
    return counted and stage.ranks * stage.workers <= _MOST_CONSUMERS and stage.remainder in REMAINDERS


def _order(shuffle: list[int] | None) -> str:
    return (
        ", ".join(map("{}={}".format, ("seed", "shuffle_bytes"), shuffle, strict=False)) if shuffle else "shuffle=False"
    )
