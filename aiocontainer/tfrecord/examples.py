"""Examples as dicts, lists of them as columns, and the features that a file has."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError, UsageError, located
from ..runtime.limits import Limits, MiB
from ..runtime.tasks import in_thread
from ..storage.store import SourceLike
from .features import BYTES, FLOAT, INT, KIND_NAMES, Columns, Features, Fixed, Ragged, checked, with_padding
from .reader import TFRecordReader
from .values import as_array, kind_of, stored

_LISTS = {BYTES: "bytes_list", FLOAT: "float_list", INT: "int64_list"}
_KINDS = {name: kind for kind, name in _LISTS.items()}
_DTYPES = {BYTES: object, FLOAT: np.float32, INT: np.int64}

Values = NDArray[Any] | None


def encode_example(features: Mapping[str, Any], sequences: Mapping[str, Iterable[Any]] | None = None) -> bytes:
    """One Example, or with `sequences`, which has the steps of each feature list, a SequenceExample.

    A value is a number, bytes, text, or a list or array of them, which is flattened. Floats are rounded to
    float32. `None` and an empty list give a feature with no kind, and an empty array one of its kind.
    """
    from .messages import SequenceExample

    message = SequenceExample()
    for name, values in features.items():
        _fill(name, message.context.feature[name], values)
    for name, steps in (sequences or {}).items():
        feature_list = message.feature_lists.feature_list[name]
        for values in steps:
            _fill(name, feature_list.feature.add(), values)
    return bytes(message.SerializeToString(deterministic=True))


def _fill(name: str, feature: Any, values: Any) -> None:
    if values is not None and not (isinstance(values, list | tuple) and not values):
        try:
            array = as_array(values)
        except ValueError:
            raise UsageError(f"feature {name!r} has rows of unequal length; pass it in sequences=") from None
        flat, target = stored(name, array), getattr(feature, _LISTS[kind_of(name, array)])
        target.SetInParent()
        target.value.extend(flat if isinstance(flat, list) else flat.tolist())


def decode_example(record: bytes) -> dict[str, Values]:
    """Each feature as an int64, float32 or object array of one dimension, or `None` if it has no kind."""
    from .messages import parse

    return {name: _values(feature) for name, feature in sorted(parse(record, False).context.feature.items())}


def decode_sequence_example(record: bytes) -> tuple[dict[str, Values], dict[str, list[Values]]]:
    """The context, and the steps of each feature list."""
    from .messages import parse

    message = parse(record, True)
    lists = sorted(message.feature_lists.feature_list.items())
    context = {name: _values(feature) for name, feature in sorted(message.context.feature.items())}
    return context, {name: [_values(step) for step in steps.feature] for name, steps in lists}


def _values(feature: Any) -> Values:
    if (name := feature.WhichOneof("kind")) is None:
        return None
    return np.array(getattr(feature, name).value[:], _DTYPES[_KINDS[name]])


def decode_examples(records: Iterable[bytes], features: Features) -> Columns:
    """A batch of numpy columns, as `Dataset` gives. It works in this thread, mostly without the GIL."""
    from .decoder import Decoder, packed

    return with_padding(Decoder(checked(features)).decode(packed(list(records))), features)


async def infer_features(
    src: SourceLike,
    records: int | None = 1000,
    *,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Fixed | Ragged]:
    """The features of a file's first `records` Examples, or with `None` of all.

    One that always has the same number of values is `Fixed`, and any other `Ragged`.
    """
    async with TFRecordReader(src, buffer_size=MiB, limits=limits, storage_options=storage_options) as reader:
        census = await take_census(reader, records)
    if census.failure:
        raise census.failure
    return census.features()


async def take_census(reader: TFRecordReader, records: int | None, most_bytes: float = math.inf) -> Census:
    """It stops at the first record that is not an Example like those before it."""
    census, size = Census(), 0
    while (left := 64 if records is None else min(64, records - census.taken)) and size < most_bytes:
        if census.failure or not (batch := await anext(reader.batches(left), None)):
            break
        census.taken, size = census.taken + len(batch), size + sum(map(len, batch))
        try:
            await in_thread(census.add, batch, reader.name)
        except FormatError as error:
            census.failure = error
    return census


class Census:
    def __init__(self) -> None:
        self.count = self.taken = 0
        self.failure: FormatError | None = None
        # By name and whether it is a feature list.
        self._kinds: dict[tuple[str, bool], int] = {}
        self._sizes: dict[tuple[str, bool], set[int]] = defaultdict(set)
        self._present: dict[tuple[str, bool], int] = defaultdict(int)

    def add(self, records: list[bytes], source: str) -> None:
        from .messages import parse

        for record in records:
            with located(source, str(self.count)):
                message = parse(record, True)
                for name, feature in message.context.feature.items():
                    self._note((name, False), [feature])
                for name, steps in message.feature_lists.feature_list.items():
                    self._note((name, True), steps.feature)
            self.count += 1

    def _note(self, key: tuple[str, bool], features: Iterable[Any]) -> None:
        self._present[key] += 1
        for feature in features:
            name = feature.WhichOneof("kind")
            self._sizes[key].add(len(getattr(feature, name).value) if name else 0)
            if name and (known := self._kinds.setdefault(key, _KINDS[name])) != _KINDS[name]:
                raise FormatError(
                    f"feature {key[0]!r} holds {KIND_NAMES[_KINDS[name]]} here, and {KIND_NAMES[known]} before"
                )

    def features(self) -> dict[str, Fixed | Ragged]:
        features: dict[str, Fixed | Ragged] = {}
        for (key, sequence), kind in sorted(self._kinds.items()):
            size, *others = self._sizes[key, sequence]
            name = f"{key}_steps" if key in features else key
            options: dict[str, Any] = {"sequence": sequence, "key": None if name == key else key}
            if size and not others and self._present[key, sequence] == self.count:
                features[name] = Fixed(KIND_NAMES[kind], () if size == 1 else (size,), **options)
            else:
                features[name] = Ragged(KIND_NAMES[kind], **options)
        return features
