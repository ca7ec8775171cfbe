"""`s3://bucket/key` locations. The key is taken literally, as the AWS CLI takes it."""

import asyncio
from collections.abc import Sequence

from ...errors import UsageError
from ..base import TAIL, AsyncSource, ForwardSource, PartSink, Probe, Store, WriteMode
from ..options import StorageOptions
from ..transport import Transport
from .bucket import Bucket
from .upload import Upload


class S3Store(Store):
    def __init__(self, options: StorageOptions) -> None:
        self._transport = Transport(options)
        self._buckets: dict[str, Bucket] = {}
        self._connecting = asyncio.Lock()

    async def open(self, location: str, probe: Probe = TAIL) -> AsyncSource | ForwardSource:
        bucket, key = await self._object(location)
        return await bucket.open(key, probe)

    async def create(self, location: str, mode: WriteMode) -> PartSink:
        upload = Upload(*await self._object(location), mode)
        if not mode.overwrite:
            await upload.refuse_existing()
        return upload

    async def list(self, folder: str) -> Sequence[str]:
        name, _, prefix = folder.partition("://")[2].partition("/")
        bucket, prefix = await self._bucket(name), prefix.rstrip("/") + "/" if prefix else ""
        query = {"list-type": "2", "prefix": prefix, "delimiter": "/", "encoding-type": "url"}
        names = []
        while True:
            reply = await bucket.call("GET", "", query=query, expect="ListBucketResult")
            names += [key[len(prefix) :] for key, _ in reply.keys_in("Contents")]
            token = reply.text("NextContinuationToken")
            if not token or token == query.get("continuation-token"):
                return [name for name in names if name]
            query["continuation-token"] = token

    async def delete(self, location: str) -> None:
        bucket, key = await self._object(location)
        await bucket.call("DELETE", key, accept=[404])

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _object(self, location: str) -> tuple[Bucket, str]:
        name, _, key = location.partition("://")[2].partition("/")
        if not key or key.endswith("/"):
            raise UsageError("this names a folder; an object has the form s3://bucket/key")
        return await self._bucket(name), key

    async def _bucket(self, name: str) -> Bucket:
        async with self._connecting:
            if name not in self._buckets:
                self._buckets[name] = await Bucket.connect(self._transport, name)
        return self._buckets[name]
