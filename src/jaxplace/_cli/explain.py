"""`jaxplace explain`: prints a finding's entry from the catalogue."""

import argparse
import difflib

from jaxplace._errors import JaxplaceError
from jaxplace._findings import RULES
from jaxplace._report import manual


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a finding's name; without one, list them")


def execute(args: argparse.Namespace) -> int:
    if args.name is None:
        print(*(f"{rule.name:<26} {rule.summary}" for rule in RULES.values()), sep="\n")
        return 0
    name = args.name.strip().lower().replace("_", "-")
    if name not in RULES:
        nearest = difflib.get_close_matches(name, RULES, n=1, cutoff=0.4)
        guess = f"Did you mean {nearest[0]}? " if nearest else ""
        raise JaxplaceError(
            f"There is no finding named {args.name!r}. {guess}The findings are {', '.join(RULES)}."
        )
    print(manual.entry(RULES[name]), end="")
    return 0
