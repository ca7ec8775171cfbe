import asyncio
import gzip
import logging
import ssl
import subprocess
import traceback

import pytest
from aiohttp import web

import aiocontainer as ac

from .support.helpers import MiB, noise, torch_archive
from .support.mock import MockServer, cut

PAYLOAD = noise(6 * MiB)
ARCHIVE = torch_archive({"key": PAYLOAD})


async def fetch(url, limits=None, **options):
    """With checksums off, so that it is the transport that must get every byte right."""
    options = {"backoff": 0.001, "retries": 3} | options
    async with ac.ArchiveReader(url, verify=False, limits=limits, storage_options=options) as reader:
        return (await reader.read("key")).tobytes()


def ranges(mock):
    return [seen.headers.get("Range") for seen in mock.seen]


async def test_one_request_opens_a_file(mock):
    async with ac.ArchiveReader(mock.put("a", ARCHIVE)) as reader:
        assert reader.serialization_id
    assert len(mock.seen) == 1
    assert mock.seen[0].headers["Accept-Encoding"] == "identity"


@pytest.mark.parametrize("stall", [False, True])
async def test_a_cut_or_stalled_body_resumes_at_its_byte(mock, stall):
    async def fault(request, seen):
        if len(mock.seen) == 2:
            response = await mock.answer(request, seen)
            sent.append(int(len(response.body) * 0.6))
            return await cut(request, response, 0.6, stall)

    mock.fault, sent = fault, []
    assert await fetch(mock.put("a", ARCHIVE), ac.Limits(concurrency=1), idle_timeout=1) == PAYLOAD
    assert ranges(mock)[2].startswith(f"bytes={sent[0]}-")


async def test_progress_renews_the_retries(mock):
    async def fault(request, seen):
        response = await mock.answer(request, seen)
        return await cut(request, response, 0.5) if len(response.body) > 300_000 else response

    mock.fault = fault
    assert await fetch(mock.put("a", ARCHIVE), ac.Limits(concurrency=1), retries=1) == PAYLOAD


@pytest.mark.parametrize("status", [408, 429, 500, 503])
async def test_passing_errors_are_retried_and_lasting_ones_are_not_for_ever(mock, status):
    async def fault(request, seen):
        return web.Response(status=status) if len(mock.seen) <= failures else None

    mock.fault, failures = fault, 3
    url = mock.put("a", ARCHIVE)
    assert await fetch(url) == PAYLOAD
    mock.seen, failures = [], 99
    with pytest.raises(ac.StorageError, match=f"answered {status}; gave up after 4 tries"):
        await fetch(url)
    assert len(mock.seen) == 4


@pytest.mark.parametrize("how", ["always", "chunked", "cut", "after opening", "suffixes only"])
async def test_a_server_that_ignores_range(mock, how):
    async def fault(request, seen):
        suffix, whole = "=-" in seen.headers.get("Range", ""), web.Response(body=ARCHIVE)
        if how == "chunked":
            whole.enable_chunked_encoding()
        if how == "cut" and len(mock.seen) == 3:
            return await cut(request, whole, 0.5)
        return None if (how, suffix) in (("after opening", True), ("suffixes only", False)) else whole

    mock.fault = fault
    assert await fetch(mock.put("a", ARCHIVE)) == PAYLOAD


@pytest.mark.parametrize("how", ["shifted", "no header", "wrong length", "encoded"])
async def test_bytes_are_never_misplaced(mock, how):
    async def fault(request, seen):
        if len(mock.seen) == 1:
            return None
        headers = {"Content-Range": f"bytes 5-104/{len(ARCHIVE)}"}
        if how == "encoded":
            return web.Response(body=gzip.compress(ARCHIVE, 0), headers={"Content-Encoding": "gzip"})
        body = ARCHIVE[5 : 50 if how == "wrong length" else 105]
        return web.Response(status=206, body=body, headers=None if how == "no header" else headers)

    mock.fault = fault
    with pytest.raises(ac.StorageError, match=r"not the one asked for|Content-Range|Content-Encoding"):
        await fetch(mock.put("a", ARCHIVE))


async def test_a_server_that_sends_less_than_was_asked_for(mock):
    async def fault(request, seen):
        if first := seen.headers["Range"].removeprefix("bytes=").partition("-")[0]:
            part = ARCHIVE[int(first) :][:400_000]
            extent = f"bytes {first}-{int(first) + len(part) - 1}/{len(ARCHIVE)}"
            return web.Response(status=206, body=part, headers={"Content-Range": extent})

    mock.fault = fault
    assert await fetch(mock.put("a", ARCHIVE)) == PAYLOAD


@pytest.mark.parametrize("validator", ["ETag", "weak", "Last-Modified"])
async def test_a_swapped_object_is_noticed_where_conditions_are_ignored(mock, validator):
    async def fault(request, seen):
        assert "W/" not in seen.headers.get("If-Match", "")
        response = mock._read("a", {"Range": seen.headers["Range"]})
        del response.headers["ETag"]
        version = f'"{len(mock.seen) > 2}"'
        response.headers.update({"ETag": f"W/{version}"} if validator == "weak" else {validator: version})
        return response

    mock.fault = fault
    with pytest.raises(ac.SourceChangedError):
        await fetch(mock.put("a", ARCHIVE))


async def test_an_expired_redirect_is_resolved_again_and_secrets_stay_put(mock, caplog):
    async def redirect(request, seen):
        assert seen.headers["Authorization"] == "Bearer token-123"
        return web.Response(status=302, headers={"Location": f"{cdn.url}/bucket/a?sig=a%2Fsecret{len(mock.seen)}"})

    async def expire(request, seen):
        uses = sum(other.path == seen.path for other in cdn.seen)
        return web.Response(status=403) if uses > allowed else None

    caplog.set_level(logging.DEBUG)
    with MockServer() as cdn:
        mock.fault, cdn.fault, allowed = redirect, expire, 3
        cdn.put("a", ARCHIVE)
        url, headers = f"{mock.url}/file", {"Authorization": "Bearer token-123", "X-Key": "token-123"}
        options = {"headers": headers}
        async with ac.ArchiveReader(
            url, limits=ac.Limits(1), parallel_threshold=MiB, storage_options=options
        ) as reader:
            assert (await reader.read("key")).tobytes() == PAYLOAD
        assert len(mock.seen) == 3
        assert all("sig=a%2Fsecret" in seen.path and "token-123" not in str(seen.headers) for seen in cdn.seen)
        allowed = 0
        with pytest.raises(PermissionError) as caught:
            await fetch(url, headers=headers)
    assert "secret" not in "".join(traceback.format_exception(caught.value)).partition("Error: ")[2] + caplog.text


@pytest.mark.parametrize("failure", ["404", "loop", "garbage", "refused", "silence"])
async def test_no_error_shows_a_password_or_signature(mock, failure):
    async def fault(request, seen):
        if failure == "loop":
            return web.Response(status=302, headers={"Location": seen.path})
        if failure == "garbage":
            request.transport.write(b"nonsense\r\n\r\n")
        if failure in ("garbage", "silence"):
            await asyncio.sleep(60)

    mock.fault, hidden = fault, "hunter" + "2"
    host = "127.0.0.1:1" if failure == "refused" else mock.url.removeprefix("http://")
    with pytest.raises(ac.StorageError, match=f"^http://{host}/a: ") as caught:
        await fetch(f"http://me:{hidden}@{host}/a?signature={hidden}", retries=1, idle_timeout=0.3)
    assert hidden not in "".join(traceback.format_exception(caught.value))


async def test_https_needs_a_trusted_certificate(tmp_path):
    certificate, private = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", private], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, private)
    with MockServer(context) as server:
        with pytest.raises(ac.StorageError, match="certificate was refused"):
            await fetch(server.put("a", ARCHIVE))
        options = server.options | {"ca_bundle": str(certificate), "part_size": 5 * MiB}
        async with ac.ArchiveWriter("s3://bucket/b", storage_options=options) as writer:
            await writer.write("key", PAYLOAD)
        assert await fetch("s3://bucket/b", **options) == PAYLOAD
        await asyncio.sleep(0.1)  # TLS connections close in the background
