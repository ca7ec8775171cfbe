"""Compiled loops that find records and decode Examples into columns. Every length is checked here.

They read only the encoding that protobuf writes: entries of a key and then a value, with one packed run in each
list. A record in any other is marked, for protobuf to rewrite or refuse.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import varints
from ..arrays.kernels import at, copy, helper, inner_loop, kernel, load64
from ..runtime.buffers import ByteArray
from .features import BYTES, FLOAT, INT
from .layout import OVERHEAD, Offsets

# The fields of a column's row in the table. Integers go to `words`, as do the start and end of each bytes value.
# Floats and raw bytes go to `octets`. Counts and places are in those units.
(
    KEY,  # where its name starts in `keys`
    KEY_SIZE,
    SEQUENCE,
    SOURCE,  # the first column with the same name
    KIND,
    UNIT,  # how many words or octets make a value
    RAW,
    COUNT,  # in each record or step, or -1 for any
    OPTIONAL,
    MARKS,  # its row in `marks`: each record's count of values or steps, or -1 where it takes the default
    NEXT,  # the place to write. It runs past LIMIT, with nothing written, if there is too little room
    LIMIT,
    NEXT_STEP,  # likewise, in `words`, for the sizes of the steps of a ragged sequence
    STEP_LIMIT,
    PLAIN_KIND,  # its kind if it is one number for each record and no other column has its name, or else 0
    FOUND_IN,  # the last record that had it, and the kind and extent there
    FOUND_KIND,
    FOUND_START,
    FOUND_END,
    FIELDS,
) = range(20)

SOUND, UNUSUAL, MISSING, WRONG_KIND, WRONG_COUNT, NOT_ONE_VALUE = range(6)

_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12
_INT_FRAME, _FLOAT_FRAME = (0x0A02000412 | (kind << 3 | 2) << 16 for kind in (INT, FLOAT))
_LONGEST_SHORT_ENTRY = 160  # with the 8 bytes that are loaded at its end
_STORED = -1  # as FOUND_KIND
_MIX = at(0x9E3779B97F4A7C15)
_signed: Any = np.int64


@kernel
def find_bounds(data: ByteArray, bounds: Offsets) -> int:
    count, position = 0, 0
    bounds[0] = 0
    while count + 1 < len(bounds) and position + OVERHEAD <= len(data):
        length = load64(data, position)
        if length > at(len(data) - position - OVERHEAD):
            break
        position += _signed(length) + OVERHEAD
        count += 1
        bounds[count] = position
    return count


def walk(data: ByteArray, most: int) -> Offsets:
    """`layout.walk`, without the GIL."""
    bounds = np.empty(min(most, len(data) // OVERHEAD) + 1, np.int64)
    return bounds[: find_bounds(data, bounds) + 1]


@helper
def _field(data: ByteArray, position: int, end: int, tag: int) -> tuple[int, int]:
    """The extent of the field at `position`. It ends at -1 if that has another tag or runs past `end`."""
    if position + 2 > end or data[at(position)] != tag:
        return 0, -1
    size, start = _signed(data[at(position + 1)]), position + 2
    if size >= 0x80:
        size, start = varints.read(data, position + 1, min(end, position + 6))
        if start < 0:
            return 0, -1
    return (start, start + size) if size <= end - start else (0, -1)


@helper
def _feature(data: ByteArray, start: int, end: int) -> tuple[int, int]:
    """A Feature's kind, which is 0 for none and -1 if it is unusual, and where its values start."""
    if start == end:
        return 0, end
    kind = _signed(data[at(start)]) >> 3
    start, stop = _field(data, start, end, kind << 3 | 2)
    if stop != end or not BYTES <= kind <= INT:
        return -1, end
    if kind == BYTES:
        position = start
        while 0 <= position < end:
            position = _field(data, position, end, _FIRST_FIELD)[1]
        return kind if position == end else -1, start
    if start == end:
        return kind, end
    start, stop = _field(data, start, end, _FIRST_FIELD)
    if stop != end or ((end - start) & 3 != 0 if kind == FLOAT else data[at(end - 1)] >= 0x80):
        return -1, end
    return kind, start


@helper
def _has_usual_steps(data: ByteArray, position: int, end: int) -> bool:
    while position < end:
        start, position = _field(data, position, end, _FIRST_FIELD)
        if position < 0 or _feature(data, start, position)[0] < 0:
            return False
    return True


@helper
def _last_word(data: ByteArray, start: int, size: int) -> Any:
    """The last 8 bytes of a name, or all of a shorter one."""
    if size >= 8:
        return load64(data, start + size - 8)
    if start + 8 <= len(data):
        return load64(data, start) & (at(1) << at(8 * size)) - at(1)
    word = at(0)
    for index in range(size):
        word |= at(data[at(start + index)]) << at(8 * index)
    return word


@helper
def _slot_for(data: ByteArray, start: int, size: int, sequence: int, keys: ByteArray, table: Any, slots: Any) -> int:
    """The slot that holds the column of this name, or the empty one where it would."""
    last = _last_word(data, start, size)
    mixed = last * _MIX
    for index in range(0, size - 8, 8):
        mixed = (mixed >> at(32) ^ mixed ^ load64(data, start + index)) * _MIX
    slot = _signed((mixed >> at(32) ^ mixed) * _MIX >> at(40)) & len(slots) - 1
    while slots[at(slot), 0] >= 0:
        column = at(slots[at(slot), 0])
        same = (
            at(slots[at(slot), 1]) == last and table[column, KEY_SIZE] == size and table[column, SEQUENCE] == sequence
        )
        index = 0
        while same and index < size - 8:
            same = load64(data, start + index) == load64(keys, table[column, KEY] + index)
            index += 8
        if same:
            break
        slot = slot + 1 & len(slots) - 1
    return slot  # type: ignore[no-any-return]


@inner_loop
def _store_numbers(
    data: ByteArray,
    position: int,
    end: int,
    row: int,
    rows: int,
    keys: ByteArray,
    table: Offsets,
    slots: Offsets,
    words: Offsets,
    octets: ByteArray,
) -> int:
    """Take the run of entries that hold one number each, the commonest kind, and return where it ends."""
    while position < end and position + _LONGEST_SHORT_ENTRY <= len(data):
        head = _signed(load64(data, position))
        size, key_size = head >> 8 & 0xFF, head >> 24 & 0xFF
        value, value_size = position + 10 + key_size, size - key_size - 8
        if head & 0x80FF80FF != 0x0A000A or not 0 < value_size <= 8 or value + value_size > end:
            break
        # The tags and lengths of the Feature, its list and the packed run.
        frame, word = (
            (_signed(load64(data, value - 6)) & 0xFFFFFFFFFFFF) - value_size * 0x010001000100,
            load64(data, value),
        )
        if frame == _INT_FRAME and varints.size_in(word) == value_size:
            kind = INT
        elif frame == _FLOAT_FRAME and value_size == 4:
            kind = FLOAT
        else:
            break
        column = slots[at(_slot_for(data, position + 4, key_size, 0, keys, table, slots)), 0]
        if column >= 0:
            if table[at(column), PLAIN_KIND] != kind:
                break
            table[at(column), FOUND_IN], table[at(column), FOUND_KIND] = row, _STORED
            if kind == INT:
                words[at(table[at(column), LIMIT] - rows + row)] = varints.squeeze(word)
            else:
                place = at(table[at(column), LIMIT] - 4 * (rows - row))
                for byte in range(4):
                    octets[place + at(byte)] = word >> at(8 * byte)
        position = value + value_size
    return position


@helper
def _locate(
    data: ByteArray,
    position: int,
    end: int,
    row: int,
    rows: int,
    keys: ByteArray,
    table: Offsets,
    slots: Offsets,
    words: Offsets,
    octets: ByteArray,
    has_plain: bool,
) -> bool:
    """Note where each wanted feature is. A later entry takes the place of an earlier one, as in protobuf."""
    while position < end:
        sequence = _signed(data[at(position)] == _SECOND_FIELD)
        entry_end, position = _field(data, position, end, _SECOND_FIELD if sequence else _FIRST_FIELD)
        if position < 0:
            return False
        while entry_end < position:
            if has_plain and not sequence:
                entry_end = _store_numbers(data, entry_end, position, row, rows, keys, table, slots, words, octets)
                if entry_end == position:
                    break
            entry, entry_end = _field(data, entry_end, position, _FIRST_FIELD)
            key, key_end = _field(data, entry, entry_end, _FIRST_FIELD)
            if key_end < 0:
                return False
            start, stop = _field(data, key_end, entry_end, _SECOND_FIELD)
            if stop != entry_end:
                return False
            if sequence:
                kind = 1 if _has_usual_steps(data, start, stop) else -1
            else:
                kind, start = _feature(data, start, stop)
            if kind < 0:
                return False
            column = slots[at(_slot_for(data, key, key_end - key, sequence, keys, table, slots)), 0]
            if column >= 0:
                table[at(column), FOUND_IN], table[at(column), FOUND_KIND] = row, kind
                table[at(column), FOUND_START], table[at(column), FOUND_END] = start, stop
    return True


@inner_loop
def _read_many(data: ByteArray, start: int, end: int, words: Offsets, first: int, limit: int, spare: Any) -> int:
    return varints.read_short_run(data, start, end, words, first, limit, spare)


@helper
def _store(
    data: ByteArray, kind: int, start: int, end: int, column: Any, words: Offsets, octets: ByteArray, spare: Any
) -> tuple[int, int]:
    """Append one Feature's values to a column. Return a status and their count, or what was found instead."""
    if kind != column[KIND] and kind != 0:
        return WRONG_KIND, kind
    first, limit = column[NEXT], column[LIMIT]
    place = first
    if kind == INT:
        if end - start < varints.SHORTEST_BATCH:
            place = varints.read_few(data, start, end, words, first, limit)
        else:
            place = _read_many(data, start, end, words, first, limit, spare)
        if place < 0:
            return UNUSUAL, 0
    elif kind == BYTES and not column[RAW]:
        while start < end:
            value, start = _field(data, start, end, _FIRST_FIELD)
            if place + 2 <= limit:
                words[at(place)], words[at(place + 1)] = value, start
            place += 2
    elif start < end:
        if kind == BYTES:
            start, stop = _field(data, start, end, _FIRST_FIELD)
            if stop != end:
                return NOT_ONE_VALUE, 0
            if (end - start) % column[UNIT]:
                return WRONG_COUNT, end - start
        place += end - start
        if place <= limit:
            if end - start == 4:  # a loop of unknown length is slow to start
                copy(octets, first, data, start, 4)
            else:
                copy(octets, first, data, start, end - start)
    if place - first != column[COUNT] and column[COUNT] >= 0:
        return WRONG_COUNT, place - first
    column[NEXT] = place
    return SOUND, place - first


@helper
def _store_steps(
    data: ByteArray, position: int, end: int, column: Any, words: Offsets, octets: ByteArray, spare: Any
) -> Any:
    steps = 0
    while position < end:
        start, position = _field(data, position, end, _FIRST_FIELD)
        kind, start = _feature(data, start, position)
        status, count = _store(data, kind, start, position, column, words, octets, spare)
        if status:
            return status, count
        if column[COUNT] < 0:
            if column[NEXT_STEP] < column[STEP_LIMIT]:
                words[at(column[NEXT_STEP])] = count
            column[NEXT_STEP] += 1
        steps += 1
    return SOUND, steps


@kernel
def decode(
    data: ByteArray,
    starts: Offsets,
    ends: Offsets,
    first_row: int,
    keys: ByteArray,
    table: Offsets,
    slots: Offsets,
    words: Offsets,
    octets: ByteArray,
    marks: Offsets,
    unusual: NDArray[np.bool_],
    spare: NDArray[np.uint32],
) -> tuple[int, int, int, int]:
    """Stop at the first error, and return its status, row, column and what was found.

    The records are the rows from `first_row` on, of as many as `unusual` has. At first `slots` must be all -1, and
    `marks` all 0.
    """
    rows, has_plain = len(unusual), False
    for index in range(len(table)):
        has_plain |= table[index, PLAIN_KIND] != 0
        if table[index, SOURCE] == index:
            key, size = table[index, KEY], table[index, KEY_SIZE]
            slot = _slot_for(keys, key, size, table[index, SEQUENCE], keys, table, slots)
            slots[slot, 0], slots[slot, 1] = index, _signed(_last_word(keys, key, size))
    for row in range(first_row, first_row + len(starts)):
        start, end = starts[row - first_row], ends[row - first_row]
        if not _locate(data, start, end, row, rows, keys, table, slots, words, octets, has_plain):
            unusual[row] = True
            continue
        for index in range(len(table)):
            if table[index, FOUND_KIND] == _STORED and table[index, FOUND_IN] == row:
                continue
            column = table[index]
            if column[PLAIN_KIND]:
                column[NEXT] = column[LIMIT] - (rows - row) * column[COUNT]
            found = table[at(column[SOURCE])]
            kind, start, end = found[FOUND_KIND], found[FOUND_START], found[FOUND_END]
            if found[FOUND_IN] != row or kind == 0:
                status, count = SOUND if column[OPTIONAL] else MISSING, 0
                if column[COUNT] >= 0 and not column[SEQUENCE]:
                    column[NEXT] += column[COUNT]
                    count = -1
            elif column[SEQUENCE]:
                status, count = _store_steps(data, start, end, column, words, octets, spare)
            else:
                status, count = _store(data, kind, start, end, column, words, octets, spare)
            if status == UNUSUAL:
                unusual[row] = True
                break
            if status:
                return status, row, index, count
            if column[MARKS] >= 0:
                marks[at(column[MARKS]), row] = count
    return SOUND, 0, 0, 0
