"""A proxy in front of a real S3 server, which damages some of what it passes on."""

import asyncio
import io
import random
from collections import Counter

import aiohttp
from aiohttp import web
from botocore.credentials import ReadOnlyCredentials
from yarl import URL

from aiocontainer.storage.s3.account import sign

from .mock import MockServer, cut, s3_error
from .servers import KEY, SECRET

FAULTS = ["5xx", "reset", "lost reply", "cut", "stall", "wrong range", "ignored range", "flip", "swap"]


class FaultProxy(MockServer):
    """`flips` allows flipped bits in downloads, and `swap` replaces the object that is being read."""

    def __init__(self, upstream, seed=0, rate=0.0):
        super().__init__()
        self.upstream, self.rng, self.rate = upstream, random.Random(seed), rate
        self.flips, self.swap, self.injected, self.fault = False, None, Counter(), self._relay

    async def _forward(self, request, body, headers):
        url = self.upstream + request.rel_url.raw_path_qs
        if headers.get("Range") != request.headers.get("Range"):  # which spoils the signature
            headers = {name: value for name, value in headers.items() if name in ("Range", "If-Match")}
            headers = sign(ReadOnlyCredentials(KEY, SECRET, None), "us-east-1", "GET", url, headers)
        async with (
            aiohttp.ClientSession(auto_decompress=False, skip_auto_headers=["Content-Type"]) as session,
            session.request(
                request.method, URL(url, encoded=True), data=body and io.BytesIO(body), headers=headers
            ) as reply,
        ):
            kept = {name: value for name, value in reply.headers.items() if name != "Transfer-Encoding"}
            return web.Response(status=reply.status, headers=kept, body=await reply.read())

    def _flipped(self, data):
        place = self.rng.randrange(len(data))
        return data[:place] + bytes([data[place] ^ 1 << self.rng.randrange(8)]) + data[place + 1 :]

    async def _relay(self, request, seen):
        self.seen.clear()
        body, headers, rng = await request.read(), dict(request.headers), self.rng
        fault = rng.choice(FAULTS) if rng.random() < self.rate else None
        reading = "Range" in headers
        if fault == "5xx":
            return self._did(fault, s3_error(rng.choice([500, 502, 503, 504]), "SlowDown"))
        if fault == "reset":
            return self._did(fault, request.transport.abort() or web.Response())
        if fault == "swap" and reading and self.swap:
            self._did(fault, await asyncio.to_thread(self.swap))
        if fault == "flip" and request.method == "PUT" and body:
            body = self._did(fault, self._flipped(body))
        if fault == "wrong range" and reading:
            headers["Range"] = self._did(fault, f"bytes={rng.randrange(999)}-{rng.randrange(999, 999_999)}")
        if fault == "ignored range" and reading:
            self._did(fault, headers.pop("Range"))
        response = await self._forward(request, body or None, headers)
        if fault == "flip" and reading and self.flips and response.status == 206:
            response.body = self._did(fault, self._flipped(response.body))
        if fault == "lost reply":
            return self._did(fault, request.transport.abort() or web.Response())
        if fault in ("cut", "stall") and response.body:
            return await cut(request, response, self._did(fault, rng.random()), fault == "stall")
        return response

    def _did(self, fault, result):
        self.injected[fault] += 1
        return result
