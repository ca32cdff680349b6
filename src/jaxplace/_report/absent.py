"""Puts into words what data a dry run was told of, and what it lacked."""

import re
import shlex
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from jaxplace._model import declarations, events
from jaxplace._model.recording import Recording
from jaxplace._report.text import line, paragraph

_LONGEST_SHAPES = 200  # Characters. A checkpoint's may run to pages.
_QUOTES = "'\""
_PLACEHOLDERS = {
    "N": "a count, such as 9e9",
    "LENGTH": "the longest length",
    "DTYPE": "a type, such as float32",
    "SHAPE": "sizes, such as 256,224,224,3",
    "SHAPES": "the value, such as (float32[256,784], int32[256]), or 5004 * {x: int32[8,512]} for a loader",
    "COLUMN": "each key's name",
    "VOCABULARY": "the number of tokens",
}
# The packages whose names on PyPI are not their modules'.
_PACKAGES = {"PIL": "pillow", "cv2": "opencv-python", "yaml": "pyyaml", "sklearn": "scikit-learn"}
_PACKAGES |= {"absl": "absl-py", "orbax": "orbax-checkpoint", "hydra": "hydra-core"}
_PACKAGES |= {"dotenv": "python-dotenv", "tree": "dm-tree", "haiku": "dm-haiku", "skimage": "scikit-image"}


def cause(recording: Recording) -> str:
    """Return sentences to follow a crash's reason, if the program lacked data or a package."""
    for _, missing in recording.tallies(events.MissingPackage):
        module = missing.event.module
        if "." in module:
            return f" It needs {module}. Install the package or the release that has that module."
        return (
            f" It needs the package {module}. Install that beside jaxplace, probably with `pip install "
            f"{_PACKAGES.get(module, module)}`, or put it on PYTHONPATH if it is your own."
        )
    for _, tally in recording.tallies(events.MissingData):
        message = tally.event.message
        return f" {message}{'' if message.rstrip(_QUOTES).endswith('.') else '.'}"
    return ""


def blocks(declared: Sequence[str]) -> Iterator[RenderableType]:
    """Yield the flags to add, each whole on its line, and what their placeholders stand for."""
    if declared:
        yield paragraph("To go on without the data, declare its shapes:")
    yield from (line("    ", (flag, "bold")) for flag in flags(declared))
    if sentence := blanks(declared):
        yield paragraph(sentence)


def flags(declared: Sequence[str]) -> list[str]:
    """Return the flag for each declaration. It is always in quotes, for what the user fills in."""
    return ["--data " + (shlex.quote(each) if "'" in each else f"'{each}'") for each in declared]


def blanks(declared: Sequence[str]) -> str:
    """Return a sentence on what to put in place of the declarations' placeholders, if they have any."""
    words = {word for each in declared for word in re.findall(r"\w+", each.rpartition("=")[2])}
    found = [f"{word} with {meaning}" for word, meaning in _PLACEHOLDERS.items() if word in words]
    return f"Replace {'; '.join(found)}." if found else ""


def describe(event: events.DataServed | events.DataDeclared) -> str:
    """Return the remark on a declaration that was used, or on one that never was."""
    if isinstance(event, events.DataDeclared) and not event.is_required:
        return f"{event.name} is declared in pyproject.toml, and this run did not ask for it."
    if isinstance(event, events.DataDeclared):
        path, function = (example.partition("=")[0] for example in declarations.EXAMPLES)
        return (
            f"--data {event.name} matched nothing that the program read or called. Name a path from this "
            f"folder, as {path} or 'data/*.npy', or a function with its module, as {function}. Leave "
            "it out if you have declared the function that would use it."
        )
    shapes = event.shapes[:_LONGEST_SHAPES] + "..." * (len(event.shapes) > _LONGEST_SHAPES)
    message = f"{event.name} is declared as {shapes}. Its values are made up, and it takes no time to load."
    if re.search(r"\btokeni[sz]er\b", event.shapes, re.IGNORECASE):
        message += " It gives a token for every four characters."
    return message
