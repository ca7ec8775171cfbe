"""A loopback S3 endpoint that adds a delay to each request and allows 100 MB/s on each connection.

It shares the cores with the client, so it does as little as it can: it serves a folder with sendfile, and it
counts and drops what is uploaded. Like S3, it echoes the checksums that it is sent. Copies and deletes, with which
some clients rename, are acknowledged.
"""

import os
import re
import socket
import socketserver
import sys
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

RATE = 100e6
STEP = 1 << 20
MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"

uploaded = defaultdict(dict)


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.buffered, self.sink = b"", bytearray(STEP)
        try:
            while True:
                self.serve()
        except ConnectionError, EOFError:
            pass

    def line(self):
        while b"\r\n" not in self.buffered:
            data = self.request.recv(4096)
            if not data:
                raise EOFError
            self.buffered += data
        line, _, self.buffered = self.buffered.partition(b"\r\n")
        return line.decode("latin1")

    def fields(self):
        pairs = (line.partition(":") for line in iter(self.line, ""))
        return {name.lower(): value.strip() for name, _, value in pairs}

    def pace(self, count):
        self.due += count / RATE
        if (wait := self.due - time.monotonic()) > 0:
            time.sleep(wait)

    def drop(self, count):
        held = min(count, len(self.buffered))
        self.buffered, count = self.buffered[held:], count - held
        while count:
            # On Linux, MSG_TRUNC discards without copying.
            got = self.request.recv_into(self.sink, min(count, STEP), socket.MSG_TRUNC | socket.MSG_WAITALL)
            if not got:
                raise EOFError
            count -= got
            self.pace(got)

    def drop_body(self, headers):
        """Return the body's size and its trailers."""
        chunked = headers.get("transfer-encoding") == "chunked"
        if not chunked and "aws-chunked" not in headers.get("content-encoding", ""):
            self.drop(size := int(headers.get("content-length", 0)))
            return size, {}
        size = 0
        while count := int(self.line().partition(";")[0], 16):
            self.drop(count)
            self.line()
            size += count
        return size, self.fields()

    def reply(self, status, headers=(), body=b"", length=None):
        fields = {"Content-Length": len(body) if length is None else length, **dict(headers)}
        head = f"HTTP/1.1 {status} X\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.request.sendall(head.encode() + b"\r\n" + body)

    def serve(self):
        method, target, _ = self.line().split()
        headers, url = self.fields(), urlsplit(target)
        query, key = parse_qs(url.query, keep_blank_values=True), unquote(url.path).partition("/bucket/")[2]
        if headers.get("expect") == "100-continue":
            self.request.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.due = time.monotonic()
        size, trailers = self.drop_body(headers)
        time.sleep(self.server.latency)
        echo = {name: value for name, value in (headers | trailers).items() if name.startswith("x-amz-checksum-")}
        if source := headers.get("x-amz-copy-source"):
            uploaded[key] = uploaded[unquote(source).partition("bucket/")[2]]
            self.reply(200, body=b'<CopyObjectResult><ETag>"all"</ETag></CopyObjectResult>')
        elif method == "DELETE":
            self.reply(204)
        elif "delete" in query:
            self.reply(200, body=b"<DeleteResult></DeleteResult>")
        elif method == "PUT":
            uploaded[key][query.get("partNumber", ["0"])[0]] = size
            self.reply(200, {"ETag": '"part"', **echo})
        elif method == "POST":
            if "uploads" in query:
                uploaded.pop(key, None)
            tag = "InitiateMultipartUploadResult" if "uploads" in query else "CompleteMultipartUploadResult"
            body = f'<{tag}><Bucket>bucket</Bucket><Key>{key}</Key><UploadId>1</UploadId><ETag>"all"</ETag></{tag}>'
            self.reply(200, echo, body.encode())
        elif "list-type" in query:
            self.list(query.get("prefix", [""])[0])
        elif key in uploaded:
            self.reply(200, {"ETag": '"all"', "Last-Modified": MODIFIED}, length=sum(uploaded[key].values()))
        elif (self.server.root / key).is_file():
            self.send(method, self.server.root / key, headers.get("range"))
        else:
            self.reply(404)

    def list(self, prefix):
        files = filter(Path.is_file, self.server.root.rglob("*.*"))
        sizes = {str(path.relative_to(self.server.root)): path.stat().st_size for path in files}
        sizes |= {key: sum(parts.values()) for key, parts in uploaded.copy().items()}
        rows = "".join(
            f"<Contents><Key>{key}</Key><Size>{size}</Size></Contents>"
            for key, size in sorted(sizes.items())
            if key.startswith(prefix)
        )
        self.reply(200, body=f"<ListBucketResult><IsTruncated>false</IsTruncated>{rows}</ListBucketResult>".encode())

    def send(self, method, path, wanted):
        size = path.stat().st_size
        headers, start, end = {"ETag": '"object"', "Last-Modified": MODIFIED, "Accept-Ranges": "bytes"}, 0, size
        if wanted:
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", wanted).groups()
            start = int(first) if first else max(0, size - int(last))
            end = min(size, int(last) + 1) if first and last else size
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.reply(206 if wanted else 200, headers, length=end - start)
        self.due = time.monotonic()
        with open(path, "rb") as file:
            while method == "GET" and start < end:
                stop = min(end, start + STEP)
                self.pace(stop - start)
                while start < stop:
                    start += os.sendfile(self.request.fileno(), file.fileno(), start, stop - start)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Handler) as server:
        server.root, server.latency = Path(sys.argv[1]), float(sys.argv[2])
        print(server.server_address[1], flush=True)
        server.serve_forever()
