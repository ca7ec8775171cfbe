"""Signed requests to one bucket, and what its error replies mean."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from botocore.credentials import ReadOnlyCredentials
from yarl import URL

from ...errors import UsageError, located
from ...runtime.tasks import in_thread
from ..base import AsyncSource, ForwardSource, Probe
from ..remote import READ_STATUSES, open_remote
from ..transport import Response, Transient, Transport, read_reply, status_error
from .account import Account, Endpoint, account_for, sign

_EXPIRED = {
    "ExpiredToken",
    "ExpiredTokenException",
    "TokenRefreshRequired",
    "InvalidToken",
    "InvalidAccessKeyId",
}
_RETRIED = {
    "RequestTimeout",
    "InternalError",
    "SlowDown",
    "IncompleteBody",
    "ConditionalRequestConflict",
    "OperationAborted",
    # The server caught damage on the way.
    "BadDigest",
    "InvalidDigest",
    "XAmzContentChecksumMismatch",
}


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    document: ElementTree.Element

    def text(self, tag: str) -> str:
        return self.document.findtext(f"{{*}}{tag}", "")

    def keys_in(self, tag: str) -> Iterator[tuple[str, ElementTree.Element]]:
        """The entries of a listing, each with its key."""
        decode = unquote_plus if self.text("EncodingType") == "url" else str
        return ((decode(entry.findtext("{*}Key", "")), entry) for entry in self.document.iterfind(f"{{*}}{tag}"))


def _parse(body: bytes) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(body.strip())  # a slow completion is kept alive with leading spaces
    except ElementTree.ParseError, ValueError, LookupError:
        return ElementTree.Element("none")


class Bucket:
    def __init__(
        self,
        transport: Transport,
        bucket: str,
        account: Account,
        endpoint: Endpoint,
        credentials: ReadOnlyCredentials | None,
    ) -> None:
        self.transport, self._bucket, self._account = transport, bucket, account
        self._endpoint, self._credentials = endpoint, credentials
        self._renewal = asyncio.Lock()

    @classmethod
    async def connect(cls, transport: Transport, bucket: str) -> Bucket:
        def look_up() -> Bucket:
            account = account_for(transport.options)
            return cls(transport, bucket, account, account.endpoint(bucket), account.credentials())

        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise UsageError("an S3 location has the form s3://bucket/key")
        return await in_thread(look_up, abandon=True)

    def name_of(self, key: str) -> str:
        return f"s3://{self._bucket}/{key}"

    async def open(self, key: str, probe: Probe) -> AsyncSource | ForwardSource:
        get = partial(self._request, "GET", key, {}, None, READ_STATUSES)
        return await open_remote(self.transport, self.name_of(key), get, probe)

    async def call(
        self,
        method: str,
        key: str,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Sequence[memoryview] | None = None,
        accept: Collection[int] = (),
        expect: str | None = None,
    ) -> Reply:
        """Make a request, with retries. `accept` lists error statuses to return; `expect` is the root tag."""

        async def attempt() -> Reply:
            statuses = (200, 204, *accept)
            async with self._request(method, key, query or {}, body, statuses, headers or {}) as response:
                reply = Reply(response.status, response.headers, _parse(await read_reply(response)))
                # A completion can fail after its status line has said 200.
                if expect and reply.status == 200 and reply.document.tag.rpartition("}")[2] != expect:
                    raise Transient(f"the server answered 200 without a result ({self._detail(reply)})")
                return reply

        return await self.transport.retrying(self.name_of(key), attempt)

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        key: str,
        query: Mapping[str, str],
        body: Sequence[memoryview] | None,
        accept: Collection[int],
        headers: Mapping[str, str],
    ) -> AsyncIterator[Response]:
        name, renewed, moved = self.name_of(key), False, False
        path = quote(key, safe="/~", errors="surrogateescape")
        if query:
            path += f"?{urlencode(query, quote_via=quote)}"
        headers = {**self.transport.options.headers, **headers}
        while True:
            if self._account.credentials_expire_soon():
                await self._renew(name, self._credentials, refused=False)
            endpoint, credentials = self._endpoint, self._credentials
            url = endpoint.url + path
            signed = sign(credentials, endpoint.region, method, url, headers) if credentials else headers
            async with self.transport.request(
                name, method, URL(url, encoded=True), signed, body, self._account.ca_bundle
            ) as response:
                if response.status in accept:
                    yield response
                    return
                reply = Reply(response.status, response.headers, _parse(await read_reply(response)))
            code, region = (
                reply.text("Code"),
                reply.headers.get("x-amz-bucket-region") or reply.text("Region"),
            )
            if reply.status in (301, 307, 400) and region not in ("", endpoint.region) and not moved:
                with located(name):
                    self._endpoint = await in_thread(self._account.endpoint, self._bucket, region)
                moved = True
            elif not renewed and (code in _EXPIRED or (method == "HEAD" and reply.status == 400)):
                await self._renew(name, credentials, refused=True)
                renewed = True
            elif code in _RETRIED and reply.status < 500:
                raise Transient(f"the server answered {reply.status} ({self._detail(reply)})")
            else:
                raise status_error(response, name, self._detail(reply))

    async def _renew(self, name: str, stale: ReadOnlyCredentials | None, *, refused: bool) -> None:
        async with self._renewal:
            if self._credentials is stale:  # else another request has just done it
                with located(name):
                    look_up = partial(self._account.credentials, renew=refused)
                    self._credentials = await in_thread(look_up, abandon=True)

    def _detail(self, reply: Reply) -> str:
        detail = ": ".join(filter(None, (reply.text("Code"), reply.text("Message"))))
        # Servers quote requests back. Anything as long as a key, token or signature is left out.
        for secret in filter(None, self._credentials or ()):
            detail = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", detail)
        return re.sub(r"[\w+/=%-]{40,}", "...", detail)[:300]
