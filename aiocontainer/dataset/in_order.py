"""Reads all files from start to end, which needs no counts."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack
from functools import partial

from ..errors import UsageError
from ..runtime.limits import Lane, MiB
from ..tfrecord.layout import FOOTER, HEADER
from ..tfrecord.scanner import Block, Rules, Scanner
from ..tfrecord.stream import BlockStream, Chunks, as_it_is
from ..transfer.ahead import Job, ReadAhead
from ..transfer.sequential import Chunk, Sequential, chunk_size, read_chunk
from .corpus import Corpus
from .files import DataFile, OpenFiles
from .position import Place
from .rows import Origin, Rows


async def rows_in_order(corpus: Corpus, files: OpenFiles, rules: Rules, at: Place) -> AsyncGenerator[Rows]:
    """One read-ahead spans remote files, so there is no pause between them."""
    if at.file >= len(corpus.files):
        raise UsageError("the position lies outside the data")
    depth, limits = corpus.width(files), files.session.limits
    # A compressed file is inflated again up to the position.
    first = Place(at.file) if corpus.files[at.file].compressed else at
    starts = [first, *map(Place, range(at.file + 1, len(corpus.files)))]

    def jobs() -> Iterator[Job[Chunk]]:
        size, largest = MiB, chunk_size(limits, depth)
        for number, offset, _ in starts:
            file = corpus.files[number]
            while offset < file.size:
                taken = min(size, file.size - offset)
                yield taken, partial(_read, files, file, offset, taken)
                offset, size = offset + taken, min(2 * size, largest)

    async with ReadAhead(() if corpus.local else jobs(), limits, depth) as ahead:
        for number, offset, record in starts:
            file = corpus.files[number]
            async with AsyncExitStack() as opened:
                chunks: Chunks = _Share(ahead, file.size - offset)
                if corpus.local:
                    chunks = Sequential((await opened.enter_async_context(files.use(file))).source, offset)
                blocks = BlockStream(chunks, Scanner(file.name, rules, offset, record), as_it_is)
                opened.push_async_callback(blocks.aclose)
                while block := await blocks.next():
                    if number > at.file or block.end > at.offset:
                        yield _rows(number, block, at.offset if number == at.file else 0)


class _Share:
    """One file's chunks, out of a read-ahead that spans many."""

    def __init__(self, ahead: ReadAhead[Chunk], size: int) -> None:
        self._ahead, self._left = ahead, size

    def reader_in_place(self) -> None:
        return None

    async def next_chunk(self) -> Chunk | None:
        if self._left <= 0:
            return None
        chunk = await anext(self._ahead)
        self._left -= len(chunk.data)
        return chunk

    async def grew(self, follow: bool) -> bool:
        return False

    async def aclose(self) -> None:
        pass


async def _read(files: OpenFiles, file: DataFile, offset: int, size: int, lane: Lane) -> Chunk:
    async with files.use(file) as cursor:
        return await read_chunk(cursor.source, offset, size, lane)


def _rows(number: int, block: Block, offset: int) -> Rows:
    starts = block.bounds[:-1] + HEADER
    origin = Origin([(0, Place(number, block.offset, block.first or 0), starts)])
    rows = Rows(block.data, starts, block.bounds[1:] - FOOTER, origin)
    return rows.part(int(block.bounds.searchsorted(offset - block.offset)))
