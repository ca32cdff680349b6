"""Writes the `shard` fix at the lines that make and place a step's replicated arguments."""

import ast
import re

from jaxplace._fixes import jits
from jaxplace._fixes.case import Case
from jaxplace._model.programs import Argument, Program
from jaxplace._source.donation import EQUINOX_JIT
from jaxplace._source.editor import Change, Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import LOOPS, argument, last_name

SHARD = '''def shard(tree, mesh):
    """Split each array over the whole mesh, along the longest axis that the devices divide."""

    def split(x):
        if not hasattr(x, "shape"):
            return x
        axes = [axis for axis, size in enumerate(x.shape) if size % mesh.size == 0]
        longest = max(axes, key=lambda axis: x.shape[axis], default=None)
        spec = [mesh.axis_names if axis == longest else None for axis in range(x.ndim)]
        return $jax.lax.with_sharding_constraint(x, $jax.NamedSharding(mesh, $jax.P(*spec)))

    return $jax.tree.map(split, tree)
'''
_MESHES = ("jax.sharding.Mesh", "jax.make_mesh")
_PLACERS = ("jax.device_put", "equinox.filter_shard")
_MAKES_STATE = re.compile(r"init|create|load|restore|rng|key", re.IGNORECASE)
_RANDOM_KEY = re.compile(r"rng|key|seed", re.IGNORECASE)


class Sharder:
    """Edits every line that initialises the replicated state, or would replicate it again.

        params = init(key)                          ->  params = shard(init(key), mesh)
        params = jax.device_put(params, replicated) ->  params = shard(params, mesh)
        jax.jit(step, out_shardings=replicated)     ->  jax.jit(step, out_shardings=None)

    With `under_jit`, the first becomes `jax.jit(lambda: shard(init(key), mesh))()`.
    """

    def __init__(
        self,
        case: Case,
        program: Program,
        leaves: list[Argument],
        module: Module,
        call: ast.Call,
        under_jit: bool,  # Make it under `jit`, so that no device ever holds all of it.
    ) -> None:
        self._case = case
        self._program = program
        self._leaves = leaves
        self._module = module
        self._call = call
        self._under_jit = under_jit
        self._editors: dict[Module, Editor] = {}
        self._edited: set[ast.AST] = set()
        self._followed: set[ast.AST] = set()
        self._lacks_mesh = False
        self.traced: list[tuple[Module, ast.AST]] = []  # The expressions that the edit puts under `jit`.
        passed = (jits.passed_as(call, leaf) for leaf in leaves)
        self._variables = [node for node in dict.fromkeys(passed) if isinstance(node, ast.Name)]
        self._passed = {node.id for node in call.args if isinstance(node, ast.Name)}
        self._already_split = self._passed - {variable.id for variable in self._variables}

    def changes(self) -> tuple[Change, ...]:
        for variable in self._variables:
            self._shard_assignments(variable)
        for location in {leaf.made_at.location for leaf in self._leaves if leaf.made_at}:
            if frame := self._case.frame(location):
                for call in frame.calls:
                    if frame.module.callee(call) in _PLACERS:
                        self._replace_placement(frame.module, call)
        for call in self._module.calls(*_PLACERS):  # As before `nnx.update`, which assigns no variable.
            if call.args and self._state_in(call.args[0]) and _replicates(self._module, call):
                self._replace_placement(self._module, call)
        if not self._edited or self._lacks_mesh:
            return ()
        self._unpin_the_step()
        for module in self._case.modules():
            for call in module.calls("jax.make_mesh"):
                if not argument(call, "axis_types", 2):  # Explicit axes would refuse the step's products.
                    self._editor(module).set_keyword(call, "axis_types", self._auto_axes(module))
        return tuple(editor.change() for editor in self._editors.values())

    def _editor(self, module: Module) -> Editor:
        return self._editors.setdefault(module, Editor(module))

    def _axes(self) -> tuple[str, ...]:
        mesh = next((leaf.mesh for leaf in self._leaves if leaf.mesh), ())
        return tuple(name for name, _ in mesh)

    def _auto_axes(self, module: Module) -> str:
        axes = len(self._axes())
        return self._editor(module).fill("($jax.sharding.AxisType.Auto,)") + (
            f" * {axes}" if axes > 1 else ""
        )

    def _shard_assignments(self, variable: ast.Name) -> None:
        """Shard a variable wherever it gets a value, other than from the step."""
        module = self._module
        if variable.id in self._already_split:
            return
        loops = [owner for owner, _ in module.around(self._call) if isinstance(owner, LOOPS)]
        for binding in module.names.reaching(variable.id, variable) or ():
            if binding in self._followed or any(module.contains(loop, binding) for loop in loops[:1]):
                continue
            self._followed.add(binding)
            if isinstance(binding, ast.arg):
                self._shard_in_callers(binding)
                continue
            statement = module.statement(binding)
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                value = module.assigned(binding)
                if not module.contains(statement, self._call):
                    self._shard_value(
                        value if isinstance(value, ast.expr) and value is not binding else statement.value
                    )

    def _shard_in_callers(self, parameter: ast.arg) -> None:
        function = self._module.parent(self._module.parent(parameter))
        if isinstance(function, ast.FunctionDef) and parameter in function.args.args:
            for call in self._module.calls_named(function.name):
                if value := argument(call, parameter.arg, function.args.args.index(parameter)):
                    self._shard_value(value)

    def _shard_value(self, value: ast.expr) -> None:
        """Shard an expression, and first the state that it is made from."""
        module = self._module
        if isinstance(value, ast.Name):
            self._shard_assignments(value)
        elif isinstance(value, ast.Tuple):
            for item in value.elts:
                self._shard_value(item)
        elif isinstance(value, ast.Call) and module.callee(value) in _PLACERS and value.args:
            placed = value.args[0]
            inputs = self._state_in(placed)
            for name in inputs:
                self._shard_assignments(name)
            if self._replace_placement(module, value) and self._under_jit and not inputs:
                if isinstance(placed, ast.Name):
                    self._shard_assignments(placed)
                else:
                    self._editor(module).wrap(value, f"{self._jit(value)}(lambda: ", ")()")
        elif value not in self._edited and not isinstance(value, ast.Constant):
            inputs = self._state_in(value)
            for name in inputs:
                self._shard_assignments(name)
            self._wrap(value, list(dict.fromkeys(name.id for name in inputs)))

    def _state_in(self, value: ast.expr) -> list[ast.Name]:
        """Return the variables in an expression that hold state, as `params` does in `adam.init(params)`."""
        module = self._module
        found = []
        for node in ast.walk(value):
            if (
                not isinstance(node, ast.Name)
                or not isinstance(node.ctx, ast.Load)
                or _RANDOM_KEY.search(node.id)
            ):
                continue
            if node is not value and module.slot(node)[1] == "func":
                continue
            is_passed = node.id in self._passed or any(node.id == each.id for each in self._variables)
            origins = [
                origin for origin in module.origins(node) if isinstance(origin, ast.Call | ast.Subscript)
            ]
            if is_passed or any(map(self._makes_state, origins)):
                found.append(node)
        return found

    def _makes_state(self, value: ast.expr) -> bool:
        callee = self._module.callee(value)
        if callee.startswith(("jax.random.", "optax.", "jax.jit", "numpy.")):
            return False
        return callee.startswith("flax.nnx.") or any(
            _MAKES_STATE.search(last_name(n)) for n in ast.walk(value)
        )

    def _wrap(self, value: ast.expr, inputs: list[str]) -> None:
        """Pass an expression through `shard`. Under `jit`, `inputs` must not become constants."""
        module = self._module
        editor = self._editor(module)
        calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
        if any(module.callee(call) == "flax.nnx.split" for call in calls):
            return  # Its arrays come from elsewhere.
        if placements := [call for call in calls if module.callee(call) in _PLACERS]:  # As in a `tree.map`.
            redirected = [
                self._replace_placement(module, call) for call in placements if _replicates(module, call)
            ]
            if any(redirected) and self._under_jit and not inputs:
                editor.wrap(value, f"{self._jit(value)}(lambda: ", ")()")
            return
        inner_jits = [o for call in calls for o in module.origins(call.func) if module.callee(o) == "jax.jit"]
        for jit in inner_jits:
            if isinstance(jit, ast.Call) and (layout := argument(jit, "out_shardings")):
                self._unpin(module, layout)
        shard = editor.define(SHARD)
        mesh = self._mesh(module, value)
        # Outside `jit`, state that is made like sharded state is sharded from the start.
        if self._under_jit and (inner_jits or not inputs):
            names = ", ".join(inputs)
            header = f"lambda {names}".strip()
            editor.wrap(value, f"{self._jit(value)}({header}: {shard}(", f", {mesh}))({names})")
        else:
            editor.wrap(value, f"{shard}(", f", {mesh})")
        self._edited.add(value)

    def _jit(self, value: ast.expr) -> str:
        """Return the `jit` to make state under. An Equinox model has leaves that `jax.jit` cannot return."""
        module = self._module
        self.traced.append((module, value))
        uses_equinox = any(module.imported(alias) == "equinox" for alias in module.all(ast.alias))
        return self._editor(module).spell(EQUINOX_JIT if uses_equinox else "jax.jit")

    def _replace_placement(self, module: Module, call: ast.Call) -> bool:
        """Turn `device_put(state, replicated)` into `shard(state, mesh)`, and return whether it could."""
        place = argument(call, "device", 1)
        if call in self._edited or place is None or len(call.args) + len(call.keywords) != 2:
            return False
        if module is self._module and module.contains(self._call, call):
            return False  # It places the batch.
        editor = self._editor(module)
        editor.replace(call.func, editor.define(SHARD))
        editor.replace(call.keywords[0] if call.keywords else place, self._mesh(module, call, place))
        self._edited.add(call)
        return True

    def _mesh(self, module: Module, at: ast.expr, sharding: ast.expr | None = None) -> str:
        """Return an expression for the program's mesh that can be evaluated at a node."""
        editor = self._editor(module)
        for call in module.calls(*_MESHES):
            for target in getattr(module.parent(call), "targets", ()):
                if isinstance(target, ast.Name) and module.names.reaching(target.id, at) == [target]:
                    return target.id
        made = module.origin(sharding) if sharding else None
        if sharding and isinstance(made, ast.Call) and last_name(made.func) == "NamedSharding":
            return editor.text(made.args[0]) if made is sharding else f"{editor.operand(sharding)}.mesh"
        self._lacks_mesh |= len(self._axes()) != 1
        axis = f'("{"".join(self._axes())}",)'
        # Only `Mesh` itself keeps the devices in their order.
        if any(
            each.calls("jax.make_mesh") or each.calls_named("create_device_mesh")
            for each in self._case.modules()
        ):
            return editor.fill(f"$jax.make_mesh(($jax.device_count(),), {axis}, {self._auto_axes(module)})")
        return editor.fill(f"$jax.sharding.Mesh($jax.devices(), {axis})")

    def _unpin_the_step(self) -> None:
        """Let the step take and return the state as it is sharded, if its `jit` says that it is whole."""
        jit = jits.jit_of(self._case, self._program)
        if jit and isinstance(jit.node, ast.Call):
            for name in ("in_shardings", "out_shardings"):
                layout = argument(jit.node, name)
                for item in layout.elts if isinstance(layout, ast.Tuple | ast.List) else [layout]:
                    if item is not None:
                        self._unpin(jit.module, item)

    def _unpin(self, module: Module, sharding: ast.expr) -> None:
        """Replace a sharding that replicates with `None`, which leaves it to JAX."""
        if _is_replicated(module, sharding) and sharding not in self._edited:
            self._editor(module).replace(sharding, "None")
            self._edited.add(sharding)


def _replicates(module: Module, placement: ast.Call) -> bool:
    sharding = argument(placement, "device", 1)
    return sharding is not None and _is_replicated(module, sharding)


def _is_replicated(module: Module, sharding: ast.expr) -> bool:
    """Return whether an expression is `P()` or `P(None)`, or a `NamedSharding` of that."""
    made = module.origin(sharding)
    if isinstance(made, ast.Call) and last_name(made.func) == "NamedSharding":
        made = module.origin(argument(made, "spec", 1) or made)
    if not (isinstance(made, ast.Call) and last_name(made.func) in ("P", "PartitionSpec")):
        return False
    return all(ast.unparse(axis) == "None" for axis in made.args)
