"""The calls that read checkpoints."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import ContainerError
from ..runtime.collector import build_in_thread, short_lived_objects
from ..runtime.limits import Limits
from ..runtime.progress import ProgressCallback
from ..storage.store import SourceLike
from .catalog import Rename
from .reader import Checkpoint, Device, Framework, Keys
from .targets import LoadReport


class _Listed(Checkpoint):
    """Works out the keys on opening, so that asking for `tensors` never holds up the loop."""

    async def _open(self) -> None:
        await super()._open()
        with suppress(ContainerError):  # a tree with ambiguous keys can still be loaded whole
            await build_in_thread(getattr, self, "tensors")


def open_checkpoint(
    src: SourceLike,
    *,
    framework: Framework | None = None,
    device: Device | None = None,
    allow: Iterable[type] = (),
    verify: bool = True,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint, with `async with`, to list its tensors and read some. The arguments are `load`'s."""
    return _Listed(
        src,
        framework=framework,
        device=device,
        allow=allow,
        verify=verify,
        limits=limits,
        storage_options=storage_options,
    )


async def load(
    src: SourceLike,
    *,
    framework: Framework | None = None,
    device: Device | None = None,
    keys: Keys | None = None,
    allow: Iterable[type] = (),
    verify: bool = True,
    progress: ProgressCallback | None = None,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return the saved tree. The format is found from the content, and nothing in a pickle is run.

    Args:
        src: A path, URL, folder, buffer, binary file object, async iterable of bytes or `Source`.
        framework: Whether tensors become numpy arrays (the default) or torch tensors.
        device: Where torch tensors go; by default the CPU. It implies `framework="torch"`.
        keys: Keys or glob patterns. The tree is pruned to them, and only their bytes are fetched.
        allow: Classes to rebuild. Objects of any other unknown class become `Opaque`.
        verify: If false, checksums are not checked.
        progress: Called with the bytes done and their total.
    """
    options: Any = {"allow": allow, "verify": verify, "limits": limits, "storage_options": storage_options}
    with short_lived_objects():
        return await _once(
            Checkpoint(src, framework=framework, device=device, **options),
            lambda each: each.load(keys, progress=progress),
        )


async def load_into(
    src: SourceLike,
    targets: Any,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    slices: Mapping[str, Any] | None = None,
    cast: bool = False,
    atomic: bool = False,
    allow: Iterable[type] = (),
    verify: bool = True,
    progress: ProgressCallback | None = None,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Restore into existing memory. Every name, shape and dtype is checked before a byte is written.

    If it fails after that, the error says that the targets were changed.

    Args:
        targets: An array, a tensor, an object with `load_state_dict`, or a tree of those.
        strict: If false, missing and unexpected keys are reported rather than refused.
        rename: From the file's keys, or their leading parts, to the targets'. A function may return `None`
            to skip a tensor.
        slices: For a target's key, the part of the saved tensor that it gets, such as `np.s_[:, 512:]`.
        cast: Convert dtypes that differ.
        atomic: Read and verify everything, into a copy on the host, before changing any target.
    """
    options: Any = {"strict": strict, "rename": rename, "slices": slices, "cast": cast, "atomic": atomic}
    with short_lived_objects():
        return await _once(
            Checkpoint(src, allow=allow, verify=verify, limits=limits, storage_options=storage_options),
            lambda each: each.load_into(targets, progress=progress, **options),
        )


async def _once[T](checkpoint: Checkpoint, use: Callable[[Checkpoint], Awaitable[T]]) -> T:
    async with checkpoint:
        return await use(checkpoint)
