"""How many records a file has, and where: from an index, or from one scan, kept in the user's cache folder."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import StorageError
from ..runtime.limits import KiB
from ..runtime.tasks import in_thread
from ..storage.base import WriteMode
from ..tfrecord import index
from ..tfrecord.layout import Offsets
from ..tfrecord.scanner import Damage, Rules
from .files import DataFile, OpenFiles

# These decide the shuffled order, so saved positions depend on them.
_BLOCKS, _FEWEST_BLOCKS = 1024, 128
_BLOCK_BYTES, _WORTH_A_REQUEST = 512 * KiB, 4 * KiB
_USUAL_INFLATION = 8

_log = logging.getLogger("aiocontainer")


class Counts(NamedTuple):
    """`bounds` has the offset of every `stride`-th record, and the end of the last record."""

    records: int
    stride: int
    bounds: Offsets
    damage: list[Damage]

    def thinned(self, block_bytes: int) -> Counts:
        most, step = -(-int(self.bounds[-1]) // block_bytes), 1
        while self.records > most * step * self.stride:
            step *= 2
        return self._replace(stride=step * self.stride, bounds=np.append(self.bounds[:-1:step], self.bounds[-1]))


def block_size(total: int, window_bytes: int) -> int:
    """Blocks have from this many bytes to twice as many: large to be read fast, and many to mix well."""
    wanted = min(_BLOCK_BYTES, total // _BLOCKS, window_bytes // _FEWEST_BLOCKS)
    return max(1, wanted, min(_WORTH_A_REQUEST, total // _FEWEST_BLOCKS))


async def count(files: OpenFiles, file: DataFile, rules: Rules) -> Counts:
    path = _cache_path(file, rules)
    if found := await in_thread(_load, path):
        return found
    most = max(_BLOCKS, file.size * (_USUAL_INFLATION if file.compressed else 1) // _BLOCK_BYTES)
    marks, damage = None, list[Damage]()
    # An index knows nothing of damage, and only a plain file's size shows that it is whole.
    if file.size and not file.compressed and not rules.on_damage:
        marks = await index.find_index(files.session, file.location, file.size, most)
    if marks is None:
        async with files.use(file) as cursor:
            marks = await index.scan(cursor.source, replace(rules, on_damage=rules.on_damage and damage.append), most)
    counts = Counts(marks.count, marks.stride, marks.bounds(), damage)
    await _store(files, path, counts)
    return counts


def forget(file: DataFile, rules: Rules) -> None:
    with suppress(OSError):
        _cache_path(file, rules).unlink()


def _cache_path(file: DataFile, rules: Rules) -> Path:
    key = file.name, file.size, file.version, file.head, file.tail, bool(rules.on_damage), rules.max_record_size
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "aiocontainer", "counts-1")
    return folder / hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest()


def _load(path: Path) -> Counts | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if stored[:32] != hashlib.sha256(stored[32:]).digest():
        return None
    header, _, bounds = stored[32:].partition(b"\n")
    records, stride, damage = json.loads(header)
    return Counts(records, stride, np.frombuffer(bounds, "<i8"), [Damage(*each) for each in damage])


async def _store(files: OpenFiles, path: Path, counts: Counts) -> None:
    header = json.dumps([counts.records, counts.stride, counts.damage])
    body = header.encode() + b"\n" + counts.bounds.astype("<i8").tobytes()
    try:
        await (await files.session.stores.of("")).make_folder(str(path.parent))
        output = await files.session.create(path, WriteMode(durable=False))
        await output.commit([hashlib.sha256(body).digest(), body])
    except StorageError as error:
        _log.info("the next run must count the records again: %s", error)
