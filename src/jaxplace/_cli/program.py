"""The arguments that name the user's program, which `run` and `fit` share."""

import argparse
import contextlib
import os
import signal
import sys

from jaxplace._errors import JaxplaceError
from jaxplace._model.sites import is_notebook
from jaxplace._source.notebook import MAX_NOTEBOOK_BYTES, Notebook
from jaxplace._source.source import SourceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a script or a notebook to run, and its arguments"
    )


def count(text: str) -> int:
    """Parse a flag's value as a whole number, 1 or more, which may be written as `6e5` or `600_000`."""
    with contextlib.suppress(ValueError):
        if float(text).is_integer() and 1 <= float(text) <= 1e15:
            return int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")


def command(args: argparse.Namespace, example: str) -> list[str]:
    """Return the command line that runs the user's program. `example` is shown if none was named."""
    if args.module:
        return [sys.executable, "-m", *args.module, *args.script]
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise JaxplaceError(f"Nothing to run. Give a script, or -m and a module: {example}")
    if script[0] != "-" and not os.path.exists(script[0]):
        hint = " Leave out `python`." if script[0].startswith("python") else ""
        raise JaxplaceError(f"Can't open file {script[0]!r}: it does not exist.{hint}")
    if is_notebook(script[0]):
        _check_notebook(script[0])
    return [sys.executable, *script]


def _check_notebook(file: str) -> None:
    try:
        with open(file, "rb") as opened:
            cells = Notebook(opened.read(MAX_NOTEBOOK_BYTES + 1)).parse()
    except SourceError as error:
        raise JaxplaceError(f"{file} cannot be run: {error}") from None
    if not cells.body:
        raise JaxplaceError(f"{file} has no cells of Python. If a cell runs a script, give that script.")


def die_by(number: int) -> int:
    """End by the signal that ended the program, or else return the status that a shell gives for it."""
    sys.stdout.flush()
    sys.stderr.flush()
    if number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    return 128 + number
