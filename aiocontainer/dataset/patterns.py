"""Turns globs, `name@N` and folders into the locations of files."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable

from ..errors import MissingFileError, UsageError
from ..runtime.tasks import in_thread
from ..storage.names import as_text, child, display_name, scheme_of, split_query
from ..storage.store import Path
from ..tfrecord.index import SUFFIXES
from ..transfer.session import Session

_SHARDS = re.compile(r"(.*/[^/]*|[^/]*)@([1-9]\d{0,5})(\.[^/@]*)?", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")


def as_patterns(sources: Path | Iterable[Path]) -> list[str]:
    given = sources if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    texts = [as_text(source) for source in given]
    if not texts or not all(texts):
        raise UsageError(
            "a Dataset takes a path, URL or pattern, or a list of them; TFRecordReader takes other sources"
        )
    return [text for text in texts if text]


def is_pattern(location: str) -> bool:
    path = split_query(location)[0]
    return bool(_WILDCARD.search(path) or _SHARDS.fullmatch(path))


async def expand(session: Session, patterns: list[str]) -> list[str]:
    """The files of each pattern, sorted by name."""
    found = await in_thread(lambda: [None if scheme_of(pattern) else _local(pattern) for pattern in patterns])
    locations = []
    for pattern, local in zip(patterns, found, strict=True):
        matches = await _remote(session, pattern) if local is None else local
        if not matches:
            raise MissingFileError("no file matches", source=display_name(pattern))
        locations += matches
    return locations


def _numbered(location: str) -> list[str] | None:
    path, query = split_query(location)
    if not (match := _SHARDS.fullmatch(path)):
        return None
    name, count, suffix = match.groups("")
    width = max(5, len(count))
    return [f"{name}-{number:0{width}}-of-{count:0>{width}}{suffix}{query}" for number in range(int(count))]


def _local(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "*")
    if os.path.exists(pattern):
        paths = [pattern]
    elif _WILDCARD.search(pattern):
        # A broken link is kept: to leave it out would lose its records unseen.
        paths = [
            path for path in sorted(glob.glob(pattern, recursive=True)) if _holds_data(path) and not os.path.isdir(path)
        ]
    else:
        paths = _numbered(pattern) or [pattern]
    return [os.path.join(os.getcwd(), path) for path in paths]


async def _remote(session: Session, pattern: str) -> list[str]:
    path, store = split_query(pattern)[0], await session.stores.of(pattern)
    if store.can_list and store.names_a_folder(path):
        path = child(path, "*")
    folder, _, name = path.rpartition("/")
    if "*" in folder:
        raise UsageError("only the last part of a URL may hold a wildcard; pass a list", source=display_name(pattern))
    if not _WILDCARD.search(name):
        return _numbered(pattern) or [pattern]
    names = sorted(await store.list(folder + "/"))
    if name not in names:
        names = [each for each in names if fnmatch.fnmatchcase(each, name) and _holds_data(each)]
    return [child(folder, each) for each in ([name] if name in names else names)]


def _holds_data(path: str) -> bool:
    return not path.endswith(SUFFIXES) and not os.path.basename(path).startswith(".")
