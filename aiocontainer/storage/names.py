"""Paths and URLs as text."""

import os
import re
from urllib.parse import quote, unquote

from ..errors import UsageError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_HUB_PAGE = re.compile(
    r"((?:datasets/|spaces/)?[\w.-]+/[\w.-]+)(?:/(?:resolve|blob|tree)/([^/?]+)(?:/([^?]*))?)?/?(?:\?download=\w+)?"
)


def as_text(location: object) -> str | None:
    """The path or URL, with `file://` and Hub URLs resolved. `None` for any other kind of location."""
    if not isinstance(location, str | os.PathLike):
        return None
    text = os.fsdecode(location)
    if "\0" in text:
        raise UsageError("a location cannot hold a NUL character", source=display_name(text))
    if scheme_of(text) != "file":
        return _as_hub_location(text) or text
    host, slash, path = text[len("file://") :].partition("/")
    if host not in ("", "localhost"):
        raise UsageError("a file:// URL needs an absolute path, as in file:///data/model.pt", source=text)
    return unquote(slash + path, errors="surrogateescape")


def hub_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def _as_hub_location(url: str) -> str | None:
    """The address of a repository or file on the Hub, as a browser shows it."""
    home = hub_endpoint() + "/"
    match = _HUB_PAGE.fullmatch(url.removeprefix(home)) if url.startswith(home) else None
    return match and f"hf://{match[1]}@{match[2] or 'main'}/{unquote(match[3] or '')}"


def scheme_of(text: str) -> str:
    match = _SCHEME.match(text)
    return match[1].lower() if match else ""


def display_name(text: str) -> str:
    """The location without what may be secret: a user name and password, and an HTTP query."""
    scheme = scheme_of(text)
    if not scheme:
        return text
    rest = text[len(scheme) + 3 :]
    if scheme == "hf" or (scheme in ("s3", "gs", "az") and ":" not in rest.partition("/")[0]):
        return text
    # Up to the last @ if there is a password, as one may hold an unescaped slash.
    rest = re.sub(r"^[^/:]*:(?!\d*(/|$))[^?]*@|^[^/?]*@", "", rest)
    return f"{scheme}://{re.split('[?#]', rest)[0]}"


def base_name(text: str) -> str:
    return text.rstrip("/").rpartition("/")[2]


def child(folder: str, name: str) -> str:
    """The location of `name` within `folder`. An HTTP query is kept, as it may hold a token for the folder."""
    if scheme_of(folder) in ("http", "https"):
        path, mark, query = folder.partition("?")
        return f"{path.rstrip('/')}/{quote(name)}{mark}{query}"
    return f"{folder.rstrip('/')}/{name}" if folder else name


def split_query(location: str) -> tuple[str, str]:
    """The location up to an HTTP query, and the rest."""
    path, mark, query = location.partition("?") if scheme_of(location) in ("http", "https") else (location, "", "")
    return path, mark + query


def parent(location: str) -> str:
    path, query = split_query(location)
    return path[: path.rfind("/") + 1] + query
