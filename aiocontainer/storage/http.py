"""Plain HTTP(S): follows redirects once, keeps credentials on their origin, and renews an expired target."""

import base64
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import quote

from yarl import URL

from ..errors import StorageError, UsageError
from .base import TAIL, AsyncSource, ForwardSource, Probe, Store
from .names import display_name
from .options import StorageOptions
from .remote import READ_STATUSES, open_remote
from .transport import Response, Transport, status_error

_REDIRECTS = (301, 302, 303, 307, 308)
_EXPIRED = (400, 401, 403, 410)
_MAX_REQUESTS = 12


def parse_url(text: str) -> URL:
    # Escapes only what cannot be sent. Quoting anew would break a signature.
    return URL(quote(text.partition("#")[0], safe="%/:?@[]!$&'()*+,;=|"), encoded=True)


class HttpObject:
    """Sends GETs for one URL. `headers` go to that URL's origin and nowhere else."""

    def __init__(self, transport: Transport, name: str, url: URL, headers: Mapping[str, str]) -> None:
        self._transport, self._name, self._headers = transport, name, dict(headers)
        if url.user is not None:
            pair = f"{url.user}:{url.password or ''}".encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._url = self._target = url.with_user(None)

    @asynccontextmanager
    async def get(self, headers: Mapping[str, str]) -> AsyncIterator[Response]:
        url = self._target
        may_have_expired = url != self._url
        for _ in range(_MAX_REQUESTS):
            at_home = (url.scheme, url.host, url.port) == (self._url.scheme, self._url.host, self._url.port)
            sent = {**self._headers, **headers} if at_home else headers
            async with self._transport.request(self._name, "GET", url, sent) as response:
                if response.status in READ_STATUSES:
                    self._target = url
                    yield response
                    return
                if response.status in _REDIRECTS:
                    url = self._redirected(url, response)
                elif response.status in _EXPIRED and may_have_expired:
                    url, may_have_expired = self._url, False
                else:
                    raise status_error(response, self._name)
        raise StorageError("too many redirects", source=self._name)

    def _redirected(self, url: URL, response: Response) -> URL:
        try:
            target = url.join(parse_url(response.headers["Location"])).with_user(None)
            if target.host and target.port and target.scheme in ("https", url.scheme):
                return target
        except KeyError, ValueError:
            pass
        raise StorageError("the server redirects to an invalid or less secure URL", source=self._name)


class HttpStore(Store):
    can_list = False

    def __init__(self, options: StorageOptions) -> None:
        self.transport = Transport(options)

    def names_a_folder(self, location: str) -> bool:
        return "?" not in location and location.endswith("/")

    async def open(self, location: str, probe: Probe = TAIL) -> AsyncSource | ForwardSource:
        name = display_name(location)
        try:
            url = parse_url(location)
            valid = url.host and url.port
        except ValueError:
            valid = False
        if not valid:
            raise UsageError("the URL is not valid")
        target = HttpObject(self.transport, name, url, self.transport.options.headers)
        return await open_remote(self.transport, name, target.get, probe)

    async def aclose(self) -> None:
        await self.transport.aclose()
