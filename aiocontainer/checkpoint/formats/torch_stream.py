"""torch's format before 1.6: five pickles, then each storage behind its element count."""

import re

from ...errors import FormatError, LimitError, TruncatedError, located
from ...runtime.collector import build_in_thread
from ...runtime.tasks import in_thread
from ...transfer.input import Input
from ..pickles.machine import Machine
from ..pickles.storages import Storages
from ..pickles.values import read_pickle
from .base import Contents, Extent, FlatFile
from .torch_zip import MAX_PICKLE

_MAGIC = re.compile(
    rb"(\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L119547037146038801333356L)",
    re.DOTALL,
)
_PROTOCOL_VERSION = 1001
_COUNT_SIZE = 8


def starts(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


async def read(source: Input, head: bytes) -> Contents:
    with located(source.name):
        # No pickle says how long it is, so take more of the file until all five fit.
        while True:
            try:
                return await build_in_thread(_parse, source, head)
            except _NeedsMore:
                if len(head) >= source.size:
                    raise TruncatedError(f"this pre-1.6 checkpoint is cut short at {source.size} bytes") from None
                if len(head) >= MAX_PICKLE:
                    raise LimitError(f"its pickles are longer than the limit of {MAX_PICKLE} bytes") from None
            more = await source.read(len(head), min(source.size, 4 * len(head), MAX_PICKLE) - len(head))
            head = await in_thread(b"".join, (head, more))


class _NeedsMore(Exception):
    pass


def _parse(source: Input, head: bytes) -> Contents:
    found = Storages()
    machine = Machine(head, found)
    try:
        _, version, _, tree, keys = [read_pickle(machine) for _ in range(5)]
    except TruncatedError:
        raise _NeedsMore from None
    if version != _PROTOCOL_VERSION:
        raise FormatError(f"this pre-1.6 checkpoint does not have protocol version {_PROTOCOL_VERSION}")
    if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(found.by_key):
        raise FormatError("its list of storages does not match those that its tensors use", offset=machine.position)
    file, position = FlatFile(source), machine.position
    for storage in map(found.by_key.__getitem__, keys):
        storage.file, storage.place = file, Extent(position + _COUNT_SIZE, storage.nbytes)
        position += _COUNT_SIZE + storage.nbytes
    if position > source.size:
        raise TruncatedError(f"this pre-1.6 checkpoint is cut short: it has {source.size} of its {position} bytes")
    return Contents(source.name, "torch-stream", tree, list(found.by_key.values()))
