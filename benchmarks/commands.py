"""The command line, beside a script that does the same with the library. Whole processes are timed."""

import os
import subprocess
import sys
import time

from . import checkpoints, harness, record_data

_LIST = "with ac.open_checkpoint(source) as checkpoint: print(checkpoint.tensors)"
_READ = "with ac.TFRecordReader(source) as reader:\n for _ in reader.batches(1024): pass"
_COPY = """with ac.TFRecordReader(source) as reader, ac.TFRecordWriter(dest) as writer:
    for records in reader.batches(1024): writer.write_many(records)"""
_CONVERT = "ac.save(ac.load(source), dest)"
_TOKENS = "tokens-plain-0.tfrecord"

#: The title, the command, its source and destination, and the script.
NAMES = {
    "cli-ls": ("`ls` of a checkpoint", "ls", "large.pt", None, _LIST),
    "cli-ls-tiny": ("`ls` of a tiny checkpoint", "ls", "tiny.pt", None, _LIST),
    "cli-ls-many": ("`ls` of 20,000 tensors", "ls", "many.pt", None, _LIST),
    "cli-verify": ("`verify` of a checkpoint", "verify", "large.pt", None, "ac.load(source)"),
    "cli-convert": ("`convert` to safetensors", "convert", "large.pt", "out.safetensors", _CONVERT),
    "cli-convert-back": ("`convert` from safetensors", "convert", "large.safetensors", "out.pt", _CONVERT),
    "cli-verify-remote": ("`verify`, slow link", "verify", "s3://bucket/large.pt", None, "ac.load(source)"),
    "cli-convert-remote": ("`convert`, slow link", "convert", "s3://bucket/large.pt", "s3://bucket/out.pt", _CONVERT),
    "cli-verify-records": ("`verify` of TFRecords", "verify", _TOKENS, None, _READ),
    "cli-convert-records": ("`convert` of TFRecords", "convert", _TOKENS, "out.tfrecord", _COPY),
}
MAIN = NAMES


def run(name, rounds, folder, environment):
    title, command, source, dest, script = NAMES[name]
    checkpoints.write_inputs(folder, ["tiny", "many", "large"])
    record_data.write(folder, "tokens", "plain")
    file = folder / source.rpartition("/")[2]
    script = f"from aiocontainer import blocking as ac\nsource, dest = {source!r}, {dest!r}\n{script}"
    arguments = {
        "command": ["-m", "aiocontainer", command, source, *([dest, "--force"] if dest else [])],
        "library": ["-c", script],
    }

    def trial(contender):
        harness.cache(file)
        harness.wake_memory(3 * file.stat().st_size)
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments[contender]], cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL
        )
        seconds = time.perf_counter() - start
        (folder / str(dest)).unlink(missing_ok=True)
        os.sync()
        return seconds

    return harness.compare(name, title, arguments, rounds, file.stat().st_size / 1e9, "GB/s", trial)
