"""Follows a page of the manual as a reader would, and compares what it shows with what is printed."""

import re
import shlex

from support import ROOT, command

FOLDERS = ("", "docs", "examples/finetune")
PAGES = {str(p.relative_to(ROOT)): p for folder in FOLDERS for p in sorted((ROOT / folder).glob("*.md"))}
_FIGURE = re.compile(r"[\d.,]+ (?:[KMGT]iB|B|ms|s|h|days)\b|\$[\d,]+(?= )")


def blocks(page):
    """The language and text of each fenced block, and whether it comes straight after another."""
    found = re.finditer(r"(?<=\n)```(\w+)\n(.*?)```", text := PAGES[page].read_text(), re.DOTALL)
    return [(block[1], block[2], text[: block.start()].endswith("```\n\n")) for block in found]


def assert_shows(shown, printed, exact=True):
    """`...` stands for any text. Unless `exact`, figures and certainty may differ, as between compilers."""
    printed = printed if exact else printed.replace("probably ", "")
    shown, printed = (
        " ".join((text if exact else _FIGURE.sub("#", text)).split()) for text in (shown, printed)
    )
    assert re.search(".*?".join(re.escape(part.strip()) for part in shown.split("...")), printed), printed


def sessions(console):
    """The arguments of each `$ jaxplace` line, and the output that is shown below it."""
    for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", console, re.MULTILINE):
        program, *arguments = shlex.split(line, comments=True)
        if program == "jaxplace":
            yield arguments, shown


def follow(page, folder, skip=None):
    """Run each command that lacks the argument `skip`. Yields the shown output and the process."""
    for language, text, _ in blocks(page):
        for arguments, shown in sessions(text) if language == "console" else ():
            if skip not in arguments:
                process = command(*arguments, cwd=folder, check=False, timeout=None)
                assert_shows(shown, process.stdout + process.stderr, exact=False)
                yield shown, process
