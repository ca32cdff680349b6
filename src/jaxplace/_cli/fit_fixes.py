"""`jaxplace fit --diff` and `--fix`: searches for a patch, and prints or writes it."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Mapping

from jaxplace import _config
from jaxplace._hardware.chips import Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model.verdict import Remark, Verdict
from jaxplace._search import cheapest, offers
from jaxplace._search.fixing import FixSearch
from jaxplace._source import patches
from jaxplace._source.project import Project

# A dry run on some hardware, of a command, with other content for some of its files.
DryRun = Callable[[Hardware, list[str], Mapping[str, bytes]], Verdict]


def find_patch(
    args: argparse.Namespace,
    verdict: Verdict,
    command: list[str],
    dry_run: DryRun,
    prices: Mapping[str, Price],
    started: float,
) -> Verdict:
    """Return the verdict with its tried fixes. After `--fix` it is the patched program's."""
    if verdict.fits is None:
        print("jaxplace: no fix was tried, as the program could not be sized.", file=sys.stderr)
        return verdict
    project = Project(command[1])
    search = FixSearch(
        verdict, command, project, lambda *run: dry_run(verdict.hardware, *run), args.unsafe_fixes
    )
    search.run()
    best = search.best
    # After Ctrl-C nobody expects their files to change.
    writes = args.fix and bool(best.files) and search.interruption in ("", "--timeout")
    fixes, patch = offers.tried(search, project, applied=writes)
    if writes:
        project.write(best.files, since=started)
        verdict = best.verdict
    if search.interruption:
        remark = Remark("", 0, f"The search for fixes was stopped by {search.interruption}.")
        verdict = dataclasses.replace(verdict, assumptions=[remark, *verdict.assumptions])
    elif patch.fits is False:
        sources = {file: edited.content for file, edited in best.files.items()}
        patch = patch._replace(cheapest=_cheapest(verdict.hardware, command, sources, dry_run, prices))
    if args.diff and args.format == "text":
        patches.show(project.diff(best.files))
    return dataclasses.replace(verdict, fixes=fixes, patch=patch)


def _cheapest(
    hardware: Hardware,
    command: list[str],
    sources: Mapping[str, bytes],
    dry_run: DryRun,
    prices: Mapping[str, Price],
) -> str:
    """Return the name of the cheapest hardware of the same kind that the patched program fits, if any."""

    def attempt(other: Hardware) -> Verdict:
        print(f"jaxplace: trying {other.name}", file=sys.stderr, flush=True)
        return dry_run(other, command, sources)

    chips = [chip for chip in _config.chips().values() if chip.platform == hardware.chip.platform]
    return next((row.hardware.name for row in cheapest.search(chips, prices, attempt) if row.fits), "")
