"""Transfers through a seeded fault proxy, a proxy from the environment, and TLS."""

import asyncio
import itertools
import random
import ssl
import subprocess
from collections import Counter
from contextlib import suppress

import pytest

import aiocontainer as ac

from .support.formats import FILES, FORMATS, content, encoded, read_back, soak
from .support.helpers import KiB, MiB
from .support.mock import MockServer
from .support.proxy import FAULTS, FaultProxy


@pytest.mark.soak
@pytest.mark.timeout(soak(240, 1800))
async def test_the_right_bytes_or_a_typed_error(s3, key):
    rng, outcomes = random.Random(0), Counter()
    with FaultProxy(s3.url, rate=0.3) as proxy:
        settings = {"part_size": 5 * MiB, "idle_timeout": 0.3, "retries": 4}
        options = {"storage_options": proxy.options | settings}
        for number, name in zip(range(soak(40, 500)), itertools.cycle(FILES)):
            size = rng.choice([3000, 300 * KiB, 300 * KiB, 2 * MiB, 2 * MiB, 11 * MiB])
            old, new, path = content(number, size), content(number + 1, size), f"{key}/{number}"
            s3.put(path, await encoded(name, old))
            try:
                async with asyncio.timeout(120):
                    await FORMATS[name].write(f"s3://bucket/{path}", new, **options)
                outcomes["written"] += 1
                allowed = [new]
            except ac.ContainerError:
                outcomes["write refused"] += 1
                allowed = [old, new]
            stored = await read_back(name, f"s3://bucket/{path}", size, storage_options=s3.options)
            assert stored in map(bytes, allowed), (number, name)

            other = await encoded(name, old)
            proxy.flips, proxy.swap = FORMATS[name].checksums, lambda path=path, other=other: s3.put(path, other)
            try:
                assert await read_back(name, f"s3://bucket/{path}", size, **options) in (stored, bytes(old)), number
                outcomes["read"] += 1
            except ac.ContainerError as error:
                outcomes[type(error).__name__] += 1
            proxy.swap = None
            s3.client.delete_object(Bucket="bucket", Key=path)
    print(dict(outcomes), dict(proxy.injected))
    assert min(outcomes["written"], outcomes["read"]) > outcomes.total() / 4
    assert len(proxy.injected) >= soak(len(FAULTS) - 1, len(FAULTS))
    for upload in s3.open_uploads():  # those whose id the proxy kept from us
        s3.client.abort_multipart_upload(Bucket="bucket", Key=upload["Key"], UploadId=upload["UploadId"])


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """The file of a private CA, and a server's context with a certificate that it has signed."""
    folder = tmp_path_factory.mktemp("authority")
    new = "openssl req -x509 -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return str(folder / "ca.pem"), context


async def round_trip(server, **settings):
    options, data = {"storage_options": server.options | {"part_size": MiB} | settings}, content(0, 3 * MiB)
    await FORMATS["torch"].write("s3://bucket/a", data, **options)
    assert await read_back("torch", "s3://bucket/a", len(data), **options) == bytes(data)


@pytest.mark.parametrize("given_as", ["option", "AWS_CA_BUNDLE"])
async def test_https_with_a_private_authority(authority, monkeypatch, given_as):
    with MockServer(authority[1]) as server:
        with pytest.raises(ac.StorageError, match="certificate was refused"):
            await round_trip(server)
        assert server.seen == []
        if given_as != "option":
            monkeypatch.setenv(given_as, authority[0])
        await round_trip(server, **{"ca_bundle": authority[0]} if given_as == "option" else {})


@pytest.fixture
def environment(monkeypatch):
    for name in "no_proxy", "http_proxy", "https_proxy", "all_proxy":
        for spelling in name, name.upper():
            monkeypatch.delenv(spelling, raising=False)
    return monkeypatch


async def test_an_http_proxy_from_the_environment(mock, environment):
    with FaultProxy(mock.url) as proxy:
        environment.setenv("HTTP_PROXY", proxy.url)
        environment.setenv("NO_PROXY", "127.0.0.1")
        await round_trip(mock)
        assert proxy.seen == []
        environment.delenv("NO_PROXY")
        await round_trip(mock, endpoint_url="http://127.0.0.1:1")  # which only the proxy can stand in for


async def test_https_through_a_proxy_with_a_password(authority, environment):
    async def pump(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(MiB):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def tunnel(reader, writer):
        tunnels.append(asyncio.current_task())
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        if b"Basic dXNlcjpzZWNyZXQ=" not in requests[-1]:
            writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        far = await asyncio.open_connection("127.0.0.1", int(server.url.rpartition(":")[2]))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pump(reader, far[1]), pump(far[0], writer))

    requests, tunnels = [], []
    with MockServer(authority[1]) as server:
        async with await asyncio.start_server(tunnel, "127.0.0.1") as proxy:
            address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            environment.setenv("HTTPS_PROXY", f"http://user:secret@{address}")
            await round_trip(server, ca_bundle=authority[0])
            environment.setenv("HTTPS_PROXY", f"http://user:mistyped@{address}")
            with pytest.raises(PermissionError, match="proxy answered 407") as caught:
                await round_trip(server, ca_bundle=authority[0])
            await asyncio.wait(tunnels)
    assert "mistyped" not in str(caught.value)
    assert all(request.startswith(b"CONNECT 127.0.0.1") and b"AWS4" not in request for request in requests)
    assert not any("Proxy-Authorization" in seen.headers for seen in server.seen)
