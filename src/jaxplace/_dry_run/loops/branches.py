"""Forces a branch once, when skipping iterations cannot bring a loop to it.

That is so when its test depends on a clock, on chance, on data, or on a counter that lives on the device.
"""

import ast
import builtins
from collections.abc import Iterator
from types import FrameType

from jaxplace._dry_run.loops import keys
from jaxplace._dry_run.loops.doubts import doubts
from jaxplace._dry_run.loops.history import History
from jaxplace._dry_run.loops.keys import Key
from jaxplace._dry_run.loops.state import process, thread
from jaxplace._dry_run.source import modules, work
from jaxplace._model.events import Assumption
from jaxplace._runtime import stack

_FORCED = "This branch was taken once by force, as a dry run cannot tell when the loop would come to it."


def unreachable(loop: Key, history: History) -> dict[Key, bool]:
    """Return the branches that stay in a loop and that no skip would reach, each with its untaken side."""
    return {key: side for key, side in _unreachable_sides(loop, history) if exit_side(loop, key) is None}


def unreachable_exits(loop: Key, history: History, frame: FrameType) -> dict[Key, bool]:
    """Return the ways out of a loop that no skip would reach, and that use the accelerator as they leave."""
    found = {}
    for key, side in _unreachable_sides(loop, history):
        node = keys.node(key)
        if side is exit_side(loop, key) and isinstance(node, ast.If):
            block = node.body if side else node.orelse
            if work.uses_accelerator(block, stack.visible(frame)):
                found[key] = side
    return found


def _unreachable_sides(loop: Key, history: History) -> Iterator[tuple[Key, bool]]:
    """Yield each side of a loop's branches that has not been taken, and whose test cannot be predicted."""
    for key in history.branches:
        for side in (True, False):
            if (key, side) not in process.sides_taken and _is_unpredictable(loop, key, history):
                yield key, side


def _is_unpredictable(loop: Key, key: Key, history: History) -> bool:
    """Return whether a branch may be taken at some iteration that skipping cannot aim for."""
    conditions = [history.conditions[one] for one in history.branches[key] if one in history.conditions]
    is_doubtful = doubts.source_of_test(key)
    for condition in conditions:
        modulus = condition.latest.right
        if condition.is_stuck:  # As with a counter on the device, which a skip does not move.
            change = condition.next_change(history.index)
            if condition.visits or (change is not None and change < (history.length or change + 1)):
                return True
        elif condition.is_periodic and (
            condition.latest.left is None or (is_doubtful and not condition.period)
        ):
            if history.length is None or not isinstance(modulus, int) or modulus <= history.length:
                return True
        elif not is_doubtful and (condition.latest.left is None or condition.regularity < 0):
            return True
    return not conditions and not is_doubtful and _asks_other_code(loop, key)


def _asks_other_code(loop: Key, key: Key) -> bool:
    """Return whether a branch's test passes a loop's variable to code that was not rewritten."""
    branch = keys.node(key)
    loop_node = keys.node(loop)
    if not isinstance(branch, ast.If) or loop_node is None:
        return False
    changing = {name.id for name in modules.stored_names(loop_node)}
    calls = (node for node in ast.walk(branch.test) if isinstance(node, ast.Call))
    foreign = (call for call in calls if not hasattr(builtins, getattr(call.func, "id", "")))
    return any(getattr(argument, "id", "") in changing for call in foreign for argument in call.args)


def exit_side(loop: Key, key: Key) -> bool | None:
    """Return the side of a branch that leaves this very loop, if it has one."""
    branch = keys.node(key)
    if branch is keys.node(loop):
        return False
    if not isinstance(branch, ast.If) or keys.module(key).loop_of(branch) is not keys.node(loop):
        return None
    if work.leaves_loop(branch.body):
        return True
    return False if work.leaves_loop(branch.orelse) else None


def force(key: Key, side: bool, frame: FrameType) -> bool:
    """Return the side to take of a branch that is marked to be forced, given the side that its test chose.

    It is forced only if that leaves the loop, or runs the user's work on the accelerator.
    """
    wanted = thread.forced.pop(key)
    node = keys.node(key)
    if wanted == side or not isinstance(node, ast.If | ast.While | ast.IfExp):
        return side
    block = keys.module(key).side_of(node, wanted)
    if isinstance(node, ast.While) or work.leaves_loop(block):
        return wanted
    is_users = stack.owner(keys.parse(key).file) is stack.Owner.USER
    if not is_users or work.ends_abruptly(block) or not work.uses_accelerator(block, stack.visible(frame)):
        return side
    if process.accelerator is not None:
        process.accelerator.record(Assumption(keys.site(key), _FORCED))
    thread.iteration.is_unusual = True
    return wanted
