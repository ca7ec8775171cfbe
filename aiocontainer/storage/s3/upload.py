"""Uploads: one PUT for a small object, equal parts for a large one. The server checks every byte."""

import asyncio
import base64
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from xml.sax.saxutils import escape

from ...errors import AccessDeniedError, ContainerError, ExistingFileError, StorageError
from ...runtime.checksums import crc32
from ...runtime.tasks import Tasks, in_thread, shielded
from ..base import PartSink, WriteMode
from ..parts import check_part_number, choose_part_size
from ..transport import BadRequestError
from . import leftovers
from .bucket import Bucket, Reply

_CRC32, _MD5 = "x-amz-checksum-crc32", "Content-MD5"
# Marks the object as this upload's, for when the reply to its commit is lost.
_MARK = "x-amz-meta-aiocontainer-upload"


def _checksum(header: str, buffers: Sequence[memoryview]) -> dict[str, str]:
    if header == _CRC32:
        crc = 0
        for buffer in buffers:
            crc = crc32(buffer, crc)
        digest = crc.to_bytes(4, "big")
    else:
        md5 = hashlib.md5(usedforsecurity=False)
        for buffer in buffers:
            md5.update(buffer)
        digest = md5.digest()
    return {header: base64.b64encode(digest).decode()}


class Upload(PartSink):
    parallelism = 1024

    def __init__(self, bucket: Bucket, key: str, mode: WriteMode) -> None:
        self.name, self._bucket, self._key, self._mode = bucket.name_of(key), bucket, key, mode
        self._options = bucket.transport.options
        self.part_size = choose_part_size(self._options, mode.size_hint)
        self._mark = {_MARK: secrets.token_hex(16)}
        self._whole_object: Sequence[memoryview] = ()
        self._starting = asyncio.Lock()
        self._upload_id: str | None = None
        self._checksum_header = _MD5
        self._parts: dict[int, str] = {}
        self._review = Tasks()

    async def refuse_existing(self) -> None:
        """Fail before the transfer rather than after it. The commit's condition is what makes it atomic."""
        with suppress(AccessDeniedError):  # credentials that may only write
            if (await self._bucket.call("HEAD", self._key, accept=[404])).status == 200:
                raise self._exists()

    async def write_part(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if offset == 0 and sum(map(len, buffers)) < self.part_size:
            self._whole_object = buffers
            return
        number = offset // self.part_size + 1
        check_part_number(self.name, number, self.part_size, self._options)
        query = {"partNumber": str(number), "uploadId": await self._started()}
        checksum = await in_thread(_checksum, self._checksum_header, buffers)
        reply = await self._bucket.call("PUT", self._key, query=query, headers=checksum, body=buffers)
        if _CRC32 in checksum and reply.headers.get(_CRC32) != checksum[_CRC32]:
            # The server agreed to CRC32 but shows no sign of having checked it.
            checksum |= await in_thread(_checksum, _MD5, buffers)
            reply = await self._bucket.call("PUT", self._key, query=query, headers=checksum, body=buffers)
        crc = f"<ChecksumCRC32>{checksum[_CRC32]}</ChecksumCRC32>" if _CRC32 in checksum else ""
        etag = escape(reply.headers.get("ETag", ""))
        self._parts[number] = f"<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag>{crc}</Part>"

    async def commit(self, size: int) -> None:
        condition = {} if self._mode.overwrite else {"If-None-Match": "*"}
        await self._review.join()
        try:
            reply = await (self._complete(condition) if self._upload_id else self._put(condition))
            if reply.status == 412:
                raise self._exists()
        except StorageError:
            # A try whose reply was lost may have committed, making the next one fail.
            if not await self._is_ours():
                raise
        self._upload_id = None

    async def abort(self) -> None:
        await self._review.aclose()
        if self._upload_id is None:
            return
        try:
            async with asyncio.timeout(self._options.abort_timeout):
                await self._bucket.call("DELETE", self._key, query={"uploadId": self._upload_id}, accept=[404])
        except (ContainerError, TimeoutError) as error:
            why = error.reason if isinstance(error, ContainerError) else "timed out"
            reason = f"could not abort multipart upload {self._upload_id}, so its parts remain: {why}"
            raise StorageError(reason, source=self.name) from None

    async def _started(self) -> str:
        async with self._starting:
            if self._upload_id is None:
                # Cancellation waits a while for the reply: without the id there is nothing to abort.
                creating = asyncio.ensure_future(self._create())
                try:
                    await asyncio.wait([creating])
                except asyncio.CancelledError:
                    with suppress(ContainerError, TimeoutError):
                        await shielded(asyncio.wait_for(creating, self._options.abort_timeout))
                    raise
                return creating.result()
            return self._upload_id

    async def _create(self) -> str:
        async def create(headers: Mapping[str, str]) -> Reply:
            result = "InitiateMultipartUploadResult"
            return await self._bucket.call(
                "POST", self._key, query={"uploads": ""}, headers=headers, body=(), expect=result
            )

        try:
            reply = await create({**self._mark, "x-amz-checksum-algorithm": "CRC32"})
        except BadRequestError:  # the server does not know that algorithm
            reply = await create(self._mark)
        if reply.headers.get("x-amz-checksum-algorithm", "").upper() == "CRC32":
            self._checksum_header = _CRC32
        self._upload_id = reply.text("UploadId")
        self._review.start(leftovers.review(self._bucket, self._key, self._upload_id))
        return self._upload_id

    async def _put(self, condition: Mapping[str, str]) -> Reply:
        headers = {**condition, **self._mark, **await in_thread(_checksum, _MD5, self._whole_object)}
        return await self._bucket.call("PUT", self._key, headers=headers, body=self._whole_object, accept=[412])

    async def _complete(self, condition: Mapping[str, str]) -> Reply:
        parts = "".join(self._parts[number] for number in sorted(self._parts))
        namespace = "http://s3.amazonaws.com/doc/2006-03-01/"
        document = f'<CompleteMultipartUpload xmlns="{namespace}">{parts}</CompleteMultipartUpload>'
        return await self._bucket.call(
            "POST",
            self._key,
            query={"uploadId": self._upload_id or ""},
            headers={**condition, "Content-Type": "application/xml"},
            body=[memoryview(document.encode())],
            accept=[412],
            expect="CompleteMultipartUploadResult",
        )

    async def _is_ours(self) -> bool:
        try:
            reply = await self._bucket.call("HEAD", self._key)
        except StorageError:
            return False
        return reply.headers.get(_MARK) == self._mark[_MARK]

    def _exists(self) -> ExistingFileError:
        return ExistingFileError("the object exists and overwrite=False", source=self.name)
