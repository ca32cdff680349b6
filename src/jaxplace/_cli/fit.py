"""`jaxplace fit`: says whether a program fits some hardware, without running its large computations."""

import argparse
import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from jaxplace import _config
from jaxplace._cli import fit_fixes, program
from jaxplace._cost.trips import GivenTrips
from jaxplace._errors import JaxplaceError
from jaxplace._hardware.chips import Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model.verdict import Verdict
from jaxplace._report import text, verdicts
from jaxplace._search import cheapest, judging, largest, offers, timing, trial
from jaxplace._sizes import format_size
from jaxplace._trace import answers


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
    add("--price", action="append", default=[], metavar="CHIP=DOLLARS", help="of one device for an hour")
    patching = parser.add_mutually_exclusive_group().add_argument
    patching("--diff", action="store_true", help="try fixes, print them as a patch, and write nothing")
    patching("--fix", action="store_true", help="try fixes, and write the safe ones that help")
    add("--unsafe-fixes", action="store_true", help="with --fix or --diff, also those that need a review")
    add("--steps", type=program.count, metavar="N", help="size only as far as the Nth step")
    add("--trips", type=_trips, action="append", default=[], metavar="[FILE:LINE=]N", help="of a while_loop")
    add("--data", action="append", default=[], metavar="NAME=SHAPES", help="declare data that is not here")
    add("--timeout", type=_seconds, metavar="SECONDS", help="stop then, and say what is known so far")
    add("--allow-network", action="store_true", help="let made-up values reach the network")
    add("--allow-writes", action="store_true", help="let made-up values reach files and the network")
    add("--format", choices=["text", "json"], default="text", help="default: text")
    add("--output", type=Path, metavar="DIR", help="keep the trace there, in a folder for each if several")
    program.add_arguments(parser)
    parser.epilog = "Exits with 0 if it fits all the hardware, 1 if it does not, and 2 if that is unclear."


def _numbers(text: str) -> range:
    match = re.fullmatch(r"(\d{1,12})\.\.(\d{1,12})(?::(\d{1,12}))?", "".join(text.split()))
    if not match or int(match[1]) > int(match[2]) or int(match[3] or 1) < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a range of whole numbers, such as 8..512 or 8..512:8"
        )
    return range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))


def _trips(text: str) -> GivenTrips:
    match = re.fullmatch(r"(?:(.+):(\d{1,9})=)?(\d{1,12})", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of trips, such as 40 or solve.py:12=40")
    return GivenTrips(int(match[3]), os.path.normpath(match[1]) if match[1] else "", int(match[2] or 0))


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
    command = program.command(args, "jaxplace fit --as h100x8 train.py")
    targets = _targets(args)
    if args.largest and args.cheapest:
        raise JaxplaceError("--cheapest and --largest are two searches. Give one at a time.")
    if args.largest and not any("{}" in argument for argument in command[2:]):
        raise JaxplaceError("--largest needs {} among the program's arguments, as in: train.py --batch {}")
    wants_patch = args.diff or args.fix
    if wants_patch and (args.largest or args.cheapest or len(targets) > 1):
        raise JaxplaceError(
            "--diff and --fix find a patch for one program on one hardware. Name one in --as, and leave "
            "out --largest and --cheapest."
        )
    started = time.time()
    prices = _config.prices(args.price)
    deadline = time.monotonic() + (args.timeout or math.inf)
    options = trial.Options(
        args.steps,
        args.allow_writes,
        deadline,
        effort=_effort(),
        allow_network=args.allow_network,
        trips=args.trips,
    )
    options.data = _config.data(args.data)
    traces = {}

    def answer(hardware: Hardware) -> Verdict:
        if args.cheapest:
            print(f"jaxplace: trying {hardware.name}", file=sys.stderr, flush=True)
        has_own_folder = args.cheapest or len(targets) > 1
        output = args.output and args.output.absolute() / (hardware.name if has_own_folder else "")
        attempt = functools.partial(_attempt, options, prices, command, hardware, output)
        result = largest.search(args.largest, attempt) if args.largest else attempt(None)
        traces[hardware] = output / str(result.search.shown) if output and result.search else output
        return result

    if args.cheapest:
        results = cheapest.search(list(dict.fromkeys(target.chip for target in targets)), prices, answer)
    else:
        results = list(map(answer, targets))
    if wants_patch:

        def dry_run(hardware: Hardware, command: list[str], sources: Mapping[str, bytes]) -> Verdict:
            return _dry_run(trial.Subject(command, sources, is_quiet=True), hardware, options, prices)

        results = [fit_fixes.find_patch(args, results[0], command, dry_run, prices, started)]
        if args.output and any(fix.applied for fix in results[0].fixes):  # The trace must be the new one too.
            trial.run(trial.Subject(command, is_quiet=True), targets[0], options, traces[targets[0]])
    else:
        results = [offers.untried(result, command) for result in results]
    if args.output:
        ran = [result for result in results if not result.projected_from]
        folders = [traces[each.hardware] for each in ran]
        answers.save(args.output.absolute(), verdicts.as_json(ran), folders, cheapest_first=args.cheapest)
    if args.format == "json":
        sys.stdout.write(verdicts.as_json(results))
    else:
        print(file=sys.stderr)
        blocks = verdicts.cheapest_blocks(results) if args.cheapest else verdicts.blocks(results)
        text.print_blocks(blocks, sys.stderr if args.diff else sys.stdout)  # A patch must stand alone.
    if args.cheapest:
        return cheapest.status(results)
    if any(result.fits is False for result in results):
        return 1
    return 0 if all(result.fits for result in results) else 2


def _targets(args: argparse.Namespace) -> list[Hardware]:
    if args.hardware is not None:
        names = [name for name in args.hardware.split(",") if name.strip()] or [args.hardware]
        return list(dict.fromkeys(map(_config.hardware, names)))
    if not args.cheapest:
        raise JaxplaceError("Name the hardware, as in --as h100x8, or search for some with --cheapest.")
    return [Hardware(chip) for chip in _config.chips().values() if chip.platform == "gpu"]


def _dry_run(
    subject: trial.Subject,
    hardware: Hardware,
    options: trial.Options,
    prices: dict[str, Price],
    output: Path | None = None,
) -> Verdict:
    done = trial.run(subject, hardware, options, output)
    verdict = judging.judge(hardware, done)
    return timing.add_to(verdict, done.recording, prices)


def _attempt(
    options: trial.Options,
    prices: dict[str, Price],
    command: list[str],
    hardware: Hardware,
    output: Path | None,
    number: int | None,
) -> Verdict:
    if number is not None:
        command = [*command[:2], *(argument.replace("{}", str(number)) for argument in command[2:])]
        output = output and output / str(number)
        print(f"jaxplace: trying {number} on {hardware.name}", file=sys.stderr, flush=True)
    verdict = _dry_run(trial.Subject(command), hardware, options, prices, output)
    if number is not None:
        answer = {True: "fits", False: "does not fit", None: "could not tell"}[verdict.fits]
        print(f"jaxplace: {number} {answer}: {format_size(verdict.peak_bytes)}", file=sys.stderr, flush=True)
    return verdict
