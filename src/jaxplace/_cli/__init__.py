"""The `jaxplace` command. Each subcommand is a module with `configure(parser)` and `execute(args)`.

A subcommand only parses its arguments, calls the packages that do the work, and chooses the exit status: 0 if
all is well, 1 for a finding or a program that does not fit, and 2 if jaxplace could not tell. The user's
program always runs in a child process, under a real `python`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import jaxplace
from jaxplace._errors import JaxplaceError
from jaxplace._text import printable

_COMMANDS = {
    "fit": "say whether a program fits some hardware, without having it",
    "run": "run a program and report where its work and data went",
    "report": "show the report of a recorded run",
    "diff": "say what changed between two runs, and fail on a regression",
    "lint": "find placement faults without running anything",
    "hardware": "list the hardware that a program can be sized for",
    "explain": "explain a finding",
    "doctor": "check that jaxplace works with the installed JAX",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. An error of the user's is one line, and status 2."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="jaxplace", description=(jaxplace.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"jaxplace {jaxplace.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # Importing only the chosen command keeps start-up quick.
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(execute=module.execute)
    args = parser.parse_args(argv)
    try:
        status: int = args.execute(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except (JaxplaceError, OSError) as error:
        print(f"jaxplace: error: {printable(str(error))}", file=sys.stderr)
        return 2
    return status
