"""`jaxplace run`: runs a program in a real `python`, records it, and prints the report."""

import argparse
import os
import sys
from pathlib import Path

from jaxplace._cli import program
from jaxplace._cost.doubts import doubts
from jaxplace._errors import JaxplaceError
from jaxplace._findings import find
from jaxplace._model.recording import Recording
from jaxplace._runtime import children, supervisor
from jaxplace._simulate import job, simulator
from jaxplace._sizes import parse_size
from jaxplace._trace import comparison, folder, summary
from jaxplace._watch import session


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "jaxplace run [options] (script.py | -m module) [args ...]"
    add = parser.add_argument
    add("--simulate", action="store_true", help="use a stand-in accelerator on the CPU")
    add("--as", dest="hardware", help="make the stand-in pass for this, as h100x8; implies --simulate")
    add(
        "--devices",
        type=program.count,
        metavar="N",
        help="how many stand-ins each process has; implies --simulate",
    )
    add("--memory", type=_size, metavar="SIZE", help="each stand-in's memory, as 16GiB; implies --simulate")
    add(
        "--processes",
        type=program.count,
        metavar="N",
        help="run N local processes as one jax.distributed job",
    )
    add("--repair", action="store_true", help="make JAX's own default_device and device= behave as ours")
    gate = parser.add_mutually_exclusive_group().add_argument
    gate("--strict", action="store_true", help="exit with 1 on any finding, or 2 if nothing could be checked")
    gate("--baseline", type=Path, metavar="FILE", help="exit with 1 only on what is new or worse than this")
    add("--output", default="jaxplace-trace", metavar="DIR", help="the trace's folder (default: %(default)s)")
    program.add_arguments(parser)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def execute(args: argparse.Namespace) -> int:
    command = program.command(args, "jaxplace run train.py")
    output = Path(args.output).absolute()
    run = folder.new_run()
    if args.hardware is not None:
        simulator.describe(args.devices, args.memory, "gpu", args.hardware)  # Before an old trace is cleared.
    if args.processes is not None:
        job.require_possible(args.processes, _simulates(args))
    known = args.baseline and summary.read(args.baseline)
    folder.prepare(output)
    if not os.access(output, os.W_OK):
        raise JaxplaceError(f"{output} is not writable. Choose another folder with --output.")
    if args.processes is None:
        status, pid = supervisor.run_one(command, _environment(args, session.Order(str(output), run)))
    else:
        from jaxplace._jax import distributed

        services = [distributed.serve(args.processes) for _ in ("the host", "the stand-in")]
        addresses = [address for address, _ in services]
        environments = [
            _environment(
                args, session.Order(str(output), run, index), job.part(index, args.processes, addresses)
            )
            for index in range(args.processes)
        ]
        status, pid = supervisor.run_job(command, environments)
    if status:
        folder.note_exit(output, run, pid, status)

    from jaxplace._report import baseline, changes, text  # Only now, so that the program starts sooner.

    recording = folder.load(output, run) if output.exists() else Recording([])
    print(file=sys.stderr)
    if recording.processes:
        text.show(recording, sys.stderr, folder=args.output)
    else:
        print(f"jaxplace: no trace reached {output}. Is the disk full, or was it removed?", file=sys.stderr)
    if status < 0:
        return program.die_by(-status)
    if known and not status:
        result = comparison.compare(known, baseline.summarise(recording))
        print(f"\n{changes.as_text(result)}", end="", file=sys.stderr)
        return result.status
    if args.strict and not status:
        return _strict_status(recording)
    return status


def _simulates(args: argparse.Namespace) -> bool:
    """Return whether any flag asks for the stand-in."""
    return bool(args.simulate or args.hardware is not None or args.devices or args.memory is not None)


def _environment(
    args: argparse.Namespace, order: session.Order, member: children.Inheritance | None = None
) -> dict[str, str]:
    """Return the environment in which a child is watched, and is simulated or repaired if asked.

    `member` makes it one process of a distributed job.
    """
    base = dict(os.environ)
    parts = [member, session.part(order)]
    if args.repair:
        parts.append(children.REPAIR)
    if _simulates(args):
        simulator.forget_platforms(base)
        settings = simulator.describe(args.devices, args.memory, "gpu", args.hardware)
        parts.insert(0, simulator.part(settings, settings))
    return children.environment(base, list(filter(None, parts)))


def _strict_status(recording: Recording) -> int:
    """Return the exit status of `--strict`: 1 for a finding, or 2 if the run proves nothing."""
    if find(recording):
        return 1
    if recording.processes and not doubts(recording):
        return 0
    print("jaxplace: --strict cannot vouch for this run; see above.", file=sys.stderr)
    return 2
