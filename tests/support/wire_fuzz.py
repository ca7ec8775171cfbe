"""Generated and mutated Examples, on which the kernel must agree with protobuf."""

import random
import struct

import numpy as np

import aiocontainer as ac
from aiocontainer.tfrecord import decode_kernel, layout

from .records import entry, field, framed, varint

KINDS = {"i": "int64", "f": "float32", "b": "bytes", "a rather long name": "int64", "a rather LONG name": "float32"}
FEATURES = {name: ac.Ragged(kind) for name, kind in KINDS.items()}
FEATURES |= {f"{name} steps": ac.Ragged(kind, sequence=True, key=name) for name, kind in KINDS.items()}
UNKNOWN = [b"\x78\x05", field(9, b"xyz"), b"\x7d1234"]


def value_list(rng, kind, odd):
    count, widths = rng.choice([0, 1, 1, 3, 90, 90, 700]), rng.choice([[6, 14, 30, 64], [6, 14, 20, 28]])
    if kind == "bytes":
        return field(1, b"".join(field(1, rng.randbytes(rng.choice([0, 4, 200]))) for _ in range(count % 7)))
    if kind == "float32":
        number, tag, values = 2, b"\x0d", [struct.pack("<f", rng.random()) for _ in range(count)]
    else:
        number, tag, values = 3, b"\x08", [varint(rng.getrandbits(rng.choice(widths))) for _ in range(count)]
    cut = rng.randrange(count + 1) if odd() else count
    return field(number, field(1, b"".join(values[:cut])) + b"".join(tag + value for value in values[cut:]))


def generated(rng):
    oddness = rng.choice([0, 0, 0.1])

    def odd():
        return rng.random() < oddness

    def feature(kind):
        lists = [value_list(rng, kind, odd) for _ in range(rng.choice([0, 1, 1, 1]) + odd())]
        return b"".join(lists) + (rng.choice(UNKNOWN) if odd() else b"")

    def entries(value):
        for name in rng.choices([*KINDS, "other"], k=rng.randrange(6)):
            body = value(KINDS.get(name, "bytes"))
            yield field(1, field(2, body) + field(1, name.encode())) if odd() else entry(name, body)

    def steps(kind):
        return b"".join(field(1, feature(kind)) for _ in range(rng.randrange(3)))

    parts = [field(1, b"".join(entries(feature))) for _ in range(1 + odd())]
    return b"".join([*parts, field(2, b"".join(entries(steps))), rng.choice(UNKNOWN) if odd() else b""])


def mutated(rng, record):
    data = bytearray(record)
    for _ in range(rng.choice([1, 1, 3])):
        place = rng.randrange(len(data) + 1)
        data[place : place + rng.choice([0, 1, 1, 1, 9999])] = rng.choice([b"", b"\xff" * 11, b"\0", rng.randbytes(1)])
    return bytes(data)


def by_protobuf(record):
    """`None` if it is refused, and "kind" if a feature is not of the kind that is asked for."""
    try:
        context, lists = ac.decode_sequence_example(record)
    except ac.FormatError:
        return None
    rows = {}
    for name, kind in KINDS.items():
        arrays = [context.get(name), *lists.get(name, [])]
        if any(array is not None and array.dtype != (object if kind == "bytes" else kind) for array in arrays):
            return "kind"
        rows[name], *rows[f"{name} steps"] = [[] if array is None else array.tolist() for array in arrays]
    return rows


def check(record):
    """Say whether it was valid. What protobuf refuses may pass, as features that are not asked for are not decoded."""
    expected = by_protobuf(record)
    try:
        batch = ac.decode_examples([record], FEATURES)
    except ac.FormatError:
        assert expected in (None, "kind"), record
        return False
    if expected is not None:
        assert expected != "kind", record
        assert repr([column.tolist()[0] for column in batch.values()]) == repr([expected[name] for name in batch]), (
            record
        )
    return True


NUMBERS = {"i": "int64", "f": "float32", "a rather long name": "int64", "x" * 108: "int64"}


def numbers(rng):
    """Single numbers, which take a way of their own, with names repeated, absent and unasked for."""

    def feature(kind):
        if kind == "float32":
            return field(2, field(1, struct.pack("<f", rng.random())))
        return field(3, field(1, varint(rng.getrandbits(rng.choice([1, 7, 8, 30, 56, 57, 64])))))

    names = rng.choices([*NUMBERS, "other"], k=rng.randrange(9))
    return field(1, b"".join(entry(name, feature(NUMBERS.get(name)) if rng.random() < 0.9 else b"") for name in names))


def check_numbers(records):
    """Say whether they were valid."""
    features = {name: ac.Fixed(kind, default=-5) for name, kind in NUMBERS.items()}
    try:
        examples = [ac.decode_example(record) for record in records]
    except ac.FormatError:
        examples = None
    try:
        batch = ac.decode_examples(records, features)
    except ac.FormatError:
        found = [(each.get(name), kind) for each in examples or () for name, kind in NUMBERS.items()]
        assert not examples or any(
            array is not None and (array.dtype, len(array)) != (kind, 1) for array, kind in found
        )
        return False
    for name in NUMBERS if examples else ():
        expected = [-5 if each.get(name) is None else each[name].item() for each in examples]
        np.testing.assert_array_equal(batch[name], np.array(expected, batch[name].dtype))
    return True


def main(rounds):
    rng, valid = random.Random(0), 0
    singles = [numbers(rng) for _ in range(rounds // 4)]
    assert check_numbers(singles)
    sound = sum(check_numbers([mutated(rng, rng.choice(singles)), *rng.sample(singles, 2)]) for _ in range(rounds))
    assert rounds / 20 < sound < rounds * 0.9, sound
    records = [generated(rng) for _ in range(rounds // 4)]
    batch = ac.decode_examples(records, FEATURES)
    expected = [by_protobuf(record) for record in records]
    assert all(column.tolist() == [rows[name] for rows in expected] for name, column in batch.items())
    for _ in range(rounds):
        valid += check(mutated(rng, rng.choice(records)))
        data = np.frombuffer(bytearray(mutated(rng, framed([b"abc", b"", b"defgh"]))), np.uint8)
        assert decode_kernel.walk(data, 9).tolist() == layout.walk(data, 9).tolist()
    assert rounds / 20 < valid < rounds * 0.9, valid
