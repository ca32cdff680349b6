import ast
import re
from collections.abc import Iterator

from jaxplace._lint import api
from jaxplace._lint.edits import spell
from jaxplace._lint.module import Module, once, remembered
from jaxplace._lint.outcomes import Match
from jaxplace._lint.tree import COMPREHENSIONS, LOOPS, end, last_name, run_by, start
from jaxplace._lint.values import (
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
_PRINTERS = {"format", "print", "repr", "str"}
_READERS = {"item", "tolist", *(name.rpartition(".")[2] for name in _CONVERSIONS | _PRINTERS)}
_METADATA = {"device", "dtype", "itemsize", "nbytes", "ndim", "shape", "sharding", "size", "weak_type"}
_ARRAY_METHODS = {"all", "any", "argmax", "argmin", "astype", "flatten", "max", "mean", "min", "ravel"}
_ARRAY_METHODS |= {"reshape", "round", "squeeze", "std", "sum", "var"}
_PREDICATES = {"all", "allclose", "any", "array_equal", "isclose", "isfinite"}
_EPISODE_FLAGS = {"done", "dones", "terminated", "truncated"}
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def check(module: Module) -> Iterator[Match]:
    if is_test_file(module) or _stays_on_cpu(module):
        return
    statements = set()
    for node, what, value in sorted(_reads(module), key=lambda read: start(read[0])):
        loop = _repeating_loop(module, node)
        if loop is None or module.statement(node) in statements:
            continue
        producer = _producer(module, value)
        if producer and module.contains(loop, producer) and not _is_exempt(module, loop, node, producer):
            statements.add(module.statement(node))
            yield Match(
                node,
                f"{what} makes the host wait for the accelerator in every pass of the loop.",
                _fix(module, node) if isinstance(node, ast.Assert) else None,
            )


def _stays_on_cpu(module: Module) -> bool:
    by_variable = (names_cpu(module, value) for _, _, value in platform_variables(module))
    return any(by_variable) or any(chooses_cpu(module, call) for call in platform_choices(module))


def _reads(module: Module) -> Iterator[tuple[ast.expr | ast.stmt, str, ast.expr]]:
    """Everything in a loop that would wait if its value were an array, with a description and that value."""
    loops: list[ast.expr | ast.stmt] = module.all(*LOOPS, *COMPREHENSIONS)
    lines = {line for loop in loops for line in range(loop.lineno, end(loop)[0] + 1)}
    nodes: list[ast.expr | ast.stmt] = module.all(ast.Assert, ast.If, ast.IfExp, ast.JoinedStr)
    nodes += [node for node in module.all(ast.BinOp) if isinstance(node.op, ast.Mod)]
    nodes += [call for name in sorted(_READERS) for call in module.calls_named(name)]
    for node in (node for node in nodes if node.lineno in lines):
        what, values = _read_by(module, node)
        yield from ((node.test if isinstance(node, ast.If) else node, what, value) for value in values)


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
        case ast.Call(args=[value, *_]) if module.callee(node) in _CONVERSIONS:
            return f"`{module.callee(node)}`", [value]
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
            (isinstance(owner, ast.If | ast.IfExp) and field != "test")
            or (isinstance(owner, ast.BoolOp) and child is not owner.values[0])
            or isinstance(owner, ast.ExceptHandler | ast.match_case | ast.Raise | ast.Return)
            or field == "msg"
        ):
            return None
        child = owner
    return None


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
        or _only_inspects(module, loop, node, producer)
        or _ends_episode(module, node)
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


def _ends_episode(module: Module, node: ast.AST) -> bool:
    """Whether this is `if done: break`. An environment must not be stepped past its end."""
    branch = module.parent(node)
    if not (isinstance(branch, ast.If) and isinstance(branch.body[-1], ast.Break)):
        return False
    return last_name(node.value if isinstance(node, ast.Subscript) else node) in _EPISODE_FLAGS


def _is_rare(module: Module, loop: ast.AST) -> bool:
    """Whether the whole loop runs only every Nth pass of another."""
    tests = (branch.test for branch, _ in module.branches(loop) if isinstance(branch, ast.If))
    return any(isinstance(getattr(node, "op", None), ast.Mod) for test in tests for node in ast.walk(test))


@remembered(unknown=False)
def _has_inner_steps(module: Module, loop: ast.AST) -> bool:
    """Whether a pass is a whole epoch, for which one wait is nothing."""
    inner = (
        node for node in getattr(loop, "body", ()) if isinstance(node, LOOPS) and not _is_short(module, node)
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
