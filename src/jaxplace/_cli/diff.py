"""`jaxplace diff`: says what changed between two runs."""

import argparse
import math
import sys
from pathlib import Path

from jaxplace._errors import TraceError
from jaxplace._report import baseline, changes
from jaxplace._trace import comparison, folder, summary


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="a trace's folder, or a baseline")
    add("new", type=Path, metavar="NEW", help="the same")
    add("--format", choices=changes.FORMATS, default="text", help="default: text")
    add(
        "--tolerance",
        type=_percent,
        default=comparison.TOLERANCE,
        metavar="PERCENT",
        help="by how much a figure may rise (default: %(default)g)",
    )
    parser.epilog = "Exits with 1 for a regression, and 2 if a run was not whole."


def _percent(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 5 or 2.5%")
    return value


def _open(path: Path) -> summary.Summary:
    """Return the summary of a baseline, a trace's folder, or one file of a trace."""
    if not path.exists():
        raise TraceError(f"{path} does not exist. Give a trace's folder, or a baseline.")
    if path.is_file() and not path.name.endswith(folder.SUFFIX):
        return summary.read(path)
    return baseline.summarise(folder.load(path))


def execute(args: argparse.Namespace) -> int:
    result = comparison.compare(_open(args.old), _open(args.new), args.tolerance)
    sys.stdout.buffer.write(changes.FORMATS[args.format](result).encode(errors="backslashreplace"))
    return result.status
