"""`jaxplace lint`: finds placement faults in source files, and fixes some."""

import argparse
import io
import os
import sys
from pathlib import Path

from jaxplace._config import ConfigError, rule_names
from jaxplace._lint.batch import check_all
from jaxplace._lint.check import Job
from jaxplace._lint.files import Finder
from jaxplace._lint.formats import FORMATS
from jaxplace._lint.outcomes import Outcome
from jaxplace._source import patches
from jaxplace._text import plural, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", default=["."], metavar="PATH", help="files, notebooks or folders (default: .)")
    add("--fix", action="store_true", help="apply the safe fixes")
    add("--unsafe-fixes", action="store_true", help="with --fix or --diff, also those that need a review")
    add("--diff", action="store_true", help="print the fixes as a patch, and write nothing")
    add("--format", choices=list(FORMATS), default="text", help="default: text")
    add(
        "--select",
        action="append",
        metavar="RULES",
        help="only these, with their doubtful parts too: names with commas, or ALL",
    )
    add("--ignore", action="append", metavar="RULES", help="do not check these")
    add("--force-exclude", action="store_true", help="apply `exclude` even to the paths that are named")
    parser.epilog = "Exits with 0 if clean, 1 with findings, and 2 if anything could not be checked."


def execute(args: argparse.Namespace) -> int:
    if args.diff and args.format != "text":
        raise ConfigError(f"--diff prints a patch, so it cannot be combined with --format {args.format}.")
    selected = rule_names(",".join(args.select or ()).split(","), "--select")
    ignored = rule_names(",".join(args.ignore or ()).split(","), "--ignore")
    finder = Finder()
    jobs = []
    for path in finder.find(args.paths, args.force_exclude):
        config = finder.config(path.parent)
        wanted = selected if args.select else config.rules
        rules = wanted - ignored - config.ignored_in(path)
        is_selected = bool(args.select) or config.selects
        jobs.append(Job(path, _shown(path), rules, args.fix, args.unsafe_fixes, args.diff, is_selected))
    outcomes = check_all(jobs) + [Outcome(_shown(p), error=why) for p, why in finder.unreadable.items()]

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not outcomes and not args.force_exclude:
        _tell("warning", "found no Python files or notebooks.")
    for outcome in outcomes:
        for warning in outcome.warnings:
            _tell("warning", f"{outcome.file}: {warning}")
        if outcome.error:
            _tell("error", f"{outcome.file}: {outcome.error}")
    show = _show_diff if args.diff else FORMATS[args.format]
    show(outcomes)
    if any(outcome.error for outcome in outcomes):
        return 2
    if args.diff:
        return int(any(outcome.diff for outcome in outcomes))
    return int(any(outcome.findings for outcome in outcomes))


def _shown(path: Path) -> str:
    """Return `path` as the output spells it: relative to the working folder, with forward slashes."""
    return str(path).removeprefix(os.path.join(os.getcwd(), "")).replace(os.sep, "/")


def _tell(level: str, message: str) -> None:
    print(f"jaxplace: {level}: {printable(message)}", file=sys.stderr)


def _show_diff(outcomes: list[Outcome]) -> None:
    patches.show(b"".join(outcome.diff for outcome in outcomes))
    fixed = sum(outcome.fixed for outcome in outcomes)
    left = sum(len(outcome.findings) for outcome in outcomes)
    print(f"Would fix {plural(fixed, 'finding')}, and leave {left:,}.", file=sys.stderr)
