import asyncio
import json
import logging
import shutil
import sys
import traceback
from contextlib import asynccontextmanager, suppress

import anyio
import numpy as np
import pytest
from aiohttp import web

import aiocontainer as ac
from aiocontainer.storage.options import StorageOptions
from aiocontainer.storage.parts import choose_part_size
from aiocontainer.storage.s3.account import account_for

from .support.helpers import KiB, MiB, assert_same, chunked, flipped, noise, until
from .support.mock import s3_error
from .support.servers import KEY, SECRET, require

STATE = {"w": np.frombuffer(noise(17 * MiB), np.float32)}
URL = "s3://bucket/a.pt"


@pytest.mark.parametrize("name", ["a b#c%20+d?e.pt", "größe/重み.pt", "a&b<c>'.pt"])
@pytest.mark.parametrize("kind", ["s3", "minio"])
async def test_keys_are_literal(request, kind, key, name):
    server = request.getfixturevalue(kind)
    await ac.save(STATE, f"s3://bucket/{key} +/{name}", storage_options=server.options)
    assert_same(await ac.load(server.get(f"{key} +/{name}")), STATE)
    folder = f"s3://bucket/{key} +/{name}".rpartition("/")[0]
    assert_same(await ac.load(folder, storage_options=server.options), STATE)


@asynccontextmanager
async def damaging_proxy(port, times):
    """Flips a bit in `times` uploads, past their headers. Yields its URL, and what the server answered."""
    answers, handlers = bytearray(), []

    async def pipe(reader, writer, change):
        with suppress(ConnectionError):
            while data := await reader.read(256 * KiB):
                writer.write(change(data))
                await writer.drain()
        writer.close()

    async def handle(client_reader, client_writer):
        def damage(data):
            nonlocal since_header, times
            since_header = 0 if data.startswith(b"PUT /") else since_header + len(data)
            if times and MiB <= since_header < MiB + len(data):
                times -= 1
                return flipped(data, 0)
            return data

        since_header = 0
        handlers.append(asyncio.current_task())
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            pipe(client_reader, writer, damage), pipe(reader, client_writer, lambda data: answers.extend(data) or data)
        )

    async with await asyncio.start_server(handle, "127.0.0.1") as proxy:
        yield f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", answers
        await asyncio.wait(handlers)


@pytest.mark.parametrize("kind", ["s3", "minio"])
@pytest.mark.parametrize("size", [3 * MiB, 17 * MiB], ids=["one put", "parts"])
async def test_a_real_server_refuses_a_corrupted_part(request, kind, key, size):
    require("weed" if kind == "s3" else "minio")
    server, state = request.getfixturevalue(kind), {"w": STATE["w"][: size // 4]}
    async with damaging_proxy(server.port, 999) as (url, _):
        with pytest.raises(ac.StorageError, match=r"BadDigest|ChecksumMismatch|InvalidDigest"):
            await ac.save(
                state, f"s3://bucket/{key}", storage_options=server.options | {"endpoint_url": url, "retries": 1}
            )
    assert (server.get(key), server.open_uploads()) == (None, [])
    async with damaging_proxy(server.port, 1) as (url, answers):
        await ac.save(state, f"s3://bucket/{key}", storage_options=server.options | {"endpoint_url": url})
    assert b"HTTP/1.1 400" in answers
    assert_same(await ac.load(server.get(key)), state)


@pytest.mark.parametrize("server", ["echoes", "ignores", "refuses", "agrees and then ignores"])
async def test_parts_carry_a_checksum_that_the_server_checks(mock, server):
    async def fault(request, seen):
        mock.echo_checksums = server == "echoes" or (server.startswith("agrees") and seen.step == "create")
        if server == "refuses" and "x-amz-checksum-algorithm" in seen.headers:
            return s3_error(400, "InvalidArgument")

    mock.fault = fault
    await ac.save(STATE, URL, storage_options=mock.options)
    final = {seen.query["partNumber"]: seen.headers for seen in mock.steps("part")}
    assert len(final) == 3
    for headers in final.values():
        assert ("Content-MD5" in headers) == (server != "echoes")
        assert ("x-amz-checksum-crc32" if server == "echoes" else "content-md5") in headers["Authorization"]


def test_part_sizes():
    defaults = StorageOptions()
    assert choose_part_size(defaults, None) * 10_000 >= 300 * 2**30
    for size in 0, 80_000 * MiB, 80_000 * MiB + 1, 5 * 2**40:
        assert size <= 10_000 * choose_part_size(defaults, size) <= max(80_000 * MiB, 1.2 * size)


async def test_a_cap_on_parts(mock):
    options = mock.options | {"max_parts": 2}
    await ac.save(STATE, URL, storage_options=options)
    assert mock.part_sizes[0] == 9 * MiB > mock.part_sizes[1]
    mock.seen, options = [], mock.options | {"max_parts": 20, "part_size": 100 * KiB}
    with pytest.raises(ac.UsageError, match="do not fit in 20 parts"):
        await ac.save(STATE, URL, storage_options=options)
    assert mock.seen == []

    async def stream(size):
        async with ac.ArchiveWriter("s3://bucket/b", storage_options=options) as writer:
            await writer.write("stream", chunked(noise(size), 77_777))

    with pytest.raises(ac.UsageError, match="size_hint="):
        await stream(3 * MiB)
    assert (mock.get("b"), mock.uploads) == (None, {})
    await stream(MiB)
    assert set(mock.part_sizes[:-1]) == {100 * KiB}


async def test_a_failed_part_sticks_even_if_it_is_swallowed(mock):
    async def fault(request, seen):
        return s3_error(403, "AccessDenied") if seen.query.get("partNumber") == "2" else None

    mock.fault = fault
    writer = await ac.ArchiveWriter(URL, storage_options=mock.options | {"part_size": MiB}).__aenter__()
    for index in range(20):
        with suppress(PermissionError):
            await writer.write(str(index), noise(MiB))
    with pytest.raises(PermissionError, match="AccessDenied"):
        await writer.__aexit__(None, None, None)
    assert (mock.objects, mock.uploads) == ({}, {})


@pytest.mark.parametrize("step", ["create", "part", "complete"])
@pytest.mark.parametrize("how", ["scope", "task"])
async def test_cancelling_aborts_the_upload(mock, step, how):
    async def fault(request, seen):
        if seen.step == step:
            await asyncio.sleep(0.3 if step == "create" else 60)

    async def save():
        with scope:
            await ac.save(STATE, URL, storage_options=mock.options)

    mock.fault, scope, tasks = fault, anyio.CancelScope(), asyncio.all_tasks()
    task = asyncio.create_task(save())
    await until(lambda: mock.steps(step))
    while not task.done():  # again and again, also during the clean-up
        (scope if how == "scope" else task).cancel()
        await asyncio.sleep(0.001)
    assert task.cancelled() or scope.cancelled_caught
    assert (len(mock.steps("abort")), mock.objects, mock.uploads) == (1, {}, {})
    assert asyncio.all_tasks() == tasks


async def test_an_abort_that_hangs_reports_the_upload_id(mock, caplog):
    async def fault(request, seen):
        if seen.step == "abort":
            await asyncio.sleep(60)
        return s3_error(403, "AccessDenied") if seen.step == "part" else None

    mock.fault = fault
    with pytest.raises(PermissionError) as caught:
        await ac.save(STATE, URL, storage_options=mock.options | {"abort_timeout": 0.2})
    (upload,) = mock.uploads
    assert upload in caught.value.__notes__[0]
    assert upload in caplog.text


async def test_a_server_that_stops_reading_a_part(mock):
    async def fault(request, seen):
        if seen.step == "part" and len(mock.steps("part")) == 1:
            await asyncio.sleep(60)

    mock.fault = fault
    await ac.save(STATE, URL, storage_options=mock.options | {"idle_timeout": 1, "part_size": 16 * MiB})
    assert_same(await ac.load(mock.get("a.pt")), STATE)


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("trouble", ["error in 200", "lost reply", "lost reply to a put"])
async def test_a_troubled_commit_is_confirmed(mock, trouble, overwrite):
    async def fault(request, seen):
        if seen.step in ("complete", "put") and len(mock.steps(seen.step)) == 1:
            if trouble == "error in 200":
                return s3_error(200, "InternalError")
            await mock.answer(request, seen)
            request.transport.close()
            return web.Response()

    mock.fault, state = fault, {"w": np.ones(3)} if trouble.endswith("put") else STATE
    await ac.save(state, URL, overwrite=overwrite, storage_options=mock.options)
    assert_same(await ac.load(mock.get("a.pt")), state)


async def test_somebody_elses_object_is_not_taken_for_ours(mock):
    async def fault(request, seen):
        return s3_error(404, "NoSuchUpload") if seen.step == "complete" else None

    await ac.save(STATE, URL, storage_options=mock.options)
    mock.fault = fault
    with pytest.raises(ac.StorageError, match="NoSuchUpload"):
        await ac.save(STATE, URL, storage_options=mock.options)


@pytest.fixture
def profile(tmp_path, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL":
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    return lambda **settings: (tmp_path / "config").write_text(
        "[profile work]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())
    )


async def test_a_profile_gives_the_endpoint_region_and_keys(s3, key, mock, profile):
    profile(endpoint_url=s3.url, aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    await ac.save(STATE, f"s3://bucket/{key}")
    profile(endpoint_url=mock.url, region="eu-west-3", aws_access_key_id="other", aws_secret_access_key=SECRET)
    mock.put("a.pt", s3.get(key))
    assert_same(await ac.load(URL), STATE)
    assert "Credential=other/" in mock.seen[0].headers["Authorization"]
    assert "/eu-west-3/s3/" in mock.seen[0].headers["Authorization"]


async def test_anonymous_only_on_request(mock, profile):
    profile(endpoint_url=mock.url)
    with pytest.raises(PermissionError, match=r"s3://bucket/a.pt: no AWS credentials.*anonymous"):
        await ac.save(STATE, URL)
    await ac.save(STATE, URL, storage_options={"anonymous": True})
    assert not any("Authorization" in seen.headers for seen in mock.seen)


def test_aws_endpoints_are_worked_out_without_a_request(profile):
    profile(region="eu-west-3")
    account = account_for(StorageOptions())
    assert account.endpoint("models").url == "https://models.s3.eu-west-3.amazonaws.com/"
    assert account.endpoint("a.b").url == "https://s3.eu-west-3.amazonaws.com/a.b/"


async def test_the_buckets_region_is_followed(mock):
    async def fault(request, seen):
        if "/ap-south-1/" not in seen.headers["Authorization"]:
            return s3_error(301, "PermanentRedirect", headers={"x-amz-bucket-region": "ap-south-1"})

    mock.fault = fault
    await ac.save(STATE, URL, storage_options=mock.options)
    assert_same(await ac.load(URL, storage_options=mock.options), STATE)


@pytest.mark.parametrize("announced", [True, False])
async def test_credentials_are_renewed_during_a_transfer(mock, profile, tmp_path, announced, caplog):
    def issue(token, soon):
        end = np.datetime64("now") + np.timedelta64(300 if soon else 86400, "s")
        expiry = {"Expiration": f"{end}Z"} if announced else {}
        keys = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "SessionToken": token}
        (tmp_path / "keys").write_text(json.dumps(keys | expiry))

    async def fault(request, seen):
        if len(mock.steps("part")) == 1:
            issue("second-token", soon=False)
        elif mock.steps("part") and seen.headers["X-Amz-Security-Token"] != "second-token":
            refused.append(seen)
            return s3_error(400, "ExpiredToken")

    caplog.set_level(logging.DEBUG)
    issue("first-token", soon=True)
    profile(endpoint_url=mock.url, credential_process=f"{shutil.which('cat')} {tmp_path / 'keys'}")
    mock.fault, refused = fault, []
    await ac.save(STATE, URL, limits=ac.Limits(concurrency=1))
    assert_same(await ac.load(mock.get("a.pt")), STATE)
    assert len(refused) == (0 if announced else 1)
    signatures = [seen.headers["Authorization"].rpartition("=")[2] for seen in mock.seen]
    assert not any(secret in caplog.text for secret in [SECRET, "first-token", "second-token", *signatures])


async def test_a_server_that_quotes_the_request(mock, profile):
    async def fault(request, seen):
        return s3_error(403, "SignatureDoesNotMatch", f"\x7f {seen.headers['Authorization']} {token}")

    mock.fault, token = fault, "short" + "token"
    profile()
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch") as caught:
        await ac.load(URL, storage_options=mock.options | {"session_token": token})
    shown = "".join(traceback.format_exception(caught.value))
    assert not any(text in shown for text in (token, "\x7f", mock.seen[0].headers["Authorization"][-64:]))
    profile(endpoint_url=mock.url, credential_process=f"{sys.executable} -c \"exit('{token}')\"")
    with pytest.raises(PermissionError, match="cannot get AWS credentials") as caught:
        await ac.load(URL)
    assert token not in "".join(traceback.format_exception(caught.value))
