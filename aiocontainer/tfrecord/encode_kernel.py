"""Compiled loops that encode columns as Examples, leaving room for the framing."""

from ..arrays import varints
from ..arrays.kernels import at, copy, helper, kernel
from ..runtime.buffers import ByteArray
from .features import BYTES, FLOAT, INT
from .layout import FOOTER, HEADER, Offsets

# A column's row in the table. Row `r` has the values from `splits[column, r]` to the next, counted from BASE.
# They are integers in `words`, floats in `octets`, or bytes values whose bounds in `octets` are in `words`.
KEY, KEY_SIZE, KIND, BASE, FIELDS = range(5)

_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12


@helper
def _field_size(size: int) -> int:
    return 1 + varints.size_of(size) + size


@helper
def _begin(out: ByteArray, position: int, tag: int, size: int) -> int:
    out[at(position)] = tag
    return varints.write(out, position + 1, size)


@helper
def _list_size(kind: int, size: int) -> int:
    return size if kind == BYTES or not size else _field_size(size)


@helper
def _entry_size(key_size: int, list_size: int) -> int:
    return _field_size(key_size) + _field_size(_field_size(list_size))


@kernel
def measure(table: Offsets, splits: Offsets, words: Offsets, sizes: Offsets, bounds: Offsets) -> None:
    """Find the size of the values of each column in each row, then of the row's Features, and the records' bounds."""
    bounds[0] = 0
    for row in range(len(sizes)):
        total = 0
        for column in range(len(table)):
            kind, base = table[column, KIND], table[column, BASE]
            first, last = splits[column, row], splits[column, row + 1]
            size = 4 * (last - first)
            if kind == INT:
                size = varints.run_size(words, base + first, base + last)
            elif kind == BYTES:
                size = 0
                for index in range(base + first, base + last):
                    size += _field_size(words[at(index + 1)] - words[at(index)])
            sizes[row, column] = size
            total += _field_size(_entry_size(table[column, KEY_SIZE], _list_size(kind, size)))
        sizes[row, len(table)] = total
        bounds[row + 1] = bounds[row] + HEADER + _field_size(total) + FOOTER


@kernel
def encode(table: Offsets, splits: Offsets, words: Offsets, octets: ByteArray, sizes: Offsets, out: ByteArray) -> None:
    """`out` must have the size that `measure` found."""
    position = 0
    for row in range(len(sizes)):
        position = _begin(out, position + HEADER, _FIRST_FIELD, sizes[row, len(table)])
        for column in range(len(table)):
            kind, base, key_size = table[column, KIND], table[column, BASE], table[column, KEY_SIZE]
            first, last, size = splits[column, row], splits[column, row + 1], sizes[row, column]
            list_size = _list_size(kind, size)
            position = _begin(out, position, _FIRST_FIELD, _entry_size(key_size, list_size))
            position = _begin(out, position, _FIRST_FIELD, key_size)
            copy(out, position, octets, table[column, KEY], key_size)
            position = _begin(out, position + key_size, _SECOND_FIELD, _field_size(list_size))
            position = _begin(out, position, kind << 3 | 2, list_size)
            if kind == BYTES:
                for index in range(base + first, base + last):
                    start, end = words[at(index)], words[at(index + 1)]
                    position = _begin(out, position, _FIRST_FIELD, end - start)
                    copy(out, position, octets, start, end - start)
                    position += end - start
            elif size:
                position = _begin(out, position, _FIRST_FIELD, size)
                if kind == FLOAT:
                    copy(out, position, octets, base + 4 * first, size)
                else:
                    varints.write_run(out, position, words, base + first, base + last)
                position += size
        position += FOOTER
