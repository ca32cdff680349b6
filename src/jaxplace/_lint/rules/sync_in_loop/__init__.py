"""Finds a loop that reads a value from the device in every pass, only to log it.

A match is one of the `reads`, of a value from one of the `producers`, that one of the `loops` runs in every
pass. It is dropped if `fates` shows that the host needs the value, or if one of the `exemptions` applies.
"""

import ast
import bisect
import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._lint import api
from jaxplace._lint.outcomes import Match
from jaxplace._lint.rules.sync_in_loop import fates
from jaxplace._lint.rules.sync_in_loop.asserts import fix_assert
from jaxplace._lint.rules.sync_in_loop.exemptions import is_exempt, stays_on_cpu
from jaxplace._lint.rules.sync_in_loop.fates import Fate
from jaxplace._lint.rules.sync_in_loop.loops import counts_steps, jitted_calls, loops_running, outside_leaves
from jaxplace._lint.rules.sync_in_loop.producers import producer_of, unknown_producer
from jaxplace._lint.rules.sync_in_loop.reads import possible_reads
from jaxplace._lint.values import TREE_MAPS, is_test_file
from jaxplace._source.module import Module
from jaxplace._source.tree import end, last_name, start

_LOG_NAME = re.compile("loss|metric|hist|log|acc|err", re.IGNORECASE)


class _Read(NamedTuple):
    """One read of a device's value that a loop makes in every pass."""

    node: ast.expr | ast.stmt
    what: str  # The words for it in a message.
    place: ast.AST  # Where the loop runs it: `node`, or the call of the function that holds it.
    fate: Fate
    producer: ast.AST  # The call that computed the value.


def check(module: Module) -> Iterator[Match]:
    if is_test_file(module) or stays_on_cpu(module):
        return
    by_loop = collections.defaultdict(list)
    for node, what, value in possible_reads(module):
        for loop, place in loops_running(module, node):
            producer = producer_of(module, value) or unknown_producer(module, node, value)
            within = loop if place is node else module.function(outside_leaves(module, node))
            if (
                producer
                and module.contains(within, producer)
                and not is_exempt(module, loop, place, producer)
            ):
                by_loop[loop].append(_Read(node, what, place, _fate(module, node), producer))
    found = {
        read.node: (read, loop) for loop, reads in by_loop.items() for read in _stalls(module, loop, reads)
    }
    for node, (read, loop) in found.items():
        fix = fix_assert(module, node) if isinstance(node, ast.Assert) else None
        yield Match(
            node,
            f"{read.what} makes the host wait for the accelerator in every pass of the loop.",
            fix,
            doubtful=_is_doubtful(module, loop, read),
        )


def _is_doubtful(module: Module, loop: ast.AST, read: _Read) -> bool:
    """Return whether a match is of a kind that is too often wrong to be reported by default."""
    if api.returns_array(module.callee(read.producer)) and not jitted_calls(module, loop):
        return True  # With no compiled step in sight, this is more often a loop over leaves or chunks.
    return any(_goes_in_a_table(module, use) for use in module.uses(read.node))


def _goes_in_a_table(module: Module, value: ast.AST) -> bool:
    """Return whether a value fills a matrix or a record, which is mostly the host's own work."""
    statement = module.statement(value)
    owner = module.parent(value)
    if isinstance(owner, ast.Dict):
        call = module.parent(owner)
        return not isinstance(call, ast.Call) or last_name(call.func) == "append"
    if not isinstance(statement, ast.Assign) or not isinstance(cell := statement.targets[0], ast.Subscript):
        return False
    # `losses[step] = ...` is a log, as `losses.append(...)` is.
    return not (isinstance(cell.slice, ast.Name) and _LOG_NAME.search(last_name(cell.value)))


def _stalls(module: Module, loop: ast.AST, reads: list[_Read]) -> Iterator[_Read]:
    """Yield the first read after each step, unless the loop needs some value and so has to wait anyway."""
    if any(read.fate is not Fate.LOGGED for read in reads):
        return
    steps = sorted(map(end, jitted_calls(module, loop)))
    if not steps and not counts_steps(module, loop):
        reads = [r for r in reads if r.place is not r.node or module.callee(r.node) == "jax.device_get"]
    firsts: dict[object, _Read] = {}
    for read in sorted(reads, key=lambda read: (start(read.place), start(read.node))):
        step = bisect.bisect_right(steps, end(module.statement(read.place)))
        # A read inside a helper function is grouped by the call of that function.
        group = step if read.place is read.node else read.place
        firsts.setdefault(group, read)
    yield from firsts.values()


def _fate(module: Module, node: ast.AST) -> Fate:
    """Return whether a read is only logged. Storing a number is logging; storing an array offloads it."""
    found = fates.of(module, node)
    function = getattr(node, "func", node)
    if isinstance(node, ast.Call) and module.callee(node) in TREE_MAPS:
        function = node.args[0]
    is_number = last_name(function) in ("float", "int", "item")
    if Fate.NEEDED in found or (Fate.STORED in found and not is_number):
        return Fate.NEEDED
    return Fate.LOGGED
