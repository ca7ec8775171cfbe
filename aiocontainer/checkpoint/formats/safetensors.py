"""safetensors: a u64 length, that many bytes of JSON, then the tensors back to back. It has no checksums."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...arrays.dtypes import BY_SAFETENSORS, of_array
from ...arrays.payloads import Deferred, Payload, dense_payload
from ...arrays.strided import row_major
from ...errors import FormatError, LimitError, TruncatedError, UsageError, located
from ...runtime.buffers import slices
from ...runtime.collector import build_in_thread
from ...runtime.limits import MiB
from ...transfer.input import Input
from ...transfer.output import Piece
from ..nodes import StorageRef, TensorRef
from .base import ITEM_SIZE, Contents, Draft, Extent, FlatFile

MAX_HEADER = 100_000_000  # the same as the reference library's
_METADATA = "__metadata__"
_PACKED = "F4"  # its shape counts values, where torch's counts bytes of two


def starts(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


async def read(source: Input, head: bytes) -> Contents:
    with located(source.name):
        end = 8 + int.from_bytes(head[:8], "little")
        if end > source.size:
            raise TruncatedError(f"this safetensors file is cut short at {source.size} bytes, within its header")
        if end > MAX_HEADER:
            raise LimitError(f"the safetensors header has {end} bytes; the limit is {MAX_HEADER}")
        if end > len(head):
            head += await source.read(len(head), end - len(head))
        return await build_in_thread(_parse, source, head[8:end], items=end / ITEM_SIZE)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError("a name appears twice")
    return found


def _parse(source: Input, text: bytes) -> Contents:
    try:
        header = json.loads(text, object_pairs_hook=_distinct)
        metadata = dict(header.pop(_METADATA, None) or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"the safetensors header is not valid: {error}", offset=8) from None
    file, position = FlatFile(source), 8 + len(text)
    tree = {name: _reference(name, description, file, position) for name, description in header.items()}
    storages = sorted((ref.storage for ref in tree.values()), key=lambda each: each.place)
    for storage in storages:
        if storage.place.offset != position:
            raise FormatError("the tensors overlap or leave a gap", record=storage.key, offset=storage.place.offset)
        position += storage.nbytes
    if position > source.size:
        raise TruncatedError(f"this safetensors file is cut short: it has {source.size} of its {position} bytes")
    if position < source.size:
        raise FormatError(f"{source.size - position} bytes follow the last tensor", offset=position)
    return Contents(source.name, "safetensors", tree, storages, metadata, items=len(tree))


def _reference(name: str, description: Any, file: FlatFile, data_start: int) -> TensorRef:
    try:
        code, shape, (start, end) = (
            description["dtype"],
            tuple(description["shape"]),
            description["data_offsets"],
        )
        dtype = BY_SAFETENSORS.get(code)
        valid = len(shape) <= 64 and all(type(number) is int and number >= 0 for number in (start, end, *shape))
    except LookupError, TypeError, ValueError:
        valid = False
    if not valid:
        raise FormatError("the tensor's entry in the header is not valid", record=name)
    if dtype is None:
        raise FormatError(f"numpy and torch have no dtype for {str(code)[:20]!r}", record=name)
    if code == _PACKED and shape and not shape[-1] % 2:
        shape = (*shape[:-1], shape[-1] // 2)
    if math.prod(shape) * dtype.size != end - start:
        raise FormatError(f"a {dtype.name} tensor of this shape does not take {end - start} bytes", record=name)
    storage = StorageRef(name, dtype, end - start)
    storage.file, storage.place = file, Extent(data_start + start, end - start)
    return TensorRef.checked(storage, dtype, 0, shape, row_major(shape))


def _describe(name: str, tensor: Any) -> tuple[dict[str, Any], int, Payload]:
    if isinstance(tensor, np.ndarray):
        dtype = of_array(tensor)
        payload = dense_payload(tensor, dtype) if dtype else None
    elif type(tensor) is Deferred:
        dtype, payload = tensor.view.dtype, tensor.payload
    else:
        from ...arrays import tensors

        dtype, payload = tensors.FROM_TORCH[tensor.dtype], tensors.tensor_payload(tensor)
    if dtype is None or payload is None or not dtype.safetensors or name == _METADATA:
        raise UsageError(f"safetensors cannot hold {name!r}, of dtype {tensor.dtype}; save it as a .pt file")
    shape = list(tensor.shape)
    if dtype.safetensors == _PACKED and shape:
        shape[-1] *= 2
    return {"dtype": dtype.safetensors, "shape": shape}, dtype.size, payload


def draft(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> Draft:
    if not all(type(text) is str for pair in (metadata or {}).items() for text in pair):
        raise UsageError("safetensors metadata maps strings to strings")
    described = {name: _describe(name, tensor) for name, tensor in tensors.items()}
    payloads, position = [], 0
    # Widest elements first, so that every tensor is aligned without gaps.
    for entry, _, payload in sorted(described.values(), key=lambda each: -each[1]):
        entry["data_offsets"] = position, (position := position + payload.nbytes)
        payloads.append(payload)
    # transformers refuses a file that does not name its framework.
    header = {_METADATA: {"format": "pt"} if metadata is None else dict(metadata)}
    text = json.dumps(header | {name: each[0] for name, each in described.items()}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) + 8 > MAX_HEADER:
        raise LimitError(f"the safetensors header would have {len(text)} bytes; the limit is {MAX_HEADER}")
    return Draft(payloads, partial(_encode, len(text).to_bytes(8, "little") + text), 8 + len(text) + position)


def _encode(header: bytes, payloads: list[Payload]) -> Iterator[Piece]:
    yield header
    for payload in payloads:
        yield from slices(payload, MiB) if isinstance(payload, memoryview) else payload.pieces()
