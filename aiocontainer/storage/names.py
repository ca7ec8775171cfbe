"""Paths and URLs as text."""

import os
import re
from urllib.parse import unquote

from ..errors import UsageError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def as_text(location: object) -> str | None:
    """The path or URL that `location` is, with `file://` resolved; `None` for any other kind of location."""
    if not isinstance(location, str | os.PathLike):
        return None
    text = os.fsdecode(location)
    if "\0" in text:
        raise UsageError("a location cannot hold a NUL character", source=display_name(text))
    if scheme_of(text) != "file":
        return text
    host, slash, path = text[len("file://") :].partition("/")
    if host not in ("", "localhost"):
        raise UsageError("a file:// URL needs an absolute path, as in file:///data/model.pt", source=text)
    return unquote(slash + path, errors="surrogateescape")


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
