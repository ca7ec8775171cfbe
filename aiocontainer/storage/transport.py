"""One HTTP transport for every remote store: connections, idle timeouts, backoff and safe messages.

aiohttp's own errors quote URLs, and so signatures. None of them leaves this module, even as a cause.
"""

import asyncio
import functools
import os
import random
import ssl
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from yarl import URL

from ..errors import AccessDeniedError, MissingFileError, StorageError, os_errors
from ..runtime.buffers import scratch, slices
from ..runtime.fork import keep_after_fork
from ..runtime.limits import KiB, MiB
from ..runtime.tasks import in_thread
from .options import StorageOptions

Response = aiohttp.ClientResponse

_RETRIED_STATUSES = {408, 429, 500, 502, 503, 504}
_LONGEST_BACKOFF = 20.0
_LONGEST_RETRY_AFTER = 60.0
_LARGEST_CONTROL_REPLY = 16 * MiB

# aiohttp allocates each chunk that it receives, and glibc returns the freed ones to the kernel at once, which
# costs a third of a download's CPU time. Freeing one larger block raises its threshold for doing so.
scratch(16 * MiB)


class Transient(Exception):
    """A failure that another try may cure. Its text is safe to show."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class BadRequestError(StorageError):
    """The server does not understand or support the request."""


class UnreachableError(StorageError):
    """Every try failed."""


_BY_STATUS: dict[int, type[StorageError]] = {
    400: BadRequestError,
    401: AccessDeniedError,
    403: AccessDeniedError,
    404: MissingFileError,
    410: MissingFileError,
    501: BadRequestError,
}


def status_error(response: Response, name: str, detail: str = "") -> Exception:
    reason = f"the server answered {response.status}" + (f" ({detail})" if detail else "")
    if response.status in _RETRIED_STATUSES:
        wait = response.headers.get("Retry-After", "")
        return Transient(reason, min(float(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 0.0)
    return _BY_STATUS.get(response.status, StorageError)(reason, source=name)


async def read_reply(response: Response) -> bytes:
    """The body of a listing, an error or the like."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _LARGEST_CONTROL_REPLY:
            raise Transient("the server's reply is too long")
    return bytes(body)


class Retries:
    """Counts the failures in a row of one operation, and waits between its tries."""

    def __init__(self, options: StorageOptions, name: str) -> None:
        self._options, self._name = options, name
        self.failures = 0

    async def wait(self, failure: Transient, offset: int | None = None) -> None:
        self.failures += 1
        if self.failures > self._options.retries:
            reason = f"{failure}; gave up after {self.failures} tries"
            raise UnreachableError(reason, source=self._name, offset=offset) from None
        ceiling = min(_LONGEST_BACKOFF, self._options.backoff * 2.0 ** min(self.failures - 1, 32))
        # The system's generator: training code seeds the global one alike on every rank, and owns its state.
        await asyncio.sleep(max(failure.retry_after, ceiling * random.SystemRandom().uniform(0.5, 1.0)))


@functools.lru_cache(maxsize=8)
def _tls_context(ca_bundle: str) -> ssl.SSLContext:
    if os.path.isdir(ca_bundle):
        return ssl.create_default_context(capath=ca_bundle)
    return ssl.create_default_context(cafile=ca_bundle)


def _route(url: URL, ca_bundle: str | None) -> tuple[str | None, ssl.SSLContext | bool]:
    proxy = urllib.request.getproxies().get(url.scheme)
    if proxy and urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        proxy = None
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    return proxy, _tls_context(ca_bundle) if ca_bundle and url.scheme == "https" else True


class _Body(aiohttp.Payload):
    """Buffers sent without joining. aiohttp has no timeout for a peer that stops reading, so this renews ours."""

    _autoclose = True

    def __init__(self, buffers: Sequence[memoryview], idle_timeout: float) -> None:
        super().__init__(buffers)
        self._size, self._idle_timeout = sum(map(len, buffers)), idle_timeout
        self.deadline: asyncio.Timeout | None = None
        self._connection: asyncio.Transport | None = None

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("the body is not text")

    async def write(self, writer: Any) -> None:
        self._connection = writer.transport
        for buffer in self._value:
            for chunk in slices(buffer, MiB):
                if self.deadline and not self.deadline.expired():
                    self.deadline.reschedule(asyncio.get_running_loop().time() + self._idle_timeout)
                await writer.write(chunk)

    def drop_unsent(self) -> None:
        """A connection that is merely closed goes on sending what it holds, which is memory that was only lent."""
        if self._connection and self._connection.is_closing() and self._connection.get_write_buffer_size():
            self._connection.abort()
        self._value = ()


class Transport:
    def __init__(self, options: StorageOptions) -> None:
        self.options = options
        self._routes: dict[URL, tuple[str | None, ssl.SSLContext | bool]] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # `Limits` bounds the requests
            timeout=aiohttp.ClientTimeout(total=None, sock_read=options.idle_timeout),
            headers={"Accept-Encoding": "identity", "User-Agent": "aiocontainer"},
            skip_auto_headers=["Content-Type"],
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=256 * KiB,
        )
        keep_after_fork(self)

    async def aclose(self) -> None:
        await self._session.close()

    async def retrying[T](self, name: str, attempt: Callable[[], Awaitable[T]]) -> T:
        retries = Retries(self.options, name)
        while True:
            try:
                return await attempt()
            except Transient as failure:
                await retries.wait(failure)

    @asynccontextmanager
    async def request(
        self,
        name: str,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: Sequence[memoryview] | None = None,
        ca_bundle: str | None = None,
    ) -> AsyncIterator[Response]:
        """Send one request. A network failure, also while the reply is read, is raised as `Transient`."""
        payload = _Body(body, self.options.idle_timeout) if body else None
        try:
            async with await self._send(method, url, headers, payload, ca_bundle) as response:
                yield response
            return
        except StorageError:
            raise
        except aiohttp.ClientConnectorCertificateError as error:
            why = getattr(error.certificate_error, "verify_message", "not trusted")
            failure: Exception = StorageError(f"the TLS certificate was refused: {why}", source=name)
        except aiohttp.ClientHttpProxyError as error:
            kind = Transient if error.status in _RETRIED_STATUSES else functools.partial(AccessDeniedError, source=name)
            failure = kind(f"the proxy answered {error.status}")
        except TimeoutError:
            failure = Transient(f"the server was silent for {self.options.idle_timeout:g} s")
        except aiohttp.ClientConnectorError as error:
            failure = Transient(f"cannot connect to {error.host}:{error.port}: {error.strerror}")
        except aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError:
            failure = StorageError("the URL is not valid", source=name)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError, EOFError) as error:
            failure = Transient(f"the connection failed ({type(error).__name__})")
        finally:
            if payload:
                payload.drop_unsent()
        raise failure from None

    async def _send(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: _Body | None,
        ca_bundle: str | None,
    ) -> Response:
        origin, ca_bundle = url.origin(), self.options.ca_bundle or ca_bundle
        if origin not in self._routes:
            with os_errors(f"the CA bundle {ca_bundle}"):
                self._routes[origin] = await in_thread(_route, origin, ca_bundle)
        proxy, tls = self._routes[origin]
        try:
            async with asyncio.timeout(self.options.idle_timeout) as deadline:
                if body:
                    body.deadline = deadline
                return await self._session.request(
                    method, url, headers=headers, data=body, allow_redirects=False, proxy=proxy, ssl=tls
                )
        finally:
            if body:
                body.deadline = None
