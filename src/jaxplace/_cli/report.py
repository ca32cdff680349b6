"""`jaxplace report`: shows a recorded run again."""

import argparse
import importlib
import sys
from pathlib import Path

from jaxplace._trace import folder

_RENDERERS = {"text": "text", "json": "data", "html": "html", "perfetto": "perfetto"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder that `jaxplace run` wrote")
    parser.add_argument("--format", choices=_RENDERERS, default="text", help="default: text")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write there, not to standard output")


def execute(args: argparse.Namespace) -> int:
    recording = folder.load(args.folder)
    renderer = importlib.import_module(f"jaxplace._report.{_RENDERERS[args.format]}")
    if args.output is None and args.format == "text":
        renderer.show(recording, sys.stdout)
        return 0
    content = renderer.render(recording).encode(errors="backslashreplace")
    if args.output is None:
        sys.stdout.buffer.write(content)
    elif args.output.name.endswith(folder.SUFFIX):
        raise OSError(
            f"{args.output} is named like part of a trace, so it was left alone. Choose another name."
        )
    else:
        args.output.write_bytes(content)
    return 0
