"""The settings that `storage_options=` takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..errors import UsageError
from ..runtime.limits import GiB


@dataclass(frozen=True, repr=False)  # a repr would show the secrets
class StorageOptions:
    # HTTP and S3
    headers: Mapping[str, str] = field(default_factory=dict)
    retries: int = 8
    backoff: float = 0.1
    idle_timeout: float = 30.0
    abort_timeout: float = 30.0
    ca_bundle: str | None = None
    # S3
    profile: str | None = None
    region: str | None = None
    endpoint_url: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None
    session_token: str | None = None
    anonymous: bool = False
    part_size: int | None = None
    max_parts: int = 10_000
    # The bearer token of hf:// or gs://
    token: str | None = None
    # gs:// and az://: obstore's configuration
    cloud: Mapping[str, Any] = field(default_factory=dict)
    # Forward-only sources
    spool_dir: str | None = None
    spool_limit: int = 1024 * GiB

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        known = [option.name for option in fields(cls)]
        for name in given or ():
            if name not in known:
                raise UsageError(f"unknown storage option {name!r}; the options are {', '.join(known)}")
        options = cls(**given or {})
        if bool(options.access_key_id) != bool(options.secret_access_key):
            raise UsageError("the storage options access_key_id and secret_access_key go together")
        return options
