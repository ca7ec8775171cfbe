"""What is known of a dataset's files. It is found out once, and travels with the dataset to worker processes."""

import hashlib
from collections.abc import Iterable
from functools import partial

from ..runtime.tasks import CORES, gather, in_thread
from ..storage.names import scheme_of
from ..tfrecord.scanner import Damage, Rules
from . import counts
from .files import DataFile, OpenFiles
from .order import Blocks
from .patterns import expand

_COUNTED_AT_ONCE = 8


class Corpus:
    def __init__(self, patterns: list[str], window_bytes: int) -> None:
        self._patterns, self._window_bytes = patterns, window_bytes
        self.files: list[DataFile] = []
        #: Digests of the files' sizes and first bytes, and of their last bytes. A copy elsewhere has the same.
        self.fingerprint: list[str] = []
        self.blocks: Blocks | None = None
        #: As an ordered set, since each epoch meets the same damage again.
        self.damage: dict[Damage, None] = {}

    @property
    def local(self) -> bool:
        return not any(map(scheme_of, self._patterns))

    def width(self, files: OpenFiles) -> int:
        """How many reads are worth having in flight."""
        concurrency = files.session.limits.concurrency
        return min(concurrency, 2 * CORES, 16) if self.local else concurrency

    async def look(self, files: OpenFiles) -> None:
        if not self.files:
            found = await gather(map(files.look_at, await expand(files.session, self._patterns)), self.width(files))
            self.fingerprint = [_digest(b"%d %b" % (file.size, file.head) for file in found)]
            if all(file.tail is not None for file in found):
                self.fingerprint.append(_digest(file.tail or b"" for file in found))
            self.files = found

    async def count(self, files: OpenFiles, rules: Rules, phase: float = 0) -> Blocks:
        """Consumers that share a cache start at different `phase`s of the list, and so share the scanning."""
        await self.look(files)
        if self.blocks is None:
            total, first = sum(file.size for file in self.files), int(phase * len(self.files))
            block_bytes = counts.block_size(total, self._window_bytes)

            async def count(file: DataFile) -> counts.Counts:
                return (await counts.count(files, file, rules)).thinned(block_bytes)

            found = await gather(map(count, self.files[first:] + self.files[:first]), _COUNTED_AT_ONCE)
            found = found[len(found) - first :] + found[: len(found) - first]
            for each in found:
                for damage in each.damage:
                    self.report(damage)
            self.blocks = await in_thread(partial(Blocks, found, [file.compressed for file in self.files]))
        return self.blocks

    def report(self, damage: Damage) -> None:
        if damage not in self.damage:
            self.damage[damage] = None
            damage.log()


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest()
