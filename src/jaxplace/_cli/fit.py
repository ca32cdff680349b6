"""`jaxplace fit`: says whether a program fits some hardware, without running its large computations."""

import argparse
import contextlib
import functools
import math
import os
import re
import sys
import time
from pathlib import Path

from jaxplace import _config
from jaxplace._cli import program
from jaxplace._cost.trips import GivenTrips
from jaxplace._errors import JaxplaceError
from jaxplace._hardware.chips import Hardware
from jaxplace._launch import trial
from jaxplace._report import text, verdicts
from jaxplace._search import offers, question
from jaxplace._search.dry_runs import DryRuns, Outcome
from jaxplace._search.question import Question
from jaxplace._source import patches
from jaxplace._source.project import Project
from jaxplace._trace import answers, folder

_MOST_VARIANTS = 256


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "jaxplace fit (--as HARDWARE | --cheapest) [options] (script.py | -m module) [args ...]"
    add = parser.add_argument
    add(
        "--as",
        dest="hardware",
        help="such as h100x8 or v5e-16; several are separated by commas",
    )
    add("--largest", type=_numbers, metavar="LOW..HIGH[:STEP]", help="search for the largest {} that fits")
    add("--cheapest", action="store_true", help="search counts of the chips in --as, or of every GPU")
    add("--vary", type=_values, action="append", default=[], metavar="NAME=A,B", help="compare each {NAME}")
    add("--price", action="append", default=[], metavar="CHIP=DOLLARS", help="of one device for an hour")
    patching = parser.add_mutually_exclusive_group().add_argument
    patching("--diff", action="store_true", help="try fixes, print them as a patch, and write nothing")
    patching("--fix", action="store_true", help="try fixes, and write the safe ones that help")
    add("--unsafe-fixes", action="store_true", help="with --fix or --diff, also those that need a review")
    add("--steps", type=program.count, metavar="N", help="size only as far as the Nth step")
    add("--total-steps", type=program.count, metavar="N", help="the real run's length, for its time and cost")
    add("--trips", type=_trips, action="append", default=[], metavar="[FILE:LINE=]N", help="of a while_loop")
    add("--data", action="append", default=[], metavar="NAME=SHAPES", help="declare data that is not here")
    add("--timeout", type=_seconds, metavar="SECONDS", help="stop then, and say what is known so far")
    add("--allow-network", action="store_true", help="let made-up values reach the network")
    add("--allow-writes", action="store_true", help="let made-up values reach files and the network")
    add("--format", choices=["text", "json"], default="text", help="default: text")
    add("--output", type=Path, metavar="DIR", help="keep the trace there, in a folder for each if several")
    program.add_arguments(parser)
    parser.epilog = (
        "Exits with 0 if it fits all the hardware, 1 if it does not, and 2 if that is unclear. With "
        "--cheapest or --vary, one row that fits is enough."
    )


def _numbers(text: str) -> range:
    match = re.fullmatch(r"(\d{1,12})\.\.(\d{1,12})(?::(\d{1,12}))?", "".join(text.split()))
    if not match or int(match[1]) > int(match[2]) or int(match[3] or 1) < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a range of whole numbers, such as 8..512 or 8..512:8"
        )
    return range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))


def _values(text: str) -> tuple[str, list[str]]:
    """Parse `NAME=A,B`. A comma inside brackets is part of a value, as in `mesh=[4,2],[8,1]`."""
    name, _, listed = text.partition("=")
    values = [""]
    for piece in listed.split(","):
        is_open = sum(map(values[-1].count, "([{")) > sum(map(values[-1].count, ")]}"))
        values[-1:] = [f"{values[-1]},{piece}"] if is_open else [values[-1], piece]
    values = [value.strip() for value in values if value.strip()]
    if not (values and re.fullmatch(r"\w[\w.-]*", name.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and its values, such as batch=32,64,128")
    return name.strip(), list(dict.fromkeys(values))


def _trips(text: str) -> GivenTrips:
    match = re.fullmatch(r"(?:(.+):(\d{1,9})=)?(\d[\d_.eE+]{0,15})", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of trips, such as 40 or solve.py:12=40")
    return GivenTrips(
        0 if match[3] == "0" else program.count(match[3]),
        os.path.normpath(match[1]) if match[1] else "",
        int(match[2] or 0),
    )


def _seconds(text: str) -> float:
    try:
        seconds = float(text.strip().lower().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, such as 600")
    return seconds


def _effort() -> float:
    """Return the factor on the work after which a dry run cuts loops short."""
    text = os.environ.get("JAXPLACE_EFFORT") or "1"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise JaxplaceError(f"JAXPLACE_EFFORT is {text!r}. Set it to a number above 0, such as 10 or 0.1.")


def execute(args: argparse.Namespace) -> int:
    if os.name != "posix":
        raise JaxplaceError("fit needs Linux or macOS. On Windows, run it in WSL.")
    asked = _question(args)
    started = time.time()
    deadline = time.monotonic() + (args.timeout or math.inf)
    options = trial.Options(
        args.steps,
        args.allow_writes,
        deadline,
        effort=_effort(),
        allow_network=args.allow_network,
        trips=args.trips,
        data=_config.data(args.data),
        total_steps=args.total_steps,
    )
    is_single = len(asked.hardware) == 1 and not (asked.is_choice or asked.numbers)
    if args.output and is_single:
        folder.prepare(args.output)
    elif args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    is_quiet = is_single and not (args.diff or args.fix)
    runs = DryRuns(functools.partial(trial.run, options), _config.prices(args.price), is_quiet)
    rows = question.answer(runs, asked)
    project = Project(asked.command[1])
    if args.diff or args.fix:
        chips = list(_config.chips().values())
        rows, files = question.patch(runs, asked, rows, project, chips, args.unsafe_fixes, args.fix)
        if any(fix.applied for row in rows for fix in row.verdict.fixes):
            project.write(files, since=started)
            project = Project(asked.command[1])
        elif args.diff and args.format == "text":
            patches.show(project.diff(files))
    results = [offers.untried(row, project).verdict for row in rows]
    if args.format == "json":
        sys.stdout.write(verdicts.as_json(results))
    else:
        print(file=sys.stderr)
        blocks = verdicts.blocks(results, asked.is_choice)
        text.print_blocks(blocks, sys.stderr if args.diff else sys.stdout)  # A patch must stand alone.
    if args.output:
        root = args.output.absolute()
        traces = [_save_trace(root, asked, row) for row in rows if not row.verdict.projected_from]
        answers.save(root, verdicts.as_json(results), traces, asked.is_choice)
    return question.status(asked, rows)


def _question(args: argparse.Namespace) -> Question:
    command = program.command(args, "jaxplace fit --as h100x8 train.py")
    targets = _targets(args)
    varied = dict(args.vary)
    if len(varied) < len(args.vary):
        raise JaxplaceError("--vary has the same name twice. List its values once, as in batch=32,64,128.")
    if (count := math.prod(map(len, varied.values()))) > _MOST_VARIANTS:
        raise JaxplaceError(f"--vary makes {count:,} combinations. Give at most {_MOST_VARIANTS}.")
    flags = {f"{{{name}}}": "--vary" for name in varied} | ({"{}": "--largest"} if args.largest else {})
    for hole, flag in flags.items():
        if not any(hole in argument for argument in command[2:]):
            raise JaxplaceError(
                f"{flag} needs {hole} among the program's arguments, as in: train.py --batch {hole}"
            )
    return Question(tuple(command), targets, varied, args.largest, args.cheapest)


def _save_trace(root: Path, asked: Question, row: Outcome) -> Path:
    """Write a row's trace in a folder of its own, unless it is the only row, and return the folder."""
    verdict = row.verdict
    place = root / verdict.hardware.name if asked.is_cheapest or len(asked.hardware) > 1 else root
    for name, value in verdict.variant.items():  # A value may be a path, or any other text.
        place /= f"{name}-{asked.varied[name].index(value) + 1}"
    place /= str(verdict.search.shown) if verdict.search else ""
    if place != root:  # That was cleared before the dry run, and so no longer looks like a trace.
        folder.prepare(place)
    for name, content in row.trial.trace.items():
        (place / name).write_bytes(content)
    return place


def _targets(args: argparse.Namespace) -> list[Hardware]:
    if args.hardware is not None:
        names = [name for name in args.hardware.split(",") if name.strip()] or [args.hardware]
        return list(dict.fromkeys(map(_config.hardware, names)))
    if not args.cheapest:
        raise JaxplaceError("Name the hardware, as in --as h100x8, or search for some with --cheapest.")
    return [Hardware(chip) for chip in _config.chips().values() if chip.platform == "gpu"]
