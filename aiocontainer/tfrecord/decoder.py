"""Decodes many Examples at once into numpy columns. Importing this imports numba, so do it late and off the loop."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays.varints import BATCH
from ..errors import FormatError
from ..runtime.buffers import ByteArray
from . import decode_kernel as kernel
from .features import BYTES, FLOAT, INT, KIND_NAMES, Column, Columns, Features, Fixed, Ragged, RaggedArray
from .layout import Offsets, cut, running_total

_LINE = 64

#: A buffer, and where the records in it start and end.
type Records = tuple[ByteArray, Offsets, Offsets]


class BadExampleError(FormatError):
    row = 0


def _bad(row: int, reason: str) -> BadExampleError:
    error = BadExampleError(reason, record=str(row))
    error.row = int(row)
    return error


def packed(records: list[bytes]) -> list[Records]:
    """The argument of `Decoder.decode`."""
    bounds = running_total([len(record) for record in records])
    return [(np.frombuffer(bytearray().join(records), np.uint8), bounds[:-1], bounds[1:])]


class Decoder:
    """May be used from several threads at once."""

    def __init__(self, features: Features) -> None:
        self._features = list(features.items())
        self._has_sequences = any(feature.sequence for feature in features.values())
        self._table = np.zeros((len(features), kernel.FIELDS), np.int64)
        keys, sources, self._marked = bytearray(), dict[tuple[bytes, bool], int](), 0
        for index, (name, feature) in enumerate(self._features):
            key, row = (name if feature.key is None else feature.key).encode(), self._table[index]
            row[[kernel.KEY, kernel.KEY_SIZE, kernel.SEQUENCE]] = len(keys), len(key), feature.sequence
            keys += key
            unit = feature.numpy.itemsize if feature.raw else {BYTES: 2, FLOAT: 4, INT: 1}[feature.kind]
            row[[kernel.KIND, kernel.UNIT, kernel.RAW]] = feature.kind, unit, feature.raw
            row[kernel.SOURCE] = sources.setdefault((key, feature.sequence), index)
            row[kernel.COUNT] = unit * math.prod(feature.shape) if isinstance(feature, Fixed) else -1
            row[kernel.OPTIONAL] = isinstance(feature, Ragged) or feature.default is not None
            marked = row[kernel.OPTIONAL] or feature.sequence
            row[[kernel.MARKS, kernel.FOUND_IN]] = self._marked if marked else -1, -1
            self._marked += bool(marked)
        self._keys = np.frombuffer(keys, np.uint8)
        self._in_octets = (self._table[:, kernel.KIND] == FLOAT) | (self._table[:, kernel.RAW] == 1)
        self._regular = (self._table[:, kernel.COUNT] >= 0) & (self._table[:, kernel.SEQUENCE] == 0)
        table = self._table
        alone = np.bincount(table[:, kernel.SOURCE], minlength=len(table)) == 1
        plain = (
            alone & self._regular & (table[:, kernel.COUNT] == table[:, kernel.UNIT]) & (table[:, kernel.KIND] != BYTES)
        )
        table[:, kernel.PLAIN_KIND] = table[:, kernel.KIND] * plain
        self._ways = list(
            zip(
                self._in_octets.tolist(),
                table[:, kernel.MARKS].tolist(),
                map(_as_stored, features.values()),
                strict=True,
            )
        )
        #: The values and the steps of each column for a byte of input, last time. A guess that is short costs a pass.
        self._density = np.zeros((2, len(features)))

    def decode(self, parts: Sequence[Records], rewritten: bool = False) -> Columns:
        """The rows of all `parts`, end to end. A `BadExampleError` has the `row` of one that is at fault."""
        rows, size = (
            sum(len(part[1]) for part in parts),
            sum(int((ends - starts).sum()) for _, starts, ends in parts) + 1,
        )
        room = (self._density * (1.125 * size)).astype(np.int64) + _LINE
        room[0, self._regular] = rows * self._table[self._regular, kernel.COUNT]
        while True:
            table, words, octets = self._make_room(room)
            firsts = table[:, [kernel.NEXT, kernel.NEXT_STEP]].T.copy()
            marks, unusual = np.zeros((self._marked, rows), np.int64), np.zeros(rows, np.bool_)
            slots, spare = np.full((8 << len(table).bit_length(), 2), -1, np.int64), np.empty(BATCH, np.uint32)
            first_row, reached, status = 0, [], 0
            for part in parts:
                status, *place = kernel.decode(
                    *part, first_row, self._keys, table, slots, words, octets, marks, unusual, spare
                )
                if status:
                    break
                first_row += len(part[1])
                reached.append(table[:, kernel.NEXT].copy())
            if unusual.any():
                return self._decode_rewritten(parts, np.flatnonzero(unusual).tolist(), rewritten)
            if status:
                raise self._explain(status, *place)
            used = table[:, [kernel.NEXT, kernel.NEXT_STEP]].T - firsts
            used[0, self._regular] = room[0, self._regular]
            if (used <= room).all():
                break
            room = used
        self._density = used / size
        columns: Columns = {}
        for index, (first, first_step, count, steps) in enumerate(np.vstack([firsts, used]).T.tolist()):
            (name, feature), (in_octets, row, as_stored) = self._features[index], self._ways[index]
            arena = octets if in_octets else words
            values: NDArray[Any] = arena[first : first + count]
            # A small column must not keep all the others' memory alive. bytearray copies without letting go of the GIL.
            if 2 * count < len(arena):
                values = np.frombuffer(bytearray(values), values.dtype)
            if as_stored:
                columns[name] = values.view(as_stored[0]).reshape(as_stored[1])
                continue
            texts = [(part[0], end[index] - first) for part, end in zip(parts, reached, strict=True)]
            step_sizes = words[first_step : first_step + steps]
            columns[name] = _column(name, feature, texts, values, marks[row] if row >= 0 else None, step_sizes)
        return columns

    def decode_until_error(self, parts: Sequence[Records]) -> tuple[Columns, BadExampleError | None]:
        """The columns of the records before the first that is at fault, and its error."""
        failure = None
        while True:
            try:
                return self.decode(parts), failure
            except BadExampleError as error:
                befores = running_total([len(starts) for _, starts, _ in parts]).tolist()
                lengths = (max(0, error.row - before) for before in befores)
                parts = [(data, starts[:n], ends[:n]) for (data, starts, ends), n in zip(parts, lengths, strict=False)]
                failure = error

    def _make_room(self, room: Offsets) -> tuple[Offsets, Offsets, ByteArray]:
        table, lines = self._table.copy(), room + -room % _LINE + _LINE  # the spare line spreads them over the cache
        in_octets = running_total(lines[0] * self._in_octets)
        in_words = running_total(np.concatenate([lines[0] * ~self._in_octets, lines[1]]))
        table[:, kernel.NEXT] = np.where(self._in_octets, in_octets[:-1], in_words[: len(table)])
        table[:, kernel.NEXT_STEP] = in_words[len(table) : -1]
        table[:, kernel.LIMIT] = table[:, kernel.NEXT] + room[0]
        table[:, kernel.STEP_LIMIT] = table[:, kernel.NEXT_STEP] + room[1]
        return table, np.empty(in_words[-1], np.int64), np.empty(in_octets[-1], np.uint8)

    def _decode_rewritten(self, parts: Sequence[Records], rows: list[int], rewritten: bool) -> Columns:
        from .messages import usual_form

        if rewritten:  # protobuf keeps a map entry that it does not understand as it is
            raise _bad(rows[0], "the record is not a valid Example")
        records = [record for part in parts for record in cut(*part)]
        for row in rows:
            try:
                records[row] = usual_form(records[row], self._has_sequences)
            except FormatError as error:
                raise _bad(row, error.reason) from None
        return self.decode(packed(records), rewritten=True)

    def _explain(self, status: int, row: int, index: int, found: int) -> BadExampleError:
        name, feature = self._features[index]
        wanted, unit = self._table[index, [kernel.COUNT, kernel.UNIT]]
        if status == kernel.MISSING:
            problem = "is missing, and has no default"
        elif status == kernel.WRONG_KIND:
            problem = f"holds {KIND_NAMES[found]}, not {KIND_NAMES[feature.kind]}"
        elif status == kernel.NOT_ONE_VALUE:
            problem = "has several values, and raw=True needs one"
        elif feature.raw:
            problem = f"has {found} bytes, not {wanted if wanted >= 0 else f'a multiple of {unit}'}"
        else:
            problem = f"has {found // unit} values, not {wanted // unit}"
        return _bad(row, f"{_called(name, feature)} {problem}")


def _as_stored(feature: Fixed | Ragged) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    """The dtype and shape of a column that needs no more than those."""
    if isinstance(feature, Ragged) or feature.sequence or feature.default is not None:
        return None
    return (feature.numpy, (-1, *feature.shape)) if feature.raw or feature.dtype in ("int64", "float32") else None


def _texts(extents: Offsets, buffers: list[tuple[ByteArray, int]]) -> NDArray[Any]:
    """Each buffer has the extents up to its count."""
    texts, first = list[bytes](), 0
    for data, last in buffers:
        texts += cut(data, extents[first:last:2], extents[first + 1 : last : 2])
        first = last
    return np.fromiter(texts, object, len(texts))


def _called(name: str, feature: Fixed | Ragged) -> str:
    return f"feature {'list ' * feature.sequence}{name if feature.key is None else feature.key!r}"


def _column(
    name: str,
    feature: Fixed | Ragged,
    buffers: list[tuple[ByteArray, int]],
    stored: NDArray[Any],
    marks: Any,
    step_sizes: Offsets,
) -> Column:
    absent = None
    if isinstance(feature, Fixed) and not feature.sequence and marks is not None and (marks < 0).any():
        absent = marks < 0
        stored.reshape(len(marks), -1)[absent] = 0
    if stored.dtype == np.uint8:
        values, unit = stored.view(feature.numpy), feature.numpy.itemsize
    elif feature.kind == BYTES:
        values, unit = _texts(stored, buffers), 2
    else:
        values, unit = stored, 1
    splits = []
    if isinstance(feature, Ragged) and feature.sequence:
        splits = [running_total(step_sizes // unit), running_total(marks)]
    elif isinstance(feature, Ragged) or feature.sequence:
        splits = [running_total(marks if feature.sequence else marks // unit)]
    if isinstance(feature, Fixed):
        values = values.reshape(-1, *feature.shape)
    if feature.kind == INT and feature.dtype != "int64":
        values = _narrowed(name, feature, values, splits)
    if absent is not None and isinstance(feature, Fixed):
        default = feature.converted(feature.default, "default")
        values[absent] = default.reshape(-1 if default.size == 1 else feature.shape)
    if feature.length is not None and (too_long := np.flatnonzero(np.diff(splits[-1]) > feature.length)).size:
        raise _bad(too_long[0], f"{_called(name, feature)} is longer than length={feature.length}")
    column: Column = values
    for level in splits:
        column = RaggedArray(column, level)
    return column


def _narrowed(name: str, feature: Fixed | Ragged, values: Offsets, splits: list[Offsets]) -> NDArray[Any]:
    low, high = (0, 1) if feature.dtype == "bool" else (np.iinfo(feature.numpy).min, np.iinfo(feature.numpy).max)
    if values.size and not (low <= values.min() and values.max() <= high):
        place = tuple(np.argwhere((values < low) | (values > high))[0])
        row = place[0]
        for level in splits:
            row = level.searchsorted(row, "right") - 1
        raise _bad(row, f"{_called(name, feature)} holds {values[place]}, which does not fit {feature.dtype}")
    return values.astype(feature.numpy)
