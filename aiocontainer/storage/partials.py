"""The temporary files of local saves, and the removal of those that a killed process has left.

A writer holds a lock on its file. Some network file systems keep locks within one machine, so the name says which.
"""

import fcntl
import functools
import logging
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from ..runtime.checksums import crc32

_NAME = re.compile(r"\..+\.([0-9a-f]{4})[0-9a-f]{8}\.partial", re.DOTALL)
ABANDONED_AFTER = 24 * 3600

_log = logging.getLogger("aiocontainer")
#: The folder that was last looked through, and until when that is enough.
_swept = "", 0.0


@functools.cache
def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{crc32(boot.read_bytes() if boot.exists() else os.uname().nodename.encode()) & 0xFFFF:04x}"


def create(path: str, permissions: int) -> tuple[str, int]:
    """A new file beside `path`, and a descriptor that keeps it from being removed."""
    folder, base = os.path.split(path)
    _sweep(folder)
    while True:
        temporary = os.path.join(folder, f".{base[:48]}.{_machine()}{secrets.token_hex(4)}.partial")
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions)
        with suppress(OSError):  # where nobody can lock, only age counts
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.path.exists(temporary):  # else it was swept just before the lock
            return temporary, descriptor
        os.close(descriptor)


def _sweep(folder: str) -> None:
    global _swept
    started = time.monotonic()
    if _swept[0] == folder and started < _swept[1]:
        return
    try:
        names = [name for name in os.listdir(folder) if name.endswith(".partial")]
    except OSError:
        return
    # Many saves into a huge folder spend a hundredth of their time on listing it.
    _swept = folder, started + 100 * (time.monotonic() - started)
    for match in filter(None, map(_NAME.fullmatch, names)):
        with suppress(OSError):
            _remove_if_abandoned(os.path.join(folder, match[0]), match[1] == _machine())


def _remove_if_abandoned(path: str, locks_tell: bool) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            locks_tell = False
        status = os.fstat(descriptor)
        if locks_tell or time.time() - status.st_mtime > ABANDONED_AFTER:
            os.unlink(path)
            _log.warning("removed %r, %d bytes that a killed save had left", path, status.st_size)
    finally:
        os.close(descriptor)
