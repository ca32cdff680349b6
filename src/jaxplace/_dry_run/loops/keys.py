"""Keys identify the loops, branches and comparisons of rewritten code when they report to the runtime."""

import ast
import functools
from typing import NamedTuple

from jaxplace._dry_run.source import modules
from jaxplace._dry_run.source.modules import Span, span_of
from jaxplace._model.sites import Site
from jaxplace._runtime import stack

Key = str  # A `Location` as text. Rewritten code holds it as a constant, so its functions still pickle.

LOOP = "loop"
GENERATOR_LOOP = "generator loop"  # Its body yields, so another loop takes its iterations.
WHILE = "while"
BRANCH = "branch"
ASSERT = "assert"
COUNTER = "counter"
APPEND = "append"
PERIODIC = ("%", "//")  # The other kinds are the comparison operators, and "in".


class Location(NamedTuple):
    """What kind of construct a key names, and where it is."""

    kind: str
    file: str
    span: Span


def create(kind: str, file: str, node: ast.expr | ast.stmt) -> Key:
    """Return the key of a node in a file."""
    return "|".join([kind, *map(str, span_of(node)), file])


def variant(key: Key, modulus: object) -> Key:
    """Return a key for one of the moduli that a shared function such as `is_due(step, period)` is given."""
    return f"{key}\0{modulus}"


@functools.cache
def parse(key: Key) -> Location:
    """Return the location that a key names."""
    kind, line, column, end_line, end_column, file = key.partition("\0")[0].split("|", 5)
    return Location(kind, file, (int(line), int(column), int(end_line), int(end_column)))


def module(key: Key) -> modules.Module:
    """Return the syntax tree of the file that a key is in."""
    return modules.of_file(parse(key).file)


def node(key: Key) -> ast.expr | ast.stmt | None:
    """Return the syntax that a key names, as the user wrote it."""
    return module(key).at(parse(key).span)


@functools.cache
def site(key: Key) -> Site:
    """Return the line that a key names, for reports."""
    _, file, span = parse(key)
    return stack.at(file, span[0])
