"""Google Cloud Storage and Azure Blob Storage, through obstore's blocking API in threads."""

import os
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import anyio

from ..errors import (
    AccessDeniedError,
    ExistingFileError,
    MissingFileError,
    SourceChangedError,
    StorageError,
    UsageError,
)
from ..runtime.buffers import Scatter
from ..runtime.tasks import in_thread
from .base import TAIL, AsyncSource, PartSink, Probe, Store, WriteMode
from .options import StorageOptions
from .parts import check_part_number, choose_part_size

try:
    import obstore
    import obstore.exceptions
    import obstore.store
except ModuleNotFoundError as missing:
    raise UsageError("gs:// and az:// need obstore: install aiocontainer's `cloud` extra") from missing


_ERRORS: dict[type, type[StorageError]] = {
    FileNotFoundError: MissingFileError,
    obstore.exceptions.AlreadyExistsError: ExistingFileError,
    obstore.exceptions.PreconditionError: SourceChangedError,
    obstore.exceptions.PermissionDeniedError: AccessDeniedError,
    obstore.exceptions.UnauthenticatedError: AccessDeniedError,
}

#: The process that started obstore's runtime. In its forks a call hangs, and can crash the parent.
_started_in: int | None = None


async def _call[T](name: str, function: Callable[[], T], *, abandon: bool = False) -> T:
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise UsageError(
            "gs:// and az:// cannot be used in a process forked after its parent used them; "
            "start it with the 'spawn' or 'forkserver' method",
            source=name,
        )
    _started_in = os.getpid()
    try:
        return await in_thread(function, abandon=abandon)
    except (obstore.exceptions.BaseError, OSError, ValueError) as error:
        # obstore quotes URLs with their signatures, and then the server's whole reply.
        summary = re.sub(r"https?://\S+", "the service", re.split(r"\n|<\?xml|<Error", str(error))[0])
        failure = _ERRORS.get(type(error), StorageError)(summary[:300].rstrip(": "), source=name)
    raise failure from None


class _CloudSource(AsyncSource):
    copies = True

    def __init__(self, name: str, store: Any, key: str, size: int, etag: str | None) -> None:
        self.name, self.size, self._store, self._key, self.version = name, size, store, key, etag

    async def refresh(self, follow: bool) -> None:
        if follow:
            meta = await _call(self.name, partial(self._store.head, self._key), abandon=True)
            self.size, self.version = meta["size"], meta["e_tag"]

    async def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))
        options = {"range": (offset, offset + size), **({"if_match": self.version} if self.version else {})}

        def get() -> tuple[str | None, memoryview]:
            result = self._store.get(self._key, options=options)
            return result.meta["e_tag"], memoryview(result.bytes())

        if not size:
            return
        try:
            # It reads into memory of its own, so cancellation need not wait for it.
            etag, data = await _call(self.name, get, abandon=True)
        except MissingFileError, SourceChangedError:
            etag = ""
        if etag != self.version:
            raise SourceChangedError("the object changed while being read", source=self.name, offset=offset)
        if len(data) != size:
            raise self.ended_early(offset + len(data))
        await in_thread(Scatter(buffers).feed, data)


class _CloudSink(PartSink):
    def __init__(self, name: str, store: Any, key: str, mode: WriteMode, options: StorageOptions) -> None:
        self.name, self._store, self._key, self._mode, self._options = name, store, key, mode, options
        self.part_size = choose_part_size(options, mode.size_hint)
        # obstore cannot commit parts on a condition, but it can copy on one.
        self._upload_key = key if mode.overwrite else f"{key}.{secrets.token_hex(6)}.partial"
        self._writer: Any = None
        self._whole_object = b""

    async def write_part(self, offset: int, buffers: Sequence[memoryview]) -> None:
        check_part_number(self.name, offset // self.part_size + 1, self.part_size, self._options)
        await _call(self.name, partial(self._write, offset, buffers))

    def _write(self, offset: int, buffers: Sequence[memoryview]) -> None:
        data = b"".join(buffers)  # obstore keeps what it is given until it closes
        if not offset and len(data) < self.part_size:
            self._whole_object = data
            return
        if self._writer is None:
            limits = self._mode.limits
            in_flight = max(1, min(limits.concurrency, limits.memory // self.part_size - 3))
            self._writer = obstore.open_writer(
                self._store, self._upload_key, buffer_size=self.part_size, max_concurrency=in_flight
            )
        self._writer.write(data)

    async def commit(self, size: int) -> None:
        await _call(self.name, self._commit)

    def _commit(self) -> None:
        if self._writer is None:
            mode = "overwrite" if self._mode.overwrite else "create"
            self._store.put(self._key, self._whole_object, mode=mode, use_multipart=False)
            return
        self._writer.close()
        self._writer = None
        if not self._mode.overwrite:
            try:
                self._store.copy(self._upload_key, self._key, overwrite=False)
            finally:
                self._store.delete(self._upload_key)

    async def abort(self) -> None:
        if self._writer is not None:
            with anyio.fail_after(self._options.abort_timeout):
                abort = partial(self._writer.__exit__, InterruptedError, InterruptedError(), None)
                await _call(self.name, abort, abandon=True)


class CloudStore(Store):
    def __init__(self, options: StorageOptions) -> None:
        self._options = options
        self._stores: dict[str, Any] = {}

    async def open(self, location: str, probe: Probe = TAIL) -> AsyncSource:
        store, key = await self._locate(location)
        meta = await _call(location, partial(store.head, key), abandon=True)
        return _CloudSource(location, store, key, meta["size"], meta["e_tag"])

    async def create(self, location: str, mode: WriteMode) -> PartSink:
        if self.names_a_folder(location):
            raise UsageError("this names a folder, not an object")
        if not mode.overwrite:  # fails before the transfer rather than after it
            with suppress(MissingFileError, AccessDeniedError):
                await self.open(location)
                raise ExistingFileError("the object exists and overwrite=False")
        return _CloudSink(location, *await self._locate(location), mode, self._options)

    async def list(self, folder: str) -> Sequence[str]:
        store, prefix = await self._locate(folder)
        listing = await _call(folder, partial(store.list_with_delimiter, prefix or None), abandon=True)
        return [entry["path"].rpartition("/")[2] for entry in listing["objects"]]

    async def delete(self, location: str) -> None:
        store, key = await self._locate(location)
        with suppress(MissingFileError):
            await _call(location, partial(store.delete, key))

    async def _locate(self, location: str) -> tuple[Any, str]:
        scheme, _, rest = location.partition("://")
        bucket, _, key = rest.partition("/")
        if bucket not in self._stores:
            self._stores[bucket] = await _call(location, partial(self._connect, scheme.lower(), bucket))
        return self._stores[bucket], key

    def _connect(self, scheme: str, bucket: str) -> Any:
        options = self._options
        config: dict[str, Any] = {**options.cloud, **({"skip_signature": True} if options.anonymous else {})}
        # obstore's own timeout covers a whole body, which a healthy transfer can outlast.
        client: Any = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=options.idle_timeout)}
        if options.endpoint_url:
            config["endpoint" if scheme == "az" else "base_url"] = options.endpoint_url
            client["allow_http"] = options.endpoint_url.startswith("http://")
        retry: Any = {"max_retries": options.retries, "backoff": {"init_backoff": timedelta(seconds=options.backoff)}}
        kind: Any = obstore.store.AzureStore if scheme == "az" else obstore.store.GCSStore
        given = {}
        if scheme == "gs" and (options.token or options.anonymous):
            # obstore's writes ignore skip_signature, and would look for credentials as far as the metadata server.
            given["credential_provider"] = lambda: {"token": options.token or "", "expires_at": None}
        return kind(bucket, config=config, client_options=client, retry_config=retry, **given)
