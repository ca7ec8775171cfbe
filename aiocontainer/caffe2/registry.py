"""The serializers and deserializers of blobs that are not tensors, by type."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import ContainerError, FormatError, UsageError
from ..runtime.buffers import byte_view, is_buffer
from . import quantized, wire
from .chunks import SEPARATOR, TENSOR


@dataclass(frozen=True)
class RawBlob:
    """A blob whose type has no deserializer. Saving it writes it back as it was.

    Attributes:
        messages: Its serialized BlobProto, or one for each content chunk in the file's order.
    """

    type: str
    messages: tuple[bytes, ...] = field(repr=False)

    @property
    def content(self) -> bytes:
        """The `content` of its messages, joined in the order of their ids."""
        return _joined_content(map(parse_blob, self.messages))


class _Codec(NamedTuple):
    type_name: str
    serialize: Callable[[Any], Any]
    deserialize: Callable[[Any], Any]
    join: Callable[[list[Any]], Any] | None = None


_STRING = _Codec(
    "std::string", lambda value: value.encode() if isinstance(value, str) else value, lambda message: message.content
)
_BUILT_IN: dict[type, _Codec] = {
    **dict.fromkeys((bytes, bytearray, memoryview, str), _STRING),
    quantized.QTensor: _Codec("QTensor", quantized.serialize_planes, quantized.deserialize_planes),
    quantized.Int8Tensor: _Codec("Int8TensorCPU", quantized.serialize_int8, quantized.deserialize_int8),
}
_RESERVED = {"", TENSOR, *(codec.type_name for codec in _BUILT_IN.values())}
_by_class = dict(_BUILT_IN)
_by_name = {codec.type_name: codec for codec in _BUILT_IN.values()}


def register[T](
    kind: type[T],
    type_name: str,
    *,
    serialize: Callable[[T], Any],
    deserialize: Callable[[Any], Any],
    join: Callable[[list[Any]], T] | None = None,
) -> None:
    """Save values of `kind` as blobs of the type `type_name`, and load those. The functions run in worker threads.

    Args:
        serialize: Returns the content as bytes, or a BlobProto. An iterable of either makes content chunks.
        deserialize: Takes a BlobProto and returns the value.
        join: Makes the value from what `deserialize` gave for each content chunk, in the order of their ids.
            Without it, `deserialize` gets one message with all the content.
    """
    if kind in _BUILT_IN or type_name in _RESERVED:
        raise UsageError(f"{kind.__name__} or {type_name!r} is built in, and cannot be registered")
    _by_class[kind] = _by_name[type_name] = _Codec(type_name, serialize, deserialize, join)


def unregister(type_name: str) -> None:
    """Forget a type, so that it loads as a `RawBlob` again."""
    if type_name in _RESERVED or _by_name.pop(type_name, None) is None:
        raise UsageError(f"{type_name!r} is built in, or was not registered")
    for kind in [kind for kind, codec in _by_class.items() if codec.type_name == type_name]:
        del _by_class[kind]


def _codec_for(value: object) -> _Codec | None:
    return next(filter(None, map(_by_class.get, type(value).__mro__)), None)


def can_encode(value: object) -> bool:
    return isinstance(value, RawBlob) or _codec_for(value) is not None


def encode(name: str, value: Any) -> list[tuple[str, bytes]]:
    """The keys and values of a blob's entries."""
    if isinstance(value, RawBlob):
        parsed = [(parse_blob(data), data) for data in value.messages]
        return [(_key(name, each), data if each.name == name else _named(name, each)) for each, data in parsed]
    codec = _codec_for(value)
    if codec is None:
        raise no_serializer(value)
    made = codec.serialize(value)
    if wire.is_message(made) or is_buffer(made) or not isinstance(made, Iterable):
        messages = [_message(codec, made)]
    else:
        messages = [_message(codec, part) for part in made]
        for index, message in enumerate(messages):
            message.content_num_chunks, message.content_chunk_id = len(messages), index
    if not messages:
        raise UsageError(f"the serializer of {codec.type_name!r} made no content chunk, so the blob would be lost")
    return [(_key(name, message), _named(name, message)) for message in messages]


def no_serializer(value: object) -> UsageError:
    return UsageError(f"no serializer is registered for {type(value).__name__}; numbers must be numpy's")


def _message(codec: _Codec, made: Any) -> Any:
    if wire.is_message(made):
        message = wire.parse("BlobProto", made.SerializeToString())
    else:
        message = wire.new("BlobProto", content=made if type(made) is bytes else byte_view(made).tobytes())
    message.type = codec.type_name
    return message


def _key(name: str, message: Any) -> str:
    return f"{name}{SEPARATOR}{message.content_chunk_id}" if message.HasField("content_num_chunks") else name


def _named(name: str, message: Any) -> bytes:
    message.name = name
    for inner in message.tensor, message.qtensor:
        if inner.HasField("name"):
            inner.name = name
    data: bytes = message.SerializeToString()
    return data


def parse_blob(data: bytes | memoryview) -> Any:
    message = wire.parse("BlobProto", data)
    if not message.type or not isinstance(message.type, str):
        raise FormatError("the value has no blob type; if this is a data set, use MinidbReader.examples")
    return message


def decode(parts: list[tuple[Any, bytes]]) -> Any:
    """The value of a blob, from each of its messages both parsed and as it was stored."""
    messages = sorted((message for message, _ in parts), key=lambda message: message.content_chunk_id)
    first = messages[0]
    codec = _by_name.get(first.type)
    # Our classes have no place for a scale for each channel.
    if codec is None or (first.type in _RESERVED and (first.qtensor.scales or first.qtensor.biases)):
        return RawBlob(first.type, tuple(data for _, data in parts))
    try:
        if codec.join:
            return codec.join([codec.deserialize(message) for message in messages])
        if len(messages) > 1:
            if any(message.HasField("tensor") or message.HasField("qtensor") for message in messages):
                raise FormatError(f"the content chunks of this {first.type} hold tensors, which only join= can unite")
            first.content = _joined_content(messages)
        return codec.deserialize(first)
    except ContainerError, MemoryError:
        raise
    except Exception as error:
        raise FormatError(f"the deserializer of {first.type!r} failed: {error!r}") from error


def decode_element(data: bytes) -> Any:
    return decode([(parse_blob(data), data)])


def _joined_content(messages: Iterable[Any]) -> bytes:
    return b"".join(each.content for each in sorted(messages, key=lambda message: message.content_chunk_id))
