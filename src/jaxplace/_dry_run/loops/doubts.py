"""Keeps doubtful values from deciding a verdict.

A value is doubtful if it was made up, or if a shortened loop left it. It may not fail a check or end a loop
early. If it decides a shape, or keeps work on the accelerator from running, the dry run cannot tell.
"""

import ast
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from jaxplace._dry_run.loops import keys
from jaxplace._dry_run.loops.keys import Key
from jaxplace._dry_run.loops.state import process
from jaxplace._dry_run.source import flow, modules, work
from jaxplace._dry_run.source.flow import Kind, Reach
from jaxplace._dry_run.source.modules import Span
from jaxplace._model.events import Assumption, Event, Unsized
from jaxplace._model.sites import Line, Site
from jaxplace._runtime import stack

_MOST_REFUSED_EXITS = 10_000  # For each branch, in case its loop does no work and so is never shortened.
_TO_REACH = "Give it as a number, or compute it with NumPy, and it will be sized."
_TO_TAKE = "Take that branch unconditionally once, and it will be sized."


class Source(NamedTuple):
    """Where a doubtful value came from."""

    site: Site
    is_made_up: bool  # Otherwise a shortened loop left it.

    def __str__(self) -> str:
        where = f"{self.site.path or self.site.file}:{self.site.line}"
        if self.is_made_up:
            return f"a value made up at {where}"
        return f"a value from the loop shortened at {where}"


class Doubts:
    """Knows which tests and shapes depend on a doubtful value, and overrules or reports them."""

    def __init__(self) -> None:
        self.tests: dict[tuple[str, Span], Source] = {}  # The tests that a doubtful value decides.
        self._followed: set[object] = set()
        self._shapes: list[Unsized] = []  # They matter once a program is compiled that could have them.
        self._arguments: dict[Line, Unsized] = {}  # They matter if that line compiles a program from them.
        self._untaken: dict[tuple[Key, bool], Unsized | None] = {}
        self._refused_exits: dict[Key, int] = {}

    def note_read(self, frame: FrameType, kind: Kind) -> None:
        """Follow a value that was just made up for the code that `frame` is running."""
        frames = list(_callers(frame))
        signature = kind, *((id(caller.f_code), caller.f_lasti) for caller in frames[:4])
        if not frames or signature in self._followed:
            return
        self._followed.add(signature)
        source = Source(stack.here(frame), is_made_up=True)
        if kind is not Kind.FLOAT and _is_needed_by_jax(frame):
            _record(_decided_shape(source.site, source))
        self._follow_outwards(frames, Reach(returned=kind), source)

    def note_shortened(self, loop: Key, frame: FrameType) -> None:
        """Follow the variables that a loop assigns, which its skipped iterations would have changed."""
        if loop not in self._followed:
            self._followed.add(loop)
            source = Source(keys.site(loop), is_made_up=False)
            reach = reach_of_loop(loop, frame)
            self._note(keys.parse(loop).file, reach, source)
            self._follow_outwards(list(_callers(frame))[1:], reach, source)

    def _follow_outwards(self, frames: list[FrameType], reach: Reach, source: Source) -> None:
        """Follow a value into each caller in turn, for as long as it is returned."""
        for frame in frames:
            file = frame.f_code.co_filename
            module = modules.of_file(file)
            node = module.at(modules.span_in(frame))
            if reach.returned is None:
                return
            if node is not None:
                reach = flow.from_expression(module, node, reach.returned, reach.returned_at)
                self._note(file, reach, source)

    def _note(self, file: str, reach: Reach, source: Source) -> None:
        """Remember the tests, shapes and calls that a doubtful value reaches in one file."""
        for test in reach.tests:
            self.tests.setdefault((file, modules.span_of(test)), source)
        if source.is_made_up or stack.owner(file) is stack.Owner.USER:
            self._shapes += (_decided_shape(stack.at(file, node.lineno), source) for node in reach.shapes)
        if source.is_made_up:
            for call in reach.passed:
                site = stack.at(file, call.lineno)
                self._arguments[site.location] = _decided_shape(site, source)

    def note_new_program(self, site: Site, may_depend_on_arguments: bool) -> None:
        """Report the shapes that doubtful values have decided, now that a program has been compiled.

        Such a shape can only reach the accelerator in a new program, so until then it does not matter.
        """
        while self._shapes:
            _record(self._shapes.pop())
        if may_depend_on_arguments and site.location in self._arguments:
            _record(self._arguments.pop(site.location))

    def source_of_test(self, key: Key) -> Source | None:
        """Return where the doubtful value in a test came from, or None if it has none."""
        _, file, span = keys.parse(key)
        return self.tests.get((file, span))

    def waives(self, key: Key) -> bool:
        """Return whether a check that has failed is to pass anyway, because it checks a doubtful value."""
        if source := self.source_of_test(key):
            _record(Assumption(keys.site(key), f"This check was taken to pass, as it depends on {source}."))
        return source is not None

    def side_to_take(self, key: Key, side: bool, frame: FrameType) -> bool:
        """Return the side of a branch to take, and remember any work on the other."""
        source = self.source_of_test(key)
        node = keys.node(key) if source else None
        if not isinstance(node, ast.If | ast.While | ast.IfExp):
            return side
        file = keys.parse(key).file
        module = modules.of_file(file)
        if isinstance(node, ast.If):
            block = node.body if side else node.orelse
            if self._is_overruled(key, block):
                side = not side
        if (key, not side) not in self._untaken and stack.owner(file) is stack.Owner.USER:
            other = module.side_of(node, not side)
            is_work = not work.raises(other) and work.uses_accelerator(other, stack.visible(frame))
            message = f"Work on the accelerator here did not run, because of {source}. {_TO_TAKE}"
            self._untaken[key, not side] = (
                Unsized(keys.site(key), message, decisive=True) if is_work else None
            )
        return side

    def _is_overruled(self, key: Key, block: list[ast.stmt]) -> bool:
        """Return whether to skip a block in which a doubtful value would end the program or a loop."""
        if work.ends_abruptly(block):
            return self.waives(key)
        module = keys.module(key)
        if not work.leaves_loop(block) or (loop := module.loop_of(block[-1])) is None:
            return False
        if isinstance(block[-1], ast.Return) and isinstance(loop, ast.For) and not module.what_follows(loop):
            return False  # The function has no other way to return a result.
        self._refused_exits[key] = self._refused_exits.get(key, 0) + 1
        return self._refused_exits[key] <= _MOST_REFUSED_EXITS

    def waits_in_vain(self, loop: Key) -> bool:
        """Return whether an idle `while` loop tests a doubtful value that its body never changes."""
        source = self.source_of_test(loop)
        node = keys.node(loop) if source else None
        if not isinstance(node, ast.While):
            return False
        tested = {name.id for name in ast.walk(node.test) if isinstance(name, ast.Name)}
        if tested & {name.id for name in modules.stored_names(node)}:
            return False
        _record(Unsized(keys.site(loop), f"This loop waits for {source} to change, so it was left.", True))
        return True

    def conclude(self) -> None:
        """Record the work that was still not run when the program ended."""
        for side, unsized in self._untaken.items():
            if unsized and side not in process.sides_taken:
                _record(unsized)


def reach_of_loop(loop: Key, frame: FrameType) -> Reach:
    """Return what a loop's variables decide after it. Its counters stay exact, so they are left out."""
    node = keys.node(loop)
    if not isinstance(node, modules.Loop):
        return Reach()
    exact = {ast.unparse(step.target) for step in ast.walk(node) if isinstance(step, ast.AugAssign)}
    if isinstance(node, ast.For):
        exact |= {name.id for name in modules.stored_names(node.target)}
    values = stack.visible(frame)
    kinds = {}
    for name in {name.id for name in modules.stored_names(node)} - exact:
        dtype = str(getattr(values.get(name), "dtype", ""))
        is_integer = type(values.get(name)) is int or (
            dtype.startswith("int") and not getattr(values[name], "ndim", 1)
        )
        kinds[name] = Kind.INTEGER if is_integer else Kind.FLOAT
    return flow.from_names(keys.module(loop), node, kinds)


def _callers(frame: FrameType) -> Iterator[FrameType]:
    """Yield the frames of the user's code and of libraries, from `frame` outwards."""
    frames = (caller for caller, _ in walk_stack(frame))
    return (caller for caller in frames if stack.owner(caller.f_code.co_filename) is not stack.Owner.PLUMBING)


def _is_needed_by_jax(frame: FrameType) -> bool:
    """Return whether JAX itself read the value, as `x[mask]` and `jnp.unique` do to find a shape."""
    for caller, _ in walk_stack(frame):
        if (
            stack.owner(caller.f_code.co_filename) is not stack.Owner.PLUMBING
            or caller.f_code.co_name == "_item"
        ):
            return False
        subpackage = caller.f_globals.get("__name__", "").split(".")[2:3]  # The `lax` of `jax._src.lax`.
        if {"numpy", "lax", "ops", "random"} & set(subpackage):
            return True
    return False


def _decided_shape(site: Site, source: Source) -> Unsized:
    return Unsized(site, f"A shape here was decided by {source}. {_TO_REACH}", decisive=True)


def _record(event: Event) -> None:
    if process.accelerator is not None:
        process.accelerator.record(event)


doubts = Doubts()
