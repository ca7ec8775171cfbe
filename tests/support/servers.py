"""Real object stores on loopback."""

import base64
import email.utils
import hashlib
import hmac
import os
import random
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import boto3
import pytest
from botocore.config import Config

KEY, SECRET = "test-key", "test-secret-key"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", base64.b64encode(b"not a real key").decode()


def require(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not on PATH; see `make servers`")


def free_ports(count):
    """The first of `count` in a row, below the range that outgoing connections use."""
    while True:
        first = random.SystemRandom().randrange(15000, 30000)
        with ExitStack() as stack:
            try:
                for port in range(first, first + count):
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            except OSError:
                continue
        return first


@contextmanager
def running(command, folder, ready, **environment):
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | environment)
    try:
        deadline = time.monotonic() + 90
        while True:
            try:
                ready()
                break
            except Exception:
                assert process.poll() is None, (folder / "log").read_text()[-2000:]
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


class S3Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.port = port
        self.options = {"endpoint_url": self.url, "access_key_id": KEY, "secret_access_key": SECRET}
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=Config(retries={"max_attempts": 0}, response_checksum_validation="when_required"),
        )

    def prepare(self):
        if not self.client.list_buckets().get("Buckets"):
            self.client.create_bucket(Bucket="bucket")
        self.put("ready", b"x")

    def put(self, key, data):
        self.client.put_object(Bucket="bucket", Key=key, Body=data)

    def get(self, key):
        try:
            return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()
        except self.client.exceptions.NoSuchKey:
            return None

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket="bucket").get("Uploads", [])


@contextmanager
def seaweedfs(folder):
    port = free_ports(8)
    server = S3Server(port)
    if shutil.which("weed") or os.environ.get("CI"):
        require("weed")
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        command = [
            *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=64"),
            *("-volume.preStopSeconds=0", "-volume.minFreeSpace=100MiB"),
            *(f"-{name}={port + index}" for index, name in enumerate(names)),
        ]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with running(command, folder, server.prepare, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET):
        yield server
    server.client.close()


@contextmanager
def minio(folder):
    require("minio")
    server = S3Server(free_ports(1))
    command = ["minio", "server", "--address", f"127.0.0.1:{server.port}", "--certs-dir", "certs", "data"]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with running(command, folder, server.prepare, **settings):
        yield server
    server.client.close()


class AzureServer:
    """Speaks to it without obstore, so that the tests do not check obstore against itself."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
        self.options = {"endpoint_url": self.url, "cloud": {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}}

    def request(self, method, path, data=None, **extra):
        headers = {**extra, "x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        kind = "application/octet-stream"
        resource = f"/{AZURE_ACCOUNT}/{AZURE_ACCOUNT}/{path}".replace("?restype=", "\nrestype:")
        lines = [method, "", "", str(len(data)) if data else "", "", kind, *[""] * 6]
        text = "\n".join([*lines, *(f"{name}:{value}" for name, value in sorted(headers.items())), resource])
        signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), text.encode(), hashlib.sha256)).decode()
        headers |= {"Authorization": f"SharedKey {AZURE_ACCOUNT}:{signature}", "Content-Type": kind}
        with urllib.request.urlopen(
            urllib.request.Request(f"{self.url}/{path}", data, headers, method=method)
        ) as reply:
            return reply.read()

    def put(self, key, data):
        self.request("PUT", f"bucket/{key}", data, **{"x-ms-blob-type": "BlockBlob"})

    def get(self, key):
        try:
            return self.request("GET", f"bucket/{key}")
        except urllib.error.HTTPError as error:
            with error:
                if error.code != 404:
                    raise


@contextmanager
def azurite(folder):
    require("azurite-blob")
    port = free_ports(1)
    server = AzureServer(port)
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    accounts = f"{AZURE_ACCOUNT}:{AZURE_KEY}"
    with running(
        command, folder, lambda: server.request("PUT", "bucket?restype=container", b""), AZURITE_ACCOUNTS=accounts
    ):
        yield server
