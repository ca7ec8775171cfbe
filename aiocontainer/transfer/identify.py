"""Says what a file is, from its first bytes, when it is not what was expected."""

import re

from ..errors import FormatError, TruncatedError
from ..runtime.checksums import starts_tfrecord
from .input import Input

HEAD = 512

_KINDS = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the file it stands for; run `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)",
        "an HTML page, probably an error or login page",
    ),
    (rb"\s*<(\?xml|Error>)", "an XML document, probably a server's error reply"),
    (rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46", "a checkpoint in torch's pre-1.6 stream format"),
    (rb"PK\x03\x04", "a ZIP archive, such as a torch checkpoint"),
    (rb"PYTORCH1", "a file in PyTorch's 2018 preview container, which `KeyedReader` reads"),
    (
        rb".{257}ustar",
        "a tar archive, as in torch's earliest tar format; re-save it with torch, or unpack it",
    ),
    (rb".{4}\0{4}\{", "a safetensors file"),
    (rb"\x1f\x8b\x08", "gzip-compressed; decompress it first"),
    (rb"\x28\xb5\x2f\xfd", "zstd-compressed; decompress it first"),
    (rb"\x93NUMPY", "a NumPy .npy file"),
    (rb"GGUF", "a GGUF model"),
    (rb"\x89HDF", "an HDF5 file"),
    (rb"\x80[\x02-\x05]", "a plain pickle, not written by torch.save"),
    (rb'\s*\{\s*"', "JSON text"),
]


def first_minidb_value(head: bytes) -> bytes:
    """As much as `head` has of the first value, if it starts as a minidb file with a key of text. Else nothing."""
    key_size, size = (int.from_bytes(head[start : start + 4], "little", signed=True) for start in (0, 4))
    if key_size <= 0 or size <= 0 or b"\0" in head[8 : 8 + key_size]:
        return b""
    return head[8 + key_size : 8 + key_size + size]


def starts_minidb(head: bytes) -> bool:
    """minidb has no magic. The values of checkpoints and data sets start with protobuf's field 1 or 2."""
    return first_minidb_value(head).startswith((b"\x0a", b"\x12"))


def describe(head: bytes) -> str | None:
    if starts_tfrecord(head):
        return "a TFRecord file"
    if starts_minidb(head):
        return "a Caffe2 minidb file, which `caffe2.MinidbReader` reads"
    return next((kind for pattern, kind in _KINDS if re.match(pattern, head, re.DOTALL)), None)


async def explain_unreadable(source: Input, expected: str) -> FormatError:
    head = bytes(await source.read(0, min(HEAD, source.size)))
    if not head:
        return TruncatedError("the file is empty (0 bytes)", source=source.name)
    if b"PK\x03\x04".startswith(head[:4]):
        reason = (
            f"this ZIP archive of {source.size} bytes does not end with its directory: "
            "it was cut short, as by an interrupted download or save, or other data was joined to it"
        )
        return TruncatedError(reason, source=source.name)
    kind = describe(head) or f"of an unknown kind, and starts {head[:16]!r}"
    return FormatError(f"this is not {expected}: the file ({source.size} bytes) is {kind}", source=source.name)
