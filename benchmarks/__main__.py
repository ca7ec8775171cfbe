"""Runs the benchmarks, and draws docs/speed.svg once its rows have run. See docs/benchmarks.md for the method."""

import argparse
import fnmatch
import json
import tempfile
from pathlib import Path

from . import caffe2, chart, checkpoints, commands, harness, records

SUITES = checkpoints, records, caffe2, commands


def main():
    suites = {name: suite for suite in SUITES for name in suite.NAMES}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"names or glob patterns of: {', '.join(suites)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, help="a folder in which to keep the inputs and results between runs")
    arguments = parser.parse_args()
    names = [
        name
        for pattern in arguments.rows or [name for suite in SUITES for name in suite.MAIN]
        for name in fnmatch.filter(suites, pattern) or parser.error(f"no row matches {pattern!r}")
    ]
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.data or Path(temporary)).resolve()
        folder.mkdir(exist_ok=True)
        kept = folder / "leads.json"
        leads = json.loads(kept.read_text()) if kept.exists() else {}
        print(harness.HEADER)
        with harness.slow_link(folder) as environment:
            for name in names:
                leads[name] = suites[name].run(name, arguments.rounds, folder, environment)
                kept.write_text(json.dumps(leads))
    if leads.keys() >= chart.HEADLINES.keys():
        (harness.ROOT / "docs/speed.svg").write_text(chart.draw(leads))


main()
