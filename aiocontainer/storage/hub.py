"""The Hugging Face Hub: `hf://[datasets/]owner/repo[@revision][/file]`, read at one commit."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

from ..errors import AccessDeniedError, MissingFileError, StorageError, UsageError
from ..runtime.tasks import in_thread
from .base import TAIL, ForwardSource, Probe, RangeSource, Store
from .http import HttpObject, parse_url
from .local import LocalStore
from .names import hub_endpoint
from .options import StorageOptions
from .remote import open_remote
from .transport import Transport, UnreachableError, read_reply

_LOCATION = re.compile(
    r"hf://(?:(dataset|space)s/)?(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:pr|convert)/\w+|[^/]+))?(?:/(.*))?",
    re.ASCII | re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def _flag(name: str) -> bool:
    return os.environ.get(name, "").upper() in ("1", "ON", "YES", "TRUE")


def _folder(variable: str, default: str) -> str:
    return os.path.expandvars(os.path.expanduser(os.environ.get(variable) or default))


def _home() -> str:
    return _folder("HF_HOME", os.path.join(_folder("XDG_CACHE_HOME", "~/.cache"), "huggingface"))


def _text_of(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


@dataclass(frozen=True)
class _Revision:
    kind: str
    repo: str
    name: str

    def cached(self, *parts: str) -> str:
        cache = _folder("HF_HUB_CACHE", _folder("HUGGINGFACE_HUB_CACHE", os.path.join(_home(), "hub")))
        return os.path.join(cache, f"{self.kind}s--{self.repo.replace('/', '--')}", *parts)


@dataclass(frozen=True)
class _Pinned:
    commit: str
    #: `None` if only the cache may be used.
    files: list[str] | None


def _parse(location: str) -> tuple[_Revision, str]:
    match = _LOCATION.fullmatch(location)
    if match:
        revision, file = unquote(match[3] or "main"), match[4] or ""
        if ".." not in (*revision.split("/"), *file.split("/")) and "/" not in (revision[0], file[:1]):
            return _Revision((match[1] or "model").lower(), match[2], revision), file
    raise UsageError("a Hub location has the form hf://owner/repo[@revision][/file]", source=location)


class HubStore(Store):
    def __init__(self, options: StorageOptions) -> None:
        self._transport = Transport(options)
        self._pinned: dict[_Revision, _Pinned] = {}

    def names_a_folder(self, location: str) -> bool:
        return location.endswith("/") or not _parse(location)[1]

    async def open(self, location: str, probe: Probe = TAIL) -> RangeSource | ForwardSource:
        revision, file = _parse(location)
        # A copy of an exact commit needs no request at all.
        commit = revision.name if _COMMIT.fullmatch(revision.name) else (await self._pin(revision, location)).commit
        copy = revision.cached("snapshots", commit, file)
        if await in_thread(os.path.isfile, copy):
            source = await LocalStore().open(copy, probe)
            source.name = location
            return source
        if (await self._pin(revision, location)).files is None:
            raise MissingFileError("it is not in the Hub's cache, and the Hub is offline", source=location)
        kind = "" if revision.kind == "model" else f"{revision.kind}s/"
        remote = await self._object(location, f"{kind}{revision.repo}/resolve/{commit}/{quote(file)}")
        return await open_remote(self._transport, location, remote.get, probe)

    async def list(self, folder: str) -> Sequence[str]:
        revision, path = _parse(folder)
        pinned = await self._pin(revision, folder)
        if pinned.files is None:
            return await LocalStore().list(revision.cached("snapshots", pinned.commit, path))
        parts = (file.rpartition("/") for file in pinned.files)
        return [name for parent, _, name in parts if parent == path.rstrip("/")]

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _pin(self, revision: _Revision, location: str) -> _Pinned:
        """All files of one call come from the commit that the revision named when it was first asked."""
        if revision not in self._pinned:
            known = await in_thread(_text_of, revision.cached("refs", revision.name))
            cached = revision.name if _COMMIT.fullmatch(revision.name) else known if _COMMIT.fullmatch(known) else None
            try:
                pinned = None if _flag("HF_HUB_OFFLINE") else await self._ask(revision, location)
            except UnreachableError as error:
                if cached:  # which may be of an older commit
                    error.reason += "; set HF_HUB_OFFLINE=1 to use the copy in the Hub's cache"
                raise
            if pinned is None and cached is None:
                raise MissingFileError("it is not in the Hub's cache, and HF_HUB_OFFLINE is set", source=location)
            self._pinned.setdefault(revision, pinned or _Pinned(cached or "", None))
        return self._pinned[revision]

    async def _ask(self, revision: _Revision, location: str) -> _Pinned:
        api = await self._object(location, f"api/{revision.kind}s/{revision.repo}/revision/{quote(revision.name, '')}")

        async def attempt() -> bytes:
            async with api.get({}) as response:
                return await read_reply(response)

        try:
            info = await in_thread(json.loads, await self._transport.retrying(location, attempt))
            if _COMMIT.fullmatch(info["sha"]):
                return _Pinned(info["sha"], [str(file["rfilename"]) for file in info["siblings"]])
        except AccessDeniedError as error:
            error.reason += "; the repository does not exist, or needs a token (HF_TOKEN) that may read it"
            raise
        except ValueError, LookupError, TypeError:
            pass
        raise StorageError("the Hub's description of the repository is not valid", source=location)

    async def _object(self, location: str, path: str) -> HttpObject:
        options = self._transport.options
        token = options.token
        if not token and not options.anonymous and not _flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            token_file = _folder("HF_TOKEN_PATH", os.path.join(_home(), "token"))
            token = os.environ.get("HF_TOKEN", "").strip() or await in_thread(_text_of, token_file)
        headers = {**options.headers, **({"Authorization": f"Bearer {token}"} if token else {})}
        return HttpObject(self._transport, location, parse_url(f"{hub_endpoint()}/{path}"), headers)
