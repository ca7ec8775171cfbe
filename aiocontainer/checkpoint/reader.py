"""`Checkpoint`: an open checkpoint of any format, read in whole or in part."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..arrays.payloads import is_torch_tensor
from ..arrays.streams import callers_streams
from ..errors import ChecksumError, ContainerError, FormatError, UsageError, located
from ..runtime.collector import build_in_thread
from ..runtime.limits import Lane, Limits
from ..runtime.progress import ProgressCallback
from ..runtime.tasks import in_thread, shielded
from ..storage.store import SourceLike
from ..transfer.handle import Handle
from .catalog import Catalog, Rename, TensorInfo, view_of
from .formats.base import Contents
from .formats.detect import open_contents
from .materialize import Materializer, references_in
from .nodes import StorageRef, TensorRef
from .reads import Reads
from .stateful import StatefulBinder
from .stream import TensorStream
from .targets import Binding, LoadReport
from .tree import matching, no_such_key, prune

if TYPE_CHECKING:
    import torch

type Framework = Literal["numpy", "torch"]
#: A device, or a function from the name of the device that a tensor was saved from to the one it goes to.
type Device = str | int | torch.device | Callable[[str], str | torch.device]
type Keys = str | Iterable[str]

_CHANGED = "the targets were changed, and now hold a mix of old and new values"

_log = logging.getLogger("aiocontainer")


class Checkpoint(Handle):
    """An open checkpoint; see `open_checkpoint`. Its calls may run concurrently."""

    def __init__(
        self,
        src: SourceLike,
        *,
        framework: Framework | None = None,
        device: Device | None = None,
        allow: Iterable[type] = (),
        verify: bool = True,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(limits, storage_options)
        if framework not in (None, "numpy", "torch"):
            raise UsageError(f"framework is 'numpy' or 'torch', not {framework!r}")
        if framework == "numpy" and device is not None:
            raise UsageError("numpy arrays have no device; use framework='torch'")
        self._src, self._device, self._allow, self._verify = src, device, tuple(allow), verify
        self._as_torch = framework == "torch" or device is not None
        self._found: Contents | None = None
        self._cataloged: Catalog | None = None
        self._infos: dict[str, TensorInfo] | None = None
        self._unchecked_slices: set[StorageRef] = set()
        self._streams: set[TensorStream] = set()

    @property
    def format(self) -> str:
        """`torch`, `torchscript`, `torch-stream`, `safetensors`, `caffe2`, `sharded` or `distributed`."""
        return self._contents.format

    @property
    def metadata(self) -> dict[str, Any]:
        """That of a safetensors file or of a sharded model's index."""
        return self._contents.metadata

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        """Every tensor by key, in the tree's order."""
        if self._infos is None:
            views = ((key, view_of(node)) for key, node in self._catalog.tensors.items())
            self._infos = {key: TensorInfo(view.dtype.numpy, view.shape, view.nbytes) for key, view in views if view}
        return self._infos

    @property
    def unverified(self) -> list[str]:
        """The keys that have no checksum, and those of which a slice has been read that could not be checked."""
        return self._unverified(self._catalog, self._unchecked_slices)

    async def load(self, keys: Keys | None = None, *, progress: ProgressCallback | None = None) -> Any:
        """The saved tree. With `keys`, only what matches them or lies under them."""

        def plan(materializer: Materializer, reads: Reads) -> Any:
            if keys is None:
                materializer.reserve_storages(self._contents.storages, reads)
                return self._contents.tree
            self._catalog.tensors  # noqa: B018 (refuses a key that is ambiguous)
            tree = prune(self._contents.tree, matching(keys, self._catalog.nodes))
            materializer.reserve_tensors(references_in(tree), reads)
            return tree

        return await self._materialize(plan, progress, items=self._items() if keys is None else math.inf)

    async def read(self, key: str, index: Any = ..., *, progress: ProgressCallback | None = None) -> Any:
        """One tensor, or the part that a basic index such as `np.s_[1000:2000]` selects."""

        def plan(materializer: Materializer, reads: Reads) -> Any:
            node = self._catalog.tensors.get(key)
            if node is None:
                raise no_such_key(key, self._catalog.tensors)
            view = view_of(node)
            assert view is not None
            chosen = view.select(index)
            if type(node) is not TensorRef:
                return chosen.over(node.astype(view.dtype.numpy, order="C").reshape(-1).view(np.uint8))
            ref = node.through(chosen)
            materializer.reserve_tensors([ref], reads, sliced=chosen.nbytes < min(view.nbytes, ref.storage.nbytes))
            return ref

        return await self._materialize(plan, progress)

    def stream(self, keys: Keys | None = None) -> TensorStream:
        """Iterate over `(key, tensor)` in the file's order, reading ahead within the memory limit."""

        def chosen() -> dict[str, Any]:
            with located(self._contents.name):
                tensors = self._catalog.tensors
                wanted = tensors.keys() if keys is None else matching(keys, tensors)
            return {key: node for key, node in tensors.items() if key in wanted}

        async def read(tensors: dict[str, Any], lane: Lane) -> dict[str, Any]:
            def plan(materializer: Materializer, reads: Reads) -> Any:
                materializer.reserve_tensors(references_in(tensors), reads)
                return tensors

            result: dict[str, Any] = await self._materialize(plan, None, lane)
            return result

        stream = TensorStream(chosen, read, self._contents.storages, self._session.limits, self._streams.discard)
        self._streams.add(stream)
        return stream

    async def load_into(
        self,
        targets: Any,
        *,
        strict: bool = True,
        rename: Rename | None = None,
        slices: Mapping[str, Any] | None = None,
        cast: bool = False,
        atomic: bool = False,
        progress: ProgressCallback | None = None,
    ) -> LoadReport:
        """Restore in place; see `aiocontainer.load_into`."""

        def bind() -> Binding:
            catalog = Catalog(self._contents.tree, rename) if rename else self._catalog
            binding = Binding(catalog, slices or {}, cast, atomic)
            flattened = self._contents.format == "distributed"
            binding.bind(targets, strict, StatefulBinder(binding, partial(self._materializer, place=None), flattened))
            return binding

        with callers_streams(), located(self._contents.name):
            binding = await build_in_thread(bind)
            with noting_change(bool(binding.written) and not atomic):
                unchecked = await self._run(binding.reads, progress)
                await in_thread(_call_all, binding.builders)
            binding.finishers.append(partial(mark_modified, binding.written))
            with noting_change(True):
                await in_thread(_call_all, binding.finishers)
            unverified = await in_thread(self._unverified, binding.catalog, set(unchecked))
        binding.report.unverified = [key for key in unverified if key in binding.claimed]
        return binding.report

    @property
    def _contents(self) -> Contents:
        return self._opened(self._found)

    @property
    def _catalog(self) -> Catalog:
        if self._cataloged is None:
            with located(self._contents.name):
                self._cataloged = Catalog(self._contents.tree)
        return self._cataloged

    def _items(self) -> float:
        """What a whole load builds. Imports, devices and the caller's classes may each take any time."""
        imported = hasattr(sys.modules.get(f"{__package__}.materialize_torch"), "TorchMaterializer")
        if (self._as_torch and not imported) or self._device is not None or self._allow:
            return math.inf
        return self._contents.items

    def _unverified(self, catalog: Catalog, slices: set[StorageRef]) -> list[str]:
        return catalog.keys_on(lambda storage: storage in slices or not storage.file.has_checksum(storage))

    def _materializer(self, as_torch: bool, place: Device | None) -> Materializer:
        if not as_torch:
            return Materializer(self._allow)
        try:
            from .materialize_torch import TorchMaterializer
        except ModuleNotFoundError as error:
            raise UsageError(f"framework='torch' needs torch to be installed: {error}") from error
        return TorchMaterializer(self._allow, place if place is None or callable(place) else lambda _: place)

    async def _materialize(
        self,
        plan: Callable[[Materializer, Reads], Any],
        progress: ProgressCallback | None,
        lane: Lane | None = None,
        items: float = math.inf,
    ) -> Any:
        def prepare() -> tuple[Materializer, Any]:
            materializer = self._materializer(self._as_torch, self._device)
            return materializer, plan(materializer, reads)

        reads = Reads()
        with callers_streams(), located(self._contents.name):
            if self._contents.confirm_sizes:
                await self._contents.confirm_sizes()
            materializer, tree = await build_in_thread(prepare, items=items)
            await self._run(reads, progress, lane)
            return await build_in_thread(materializer.rebuild, tree, items=items)

    async def _run(self, reads: Reads, progress: ProgressCallback | None, lane: Lane | None = None) -> list[StorageRef]:
        try:
            unchecked = await reads.run(self._session.limits, progress, lane or self._lane)
        except ChecksumError as error:
            await in_thread(self._name_tensors, error)
            raise
        self._unchecked_slices.update(unchecked)
        return unchecked

    def _name_tensors(self, error: FormatError) -> None:
        def is_damaged(storage: StorageRef) -> bool:
            name = getattr(storage.place, "name", None)
            return name is not None and (storage.file.source.name, name) == (error.source, error.record)

        if keys := self._catalog.keys_on(is_damaged):
            error.reason += f"; it holds the tensor {' and '.join(map(repr, keys[:3]))}"

    async def _open(self) -> None:
        self._lane = Lane(self._session.limits)
        self._found = contents = await open_contents(self._session, self._src, verify=self._verify)
        if self._verify and contents.format == "torch":
            unchecked = (not each.file.has_checksum(each) for each in contents.storages)
            count = await build_in_thread(sum, unchecked, items=len(contents.storages))
            if count:
                _log.warning("%r: %d storages were saved without a CRC, and are unverified", contents.name, count)

    async def _finish(self, error: BaseException | None) -> None:
        await shielded(self._stop_streams())

    async def _stop_streams(self) -> None:
        while self._streams:
            await self._streams.pop().aclose()


@contextmanager
def noting_change(changes: bool) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if changes and isinstance(error, ContainerError):
            error.reason += f"; {_CHANGED}"
        elif changes:
            error.add_note(_CHANGED)
        raise


def _call_all(functions: Iterable[Callable[[], object]]) -> None:
    for function in functions:
        function()


def mark_modified(targets: list[Any]) -> None:
    """Autograd cannot see writes to raw memory, and would use a stale graph without complaint."""
    for target in targets:
        if is_torch_tensor(target) and not target.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(target)
