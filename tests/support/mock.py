"""A small S3 and HTTP server on loopback, in a thread, into which tests inject faults."""

import asyncio
import hashlib
import re
import threading
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import unquote
from xml.sax.saxutils import escape

from aiohttp import web

from .servers import KEY, SECRET


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: dict
    sent: int = 0

    @property
    def step(self):
        if self.method == "POST":
            return "create" if "uploads" in self.query else "complete"
        if "uploads" in self.query:
            return "uploads"
        return {"PUT": "part", "DELETE": "abort"}[self.method] if "uploadId" in self.query else self.method.lower()


def xml(tag, status=200, headers=None, **fields):
    body = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    return web.Response(status=status, text=f"<{tag}>{body}</{tag}>", headers=headers)


def s3_error(status, code, message="", headers=None):
    return xml("Error", status, headers, Code=code, Message=escape(message))


async def cut(request, response, fraction, stall=False):
    """Send part of a reply, then drop the connection or go silent."""
    partial = web.StreamResponse(status=response.status, headers=response.headers)
    partial.content_length = len(response.body)
    await partial.prepare(request)
    await partial.write(response.body[: int(len(response.body) * fraction)])
    await asyncio.sleep(3600 if stall else 0.05)
    request.transport.close()
    return partial


class MockServer:
    """Set `fault` to an async function of `(request, seen)`. It may return a reply, or `None` for the usual one."""

    def __init__(self, tls=None):
        self.objects, self.marks, self.uploads, self.part_sizes, self.seen = {}, {}, {}, [], []
        self.fault, self.echo_checksums, self._etags = None, True, {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._run(self._start(tls))}"
        self.options = {"endpoint_url": self.url, "access_key_id": KEY, "secret_access_key": SECRET, "backoff": 0.001}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def put(self, key, data):
        self.objects[key] = bytes(data)
        self._etags[key] = f'"{uuid.uuid4().hex}"'
        return f"{self.url}/bucket/{key}"

    def get(self, key):
        return self.objects.get(key)

    def steps(self, name):
        return [seen for seen in self.seen if seen.step == name]

    @property
    def bytes_sent(self):
        return sum(seen.sent for seen in self.seen)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self, tls):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:[\\s\\S]*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        return self._runner.addresses[0][1]

    async def _stop(self):
        server = self._runner.server
        for site in list(self._runner.sites):
            # asyncio leaks a connection that it has accepted but not yet set up when its server closes.
            for listener in site._server.sockets:
                self._loop.remove_reader(listener.fileno())
            for _ in range(5):
                await asyncio.sleep(0)
            await site.stop()
        await asyncio.sleep(0.01)  # connections that were just accepted
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()
        await asyncio.sleep(0.01)

    async def _handle(self, request):
        seen = Seen(request.method, request.raw_path, dict(request.query), request.headers)
        self.seen.append(seen)
        response = await self.fault(request, seen) if self.fault else None
        response = await self.answer(request, seen) if response is None else response
        seen.sent = response.content_length or 0
        return response

    async def answer(self, request, seen, key=None):
        key = key or unquote(request.rel_url.raw_path).removeprefix("/bucket").removeprefix("/")
        body, headers, upload = await request.read(), request.headers, request.query.get("uploadId")
        marks = {name: value for name, value in headers.items() if name.lower().startswith("x-amz-meta-")}
        echo = {name: value for name, value in headers.items() if "checksum" in name and self.echo_checksums}
        if upload and upload not in self.uploads:
            return s3_error(404, "NoSuchUpload")
        must_be_new = headers.get("If-None-Match") == "*" or headers.get("x-goog-if-generation-match") == "0"
        if must_be_new and key in self.objects:
            return s3_error(412, "PreconditionFailed")
        match seen.step:
            case "create":
                self.uploads[upload := uuid.uuid4().hex] = {"marks": marks, "key": key, "began": datetime.now(UTC)}
                return xml("InitiateMultipartUploadResult", headers=echo, UploadId=upload)
            case "uploads":
                row = "<Upload><Key>{}</Key><UploadId>{}</UploadId><Initiated>{:%FT%T.000Z}</Initiated></Upload>".format
                rows = (row(escape(each["key"]), upload, each["began"]) for upload, each in self.uploads.items())
                return web.Response(text=f"<ListMultipartUploadsResult>{''.join(rows)}</ListMultipartUploadsResult>")
            case "part":
                self.uploads[upload][int(request.query["partNumber"])] = body
                return web.Response(headers={"ETag": f'"{hashlib.md5(body).hexdigest()}"', **echo})
            case "complete":
                parts = self.uploads.pop(upload)
                chosen = [parts[int(number)] for number in re.findall(rb"<PartNumber>(\d+)", body)]
                self.part_sizes, self.marks[key] = [len(part) for part in chosen], parts["marks"]
                self.put(key, b"".join(chosen))
                return xml("CompleteMultipartUploadResult", ETag=self._etags[key])
            case "abort":
                del self.uploads[upload]
            case "put":
                copied = unquote(headers.get("x-goog-copy-source", "")).partition("/")[2]
                self.put(key, self.objects[copied] if copied else body)
                self.marks[key] = marks
                return web.Response(headers={"ETag": self._etags[key]})
            case "delete":
                self.objects.pop(key, None)
            case _:
                return self._list(request.query) if "list-type" in request.query else self._read(key, headers)
        return web.Response(status=204)

    def _list(self, query):
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        keys = sorted(key for key in self.objects if key.startswith(prefix) and "/" not in key[len(prefix) :])
        page = [key for key in keys if key > after][:3]
        details = "<Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified>"
        rows = "".join(f"<Contents><Key>{escape(key)}</Key>{details}</Contents>" for key in page)
        more = (
            f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if page != keys[-len(page) :] else ""
        )
        return web.Response(text=f"<ListBucketResult>{rows}{more}</ListBucketResult>")

    def _read(self, key, headers):
        if key not in self.objects:
            return s3_error(404, "NoSuchKey")
        data = self.objects[key]
        reply = {"ETag": self._etags[key], "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT", **self.marks.get(key, {})}
        if headers.get("If-Match", reply["ETag"]) != reply["ETag"]:
            return s3_error(412, "PreconditionFailed")
        if "Range" not in headers:
            return web.Response(body=data, headers={**reply, "Content-Length": str(len(data))})
        first, last = headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        end = min(len(data), int(last) + 1) if first and last else len(data)
        if start >= end:
            return s3_error(416, "InvalidRange")
        reply["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return web.Response(status=206, body=data[start:end], headers=reply)
