"""`jit`: compiles the statements of a loop that dispatch their operations one by one.

Statements that only compute are moved into a jitted function above the loop. It takes the variables that the
loop changes, and closes over the rest. Where statements cannot move, the functions that they call are jitted.
"""

import ast
import itertools
import math
from collections.abc import Iterator, Sequence

from jaxplace._cost import host
from jaxplace._fixes import purity, remat, timed, tracing
from jaxplace._fixes.case import Case, Frame
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import events, times
from jaxplace._model.findings import Edit
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import CALLABLES, COMPREHENSIONS, Loop, end, last_name, run_by, start

FIX = "jit"

_JITS = {remat.NNX: "flax.nnx.jit", remat.EQUINOX: "equinox.filter_jit"}
_FEWEST_OPERATIONS = 3  # So few, as around a step that is jitted already, are not worth another function.
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)
_ARITHMETIC = ("min", "max", "abs", "float", "math")
_NO_NUMBER = (ast.Tuple, ast.List, ast.Dict, ast.JoinedStr, ast.Compare)
_MESSAGE = "Compile this loop's step, which now dispatches its operations one by one."
_BY_HAND = (
    "This line dispatches its operations one by one. Move it into a function that takes and returns arrays, "
    "prints nothing and draws no random numbers on the host, and compile that with `jax.jit`."
)


def propose(case: Case) -> Iterator[Proposal]:
    eager = _eager_seconds(case)
    if not case.is_worth_speeding_up(sum(eager.values())):
        return
    loops = [(m, loop) for m in case.imported_modules() for loop in _outermost_loops(m)]
    called = {node for _, node in purity.reached(case, [(m, s) for m, loop in loops for s in loop.body])}
    plans = [
        _Plan(case, module, loop, eager, moves_statements)
        for module, loop in loops
        # A function that is defined anew is compiled anew, so statements move only in code that runs once.
        for moves_statements in ((False,) if module.function(loop) in called else (True, False))
    ]
    proposed = set()
    for plan in plans:
        change = plan.editor.change()
        is_inside = any(Frame(plan.module, plan.loop.lineno) in other.covered for other in plans)
        seconds = sum(eager.get(frame, 0) for frame in plan.covered)
        is_much = seconds > _FEWEST_OPERATIONS * host.dispatch(jitted=False)
        if is_much and not is_inside and change not in proposed:
            proposed.add(change)
            yield Proposal(
                FIX,
                change.file,
                plan.loop.lineno,
                0,
                (Variant(_MESSAGE, (change,)),),
                seconds=seconds,
                alternative=int(not plan.moves_statements),
            ).safe_unless(next(filter(None, plan.doubts), ""))
    if not proposed and any(finding.rule == "eager-loop" for finding in case.verdict.findings):
        busiest = max(eager, key=lambda frame: eager[frame])
        place = str(busiest.module.path), busiest.line
        yield Proposal(FIX, *place, 0, (Variant(_BY_HAND),), seconds=sum(eager.values()))


def _eager_seconds(case: Case) -> dict[Frame, float]:
    """Return the seconds of each line that runs eager operations again and again."""
    process = case.verdict.process
    calls = [tally for tally in process.of(events.Call) if tally.count > 1] if process else []
    frames = (case.frame(tally.site.location) for tally in calls if not tally.event.jitted)
    eager = dict.fromkeys(filter(None, frames), 0.0)
    forecast = case.verdict.forecast
    # A line may also call a jitted step, or be part of one, whose time is none of this.
    most = {case.frame(line): seconds for line, seconds in forecast.overheads.items()} if forecast else {}
    for frame, part in sorted(timed.parts(case), key=lambda each: each[1].work == times.PYTHON):
        if frame in eager:
            is_all_eager = part.work == times.PYTHON or not (forecast and forecast.step)
            eager[frame] = min(eager[frame] + part.seconds, math.inf if is_all_eager else most.get(frame, 0))
    return eager


def _outermost_loops(module: Module) -> list[Loop]:
    loops: list[Loop] = [*module.all(ast.For), *module.all(ast.While)]
    return [
        loop
        for loop in loops
        if not any(isinstance(owner, Loop | ast.ClassDef) for owner, _ in module.around(loop))
    ]


class _Plan:
    """The edit of one loop, and of the loops inside it."""

    def __init__(
        self, case: Case, module: Module, loop: Loop, eager: dict[Frame, float], moves_statements: bool
    ) -> None:
        self.module = module
        self.loop = loop
        self.moves_statements = moves_statements
        self.editor = Editor(module)
        self.covered: set[Frame] = set()  # The lines that it compiles.
        self.doubts: list[str] = []
        self._case = case
        self._eager = eager
        self._library = remat.library_of(module, loop)
        self._jit = _JITS.get(self._library, "jax.jit")
        self._compile_block(loop.body)

    def _compile_block(self, block: list[ast.stmt]) -> None:
        for can_move, group in itertools.groupby(block, self._can_move):
            statements = list(group)
            if can_move and self._move(statements):
                continue
            for statement in statements:
                if isinstance(statement, Loop):
                    self._compile_block(statement.body)
                elif isinstance(statement, _SIMPLE):
                    self._compile_calls(statement)

    def _reached(self, code: Sequence[ast.AST]) -> list[purity.Code]:
        return list(purity.reached(self._case, [(self.module, node) for node in code]))

    def _can_compile(self, node: ast.AST) -> bool:
        """Return whether code has eager operations, and nothing that would happen only as it is traced."""
        module = self.module
        reached = self._reached([node])
        lines = timed.frames_of(
            reached if isinstance(node, ast.stmt) else reached[1:]
        )  # Not a callee's name.
        # A jitted call would lose its donation inside another.
        donors = (p for p in self._case.verdict.programs if any(leaf.donated for leaf in p.arguments))
        # A function that stays where it is would go on seeing a variable's first value.
        staying = (
            root for home, root in reached[1:] if home is module and not module.contains(self.loop, root)
        )
        return (
            not lines.isdisjoint(self._eager)
            and timed.frames_of(reached).isdisjoint(self._case.frame(p.site.location) for p in donors)
            and not purity.doubt(self._case, [(module, node)], may_update=self._library is remat.NNX)
            and not any(map(self._reads_what_changes, staying))
        )

    def _changes(self, name: ast.Name) -> bool:
        """Return whether the loop assigns a variable."""
        return any(self.module.contains(self.loop, each) for each in self.module.names.variable(name))

    def _reads_what_changes(self, code: ast.AST) -> bool:
        return any(map(self._changes, tracing.free_names(self.module, code)))

    def _can_move(self, statement: ast.stmt) -> bool:
        slices = (node for node in ast.walk(statement) if isinstance(node, ast.Slice))
        return (
            self.moves_statements
            and isinstance(statement, (*_SIMPLE, ast.FunctionDef))
            and remat.can_be_indented(self.module, [statement])
            and not any(map(self._reads_what_changes, slices))  # A slice's bounds cannot be traced.
            and self._can_compile(statement)
        )

    def _move(self, statements: list[ast.stmt]) -> bool:
        """Move statements into a jitted function, unless a function would have to go in or out."""
        module = self.module
        inside = {node for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}
        inputs: dict[str, ast.Name] = {}
        stores: dict[str, ast.Name] = {}
        functions: dict[str, ast.stmt] = {}
        for statement in statements:
            for name in tracing.free_names(module, statement):
                if name.id not in (*stores, *functions) and self._is_argument(name):
                    inputs.setdefault(name.id, name)
            names = sorted((node for node in run_by([statement]) if isinstance(node, ast.Name)), key=start)
            own = (name for name in names if module.scope(name) is module.scope(statement))
            stores |= {name.id: name for name in own if isinstance(name.ctx, ast.Store)}
            if isinstance(statement, ast.FunctionDef):
                functions[statement.name] = statement
        given = (origin for name in inputs.values() for origin in module.origins(name))
        readers = (reader for function in functions.items() for reader in module.names.readers(*function))
        if any(isinstance(origin, CALLABLES) for origin in given) or not inside.issuperset(readers):
            return False
        outputs = [
            store
            for store in stores.values()
            if store.id in inputs
            or module.statement(store) is statements[-1]
            or remat.may_be_read_outside(module, store, inside)
        ]
        self._write(statements, list(inputs), ", ".join(store.id for store in outputs))
        variables = {name for name in inside if name.id in (*inputs, *stores, *functions)}
        self._record_coverage_and_doubt(statements, [*inputs.values(), *outputs], variables)
        return True

    def _is_argument(self, name: ast.Name) -> bool:
        """Return whether to pass a variable, and not close over it. NNX changes its models in place."""
        if self._changes(name) or tracing.is_array(self.module, name):
            return True
        is_object = not isinstance(self.module.origin(name), ast.ClassDef | ast.alias)
        return (
            self._library is remat.NNX
            and is_object
            and not tracing.is_constant(self._case, self.module, name)
        )

    def _write(self, statements: list[ast.stmt], inputs: list[str], results: str) -> None:
        editor = self.editor
        function = editor.new_name("compiled_step")
        first, last = editor.first_line(statements[0]), end(statements[-1])[0]
        margin = editor.indentation(statements[0])
        lines = [line.rstrip("\r\n") for line in self.module.source.lines[first - 1 : last]]
        body = [line.removeprefix(margin) for line in lines] + [f"return {results}"] * bool(results)
        unit = editor.indent_unit(self.loop.body[0])
        header = ["", f"@{editor.spell(self._jit)}", f"def {function}({', '.join(inputs)}):"]
        editor.add_above(self.loop, [*header, *(line and unit + line for line in body), ""])
        if self._library is remat.EQUINOX:  # It would compile again for each value of a Python number.
            numbers = self._python_numbers()
            inputs = [editor.fill(f"$jax.numpy.asarray({n})") if n in numbers else n for n in inputs]
        call = f"{results} = " * bool(results) + f"{function}({', '.join(inputs)})"
        editor.add(Edit((first, 0), (last, len(lines[-1].encode())), margin + call))

    def _python_numbers(self) -> set[str]:
        """Return the loop's counters, and the variables that it computes from those and plain numbers."""
        module = self.module
        numbers = {module.counter(node) for node in ast.walk(self.loop)}
        for statement in sorted((n for n in ast.walk(self.loop) if isinstance(n, ast.Assign)), key=start):
            names = [node for node in ast.walk(statement.value) if isinstance(node, ast.Name)]
            is_number = (n.id in {*numbers, *_ARITHMETIC} or module.number(n) is not None for n in names)
            has_only_numbers = not any(isinstance(node, _NO_NUMBER) for node in ast.walk(statement.value))
            if names and all(is_number) and has_only_numbers:
                numbers |= {target.id for target in statement.targets if isinstance(target, ast.Name)}
        return numbers

    def _compile_calls(self, node: ast.AST) -> None:
        """Jit the outermost functions that some code calls. Their arguments are computed as before."""
        if isinstance(node, ast.Call) and self._is_function(node.func) and self._can_compile(node.func):
            editor = self.editor
            name = editor.new_name(f"compiled_{last_name(node.func)}")
            editor.add_above(self.loop, [f"{name} = {editor.spell(self._jit)}({editor.text(node.func)})"])
            editor.replace(node.func, name)
            self._record_coverage_and_doubt(
                [node.func], [node, *node.args, *(each.value for each in node.keywords)], set()
            )
        elif not isinstance(node, (ast.Lambda, *COMPREHENSIONS)):
            for child in ast.iter_child_nodes(node):
                self._compile_calls(child)

    def _is_function(self, callee: ast.expr) -> bool:
        """Return whether a callee names one function of the user's, with or without a transform."""
        module = self.module
        origin = module.origin(callee)
        is_named = isinstance(origin, ast.FunctionDef | ast.alias) or bool(module.qualified(origin))
        return (
            isinstance(callee, ast.Name | ast.Attribute)
            and (is_named or module.callee(origin).startswith("jax."))
            and any(isinstance(root, CALLABLES) for _, root in self._reached([callee]))
            and not self._reads_what_changes(callee)
        )

    def _record_coverage_and_doubt(
        self, code: Sequence[ast.AST], crossing: list[ast.expr], variables: set[ast.Name]
    ) -> None:
        """Record the lines that are now compiled, and any reason why the results may change."""
        reached = self._reached(code)
        self.covered |= timed.frames_of(reached if isinstance(code[0], ast.stmt) else reached[1:])
        self.doubts.append(
            tracing.doubt(self._case, reached, [(self.module, v) for v in crossing], variables)
        )
