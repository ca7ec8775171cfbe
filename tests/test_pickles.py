"""Pickles that are hostile or damaged."""

import io
import itertools
import os
import pickle
import pickletools
import warnings
import zipfile

import numpy as np
import pytest
import torch

import aiocontainer as ac

from .support.helpers import assert_same, python, rezip, torch_bytes, unzip


def archive(pickled):
    return rezip({"data.pkl": pickled, "data/0": bytes(24), "version": b"3"})


def tensor(offset=0, shape=(2, 3), stride=(3, 1), count=6):
    def plain(value):
        return pickletools.optimize(pickle.dumps(value, 2))[2:-1]

    storage = b"(" + plain("storage") + b"ctorch\nFloatStorage\n" + plain("0") + plain("cpu") + plain(count) + b"tQ"
    return (
        b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"".join(map(plain, (offset, shape, stride))) + b"\x89NtR"
    )


class Harmful:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


def test_nothing_is_imported_or_called(tmp_path):
    (tmp_path / "a.pt").write_bytes(archive(b"(cthis\nd\n" + pickle.dumps(Harmful(), 2)[:-1] + tensor() + b"l."))
    code = """
        import sys, aiocontainer as ac
        module, call, array = ac.blocking.load("a.pt")
        assert (module.class_name, call.name, array.shape) == ("this.d", "mkdir", (2, 3))
        assert not {"this", "torch", "aiohttp", "botocore"} & set(sys.modules)
    """
    python(code, cwd=tmp_path)
    assert os.listdir(tmp_path) == ["a.pt"]


HOSTILE = {
    "shape past the storage": (tensor(shape=(3, 3)), "does not fit"),
    "stride past the storage": (tensor(stride=(4, 1)), "does not fit"),
    "offset past the storage": (tensor(offset=1), "does not fit"),
    "negative stride": (tensor(offset=3, stride=(-3, 1)), "does not fit"),
    "overflowing shape": (tensor(shape=(2**40, 2**40), stride=(0, 0)), "does not fit"),
    "storage larger than its record": (tensor(count=2**40), "declares"),
    "item on a list": (b"]K\1K\2s", "sets an item on a list"),
    "item on a tensor": (tensor() + b"K\1K\2s", "sets an item on a tensor"),
    "attributes on a class": (b"cos\nsystem\n}b", "sets attributes on a class"),
    "method of an OrderedDict": (b"ccollections\nOrderedDict\n)R}\x8c\5itemsNsb", "replaces a method"),
    "deep key": (b"})" + b"\x85" * 200_000 + b"Ns", "parts"),
    "doubling key": (b"})" + b"2\x86" * 60 + b"Ns", "parts"),
    "deep nesting": (b"]" * 100_000 + b"a" * 99_999, "nested"),
    "repeated copies": (b"cbuiltins\nset\nq\0(" + b"K\1" * 50_000 + b"l\x85q\1" + b"h\0h\1R" * 999, "expands"),
    "keys with one hash": (
        b"}(" + b"".join(pickle.dumps(number * (2**61 - 1), 2)[2:-1] + b"N" for number in range(99)) + b"u",
        "one hash",
    ),
    "one large key again and again": (b"}(" + b"N" * 900 + b"tq\0Ns" + b"h\0Ns" * 50_000, "expands"),
    "missing memo entry": (b"j\xff\xff\xff\xff", "not valid"),
    "long string": (b"X\xff\xff\xff\x7f", "cut short"),
    "extension": (b"\x82\1", "no place"),
}


@pytest.mark.parametrize("name", HOSTILE)
async def test_hostile_pickles(name):
    pickled, message = HOSTILE[name]
    with pytest.raises(ac.FormatError, match=f"^<buffer>.*{message}"):
        await ac.load(archive(b"\x80\2" + pickled + b"."))


async def test_shared_parts_cannot_multiply_the_keys():
    data = archive(tensor() + b"2\x86" * 60 + b".")
    assert len(await ac.load(data)) == 2
    with pytest.raises(ac.LimitError, match="shared"):
        await ac.load(data, keys=["0"])


async def test_a_count_is_not_an_allocation():
    assert isinstance(await ac.load(archive(b"cbuiltins\nbytearray\n\x8a\6\0\0\0\0\0\1\x85R.")), ac.Opaque)
    with pytest.raises(ac.LimitError, match="inflates"):
        await ac.load(rezip({"data.pkl": b"]" * (20 << 20)}, compression=zipfile.ZIP_DEFLATED))


async def test_two_records_of_one_name():
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(buffer := io.BytesIO(archive(b"N.")), "a") as file:
        file.writestr("archive/data.pkl", b"K\1.")
    with pytest.raises(ac.FormatError, match=r"'data.pkl'.*two records"):
        await ac.load(buffer.getvalue())


async def test_sparse_indices_are_checked():
    records = unzip(torch_bytes(torch.eye(3).to_sparse()))
    with pytest.raises(ac.FormatError, match="sparse_coo"):
        await ac.load(rezip(records | {"data/0": b"\x7f" * len(records["data/0"])}), framework="torch")


async def test_a_later_reference_into_a_tensors_own_opcodes():
    records = unzip(torch_bytes([torch.ones(2, 3), torch.ones(4, 5)]))
    opcodes = [(code.name, argument) for code, argument, _ in pickletools.genops(records["data.pkl"])]
    slot = opcodes[opcodes.index(("BININT1", 5)) + 2][1]
    records["data.pkl"] = records["data.pkl"][:-1] + b"h%ca." % slot
    assert_same(await ac.load(rezip(records), framework="torch"), [torch.ones(2, 3), torch.ones(4, 5), (4, 5)])


@pytest.mark.parametrize("protocol", [2, 5])
async def test_numpy_arrays_with_their_axes_in_any_order(protocol):
    arrays = [np.arange(24).reshape(2, 3, 4).transpose(axes) for axes in itertools.permutations(range(3))]
    assert_same(await ac.load(rezip({"data.pkl": pickle.dumps(arrays, protocol)})), arrays)
