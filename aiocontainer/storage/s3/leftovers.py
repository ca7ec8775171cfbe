"""Unfinished uploads that killed processes have left. They cost money, and no listing of objects shows them."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from ...errors import ContainerError, printable
from ..partials import ABANDONED_AFTER
from .bucket import Bucket, Reply

_SUSPECT_AFTER = 3600
_MOST_SECONDS = 2

_log = logging.getLogger("aiocontainer")


async def review(bucket: Bucket, key: str, own_id: str) -> None:
    """Nothing shows whether an upload's writer is alive, so only old ones of this very key are aborted."""
    folder, suspects = key[: key.rfind("/") + 1], []
    query = {"uploads": "", "prefix": folder, "delimiter": "/", "encoding-type": "url"}
    with suppress(ContainerError, TimeoutError):  # a save needs neither the right to do this nor its success
        async with asyncio.timeout(_MOST_SECONDS):
            for other, upload_id, age in _uploads(await bucket.call("GET", "", query=query)):
                if other == key and upload_id != own_id and age > ABANDONED_AFTER:
                    await bucket.call("DELETE", key, query={"uploadId": upload_id}, accept=[404])
                    _log.warning("aborted an upload to %r that a killed save had left", bucket.name_of(key))
                elif upload_id != own_id and (other == key or age > _SUSPECT_AFTER):
                    suspects.append(f"{other!r} ({upload_id})")
    if suspects:
        message = (
            f"{bucket.name_of(folder)} has {len(suspects)} other unfinished uploads, such as {suspects[0]}; "
            "if their writers were killed, abort them, or give the bucket a lifecycle rule that does"
        )
        _log.warning("%s", printable(message))


def _uploads(reply: Reply) -> Iterator[tuple[str, str, float]]:
    """The key, id and age of each."""
    for key, upload in reply.keys_in("Upload"):
        age = 0.0
        with suppress(ValueError, TypeError):  # some servers leave the time out
            age = (datetime.now(UTC) - datetime.fromisoformat(upload.findtext("{*}Initiated", ""))).total_seconds()
        yield key, upload.findtext("{*}UploadId", ""), age
