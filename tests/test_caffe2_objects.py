"""Blob, Tensor and QTensor, with the cases of Caffe2's blob_test that involve no bytes."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest

from aiocontainer import UsageError
from aiocontainer.caffe2 import Blob, Int8Tensor, QTensor, Tensor

each_dtype = pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float32])


@dataclass
class Foo:
    value: int = 0


@dataclass
class NeedsArgument:
    value: int


def address(array):
    return array.ctypes.data


def test_blob():
    blob = Blob()
    for kind in int, Foo, Tensor:
        assert blob.get_mutable(kind) is blob.get(kind)
        assert [other for other in (int, Foo, Tensor) if blob.holds(other)] == [kind]


def test_blob_uninitialized_wrong_type_and_casting_message():
    with pytest.raises(UsageError, match="holds nothing, and int"):
        Blob().get(int)
    with pytest.raises(UsageError, match="type Foo, and int"):
        Blob(Foo()).get(int)


def test_blob_reset_and_share_external():
    blob, foo = Blob(), Foo(3)
    blob.reset(foo)
    assert blob.get(Foo) is blob.get_mutable(Foo) is foo
    blob.reset()
    assert blob.empty
    assert foo == Foo(3)


def test_blob_non_constructible():
    blob = Blob()
    assert blob.get_or_none(NeedsArgument) is None
    with pytest.raises(UsageError, match="cannot make one"):
        blob.get_mutable(NeedsArgument)
    blob.reset(NeedsArgument(42))
    assert blob.get_or_none(NeedsArgument).value == 42
    blob.get_mutable(NeedsArgument).value = 37
    assert blob.get(NeedsArgument).value == 37


def test_tensor_change_type():
    tensor = Tensor((2, 3, 5))
    first = tensor.mutable_data(np.int32)
    for dtype, kept in (np.float32, True), (np.float16, True), (np.float64, False):
        assert (address(tensor.mutable_data(dtype)) == address(first)) is kept
        assert tensor.dtype == tensor.data.dtype == dtype


def test_non_default_constructible():
    with pytest.raises(UsageError, match="NeedsArgument cannot be allocated"):
        Tensor((2, 3, 5)).mutable_data(NeedsArgument)


@each_dtype
def test_initialized_empty_and_non_empty(dtype):
    tensor = Tensor()
    assert (tensor.ndim, tensor.size) == (1, 0)
    for shape, size in ((2, 3, 5), 30), ((7, 11, 13, 17), 17017):
        tensor.resize(shape)
        assert (tensor.ndim, tensor.size, tensor.capacity) == (len(shape), size, 0)
        assert tensor.mutable_data(dtype).shape == tensor.data.shape == shape


@each_dtype
def test_zero_dims_and_scalars(dtype):
    tensor = Tensor((2, 0, 5))
    assert (tensor.mutable_data(dtype).shape, tensor.capacity) == ((2, 0, 5), 0)
    tensor = Tensor((2, 3, 5))
    tensor.mutable_data(dtype)
    tensor.resize((7, 0, 13))
    assert (tensor.size, tensor.mutable_data().shape, tensor.data.shape) == (0, (7, 0, 13), (7, 0, 13))
    scalar = Tensor(())
    assert (scalar.ndim, scalar.size, scalar.mutable_data(dtype).shape) == (0, 1, ())


@each_dtype
def test_an_alias_shares_under_any_shape(dtype):
    tensor = Tensor((2, 3, 5), dtype)
    with pytest.raises(UsageError, match="no data"):
        tensor.alias()
    tensor.mutable_data()
    alias = tensor.alias()
    alias.reshape(30)
    tensor.mutable_data().flat = range(30)
    assert (tensor.shape, alias.data.tolist()) == ((2, 3, 5), list(range(30)))
    with pytest.raises(UsageError, match="30 elements"):
        alias.reshape(31)


@each_dtype
@pytest.mark.parametrize("change", [lambda tensor: tensor.resize((7, 3, 5)), Tensor.free])
def test_no_longer_an_alias(dtype, change):
    tensor = Tensor((2, 3, 5), dtype)
    old = address(tensor.mutable_data())
    alias = tensor.alias()
    change(tensor)
    assert address(tensor.mutable_data()) != old == address(alias.data)


@each_dtype
def test_share_outside_memory(dtype):
    array, raw = np.zeros(30, dtype), bytearray(30 * np.dtype(dtype).itemsize)
    first, second = Tensor((2, 3, 5)), Tensor((2, 3, 5))
    first.share(array)
    second.share(raw, dtype)
    array[:] = np.frombuffer(raw, dtype)[:] = range(30)
    for tensor in first, second, Tensor.from_array(array):
        assert tensor.mutable_data().ravel().tolist() == list(range(30))
    assert address(np.asarray(first)) == address(array)
    for unfit in array[:29], np.zeros(60, dtype)[::2], bytes(raw):
        with pytest.raises(UsageError):
            first.share(unfit)


@each_dtype
def test_keep_on_shrink(dtype):
    tensor = Tensor((3, 4, 6), dtype)
    first = tensor.mutable_data()
    for shape in (1, 2, 4), (3, 0, 6), (2, 3, 5):
        tensor.resize(shape)
        assert tensor.mutable_data().shape == shape
        assert tensor.capacity == first.nbytes
    assert address(tensor.data) == address(first)
    tensor.keep_on_shrink = False
    tensor.resize(29)
    assert not tensor.capacity


@each_dtype
def test_max_keep_on_shrink(dtype):
    tensor = Tensor((1, 8, 8), dtype, max_keep_on_shrink=32 * np.dtype(dtype).itemsize)
    first = tensor.mutable_data()
    tensor.resize((1, 7, 8))
    assert address(tensor.mutable_data()) == address(first)
    tensor.resize((1, 1, 8))
    assert tensor.mutable_data().nbytes == tensor.capacity


@each_dtype
def test_cannot_access_data_when_empty(dtype):
    for tensor in Tensor(), Tensor((2, 3), dtype):
        with pytest.raises(UsageError, match="no data"):
            np.asarray(tensor)


def test_non_fundamental_type_and_its_clone():
    tensor = Tensor((2, 3, 4))
    assert tensor.mutable_data(bytes).ravel().tolist() == [b""] * 24
    tensor.mutable_data()[...] = b"filled"
    clone = tensor.clone()
    tensor.mutable_data()[...] = b"changed"
    assert clone.data.ravel().tolist() == [b"filled"] * 24
    tensor.mutable_data(Foo)
    clone = tensor.clone()
    tensor.data[0, 0, 0].value = 1
    assert clone.data.ravel().tolist() == [Foo()] * 24


def test_64_bit_dimension():
    tensor = Tensor(1 << 31)
    assert tensor.mutable_data(np.int8).nbytes == tensor.size == 1 << 31
    tensor.resize((1 << 31, 100))
    assert (tensor.shape, tensor.size) == ((1 << 31, 100), 100 << 31)
    with pytest.raises(UsageError, match="negative"):
        tensor.resize(-1)


def test_undefined_tensor_and_uninitialized_copy():
    assert not Tensor().defined
    tensor = Tensor((1, 2, 3))
    for other in copy.copy(tensor), tensor.clone():
        assert (other.defined, other.shape, other.dtype) == (True, (1, 2, 3), None)


@pytest.mark.parametrize(("shape", "dtype"), [((16, 17), np.float32), ((1, 2, 3), np.float32), ((1, 2, 3), np.int32)])
def test_factory_copy_and_assignment(shape, dtype):
    tensor = Tensor(shape, dtype)
    tensor.mutable_data()[...] = 1
    copies = copy.copy(tensor), copy.deepcopy(tensor), tensor.clone()
    tensor.mutable_data()[...] = 5
    assert (tensor.data == 5).all()
    for other in copies:
        np.testing.assert_array_equal(other.data, np.ones(shape, dtype), strict=True)


def test_qtensor_sizing_and_bits():
    tensor = QTensor((2, 3, 5), 3)
    assert (tensor.size, tensor.nbytes) == (30, 12)
    tensor.set_bit(2, 9, True)
    assert (tensor.planes[2, 1], tensor.get_bit(2, 9), tensor.to_integers().flat[9]) == (0x40, True, 4)
    tensor.set_bit(2, 9, False)
    assert not tensor.planes.any()
    with pytest.raises(IndexError):
        tensor.get_bit(0, 30)
    assert QTensor.from_integers([1, 2, 4, 8, 16, 31], 5).planes.ravel().tolist() == [132, 68, 36, 20, 12]


@pytest.mark.parametrize("precision", [1, 7, 8, 33, 63])
def test_qtensor_to_and_from_integers(precision):
    most = (1 << precision) - 1
    values = np.random.default_rng(precision).integers(-most, most, (3, 7), endpoint=True)
    assert np.array_equal(QTensor.from_integers(values, precision, signed=True).to_integers(), values)
    for unfit in [most + 1], [-1], [0.5], [np.nan], [np.inf]:
        with pytest.raises(UsageError, match="whole numbers"):
            QTensor.from_integers(unfit, precision)


def test_real_values():
    tensor = QTensor.from_array([0.0, 1.1, 2.5], 2, signed=True, scale=0.5, bias=2)
    assert (tensor.to_integers().tolist(), tensor.to_array().tolist()) == ([-2, 0, 3], [0.0, 1.0, 2.5])
    assert Int8Tensor(np.array([0, 255], np.uint8), 0.5, 3).to_array().tolist() == [-1.5, 126]
