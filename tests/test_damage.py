"""Small files of each format, cut at every byte and with every byte flipped, and what the fuzzer has found."""

import random
from contextlib import suppress

import pytest

import aiocontainer as ac

from .support.formats import content, encoded, read_back, soak
from .support.helpers import SAMPLES, assert_same
from .support.parsers import DATA, PARSERS

pytestmark = [pytest.mark.soak, pytest.mark.timeout(soak(240, 1800)), pytest.mark.filterwarnings("ignore::UserWarning")]


def damaged(data, most):
    """CI takes `most` places at random."""
    rng = random.Random(data)
    for place in soak(rng.sample(range(len(data)), min(most, len(data))), range(len(data))):
        yield data[:place]
        yield data[:place] + bytes([data[place] ^ rng.choice([0xFF, 1 << rng.randrange(8)])]) + data[place + 1 :]


@pytest.mark.parametrize("name", PARSERS)
async def test_only_our_errors_escape(name):
    parser, room = PARSERS[name], 6000
    samples = sorted(parser.samples(), key=len)
    for data in [samples[len(samples) // 2], *samples] if name == "distributed" else samples[:: len(samples) // 6 + 1]:
        if (room := room - len(data)) > -3000:
            for variant in damaged(data, 25):
                await parser.read(variant)
    for finding in DATA.glob(f"findings/{name}-*"):
        await parser.read(finding.read_bytes())


@pytest.mark.parametrize("name", ["big_endian.pt", "rezip_deflated.pt"])
async def test_a_torch_file_gives_its_values_or_an_error(name):
    expected = await ac.load(data := (SAMPLES / name).read_bytes())
    renamed = data[: (place := data.rindex(b"byteorder"))] + b"c" + data[place + 1 :]
    with pytest.raises(ac.FormatError, match="does not match the directory"):
        await ac.load(renamed)
    for variant in damaged(data, 150):
        with suppress(ac.ContainerError):
            assert_same(await ac.load(variant), expected)


@pytest.mark.parametrize("name", ["torch", "safetensors", "archive", "keyed", "gzip"])
async def test_every_cut_is_an_error(name):
    data = await encoded(name, content(0, 300))
    for size in range(1, len(data)):
        with pytest.raises(ac.FormatError):
            await read_back(name, data[:size], 300)
