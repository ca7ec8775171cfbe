"""Finds what is whole in a cut or damaged minidb file."""

from contextlib import suppress

from ..errors import FormatError
from ..runtime.tasks import in_thread
from ..transfer.input import Input
from .assembly import Assembly
from .chunks import SEPARATOR
from .framing import EntryInfo, Read
from .minidb import scan


def blob_of(key: str) -> str:
    return key.partition(SEPARATOR)[0]


async def unsound_blobs(source: Input) -> dict[str, FormatError]:
    """In a checkpoint, the blobs whose chunks do not parse or add up, as far as the entries can be followed."""
    assembly, errors = Assembly(lambda name: name), dict[str, FormatError]()

    def add(entry: EntryInfo, read: Read) -> None:
        try:
            assembly.add_entry(entry, read)
        except FormatError as error:
            errors.setdefault(blob_of(entry.key), error)

    def check() -> None:
        for name, parts in assembly.blobs.items():
            try:
                parts.check()
            except FormatError as error:
                errors.setdefault(name, error)

    with suppress(FormatError):  # copying the entries comes to the same place, and reports it
        await scan(source, add)
    await in_thread(check)
    return {name: FormatError(error.reason, record=name) for name, error in errors.items()}
