"""Makes a new archive of what is sound in a cut or damaged one."""

from contextlib import aclosing, suppress

from ..archive.archive import Archive
from ..archive.identity import ID_RECORD
from ..archive.salvage import damaged_records, without_directory
from ..archive.writer import ArchiveWriter
from ..errors import FormatError, LimitError
from ..runtime.limits import Lane, MiB
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import in_thread
from ..storage.store import Destination
from ..transfer.input import Input
from .convert import convert
from .drafts import SaveOptions
from .formats import torch_zip
from .formats.base import Contents
from .parts import PartReader


class _Remains(PartReader):
    def __init__(self, contents: Contents, source: Input) -> None:
        super().__init__(b"", limits=source.limits)
        self._found, self._lane = contents, Lane(source.limits)

    def lost_tensors(self) -> list[str]:
        return self._catalog.keys_on(lambda storage: storage.file is None)


async def salvage_archive(
    source: Input, dest: Destination, options: SaveOptions, progress: ProgressCallback | None
) -> tuple[int, str, list[FormatError]]:
    """Return how many things were kept, what they are, and an error for each loss.

    A checkpoint whose pickle is sound stays loadable: lost tensors leave their dicts, and are `None` elsewhere.
    """
    archive, lost = None, list[FormatError]()
    try:
        archive = await Archive.find(source)
    except LimitError:
        raise
    except FormatError:
        pass
    if archive is None:
        archive, lost = await without_directory(source)
        lost.append(FormatError("the directory is lost, so records may be missing that have no header left"))
    damaged = await damaged_records(archive, Progress(progress, sum(each.size for each in archive.entries.values())))
    lost += damaged.values()
    archive.entries = {name: entry for name, entry in archive.entries.items() if name not in damaged}
    if not archive.entries:
        raise FormatError("no record is intact", source=source.name)
    remains = None
    # Without its code a TorchScript archive is no use, so that keeps its records.
    if "data.pkl" in archive.entries and not any(name.startswith(("code/", "constants")) for name in archive.entries):
        with suppress(FormatError):
            remains = _Remains(await torch_zip.read(archive, lacking_records=True), source)
    if remains is None:
        await _copy_records(archive, dest, options)
        return len(archive.entries), "records", lost
    await convert(remains, dest, **options | {"progress": progress})
    # The rest of the archive was made anew.
    lost = [error for error in lost if error.record == "byteorder"]
    lost += [FormatError("its bytes are cut or damaged", record=key) for key in await in_thread(remains.lost_tensors)]
    return await in_thread(remains.count_tensors), "tensors", lost


async def _copy_records(archive: Archive, dest: Destination, options: SaveOptions) -> None:
    writer = ArchiveWriter(
        dest,
        archive_name=archive.name or None,
        overwrite=options.get("overwrite", True),
        size_hint=archive.source.size,
        storage_options=options.get("storage_options"),
    )
    async with writer:
        for name, entry in archive.entries.items():
            if name != ID_RECORD:
                async with aclosing(archive.windows(name, 4 * MiB)) as windows:
                    await writer.write(name, windows, size=entry.size, compress=bool(entry.method))
