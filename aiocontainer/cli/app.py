"""The commands and their options."""

import json
import logging
import sys
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from ..errors import ContainerError, ExistingFileError, UsageError, printable
from . import cat, console, convert, diff, index, ls, salvage, verify
from .inputs import Inputs

_NOT_TEXT = {"headers", "cloud", "retries", "backoff", "idle_timeout", "abort_timeout", "anonymous"}
_NOT_TEXT |= {"part_size", "max_parts", "spool_limit"}

app = typer.Typer(
    help="List, check and convert checkpoints and records, in files, on HTTP and in object storage.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(StrEnum):
    TORCH = "torch"
    SAFETENSORS = "safetensors"
    CAFFE2 = "caffe2"


class Compression(StrEnum):
    NONE = "none"
    GZIP = "gzip"
    ZLIB = "zlib"


Source = Annotated[str, typer.Argument(help="A path, a URL, or - for standard input.")]
Sources = Annotated[list[str], typer.Argument(help="Paths, URLs or patterns, or - for standard input.")]
Dest = Annotated[str, typer.Argument(help="A path, a URL, or - for standard output.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace what is there.")]
Keys = Annotated[list[str] | None, typer.Option("--keys", "-k", help="Only this key or glob pattern. May be repeated.")]
Storage = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="NAME=VALUE", help="A storage option, such as anonymous=true."),
]


def _run(settings: list[str] | None, command: Callable[[Inputs], Awaitable[int]]) -> int:
    async def work() -> int:
        async with Inputs(dict(map(_storage_option, settings or ()))) as inputs:
            return await command(inputs)

    return console.run(work())


def _storage_option(setting: str) -> tuple[str, Any]:
    name, equals, value = setting.partition("=")
    if not equals:
        raise UsageError("a storage option is given as NAME=VALUE")
    try:
        return name, json.loads(value) if name in _NOT_TEXT else value
    except ValueError:
        raise UsageError(f"the storage option {name} takes JSON, such as true or 3") from None


@app.command("ls")
def _ls(
    source: Source,
    records: Annotated[bool, typer.Option("--records", help="List the records that hold a checkpoint.")] = False,
    count: Annotated[bool, typer.Option("--count", help="Read all of a TFRecord file, to count its records.")] = False,
    as_json: Json = False,
    option: Storage = None,
) -> int:
    """List tensors, records or features."""
    return _run(option, lambda inputs: ls.ls(inputs, source, records=records, count=count, as_json=as_json))


@app.command("cat")
def _cat(
    source: Source,
    name: Annotated[str | None, typer.Argument(help="A tensor's key, or a record's name or number.")] = None,
    head: Annotated[
        int | None, typer.Option("--head", "-n", min=0, help="Only this many lines, rows or bytes.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Wait for more records at the end.")] = False,
    _: Annotated[bool, typer.Option("--json", help="Examples are JSON in any case.")] = False,
    option: Storage = None,
) -> int:
    """Write a tensor as .npy, a record's bytes, or Examples as JSON lines."""
    return _run(option, lambda inputs: cat.cat(inputs, source, name, head=head, follow=follow))


@app.command("verify")
def _verify(sources: Sources, as_json: Json = False, option: Storage = None) -> int:
    """Check every checksum."""
    return _run(option, lambda inputs: verify.verify(inputs, sources, as_json=as_json))


@app.command("convert")
def _convert(
    sources: Sources,
    dest: Dest,
    keys: Keys = None,
    drop: Annotated[list[str] | None, typer.Option(help="Leave out this key or glob pattern. May be repeated.")] = None,
    format: Annotated[Format | None, typer.Option(help="By default from the destination's suffix.")] = None,
    shard_size: Annotated[str | None, typer.Option(help="The most in one file, such as 5GB.")] = None,
    shard_records: Annotated[int | None, typer.Option(min=1, help="The most records in one TFRecord file.")] = None,
    compression: Annotated[Compression | None, typer.Option(help="Of TFRecord files; by default by suffix.")] = None,
    level: Annotated[int | None, typer.Option(min=0, max=9, help="Of the compression.")] = None,
    force: Force = False,
    as_json: Json = False,
    option: Storage = None,
) -> int:
    """Convert a checkpoint, or recompress and reshard TFRecord files."""
    request = convert.Request(
        keys or [], drop or [], format and format.value, shard_size, shard_records, compression, level, force
    )
    return _run(option, lambda inputs: convert.convert(inputs, sources, dest, request, as_json=as_json))


@app.command("diff")
def _diff(
    first: Source,
    second: Source,
    keys: Keys = None,
    tolerance: Annotated[float, typer.Option(min=0, help="Elements this close count as equal.")] = 0,
    as_json: Json = False,
    option: Storage = None,
) -> int:
    """Say which tensors of two checkpoints differ, and by how much."""
    options: Any = {"keys": keys or [], "tolerance": tolerance, "as_json": as_json}
    return _run(option, lambda inputs: diff.diff(inputs, first, second, **options))


@app.command("index")
def _index(
    sources: Sources,
    output: Annotated[str | None, typer.Option(help="By default the file's own name with .idx added.")] = None,
    force: Force = False,
    as_json: Json = False,
    option: Storage = None,
) -> int:
    """Write indexes of TFRecord files, in DALI's format."""
    return _run(option, lambda inputs: index.index(inputs, sources, output, force=force, as_json=as_json))


@app.command("salvage")
def _salvage(source: Source, dest: Dest, force: Force = False, as_json: Json = False, option: Storage = None) -> int:
    """Copy what is intact in a cut or damaged file, and list what is lost."""
    return _run(option, lambda inputs: salvage.salvage(inputs, source, dest, force=force, as_json=as_json))


def _status() -> tuple[int, str | None]:
    try:
        return int(app(prog_name="aiocontainer", standalone_mode=False)), None
    except typer.TyperException as error:
        return 2, f"{error.format_message()} See --help."
    except ExistingFileError as error:
        return 2, f"{error.source}: it exists; pass --force to replace it"
    except (ContainerError, OSError, MemoryError) as error:
        return 2 if isinstance(error, UsageError) else 1, "; ".join([str(error), *getattr(error, "__notes__", ())])


def main() -> None:
    logging.basicConfig(format="aiocontainer: %(message)s")
    status, message = _status()
    if message:
        print(f"aiocontainer: {printable(message)}", file=sys.stderr)
    sys.exit(status)
