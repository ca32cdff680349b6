"""Follows a page of the manual as a reader would, and compares what it shows with what is printed."""

import re
import shlex

from support import ROOT, command

FOLDERS = ("", "docs", "examples/finetune")
PAGES = {str(p.relative_to(ROOT)): p for folder in FOLDERS for p in sorted((ROOT / folder).glob("*.md"))}
_FIGURE = re.compile(r"[\d.,]+ (?:[KMGT]iB|B|ms|s)\b")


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


def follow(page, folder):
    """Runs each command, and applies each diff to `train.py`. Yields the shown output and the process."""
    for language, text, _ in blocks(page):
        if language == "diff":
            old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", text, re.MULTILINE)) for sign in "-+")
            source = (folder / "train.py").read_text()
            assert source.count(old) == 1
            (folder / "train.py").write_text(source.replace(old, new))
        for arguments, shown in sessions(text) if language == "console" else ():
            process = command(*arguments, cwd=folder, check=False)
            assert_shows(shown, process.stdout + process.stderr, exact=False)
            yield shown, process
