"""`jaxplace report`: shows a recorded run again."""

import argparse
import re
import sys
from pathlib import Path

from jaxplace._errors import JaxplaceError
from jaxplace._model.recording import Recording
from jaxplace._report import baseline, data, live, perfetto, text
from jaxplace._trace import answers, folder, windows

_FORMATS = ("text", "json", "html", "perfetto", "baseline")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="the folder that `jaxplace run` or `fit --output` wrote"
    )
    parser.add_argument("--format", choices=_FORMATS, default="text", help="default: text")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write there, not to standard output")
    parser.add_argument("--steps", type=_steps, metavar="FROM:TO", help="only these steps, counted from 1")
    parser.add_argument("--live", action="store_true", help="follow a run until it ends")


def _steps(text: str) -> tuple[int, int | None]:
    """Parse `FROM:TO` as the first and the last step. The last is None for the run's end."""
    match = re.fullmatch(r"([0-9]{0,15}):([0-9]{0,15})", re.sub(r"[\s_,]", "", text))
    if match:
        first = max(1, int(match[1] or 1))
        last = int(match[2]) if match[2] else None
        if last is None or last >= first:
            return first, last
    raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps, such as 100:200, 100: or :10")


def _follow(args: argparse.Namespace) -> int:
    if args.format != "text" or args.output or args.steps:
        raise JaxplaceError("--live shows the whole run as text. Leave out --format, --output and --steps.")
    try:
        live.follow(Path(args.folder), sys.stdout)
    except KeyboardInterrupt:
        return 130
    return 0


def _render(form: str, recording: Recording, results: list[answers.Answer]) -> str:
    if form == "html":
        from jaxplace._report import html  # Only this format needs Jinja, which is slow to import.

        return html.render(recording, results)
    if form == "text":
        return text.render(recording, answers.detailed(results))
    return {"json": data.render, "perfetto": perfetto.render, "baseline": baseline.render}[form](recording)


def execute(args: argparse.Namespace) -> int:
    if args.live:
        return _follow(args)
    place = Path(args.folder)
    results = answers.load(place)
    is_page = args.format == "html" and not args.steps
    shown = answers.chosen(results) if is_page else answers.detailed(results)
    if shown:
        place /= shown.trace
    recording = folder.load(place)
    if shown and len(results) > 1 and not is_page:
        recording.notes.append(
            f"This is {shown.hardware}. Each other hardware has a folder in {args.folder}."
        )
    if args.steps:
        recording = windows.window(recording, *args.steps)
        results = []  # A verdict is about the whole run.
    if args.output is None and args.format == "text":
        text.show(recording, sys.stdout, result=answers.detailed(results))
        return 0
    content = _render(args.format, recording, results).encode(errors="backslashreplace")
    if args.output is None:
        sys.stdout.buffer.write(content)
    elif args.output.name.endswith(folder.SUFFIX):
        raise OSError(
            f"{args.output} is named like part of a trace, so it was left alone. Choose another name."
        )
    else:
        args.output.write_bytes(content)
    return 0
