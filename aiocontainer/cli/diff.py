"""Compares two checkpoints."""

from dataclasses import asdict

from ..checkpoint.compare import Difference, compare
from . import console
from .console import counted
from .inputs import CHECKPOINTS, Inputs


async def diff(
    inputs: Inputs, first: str, second: str, *, keys: list[str] | None, tolerance: float, as_json: bool
) -> int:
    sides = [(await inputs.find(location)).must_be(CHECKPOINTS, "a checkpoint") for location in (first, second)]
    async with sides[0].checkpoint() as left, sides[1].checkpoint() as right:
        with console.progress_bar("diff") as bars:
            differences, compared = await compare(left, right, keys, tolerance, bars(None))
    data = [asdict(each) | {"largest": console.json_number(each.largest)} for each in differences]
    lines = [f"{each.key}: {_words(each)}" for each in differences]
    summary = f"{counted(len(differences), 'differences')} in {counted(compared, 'keys')}"
    await console.report(as_json, {"differences": data, "compared": compared}, [*lines, summary])
    return int(bool(differences))


def _words(difference: Difference) -> str:
    first, second = difference.first, difference.second
    if difference.kind == "missing":
        return f"only in the {'second' if first is None else 'first'}, {first or second}"
    parts = [] if difference.kind == "elements" else [f"{first} against {second}"]
    if difference.differing:
        parts.append(f"{difference.differing:,} of {difference.elements:,} differ, by up to {difference.largest:.6g}")
    return "; ".join(parts)
