"""The user's AWS settings, through botocore: credentials, region, endpoint and signatures. All of it blocks."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import botocore.session
from botocore import UNSIGNED
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials, RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError

from ...errors import AccessDeniedError, UsageError
from ..options import StorageOptions

_in_our_call = ContextVar("_in_our_call", default=False)

# At DEBUG these print signatures, session tokens and the replies that carry new credentials.
for _name in "auth", "endpoint", "parsers", "utils", "configprovider", "httpsession":
    logging.getLogger(f"botocore.{_name}").addFilter(lambda _: not _in_our_call.get())


@contextmanager
def _quietly() -> Iterator[None]:
    token = _in_our_call.set(True)
    try:
        yield
    finally:
        _in_our_call.reset(token)


@dataclass(frozen=True)
class Endpoint:
    """Where a bucket's keys are appended, and what its requests are signed for."""

    url: str
    region: str


class _Resolved(Exception):
    """Stops a botocore call once its URL is known, before anything is sent."""


class _Signer(S3SigV4Auth):
    def payload(self, request: Any) -> str:
        return "UNSIGNED-PAYLOAD"  # bodies carry a signed CRC32 or MD5 instead


class Account:
    def __init__(self, options: StorageOptions) -> None:
        self._options = options
        self._session = self._new_session()
        self._credentials: Any = None
        self._endpoints: dict[str, Endpoint] = {}
        self.ca_bundle: str | None = self._session.get_config_variable("ca_bundle")

    def endpoint(self, bucket: str, region: str | None = None) -> Endpoint:
        """The bucket's endpoint. Giving the `region` that the server named corrects it from now on."""
        if region or bucket not in self._endpoints:
            self._endpoints[bucket] = self._resolve(bucket, region or self._options.region)
        return self._endpoints[bucket]

    def credentials(self, *, renew: bool = False) -> ReadOnlyCredentials | None:
        """Current credentials. With `renew` they are looked up anew, as after the server called them expired."""
        options = self._options
        if options.anonymous:
            return None
        if options.access_key_id and options.secret_access_key:
            return ReadOnlyCredentials(options.access_key_id, options.secret_access_key, options.session_token)
        try:
            with _quietly():
                if renew or self._credentials is None:
                    self._credentials = (self._new_session() if renew else self._session).get_credentials()
                if self._credentials is not None:
                    frozen: ReadOnlyCredentials = self._credentials.get_frozen_credentials()
                    return frozen
            reason = "no AWS credentials were found; for a public bucket pass storage_options={'anonymous': True}"
        except (BotoCoreError, ClientError, RuntimeError, ValueError, OSError) as error:
            # Their texts can quote a credential process's output.
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            reason = f"cannot get AWS credentials ({code or type(error).__name__}); try `aws sts get-caller-identity`"
        raise AccessDeniedError(reason)

    def credentials_expire_soon(self) -> bool:
        return isinstance(self._credentials, RefreshableCredentials) and self._credentials.refresh_needed()

    def _new_session(self) -> botocore.session.Session:
        return botocore.session.Session(profile=self._options.profile)

    def _resolve(self, bucket: str, region: str | None) -> Endpoint:
        def stop(params: Mapping[str, Any], context: Mapping[str, Any], **_: object) -> None:
            signed_for = context.get("signing", {}).get("region") or client.meta.region_name
            raise _Resolved(Endpoint(params["url"].removesuffix("key"), signed_for))

        try:
            with _quietly():
                client: Any = self._session.create_client(
                    "s3",
                    region_name=region or self._default_region(),
                    endpoint_url=self._options.endpoint_url,
                    config=Config(signature_version=UNSIGNED),
                )
                client.meta.events.register_first("before-call.s3.HeadObject", stop)
                client.head_object(Bucket=bucket, Key="key")
        except _Resolved as resolved:
            endpoint: Endpoint = resolved.args[0]
            return endpoint
        except ValueError:
            raise UsageError("the S3 endpoint URL or region is not valid") from None
        except BotoCoreError as error:
            raise UsageError(" ".join(str(error).split())) from None
        raise AssertionError("botocore skipped its before-call event")

    def _default_region(self) -> str:
        # botocore reads only AWS_DEFAULT_REGION, but the AWS CLI and the other SDKs put AWS_REGION first.
        return os.environ.get("AWS_REGION") or self._session.get_config_variable("region") or "us-east-1"


def sign(
    credentials: ReadOnlyCredentials, region: str, method: str, url: str, headers: Mapping[str, str]
) -> dict[str, str]:
    """`headers` with a signature added. This one does not block."""
    request = AWSRequest(method, url, headers)
    with _quietly():
        _Signer(credentials, "s3", region).add_auth(request)
    return dict(request.headers.items())


_ACCOUNT_OPTIONS = (
    "profile",
    "region",
    "endpoint_url",
    "access_key_id",
    "secret_access_key",
    "session_token",
    "anonymous",
)


def account_for(options: StorageOptions) -> Account:
    """An account takes a tenth of a second to set up, so it is kept while the settings stay the same."""
    chosen = tuple((name, getattr(options, name)) for name in _ACCOUNT_OPTIONS)
    environment = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    files = (
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    edited = tuple(os.stat(path).st_mtime_ns for path in map(os.path.expanduser, files) if os.path.exists(path))
    try:
        return _cached_account(chosen, (environment, edited, os.getpid()))
    except BotoCoreError as error:
        raise UsageError(str(error)) from None


@functools.lru_cache(maxsize=8)
def _cached_account(chosen: tuple[tuple[str, Any], ...], _surroundings: object) -> Account:
    return Account(StorageOptions(**dict(chosen)))
