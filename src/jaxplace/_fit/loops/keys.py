"""Names for the places in rewritten code that report to the runtime."""

import ast
import functools
from typing import NamedTuple

from jaxplace._fit.source import modules
from jaxplace._fit.source.modules import Span, span_of
from jaxplace._model.sites import Site
from jaxplace._runtime import stack

Key = str  # A `Location`, as the constant that rewritten code holds. It still works in a pickled function.

LOOP = "loop"
GENERATOR_LOOP = "generator loop"  # Its body yields, so another loop takes its iterations.
WHILE = "while"
BRANCH = "branch"
ASSERT = "assert"
COUNTER = "counter"
APPEND = "append"
PERIODIC = ("%", "//")  # The other kinds are the comparison operators, and "in".


class Location(NamedTuple):
    kind: str
    file: str
    span: Span

    @property
    def line(self) -> int:
        return self.span[0]


def create(kind: str, file: str, node: ast.expr | ast.stmt) -> Key:
    return "|".join([kind, *map(str, span_of(node)), file])


def variant(key: Key, modulus: object) -> Key:
    """Return a key for one of the moduli that a shared function such as `is_due(step, period)` is given."""
    return f"{key}\0{modulus}"


@functools.cache
def parse(key: Key) -> Location:
    kind, line, column, end_line, end_column, file = key.partition("\0")[0].split("|", 5)
    return Location(kind, file, (int(line), int(column), int(end_line), int(end_column)))


def node(key: Key) -> ast.expr | ast.stmt | None:
    """Return the syntax at a place, as the user wrote it."""
    _, file, span = parse(key)
    return modules.of_file(file).at(span)


@functools.cache
def site(key: Key) -> Site:
    return stack.at(parse(key).file, parse(key).line)
