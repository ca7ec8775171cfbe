"""The checkpoint rows: their inputs, and their trials."""

import os
import statistics
import zipfile

import torch
from safetensors.torch import save_file

import aiocontainer as ac

from . import distributed, models
from .harness import compare, far, measure, report
from .rows import ROWS

FOOTPRINTS = [
    *(
        (action, place, "large")
        for action in ("load", "load_into", "load_into with a cast", "save", "write of unknown size")
        for place in ("local", "remote")
    ),
    *((action, "local", model) for model in ("many", "most") for action in ("load", "load_into", "save")),
]


def write_inputs(folder, names):
    for name in names:
        if not (folder / f"{name}.fingerprint").exists():
            state = models.build(name).state_dict()
            torch.save(state, folder / f"{name}.pt")
            save_file({key: tensor.contiguous() for key, tensor in state.items()}, folder / f"{name}.safetensors")
            ac.blocking.save(state, folder / name, max_shard_size=models.nbytes(name) * 10 // 77)
            columns = {key: tensor[models.columns_of(tensor.shape)] for key, tensor in state.items()}
            (folder / f"{name}.fingerprint").write_text(f"{models.fingerprint(state)} {models.fingerprint(columns)}")
    os.sync()


def write_deflated(folder, name):
    """As a ZIP tool would pack it again."""
    if not (path := folder / f"{name}.deflated.pt").exists():
        with zipfile.ZipFile(folder / f"{name}.pt") as stored, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
            for record in stored.namelist():
                out.writestr(record, stored.read(record))


def write_distributed_inputs(folder, row):
    for name in ("tiny", row.model) if row.ranks else ():
        if not (path := folder / f"{name}.dcp{row.ranks}" / ".metadata").exists():
            distributed.launch(row.ranks, ["-m", "benchmarks.distributed", name, str(path.parent)])


def footprints(environment):
    for case in FOOTPRINTS:
        default, small = (measure(environment, "-m", "benchmarks.footprint", *case, limit) for limit in ("256", "64"))
        wait = 1000 * max(default[1], small[1])
        extra = f"{default[0] / 2**20:.0f} MiB extra, or {small[0] / 2**20:.0f} under a limit of 64"
        report("footprint", ", ".join(case), f"{extra}; longest stall {wait:.0f} ms")
    code = "import time; start = time.perf_counter(); import aiocontainer; print(time.perf_counter() - start)"
    seconds = statistics.median(measure(environment, "-c", code)[0] for _ in range(7))
    report("footprint", "`import aiocontainer`", f"{1000 * seconds:.0f} ms")


NAMES = [*ROWS, "footprint"]
MAIN = [*(name for name, row in ROWS.items() if row.main), "footprint"]


def run(name, rounds, folder, environment):
    if name == "footprint":
        write_inputs(folder, ["tiny", "large", "many", "most"])
        return footprints(environment)
    row = ROWS[name]
    write_distributed_inputs(folder, row)
    write_inputs(folder, ["tiny", row.model])
    for model in ("tiny", row.model) if name == "deflated" else ():
        write_deflated(folder, model)

    def trial(contender):
        return measure(far(environment) if row.far else environment, "-m", "benchmarks.trial", name, contender)[0]

    return compare(name, row.title, row.contenders, rounds, models.nbytes(row.model) / 1e9, "GB/s", trial)
