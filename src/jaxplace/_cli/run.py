"""`jaxplace run`: runs a program in a real `python`, records it, and prints the report."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import Any

from jaxplace._cli import supervisor
from jaxplace._errors import JaxplaceError
from jaxplace._observe import job, session, simulator
from jaxplace._place import processes
from jaxplace._sizes import parse_size
from jaxplace._trace import folder
from jaxplace._trace.findings import find
from jaxplace._trace.model import Recording


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "jaxplace run [options] (script.py | -m module) [args ...]"
    add = parser.add_argument
    add("--simulate", action="store_true", help="use a stand-in accelerator on the CPU")
    add("--devices", type=_count, metavar="N", help="how many stand-ins each process has; implies --simulate")
    add("--memory", type=_size, metavar="SIZE", help="each stand-in's memory, as 16GiB; implies --simulate")
    add("--processes", type=_count, metavar="N", help="run N local processes as one jax.distributed job")
    add("--repair", action="store_true", help="make JAX's own default_device and device= behave as ours")
    add("--strict", action="store_true", help="exit with 1 on any finding, or 2 if nothing could be checked")
    add("--output", default="jaxplace-trace", metavar="DIR", help="the trace's folder (default: %(default)s)")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def execute(args: argparse.Namespace) -> int:
    command, output, run = _command(args), Path(args.output).absolute(), session.new_run()
    folder.prepare(output)
    if not os.access(output, os.W_OK):
        raise JaxplaceError(f"{output} is not writable. Choose another folder with --output.")
    if args.processes is None:
        status = supervisor.run_one(command, _environment(args, output, run))
    else:
        from jaxplace._jax import distributed

        services = [distributed.serve(args.processes) for _ in ("the host", "the stand-in")]
        membership = {"processes": args.processes, "coordinators": [address for address, _ in services]}
        members = [membership | {"index": index} for index in range(args.processes)]
        status = supervisor.run_job(command, [_environment(args, output, run, member) for member in members])

    from jaxplace._report import text

    recording = folder.load(output, run) if output.exists() else Recording([])
    print(file=sys.stderr)
    if recording.processes:
        text.show(recording, sys.stderr, folder=args.output)
    else:
        print(f"jaxplace: no trace reached {output}. Is the disk full, or was it removed?", file=sys.stderr)
    if status < 0:
        return _die_by(-status)
    return status or (_verdict(recording) if args.strict else 0)


def _command(args: argparse.Namespace) -> list[str]:
    if args.module:
        return [sys.executable, "-m", *args.module, *args.script]
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise JaxplaceError("Nothing to run. Give a script, or -m and a module: jaxplace run train.py")
    if script[0] != "-" and not os.path.exists(script[0]):
        hint = " Leave out `python`." if script[0].startswith("python") else ""
        raise JaxplaceError(f"Can't open file {script[0]!r}: it does not exist.{hint}")
    return [sys.executable, *script]


def _environment(
    args: argparse.Namespace, output: Path, run: str, membership: dict[str, Any] | None = None
) -> dict[str, str]:
    base, inheritance = dict(os.environ), processes.Inheritance()
    if args.simulate or args.devices or args.memory is not None:
        simulator.forget_platforms(base)
        inheritance[simulator.__name__] = simulator.describe(args.devices, args.memory, "gpu")
    recording: dict[str, Any] = {"folder": str(output), "run": run}
    if membership:
        inheritance[job.__name__], recording["rank"] = membership, membership["index"]
    inheritance[session.__name__] = [recording]
    if args.repair:
        inheritance["jaxplace._repair"] = True
    return processes.environment(base, inheritance)


def _verdict(recording: Recording) -> int:
    if find(recording):
        return 1
    had_accelerator = recording.saw_accelerator or any(process.simulated for process in recording.processes)
    if had_accelerator and recording.complete and not recording.problems:
        return 0
    print("jaxplace: --strict cannot vouch for this run; see above.", file=sys.stderr)
    return 2


def _die_by(number: int) -> int:
    """End as the program did, so that a shell or a scheduler sees the same signal."""
    sys.stdout.flush()
    sys.stderr.flush()
    if number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    return 128 + number
