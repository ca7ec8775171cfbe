"""`save` and `serialize_blob`: chunks are encoded on all cores, and written in order."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

from ..arrays.streams import callers_streams
from ..errors import MissingRecordError, UsageError, located
from ..runtime.collector import build_in_thread
from ..runtime.limits import KiB, Lane, Limits, MiB
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import CORES, in_thread
from ..storage.base import WriteMode
from ..storage.names import as_text, display_name
from ..storage.store import Destination
from ..transfer.ahead import Job, ReadAhead
from ..transfer.session import Session
from .encoding import Cut, NumericBlob, ObjectBlob, check_name, prepare, value_of, whole_message
from .framing import Entry, framed, key_text
from .options import EncodingOptions, Naming, Styles, name_list
from .stores import Put, WritableStore, name_of, put_all

_IN_FLIGHT = 48 * MiB  # of encoded chunks, which the batches share
_MOST_LENT = 256 * MiB  # between two reports of progress


@dataclass
class _Batch:
    cuts: list[Cut] = field(default_factory=list)
    nbytes: int = 0
    memory: int = 0


async def save(
    blobs: Mapping[str, Any],
    dest: Destination | WritableStore,
    *,
    names: str | Iterable[str] | None = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    rename: Mapping[str, str] | None = None,
    overwrite: bool = True,
    durable: bool = True,
    progress: ProgressCallback | None = None,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **encoding: Unpack[EncodingOptions],
) -> None:
    """Write a minidb checkpoint, all or nothing, or put its entries in a store.

    The arrays are lent: do not change them until this returns.

    Args:
        blobs: By name: arrays, torch tensors, bytes, and values of this package's classes or a registered one.
        dest: A path, URL, binary file object, write callback or `Sink`, or a store with `put(key, value)`.
        names: The blobs to save; by default all.
        strip_prefix: Its first occurrence in a name is dropped, with all before it.
        add_prefix: Is then put before each name.
        rename: Then replaces whole names.
        chunk_size: Elements to a chunk; -1, the default, for 1,000,000, and 0 for no chunking.
        options: `BlobOptions` by name pattern. The first that matches is used alone.
        fp16_as_bytes: Store float16 as bytes rather than as varints.
        bytes_as_holder: Do that for every type of 1 or 2 bytes.
        overwrite: If false, fail with `FileExistsError` rather than replace a file.
        durable: If false, skip the syncs of a local file.
        progress: Called with the bytes of the numeric arrays that are done, and their total.
    """
    styles, naming = Styles(**encoding), Naming(strip_prefix, add_prefix, rename)
    label = name_of(dest) if isinstance(dest, WritableStore) else display_name(as_text(dest) or "")
    with callers_streams():
        async with Session(limits, storage_options) as session:
            with located(label):
                prepared = await build_in_thread(_prepare_all, blobs, names, naming, styles)
            nbytes, size = await build_in_thread(_sizes, prepared, items=len(prepared))
            counter = Progress(progress, nbytes)
            if isinstance(dest, WritableStore):
                with located(label):
                    await _put(prepared, dest.put, session.limits, counter)
            else:
                await _write(prepared, session, dest, WriteMode(overwrite, durable, size), counter)
    counter.finish()


async def serialize_blob(
    value: Any,
    name: str,
    acceptor: Put | None = None,
    *,
    limits: Limits | None = None,
    **encoding: Unpack[EncodingOptions],
) -> bytes:
    """One serialized BlobProto that holds all of `value`, whatever the chunk size.

    With an `acceptor(key, message)`, which may be async, that gets each chunk as it is made, and the result is
    empty. The options are those of `save`.
    """
    check_name(name)
    style = Styles(**encoding).of(name)
    with callers_streams():
        if acceptor is None:
            return await in_thread(whole_message, name, value, replace(style, chunk_size=0))
        await _put([await in_thread(prepare, name, value, style)], acceptor, limits or Limits(), Progress())
        return b""


def _prepare_all(
    blobs: Mapping[str, Any], names: str | Iterable[str] | None, naming: Naming, styles: Styles
) -> list[NumericBlob | ObjectBlob]:
    if not isinstance(blobs, Mapping):
        raise UsageError(f"blobs are saved by name, so they must be a dict, not {type(blobs).__name__}")
    given: dict[str, str] = {}
    for name in blobs if names is None else name_list(names):
        if name not in blobs:
            raise MissingRecordError("there is no such blob to save", record=name)
        saved = naming(name) if isinstance(name, str) else name
        check_name(saved)
        if given.setdefault(saved, name) != name:
            raise UsageError(f"both {given[saved]!r} and {name!r} would be saved as {saved!r}")
    if naming.unused:
        raise MissingRecordError("there is no such blob to rename", record=min(naming.unused))
    return [prepare(saved, blobs[name], styles.of(saved)) for saved, name in given.items()]


def _sizes(blobs: list[NumericBlob | ObjectBlob]) -> tuple[int, int]:
    """The bytes in the arrays, and those to reserve. The bound of varints may be ten times too high for that."""
    numeric = [blob for blob in blobs if isinstance(blob, NumericBlob)]
    reserved = sum(min(blob.size_bound, 2 * blob.payload.nbytes + KiB) for blob in numeric)
    return sum(blob.payload.nbytes for blob in numeric), reserved


async def _write(
    blobs: list[NumericBlob | ObjectBlob], session: Session, dest: Destination, mode: WriteMode, progress: Progress
) -> None:
    output = await session.create(dest, mode)

    async def write(entries: list[Entry]) -> None:
        await output.write(framed(entries), sum(entry.size for entry in entries))

    try:
        with located(output.name):
            batches = _batches(blobs, session.limits, copied=False)
            await _pipe(batches, lambda cut: cut.encode(), write, session.limits, progress)
    except BaseException as error:
        await output.abort(error)
        raise
    await output.commit([])


async def _put(blobs: list[NumericBlob | ObjectBlob], put: Put, limits: Limits, progress: Progress) -> None:
    def pair(cut: Cut) -> tuple[str, bytes]:
        entry = cut.encode()
        return key_text(entry.key), value_of(entry)

    await _pipe(_batches(blobs, limits, copied=True), pair, partial(put_all, put), limits, progress)


def _depth(limits: Limits) -> int:
    return min(CORES + 1, limits.concurrency)


def _batches(blobs: list[NumericBlob | ObjectBlob], limits: Limits, copied: bool) -> Iterator[_Batch]:
    """Cuts that are only lent take next to no memory, so many go together and keep the output busy."""
    batch, most = _Batch(), min(_IN_FLIGHT, limits.memory // 4) // _depth(limits)
    for blob in blobs:
        for cut in blob.cuts():
            batch.cuts.append(cut)
            batch.nbytes += cut.nbytes
            batch.memory += cut.memory + cut.nbytes * copied
            if batch.memory >= most or batch.nbytes >= _MOST_LENT:
                yield batch
                batch = _Batch()
    if batch.cuts:
        yield batch


async def _pipe[T](
    batches: Iterator[_Batch],
    encode: Callable[[Cut], T],
    send: Callable[[list[T]], Awaitable[None]],
    limits: Limits,
    progress: Progress,
) -> None:
    async def encode_all(batch: _Batch, _: Lane) -> tuple[int, list[T]]:
        return batch.nbytes, await in_thread(list, map(encode, batch.cuts))

    async def jobs() -> AsyncGenerator[Job[tuple[int, list[T]]]]:
        while batch := await in_thread(next, batches, None):
            yield batch.memory, partial(encode_all, batch)

    async with ReadAhead(jobs(), limits, _depth(limits)) as results:
        async for nbytes, encoded in results:
            await send(encoded)
            del encoded  # or it would be held while the next is made
            progress.advance(nbytes)
