"""`s3://bucket/key` locations. The key is taken literally, as the AWS CLI takes it."""

from ...errors import UsageError
from ..base import AsyncSource, ForwardSource, PartSink, Store, WriteMode
from ..options import StorageOptions
from ..transport import Transport
from .bucket import Bucket
from .upload import Upload


class S3Store(Store):
    def __init__(self, options: StorageOptions) -> None:
        self._transport = Transport(options)
        self._buckets: dict[str, Bucket] = {}

    async def open(self, location: str) -> AsyncSource | ForwardSource:
        bucket, key = await self._object(location)
        return await bucket.open(key)

    async def create(self, location: str, mode: WriteMode) -> PartSink:
        upload = Upload(*await self._object(location), mode)
        if not mode.overwrite:
            await upload.refuse_existing()
        return upload

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _object(self, location: str) -> tuple[Bucket, str]:
        name, _, key = location.partition("://")[2].partition("/")
        if not key or key.endswith("/"):
            raise UsageError("this names a folder; an object has the form s3://bucket/key")
        return await self._bucket(name), key

    async def _bucket(self, name: str) -> Bucket:
        if name not in self._buckets:
            self._buckets[name] = await Bucket.connect(self._transport, name)
        return self._buckets[name]
