import ast
import bisect
import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._edits.module import Module, once, remembered
from jaxplace._edits.tree import COMPREHENSIONS, LOOPS, end, last_name, run_by, start
from jaxplace._edits.writing import spell
from jaxplace._lint import api, fates
from jaxplace._lint.fates import Fate
from jaxplace._lint.outcomes import Match
from jaxplace._lint.rules import late_platform_setting
from jaxplace._lint.values import (
    TREE_MAPS,
    chooses_cpu,
    is_jitted,
    is_test_file,
    is_traced,
    names_cpu,
    platform_choices,
    platform_variables,
    scopes_around,
)
from jaxplace._model.findings import Edit, Fix

FEW = 8  # A loop of fewer passes than this is not worth a change.

_CONVERSIONS = {"bool", "complex", "float", "int", "jax.device_get", "numpy.array", "numpy.asarray"}
_CONVERSIONS |= {"math.isfinite", "math.isinf", "math.isnan", "numpy.isfinite", "numpy.isinf", "numpy.isnan"}
_CONVERSIONS |= {f"numpy.{name}" for name in ("all", "allclose", "any", "max", "mean", "min", "sum")}
_PRINTERS = {"format", "print", "repr", "str"}
_READERS = {"item", "tolist", *(name.rpartition(".")[2] for name in _CONVERSIONS | _PRINTERS)}
_METADATA = {"device", "dtype", "itemsize", "nbytes", "ndim", "shape", "sharding", "size", "weak_type"}
_ARRAY_METHODS = {"all", "any", "argmax", "argmin", "astype", "flatten", "max", "mean", "min", "ravel"}
_ARRAY_METHODS |= {"reshape", "round", "squeeze", "std", "sum", "var"}
_PREDICATES = {"all", "allclose", "any", "array_equal", "isclose", "isfinite"}
_LOG_NAME = re.compile("loss|metric|hist|log|acc|err", re.IGNORECASE)
_TYPED_INPUT = {"sys.stdin", "sys.stdin.readline", "fileinput.input", "input"}
_COMPILED_LOOPS = {"jax.lax.scan", "jax.lax.fori_loop", "jax.lax.while_loop"}
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class _Read(NamedTuple):
    node: ast.expr | ast.stmt
    what: str
    place: ast.AST  # In the loop.
    fate: Fate
    producer: ast.AST


def check(module: Module) -> Iterator[Match]:
    if is_test_file(module) or _stays_on_cpu(module):
        return
    by_loop = collections.defaultdict(list)
    for node, what, value in _reads(module):
        for loop, place in _loops(module, node):
            producer = _producer(module, value) or _unknown_producer(module, node, value)
            within = loop if place is node else module.function(_outside_leaves(module, node))
            if (
                producer
                and module.contains(within, producer)
                and not _is_exempt(module, loop, place, producer)
            ):
                by_loop[loop].append(_Read(node, what, place, _fate(module, node), producer))
    found = {
        read.node: (read, loop) for loop, reads in by_loop.items() for read in _stalls(module, loop, reads)
    }
    for node, (read, loop) in found.items():
        yield Match(
            node,
            f"{read.what} makes the host wait for the accelerator in every pass of the loop.",
            _fix(module, node) if isinstance(node, ast.Assert) else None,
            _is_doubtful(module, loop, read),
        )


def _is_doubtful(module: Module, loop: ast.AST, read: _Read) -> bool:
    if api.returns_array(module.callee(read.producer)) and not _steps(module, loop):
        return True  # With no compiled step in sight, this is more often a loop over leaves or chunks.
    return any(_goes_in_a_table(module, use) for use in module.uses(read.node))


def _goes_in_a_table(module: Module, value: ast.AST) -> bool:
    """A matrix that is filled in, or a record that is kept, is mostly the host's own computation."""
    statement, owner = module.statement(value), module.parent(value)
    if isinstance(owner, ast.Dict):
        call = module.parent(owner)
        return not isinstance(call, ast.Call) or last_name(call.func) == "append"
    if not isinstance(statement, ast.Assign) or not isinstance(cell := statement.targets[0], ast.Subscript):
        return False
    # `losses[step] = ...` is a log, as `losses.append(...)` is.
    return not (isinstance(cell.slice, ast.Name) and _LOG_NAME.search(last_name(cell.value)))


def _stalls(module: Module, loop: ast.AST, reads: list[_Read]) -> Iterator[_Read]:
    """The first read of each step. A loop that has to wait anyway loses nothing by one more."""
    if any(read.fate is not Fate.LOGGED for read in reads):
        return
    steps = sorted(map(end, _steps(module, loop)))
    if not steps and not _counts_steps(module, loop):
        reads = [r for r in reads if r.place is not r.node or module.callee(r.node) == "jax.device_get"]
    firsts: dict[object, _Read] = {}
    for read in sorted(reads, key=lambda read: (start(read.place), start(read.node))):
        step = bisect.bisect_right(steps, end(module.statement(read.place)))
        firsts.setdefault(step if read.place is read.node else read.place, read)
    yield from firsts.values()


@remembered(unknown=())
def _steps(module: Module, loop: ast.AST) -> Sequence[ast.Call]:
    return [node for node in run_by([loop]) if isinstance(node, ast.Call) and is_jitted(module, node.func)]


def _counts_steps(module: Module, loop: ast.AST) -> bool:
    """Eager operations over some other collection are a validation, a plot or a conversion."""
    if not isinstance(loop, ast.For):
        return isinstance(loop, ast.While)
    names = " ".join(last_name(node) for part in (loop.target, loop.iter) for node in ast.walk(part))
    bounds = getattr(loop.iter, "args", []) if module.callee(loop.iter) == "range" else []
    return bool(re.search("step|iter|epoch|batch|loader", names.lower())) or any(map(module.number, bounds))


def _fate(module: Module, node: ast.AST) -> Fate:
    """To store numbers is to log them. To store arrays is to move results off the device."""
    found = fates.of(module, node)
    function = getattr(node, "func", node)
    if isinstance(node, ast.Call) and module.callee(node) in TREE_MAPS:
        function = node.args[0]
    is_number = last_name(function) in ("float", "int", "item")
    if Fate.NEEDED in found or (Fate.STORED in found and not is_number):
        return Fate.NEEDED
    return Fate.LOGGED


def _stays_on_cpu(module: Module) -> bool:
    choices = [node for node, _, value in platform_variables(module) if names_cpu(module, value)]
    choices += [call for call in platform_choices(module) if chooses_cpu(module, call)]
    return any(choice not in late_platform_setting.too_late(module) for choice in choices)


def _reads(module: Module) -> Iterator[tuple[ast.expr | ast.stmt, str, ast.expr]]:
    """What a loop may run that would wait if its value were an array, a description, and that value."""
    regions: list[ast.AST] = list(module.all(*LOOPS, *COMPREHENSIONS))
    lines = {line for loop in regions for line in range(start(loop)[0], end(loop)[0] + 1)}
    for function in module.all(ast.FunctionDef) if lines else ():
        if any(call.lineno in lines for call in module.calls_named(function.name)):
            regions.append(function)
    lines = {line for region in regions for line in range(start(region)[0], end(region)[0] + 1)}
    nodes: list[ast.expr | ast.stmt] = module.all(ast.Assert, ast.If, ast.IfExp, ast.JoinedStr)
    nodes += [node for node in module.all(ast.BinOp) if isinstance(node.op, ast.Mod)]
    nodes += [call for name in sorted(_READERS) for call in module.calls_named(name)]
    nodes += module.calls(*TREE_MAPS)
    for node in (node for node in nodes if node.lineno in lines):
        what, values = _read_by(module, node)
        is_branch = isinstance(node, ast.If | ast.IfExp)
        yield from ((node.test if is_branch else node, what, value) for value in values)  # type: ignore[union-attr]


def _loops(module: Module, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """The loops that run `node` in every pass, with the place in each: `node`, or its function's call."""
    outermost = _outside_leaves(module, node)
    if loop := _repeating_loop(module, outermost):
        yield loop, node
    elif not module.branches(outermost) and not is_traced(module, node):
        function = module.function(outermost)
        exits = (start(n) for n in run_by(getattr(function, "body", [])) if isinstance(n, ast.Return))
        if isinstance(function, ast.FunctionDef) and all(at >= start(module.statement(node)) for at in exits):
            for call in fates.callers(module, function):
                if loop := _repeating_loop(module, call):
                    yield loop, call


def _outside_leaves(module: Module, node: ast.AST) -> ast.AST:
    """Return the loop or the `tree.map` that runs `node` for each leaf of a step's result, or else `node`."""
    loop = _repeating_loop(module, node)
    if loop and fates.is_over_leaves(module, loop) and not _steps(module, loop):
        return loop
    function = module.function(node)
    if isinstance(function, ast.Lambda) and fates.mapped_tree(module, function) and not module.branches(node):
        return module.parent(function)
    return node


def _unknown_producer(module: Module, node: ast.AST, value: ast.expr) -> ast.AST | None:
    """Whoever calls `device_get` on the result of a call says that it is on the device."""
    if module.callee(node) != "jax.device_get":
        return None
    origin = module.origin(value)
    if isinstance(origin, ast.Name) and isinstance(origin.ctx, ast.Store):  # One of several results.
        origin = getattr(module.statement(origin), "value", origin)
    return origin if isinstance(origin, ast.Call) and not module.callee(origin) else None


def _read_by(module: Module, node: ast.AST) -> tuple[str, list[ast.expr]]:
    match node:
        case ast.Assert(test=test):
            return "`assert`", [_always_tested(test)]
        case ast.If(test=test) | ast.IfExp(test=test):
            return "`if`", [_always_tested(test)]
        case ast.JoinedStr(values=parts):
            return "Formatting", [part.value for part in parts if isinstance(part, ast.FormattedValue)]
        case ast.BinOp(left=text, op=ast.Mod(), right=right) if isinstance(module.constant(text), str):
            return "Formatting", getattr(right, "elts", [right])
        case ast.Call(func=ast.Attribute(value=value, attr="item" | "tolist" as method)):
            return f"`.{method}()`", [value]
        case ast.Call(args=[ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Dict(values=parts)]) if (
            module.callee(node) == "jax.device_get"
        ):
            return "`jax.device_get`", parts
        case ast.Call(args=[value, *_]) if module.callee(node) in _CONVERSIONS:
            return f"`{module.callee(node)}`", [value]
        case ast.Call(args=[function, tree]) if module.callee(node) in TREE_MAPS:
            name = module.qualified(function)
            return f"`{name}` on each leaf", [tree] if name in _CONVERSIONS else []
        case ast.Call() if module.callee(node) in _PRINTERS or last_name(node.func) == "format":
            what = "Printing" if module.callee(node) == "print" else "Formatting"
            return what, [*node.args, *(keyword.value for keyword in node.keywords)]
    return "", []


def _always_tested(test: ast.expr) -> ast.expr:
    while isinstance(test, ast.BoolOp | ast.UnaryOp):
        test = test.values[0] if isinstance(test, ast.BoolOp) else test.operand
    return test


def _repeating_loop(module: Module, node: ast.AST) -> ast.AST | None:
    """The innermost loop that runs `node` in every pass."""
    child = node
    for owner, field in module.around(node):
        if isinstance(owner, LOOPS) and field == "body":
            return None if _may_skip(module, owner, node) else owner
        if isinstance(owner, COMPREHENSIONS) and field != "generators":
            return None if any(clause.ifs for clause in owner.generators) else owner
        if (
            (
                isinstance(owner, ast.If | ast.IfExp)
                and field != "test"
                and not _past_warm_up(module, owner, field)
            )
            or (isinstance(owner, ast.BoolOp) and child is not owner.values[0])
            or isinstance(owner, ast.ExceptHandler | ast.match_case | ast.Raise | ast.Return)
            or field == "msg"
        ):
            return None
        child = owner
    return None


def _past_warm_up(module: Module, branch: ast.If | ast.IfExp, field: str) -> bool:
    """Whether this is the body of `if step > 10`, which nearly always holds."""
    match branch.test:
        case ast.Compare(left=ast.Name() as counter, ops=[ast.Gt() | ast.GtE()], comparators=[first]):
            loop = module.parent(module.origin(counter))
            counts = isinstance(loop, ast.For) and module.callee(loop.iter) == "range"
            is_early = module.number(first) is not None or "warm" in last_name(first).lower()
            return field == "body" and counts and is_early
    return False


def _may_skip(module: Module, loop: ast.AST, node: ast.AST) -> bool:
    first = _first_continues(module).get(loop)
    return first is not None and first < start(node)


@once
def _first_continues(module: Module) -> dict[ast.AST | None, tuple[int, int]]:
    return {
        next(
            (o for o, field in module.around(node) if isinstance(o, LOOPS) and field == "body"), None
        ): start(node)
        for node in sorted(module.all(ast.Continue), key=start, reverse=True)
    }


@remembered(unknown=None)
def _producer(module: Module, node: ast.AST) -> ast.AST | None:
    """A call whose result, still on the device, `node` is computed from in every case."""
    if (origins := module.origins(node)) != [node]:
        producers = [_producer(module, origin) for origin in origins]
        return max(filter(None, producers), key=start) if all(producers) else None
    parts: list[ast.AST] = []
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Tuple(ctx=ast.Store()) | ast.List(ctx=ast.Store()):
            owner = module.parent(node)
            if isinstance(owner, ast.Tuple | ast.List):
                parts = [owner]
            elif isinstance(owner, ast.Assign | ast.AugAssign):
                parts = [owner.value]
            elif isinstance(owner, ast.For | ast.comprehension):
                parts = list(filter(None, [fates.leaves_source(module, owner.iter)]))
            if _is_key(module, node):
                parts = []
        case ast.arg() if isinstance(function := module.parent(module.parent(node)), ast.Lambda):
            parts = list(filter(None, [fates.mapped_tree(module, function)]))
        case ast.Call() if api.returns_array(module.callee(node)) or is_jitted(module, node.func):
            given = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            return None if any(names_cpu(module, value) for value in given) else node
        case ast.Call(func=ast.Attribute(value=value, attr=method)) if method in _ARRAY_METHODS:
            parts = [value]
        case ast.Call(args=[value]) if module.callee(node) == "abs":
            parts = [value]
        case ast.Attribute(value=value, attr=name) if name not in _METADATA | _ARRAY_METHODS:
            parts = [value]
        case ast.Subscript(value=value) | ast.UnaryOp(op=ast.USub() | ast.Invert(), operand=value):
            parts = [value]
        case ast.BinOp(left=left, right=right) if not isinstance(module.constant(left), str):
            parts = [left, right]
        case ast.Compare(left=left, ops=[op, *_], comparators=[right, *_]) if isinstance(op, _COMPARISONS):
            parts = [left, right]
    return max(filter(None, (_producer(module, part) for part in parts)), key=start, default=None)


def _is_key(module: Module, target: ast.AST) -> bool:
    """Return whether this is the `name` of `for name, value in metrics.items()`."""
    pair = module.parent(target)
    is_first = isinstance(pair, ast.Tuple) and pair.elts[0] is target
    return is_first and isinstance(module.parent(pair), ast.For | ast.comprehension)


def _is_exempt(module: Module, loop: ast.AST, node: ast.AST, producer: ast.AST) -> bool:
    scope = next(scopes_around(module, node), None)
    return (
        (scope is not None and names_cpu(module, next(iter(scope.args), None)))
        or getattr(module.function(node), "name", "").startswith("test")
        or is_traced(module, node)
        or _is_short(module, loop)
        or _is_paced(module, loop)
        or _is_rare(module, loop)
        or _has_inner_steps(module, loop)
        or _has_compiled_loop(module, loop)
        or _tests_a_result(module, loop)
        or _only_inspects(module, loop, node, producer)
        # A comprehension of eager operations is a small conversion, not a series of steps.
        or (isinstance(loop, COMPREHENSIONS) and bool(module.callee(producer)))
    )


def _only_inspects(module: Module, loop: ast.AST, node: ast.AST, producer: ast.AST) -> bool:
    """Whether an `if` merely looks through data that was there before the loop, so that no step waits."""
    if module.slot(node)[1] != "test" or is_jitted(module, getattr(producer, "func", producer)):
        return False
    names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
    sources = (
        module.statement(origin) for name in names for origin in module.origins(name) if origin is not name
    )
    computed = (s for s in sources if isinstance(s, ast.Assign | ast.AnnAssign | ast.AugAssign) and s.value)
    return not any(module.contains(loop, s) and not isinstance(s.value, ast.Subscript) for s in computed)


@remembered(unknown=False)
def _tests_a_result(module: Module, loop: ast.AST) -> bool:
    """Whether this is a `while` that has to wait for each pass in any case, to know whether to go on."""
    if not isinstance(loop, ast.While):
        return False
    tested = {node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)}
    names = (node for node in run_by(loop.body) if isinstance(node, ast.Name) and node.id in tested)
    return any(isinstance(name.ctx, ast.Store) and _producer(module, name) for name in names)


@remembered(unknown=False)
def _has_compiled_loop(module: Module, loop: ast.AST) -> bool:
    """Whether a pass is a `scan` over many steps, in the loop's body or in that of its jitted function."""
    functions = (module.origin(call.func) for call in _steps(module, loop))
    bodies = (
        part for function in functions if isinstance(function, ast.FunctionDef) for part in function.body
    )
    return any(module.callee(node) in _COMPILED_LOOPS for node in run_by([loop, *bodies]))


def _is_rare(module: Module, loop: ast.AST) -> bool:
    """Whether the whole loop runs only every Nth pass of another."""
    tests = (branch.test for branch, _ in module.branches(loop) if isinstance(branch, ast.If))
    return any(isinstance(getattr(node, "op", None), ast.Mod) for test in tests for node in ast.walk(test))


@remembered(unknown=False)
def _has_inner_steps(module: Module, loop: ast.AST) -> bool:
    """Whether a pass is a whole epoch, for which one wait is nothing."""
    inner = (
        node
        for node in getattr(loop, "body", ())
        if isinstance(node, LOOPS)
        and not _is_short(module, node)
        and (_steps(module, node) or not fates.is_over_leaves(module, node))
    )
    results = (node.value for steps in inner for node in run_by(steps.body) if isinstance(node, ast.Assign))
    return any(isinstance(result, ast.Call) and not module.callee(result) for result in results)


def _is_short(module: Module, loop: ast.AST) -> bool:
    clause = loop.generators[0] if isinstance(loop, COMPREHENSIONS) else loop
    items = module.origin(getattr(clause, "iter", loop))
    if isinstance(items, ast.Call) and module.callee(items) == "enumerate" and items.args:
        items = module.origin(items.args[0])
    if isinstance(items, ast.Call) and module.callee(items) == "range" and 0 < len(items.args) < 3:
        *low, high = map(module.number, items.args)
        return high is not None and high - ((low and low[0]) or 0) < FEW
    return isinstance(items, ast.Tuple | ast.List | ast.Set) and 0 < len(items.elts) < FEW


@remembered(unknown=False)
def _is_paced(module: Module, loop: ast.AST) -> bool:
    """Whether the loop waits on purpose in every pass: for a timing, its consumer or a person."""
    waits = (
        node
        for node in run_by([loop])
        if isinstance(node, ast.Yield) or last_name(getattr(node, "func", node)) == "block_until_ready"
    )
    asks = any(module.contains(loop, call) for call in module.calls("input"))
    items = ast.walk(loop.iter) if isinstance(loop, ast.For) else ()
    reads_lines = (call.func for call in module.calls_named("readline") if module.contains(loop, call))
    asks |= any(module.qualified(node) in _TYPED_INPUT for node in (*items, *reads_lines))
    return asks or any(_repeating_loop(module, node) is loop for node in waits)


def _fix(module: Module, node: ast.Assert) -> Fix | None:
    test, message = node.test, node.msg
    is_boolean = (isinstance(test, ast.Compare) and len(test.ops) == 1) or (
        isinstance(test, ast.Call) and last_name(test.func) in _PREDICATES
    )
    # `check` formats its message, and raises later than a `try` would expect.
    is_plain = message is None or (
        isinstance(message, ast.Constant) and re.fullmatch("[^{}]*", str(message.value))
    )
    is_caught = any(isinstance(owner, ast.Try) for owner, _ in module.around(node))
    spelled = spell(module, "jaxplace.check", node)
    if not (is_boolean and is_plain and spelled) or is_caught:
        return None
    keyword = re.match(r"assert[ \t]*", module.source.between(start(node), end(node)))
    text = ast.unparse(test).replace("{", "{{").replace("}", "}}")
    literal = f'"{text}"' if text.isascii() and '"' not in text and "\\" not in text else ascii(text)
    edits = (
        Edit(
            start(node), (node.lineno, node.col_offset + (keyword.end() if keyword else 0)), f"{spelled[0]}("
        ),
        Edit(end(node), end(node), ")" if message else f", {literal})"),
    )
    return Fix("Use `jaxplace.check`", (*edits, *spelled[1]))
