"""Standard output, progress bars and signals."""

import asyncio
import io
import json
import math
import signal
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvloop

from ..errors import UsageError, printable
from ..runtime.progress import ProgressCallback
from ..runtime.tasks import in_thread
from ..storage.store import Destination

STANDARD = "-"


def run(work: Coroutine[Any, Any, int]) -> int:
    """Ctrl-C and SIGTERM cancel `work`, which cleans up. The status is then the shell's usual one."""
    received: list[int] = []

    async def main() -> int:
        def stop(number: int) -> None:
            received.append(number)
            task.cancel()

        task = asyncio.ensure_future(work)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        try:
            return await task
        except asyncio.CancelledError:
            return 128 + received[0]
        except BrokenPipeError:
            return 128 + signal.SIGPIPE

    return uvloop.run(main())


async def write(data: bytes | memoryview) -> None:
    """To standard output. A full pipe must not keep a signal waiting."""

    def write_all(rest: memoryview) -> None:
        with io.FileIO(sys.stdout.fileno(), "w", closefd=False) as file:
            while rest:
                rest = rest[file.write(rest) :]

    await in_thread(write_all, memoryview(data), abandon=True)


def refuse_terminal() -> None:
    if sys.stdout.isatty():
        raise UsageError("this output is binary; send it to a file or a pipe")


def destination(text: str) -> Destination:
    if text != STANDARD:
        return text
    refuse_terminal()
    return write


def as_json(value: Any) -> str:
    """ASCII, so that it holds no terminal codes."""
    return json.dumps(value, allow_nan=False)


def json_number(number: float) -> float | str:
    return number if math.isfinite(number) else json.dumps(number)


async def report(as_data: bool, data: Any, lines: Iterable[str], *, to_stderr: bool = False) -> None:
    text = "".join(f"{printable(line)}\n" for line in ([as_json(data)] if as_data else lines))
    if to_stderr:
        sys.stderr.write(text)
    else:
        await write(text.encode(sys.stdout.encoding, "backslashreplace"))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns are aligned to the left, and the last to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(100, max(map(len, column))) for column in zip(*cells, strict=True)]
    return ["  ".join([*map(str.ljust, row[:-1], widths, strict=False), row[-1].rjust(widths[-1])]) for row in cells]


def size_text(size: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.{0 if unit == 'B' else 1}f} {unit}"


def counted(count: int, things: str) -> str:
    return f"{count:,} {things if count != 1 else things.removesuffix('s')}"


Bars = Callable[[object], ProgressCallback]


@contextmanager
def progress_bar(label: str) -> Iterator[Bars]:
    """One bar, on a terminal only. What it yields gives a callback for each part of the work, by any key."""
    if not sys.stderr.isatty():
        yield lambda _: lambda *_: None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    parts: dict[object, tuple[int, int]] = {}
    sums = [0, 0]

    def update(key: object, done: int, total: int) -> None:
        before, parts[key] = parts.get(key, (0, 0)), (done, total)
        sums[:] = sums[0] + done - before[0], sums[1] + total - before[1]
        bar.update(task, completed=sums[0], total=sums[1] or None)

    terminal = console.Console(stderr=True, markup=False, highlight=False)
    with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda key: partial(update, key)
