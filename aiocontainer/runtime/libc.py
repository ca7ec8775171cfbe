"""Linux calls that `os` lacks, at least in conda-forge's builds of Python. They serve only speed.

Each raises `OSError` where the system has no such call.
"""

import ctypes
import errno
import functools
import mmap
import os
import sys

_RWF_NOWAIT, _MADV_HUGEPAGE = 8, 14


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> int:
    function = getattr(_library(), name, None)
    result: int = function(*arguments) if function else -1
    if result < 0:
        code = ctypes.get_errno() if function else errno.ENOSYS
        raise OSError(code, os.strerror(code))
    return result


def read_cached(descriptor: int, offset: int, out: memoryview) -> int:
    """Read up to 2 GiB from the page cache alone. `BlockingIOError` means that the first byte is not there."""
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(ctypes.c_char.from_buffer(out)), len(out))
    return _call("preadv2", descriptor, vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT)


def reserve(descriptor: int, size: int) -> None:
    # Not posix_fallocate: where the file system cannot do it, glibc's writes to every block instead.
    _call("fallocate", descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def prefer_huge_pages(address: int, size: int) -> None:
    if sys.platform == "linux":  # elsewhere the number may mean other advice
        before = address % mmap.PAGESIZE
        _call("madvise", ctypes.c_void_p(address - before), ctypes.c_size_t(before + size), _MADV_HUGEPAGE)


def file_in_memory() -> int:
    return _call("memfd_create", b"aiocontainer", 1)  # closed on exec
