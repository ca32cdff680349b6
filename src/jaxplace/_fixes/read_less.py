"""`read-less`: reads a loop's values after the loop, or now and then, so that the host can run ahead."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import times
from jaxplace._model.findings import Edit
from jaxplace._source.editor import Editor, has_own_lines
from jaxplace._source.module import Module
from jaxplace._source.tree import Loop, end, run_by, start

FIX = "read-less"

_EVERY = 100  # Steps between two printed lines.


class _Record(NamedTuple):
    """A statement such as `losses.append(float(loss))` or `total += loss.item()`."""

    statement: ast.stmt
    variable: ast.Name
    value: ast.expr
    template: str  # The statement, with `{}` for the value.


def propose(case: Case) -> Iterator[Proposal]:
    """Propose to remove all of a loop's waits, or none: one that stays stalls as much as several."""
    forecast = case.verdict.forecast
    frames = [case.frame(line) for line in (forecast.waiting_lines if forecast else ())]
    first = frames[0] if frames else None
    loop = first.loop if first else None
    if not (forecast and first and loop and all(f and f.loop is loop for f in frames)):
        return
    module = first.module
    editor = Editor(module)
    doubts = []
    when = "after the loop"
    for statement in dict.fromkeys(frame.statement for frame in frames if frame):
        if statement is None or loop.orelse or not has_own_lines(module, statement):
            return
        if record := _record(module, statement, loop):
            _defer(editor, record, loop)
            doubts.append(_doubt(module, record, loop))
        elif (counter := module.counter(loop)) and module.callee(
            getattr(statement, "value", loop)
        ) == "print":
            editor.wrap_in_block([statement], [f"if {counter} % {_EVERY} == 0:"], [])
            doubts.append("the other steps then print nothing")
            when = f"at every {_EVERY}th step"
        else:
            return
    # The host and the devices now take turns. Side by side, they would take as long as the slower.
    host = sum(part.seconds for part in forecast.parts if part.kind == times.HOST)
    waits = sum(seconds for line, seconds in forecast.overheads.items() if case.frame(line) in frames)
    seconds = max(waits, min(host, sum(part.seconds for part in forecast.parts) - host))
    message = f"Read this {when}, so that the host prepares each step while the one before it runs."
    variant = Variant(message, (editor.change(),))
    proposal = Proposal(FIX, str(module.path), first.line, 0, (variant,), seconds=seconds)
    yield proposal.safe_unless(next(filter(None, doubts), ""))


def _record(module: Module, statement: ast.stmt, loop: Loop) -> _Record | None:
    """Return a statement's parts, if it adds a value to a variable that the loop does not otherwise use."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name() as variable, "append"), [read], [])):
            template = f"{variable.id}.append({{}})"
        case ast.AugAssign(ast.Name() as variable, ast.Add(), read):
            template = f"{variable.id} += {{}}"
        case _:
            return None
    if _named(loop, variable.id) != [variable]:
        return None
    match read:
        case ast.Call(args=[value], keywords=[]) if module.callee(read) == "float":
            return _Record(statement, variable, value, template.format("float({})"))
        case ast.Call(ast.Attribute(value, "item"), [], []):
            return _Record(statement, variable, value, template.format("{}.item()"))
    return None


def _named(code: ast.AST, name: str) -> list[ast.Name]:
    return [node for node in ast.walk(code) if isinstance(node, ast.Name) and node.id == name]


def _defer(editor: Editor, record: _Record, loop: Loop) -> None:
    """Keep the value on the device, and run the statement for each such value after the loop."""
    unread = editor.new_name(f"unread_{record.variable.id}")
    value = editor.new_name("value")
    editor.add(Edit(start(record.statement), start(record.value), f"{unread}.append("))
    editor.add(Edit(end(record.value), end(record.statement), ")"))
    editor.add_above(loop, [f"{unread} = []"])
    body = editor.indent_unit(loop.body[0]) + record.template.format(value)
    editor.add_below(loop, [f"for {value} in {editor.spell('jax.device_get')}({unread}):", body])


def _doubt(module: Module, record: _Record, loop: Loop) -> str:
    """Return why the variable may be looked at before it is complete, or a value be gone by then."""
    name = record.variable.id
    catchers = (owner for owner, _ in module.around(loop) if isinstance(owner, ast.Try | ast.With))
    if any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) for node in run_by([loop])) or any(
        isinstance(each, ast.Try) or "suppress" in ast.unparse(each.items[0]) for each in catchers
    ):
        return f"`{name}` stays incomplete if the loop is left by `return` or an exception"
    scope = module.scope(loop)
    uses = _named(scope, name)
    made = max((use for use in uses if start(use) < start(loop)), key=start, default=record.variable)
    has_one_name = len(getattr(module.statement(made), "targets", ())) <= 1
    is_new = has_one_name and isinstance(module.assigned(made), ast.Constant | ast.List)
    is_own = is_new and module.slot(module.statement(made)) == module.slot(loop)
    is_shared = any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(scope))
    if not is_own or is_shared or any(module.function(use) is not module.function(loop) for use in uses):
        return f"other code may use `{name}` while the loop runs"
    holder = record.value
    while isinstance(holder, ast.Attribute | ast.Subscript):
        holder = holder.value
    for use in _named(loop, holder.id) if isinstance(holder, ast.Name) else ():
        is_read = module.statement(use) is record.statement or isinstance(use.ctx, ast.Store)
        if not (is_read or any(isinstance(owner, ast.JoinedStr) for owner, _ in module.around(use))):
            return f"{module.path.name}:{use.lineno} may donate or change `{use.id}` before it is read"
    return ""
