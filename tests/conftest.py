import os
import shutil
import signal
import uuid

import pytest

from .support import servers
from .support.command import command  # noqa: F401
from .support.mock import MockServer

pytest.register_assert_rewrite("tests.support.helpers")

# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No client may find the developer's account, a metadata address or a real endpoint.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID=servers.KEY,
    AWS_SECRET_ACCESS_KEY=servers.SECRET,
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_EC2_METADATA_DISABLED="true",
    GCE_METADATA_HOST="127.0.0.1:1",
    GCE_METADATA_ROOT="127.0.0.1:1",
    GCE_METADATA_IP="127.0.0.1:1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_PROXY=",".join(filter(None, ["127.0.0.1", os.environ.get("NO_PROXY")])),
)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_terminal_summary(terminalreporter):
    server = "SeaweedFS" if shutil.which("weed") else "moto, a stand-in, because `weed` is not on PATH"
    terminalreporter.write_line(f"S3 server: {server}")


def _server_fixture(start):
    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        folder = tmp_path_factory.mktemp(start.__name__)
        with start(folder) as server:
            yield server
        shutil.rmtree(folder, ignore_errors=True)

    return fixture


s3, minio, azure = map(_server_fixture, (servers.seaweedfs, servers.minio, servers.azurite))


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server


@pytest.fixture
def key():
    return uuid.uuid4().hex
