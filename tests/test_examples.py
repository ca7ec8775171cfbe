"""Examples to and from numpy, against the samples, TensorFlow and protobuf."""

import hashlib
import io
import os
import struct

import ml_dtypes
import numpy as np
import pytest

import aiocontainer as ac
from aiocontainer import Fixed, Ragged, RaggedArray

from .support.helpers import ROOT, python
from .support.records import MANIFEST, SAMPLES, int_example

DTYPES = {"int64_list": "int64", "float_list": "float32", "bytes_list": "bytes"}


def records_of(src):
    with ac.blocking.TFRecordReader(src) as reader:
        return list(reader)


def written(columns):
    with ac.blocking.TFRecordWriter(file := io.BytesIO()) as writer:
        writer.write_columns(columns)
    return records_of(file.getvalue())


def digested(values):
    if values is None:
        return struct.pack("<q", -1)
    body = (
        b"".join(struct.pack("<Q", len(each)) + each for each in values) if values.dtype == object else values.tobytes()
    )
    return struct.pack("<q", len(values)) + body


def same(rows, expected):
    return repr(rows) == repr(expected)  # NaN too


@pytest.mark.parametrize("name", [name for name, entry in MANIFEST.items() if entry.get("features")])
def test_a_samples_features_match_its_manifest(name):
    records, expected = records_of(SAMPLES / name), MANIFEST[name]
    decoded = [ac.decode_sequence_example(record) for record in records]
    for key, feature in expected["features"].items():
        rows = [context.get(key) for context, _ in decoded]
        assert hashlib.sha256(b"".join(map(digested, rows))).hexdigest() == feature["sha256"]
        column = ac.decode_examples(records, {key: Ragged(DTYPES.get(feature["kind"], "bytes"))})[key]
        assert same(column.tolist(), [[] if row is None else row.tolist() for row in rows])
    for key, feature in expected.get("feature_lists", {}).items():
        rows = [lists.get(key) for _, lists in decoded]
        parts = [
            struct.pack("<q", -1 if row is None else len(row)) + b"".join(map(digested, row or [])) for row in rows
        ]
        assert hashlib.sha256(b"".join(parts)).hexdigest() == feature["sha256"]
        column = ac.decode_examples(records, {key: Ragged(DTYPES.get(feature["kind"], "bytes"), sequence=True)})[key]
        assert same(column.tolist(), [[[] if step is None else step.tolist() for step in row or []] for row in rows])


def test_against_tensorflow(tmp_path):
    python((ROOT / "tests/support/with_tensorflow.py").read_text(), cwd=tmp_path)


def test_the_kernels_against_protobuf_with_bounds_checks(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    python("from tests.support.wire_fuzz import main; main(4000)", cwd=ROOT, env=environment)


def test_absent_differs_from_empty():
    absent, kindless, empty = b"", ac.encode_example({"a": None}), int_example(a=[])
    assert [ac.decode_example(record).get("a", "absent") for record in (absent, kindless)] == ["absent", None]
    features = {"a": Fixed("int64", [2], default=[7, 8]), "b": Fixed("bytes", default="none")}
    batch = ac.decode_examples([absent, int_example(a=[1, 2]), kindless], features)
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[7, 8], [1, 2], [7, 8]], [b"none"] * 3)
    with pytest.raises(ac.FormatError, match="record '1': feature 'a' has 0 values, not 2"):
        ac.decode_examples([absent, empty], features)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (Fixed("int64", key="b"), "feature 'b' is missing"),
        (Ragged("float32"), "holds int64, not float32"),
        (Fixed("int32", [2]), "holds 2147483648, which does not fit int32"),
        (Ragged("uint8"), "does not fit uint8"),
        (Ragged("int64", pad=0, length=1), "longer than length=1"),
    ],
)
def test_a_record_that_does_not_fit_is_named(feature, message):
    with pytest.raises(ac.FormatError, match=f"record '0': .*{message}"):
        ac.decode_examples([int_example(a=[1, 1 << 31])], {"a": feature})


@pytest.mark.parametrize(
    "make",
    [
        lambda: Fixed("float64"),
        lambda: Fixed("int64", [0]),
        lambda: Fixed("int8", default=300),
        lambda: Fixed("int64", [3], default=[1, 2]),
        lambda: Fixed("int64", pad=0),
        lambda: Ragged(">i4", raw=True),
    ],
)
def test_an_impossible_feature_is_refused(make):
    with pytest.raises(ac.UsageError):
        make()


def test_narrow_types_padding_and_raw_bytes():
    images = np.arange(12).astype(ml_dtypes.bfloat16).reshape(2, 2, 3)
    records = written({"ids": [[1, 2, 3], [4]], "image": [image.tobytes() for image in images], "flag": [True, False]})
    features = {
        "ids": Ragged("int32", pad=-1, length=4),
        "image": Fixed("bfloat16", [2, 3], raw=True),
        "halves": Ragged("uint16", raw=True, key="image"),
        "flag": Fixed("bool"),
    }
    batch = ac.decode_examples(records, features)
    np.testing.assert_array_equal(batch["ids"], np.array([[1, 2, 3, -1], [4, -1, -1, -1]], np.int32), strict=True)
    np.testing.assert_array_equal(batch["image"], images, strict=True)
    assert (batch["ids_lengths"].tolist(), batch["flag"].tolist()) == ([3, 1], [True, False])
    assert batch["halves"].tolist() == images.view(np.uint16).reshape(2, 6).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_columns_round_trip(seed):
    rng = np.random.default_rng(seed)
    rows = [1, 50, 4000][seed]
    splits = np.cumsum([0, *rng.integers(0, 300, rows)])
    numbers = rng.integers(-(1 << 63), 1 << 63, splits[-1]) >> rng.integers(0, 64, splits[-1])
    columns = {
        "ints": RaggedArray(numbers, splits),
        "é" * 70: rng.random((rows, 2, 3), np.float32)[:, :, ::-1],
        "": [rng.bytes(rng.integers(200)) + b"\0" for _ in range(rows)],
    }
    records = written(columns)
    batch = ac.decode_examples(
        records, {"ints": Ragged("int64"), "é" * 70: Fixed("float32", [2, 3]), "": Fixed("bytes")}
    )
    assert {name: column.tolist() for name, column in batch.items()} == {
        name: column if isinstance(column, list) else column.tolist() for name, column in columns.items()
    }
    assert ac.decode_example(records[-1])["ints"].tolist() == numbers[splits[-2] :].tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"a": [1, 2], "b": [1]},
        {"a": [1 << 63]},
        {"a": [1, 1 << 64]},
        {"a": [1e39]},
        {"a": [b"x", 1]},
        {"a": [1, "x"]},
        {"a": np.ones(2, complex)},
        {"a": RaggedArray(np.ones(2), [0, 3])},
    ],
)
def test_no_value_is_changed_silently(columns):
    with pytest.raises(ac.UsageError):
        written(columns)


def test_inferring_features(tmp_path):
    with ac.blocking.TFRecordWriter(tmp_path / "a") as writer:
        for number in range(3):
            context = {"id": number, "pair": [0.5, 1.5], "tags": ["a"] * (number + 1)} | ({"rare": 1} if number else {})
            writer.write(ac.encode_example(context, {"frames": [[1, 2]] * number}))
    features = ac.blocking.infer_features(tmp_path / "a")
    assert {name: (type(each), each.dtype, getattr(each, "shape", None)) for name, each in features.items()} == {
        "id": (Fixed, "int64", ()),
        "pair": (Fixed, "float32", (2,)),
        "tags": (Ragged, "bytes", None),
        "rare": (Ragged, "int64", None),
        "frames": (Fixed, "int64", (2,)),
    }
    assert ac.decode_examples(records_of(tmp_path / "a"), features)["frames"].tolist() == [[], [[1, 2]], [[1, 2]] * 2]


def test_kernels_work_where_nothing_can_be_cached():
    # These tests may run as root, whom no permission stops, so numba is left with a locator that never applies.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    code = """
        import numpy as np
        from aiocontainer.arrays import varints
        print(varints.packed_size(np.array([1, 300])), varints.packed_size.stats.cache_path)
    """
    assert python(code, env=environment).stdout == "3 None\n"
