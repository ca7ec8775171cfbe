"""The commands and their options. argparse, since typer's imports would double the time that `ls` takes."""

import argparse
import json
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from ..errors import ContainerError, ExistingFileError, UsageError, printable
from . import console
from .cat import cat
from .convert import convert
from .diff import diff
from .index import index
from .inputs import Inputs
from .ls import ls
from .salvage import salvage
from .verify import verify

_NOT_TEXT = {"headers", "cloud", "retries", "backoff", "idle_timeout", "abort_timeout", "anonymous"}
_NOT_TEXT |= {"part_size", "max_parts", "spool_limit"}
_SOURCE, _DEST = "a path, a URL, or - for standard input", "a path, a URL, or - for standard output"
_SOURCES: Any = {"nargs": "+", "metavar": "source", "help": "paths, URLs or patterns, or - for standard input"}
_FLAG: Any = {"action": "store_true"}
_KEYS: Any = {"action": "append", "metavar": "PATTERN", "help": "only this key or glob pattern; may be repeated"}
_FORCE: Any = {"action": "store_true", "help": "replace what is there"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _storage_option(setting: str) -> tuple[str, Any]:
    name, equals, value = setting.partition("=")
    if not equals:
        raise UsageError("a storage option is given as NAME=VALUE")
    try:
        return name, json.loads(value) if name in _NOT_TEXT else value
    except ValueError:
        raise UsageError(f"the storage option {name} takes JSON, such as true or 3") from None


def _not_negative(kind: Callable[[str], float]) -> Callable[[str], float]:
    def amount(text: str) -> float:
        if not (value := kind(text)) >= 0:
            raise ValueError
        return value

    return amount


def _parser() -> _Parser:
    about = "List, check and convert checkpoints and records, in files, on HTTP and in object storage."
    parser = _Parser("aiocontainer", description=about, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(function: Callable[..., Awaitable[int]], summary: str) -> Callable[..., object]:
        each = commands.add_parser(function.__name__, help=summary, description=summary, allow_abbrev=False)
        each.set_defaults(command=function)
        each.add_argument("--json", dest="as_json", **_FLAG, help="report as JSON")
        about = "a storage option, such as anonymous=true"
        each.add_argument("-o", "--option", action="append", default=[], metavar="NAME=VALUE", help=about)
        return each.add_argument

    add = command(ls, "list tensors, records or features")
    add("source", help=_SOURCE)
    add("--records", **_FLAG, help="list the records that hold a checkpoint")
    add("--count", **_FLAG, help="read all of a TFRecord file, to count its records")

    add = command(cat, "write a tensor as .npy, a record's bytes, or Examples as JSON lines")
    add("source", help=_SOURCE)
    add("name", nargs="?", help="a tensor's key, or a record's name or number")
    add("-n", "--head", type=_not_negative(int), help="only this many lines, rows or bytes")
    add("--follow", **_FLAG, help="wait for more records at the end")

    add = command(verify, "check every checksum")
    add("sources", **_SOURCES)

    add = command(convert, "convert a checkpoint, or recompress and reshard TFRecord files")
    add("sources", **_SOURCES)
    add("dest", help=_DEST)
    add("-k", "--keys", **_KEYS)
    add("--drop", **_KEYS | {"help": "leave out this key or glob pattern; may be repeated"})
    add("--format", choices=["torch", "safetensors", "caffe2"], help="by default from the destination's suffix")
    add("--shard-size", metavar="SIZE", help="the most in one file, such as 5GB")
    add("--shard-records", type=int, metavar="COUNT", help="the most records in one TFRecord file")
    add("--compression", choices=["none", "gzip", "zlib"], help="of TFRecord files; by default from the suffix")
    add("--level", type=int, help="of the compression, from 0 to 9")
    add("-f", "--force", **_FORCE)

    add = command(diff, "say which tensors of two checkpoints differ, and by how much")
    add("first", help=_SOURCE)
    add("second", help=_SOURCE)
    add("-k", "--keys", **_KEYS)
    add("--tolerance", type=_not_negative(float), default=0.0, help="elements this close count as equal")

    add = command(index, "write indexes of TFRecord files, in DALI's format")
    add("sources", **_SOURCES)
    add("--output", help="by default the file's own name with .idx added")
    add("-f", "--force", **_FORCE)

    add = command(salvage, "copy what is intact in a cut or damaged file, and list what is lost")
    add("source", help=_SOURCE)
    add("dest", help=_DEST)
    add("-f", "--force", **_FORCE)
    return parser


async def _run(command: Callable[..., Awaitable[int]], option: list[str], **arguments: Any) -> int:
    async with Inputs(dict(map(_storage_option, option))) as inputs:
        return await command(inputs, **arguments)


def main() -> None:
    logging.basicConfig(format="aiocontainer: %(message)s")
    try:
        sys.exit(console.run(_run(**vars(_parser().parse_args()))))
    except ExistingFileError as error:
        status, message = 2, f"{error.source}: it exists; pass --force to replace it"
    except (ContainerError, OSError, MemoryError) as error:
        status = 2 if isinstance(error, UsageError) else 1
        message = "; ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())])
    print(f"aiocontainer: {printable(message)}", file=sys.stderr)
    sys.exit(status)
