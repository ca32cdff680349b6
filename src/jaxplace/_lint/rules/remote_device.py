"""Finds a device that is taken from `jax.devices()` and used as if it belonged to this process."""

import ast
from collections.abc import Iterator
from enum import Enum, auto

from jaxplace._lint.outcomes import Match
from jaxplace._lint.values import is_test_file, names_cpu
from jaxplace._model.findings import Edit, Fix
from jaxplace._source.module import Module, remembered
from jaxplace._source.tree import FUNCTIONS, argument, end, last_name, run_by, start
from jaxplace._source.writing import rename

_LOCAL_METHODS = {"live_buffers", "memory_stats", "transfer_from_outfeed", "transfer_to_infeed"}
_DESCRIBERS = {"getattr", "hasattr", "isinstance", "print", "repr", "str", "type"}
_MESSAGE_METHODS = {"debug", "error", "format", "info", "log", "warn", "warning"}
_ORDERED_COPIES = {"iter", "list", "tuple"}
_SHARDINGS = ("SingleDeviceSharding", "make_single_device_sharding")
_PROCESS_NAMES = {"host_id", "process_count", "process_id", "process_index"}


class Use(Enum):
    """What a program does with one device."""

    LOCAL = auto()  # Needs a device of this process.
    TARGET = auto()  # Sends data there, which JAX can also do between the accelerators of two hosts.
    GLOBAL = auto()  # Needs the same device in every process.
    DESCRIBED = auto()  # Any device of its kind will do.
    KEPT = auto()  # Returned or stored.
    PASSED = auto()  # Handed to code that the linter does not know.


_PLACING_USES = {Use.LOCAL, Use.TARGET}


def check(module: Module) -> Iterator[Match]:
    if is_test_file(module):
        return
    for call in module.calls("jax.devices"):
        consumers = list(_consumers(module, call))
        if any(_asks_if_alone(module, node) for node in consumers):
            continue
        faults = [
            f for node in consumers if (f := _fault(module, node)) and not _considers_processes(module, node)
        ]
        # Where the list also serves another purpose, such as a mesh, the call has to stay.
        fix = _fix(module, call, faults) if faults and len(faults) == len(consumers) else None
        for fault in faults:
            # A computed index is often a rank, among processes that are each a JAX job of their own.
            is_computed = isinstance(fault, ast.Subscript) and module.number(fault.slice) is None
            message = "`jax.devices()` lists every host's devices, so this may not be local."
            yield Match(fault, message, fix, doubtful=is_computed)


def _consumers(module: Module, devices: ast.AST) -> Iterator[ast.AST]:
    """Yield each use of the list of devices, through slices, copies and attributes of `self`."""
    queue = [devices]
    seen = set()
    while queue:
        for use in module.uses(queue.pop()):
            owner = module.parent(use)
            sliced = isinstance(owner, ast.Subscript) and isinstance(owner.slice, ast.Slice)
            if use not in seen:
                seen.add(use)
                if (sliced and not _considers_processes(module, use)) or module.callee(
                    owner
                ) in _ORDERED_COPIES:
                    queue.append(owner)
                else:
                    queue += _read_back(module, use)
                    yield use


def _read_back(module: Module, target: ast.AST) -> list[ast.Attribute]:
    """Return the reads of `self.name`, if that is where `target` stores the list."""
    if not (isinstance(target, ast.Attribute) and isinstance(target.ctx, ast.Store)):
        return []
    namesakes = (node for node in module.all(ast.Attribute) if node.attr == target.attr)
    return [
        node
        for node in namesakes
        if isinstance(node.ctx, ast.Load) and target in module.names.attribute(node)
    ]


def _fault(module: Module, devices: ast.AST) -> ast.expr | None:
    """Return the expression that takes a device for local use from this use of the list, if one does."""
    owner, field = module.slot(devices)
    if not isinstance(devices, ast.expr):
        return None
    if (isinstance(owner, ast.Subscript) and field == "value") or module.callee(owner) == "next":
        uses = _uses(module, owner)
        presumed = (
            uses & {Use.KEPT, Use.PASSED} and Use.GLOBAL not in uses and _assumes_one_host(module, devices)
        )
        return owner if (uses & _PLACING_USES or presumed) and isinstance(owner, ast.expr) else None
    if module.callee(owner) in ("jax.device_put_replicated", "jax.device_put_sharded"):
        return devices
    return devices if any(_uses(module, item) & _PLACING_USES for item in _items(module, devices)) else None


def _assumes_one_host(module: Module, devices: ast.AST) -> bool:
    """Return whether the list has no other source, and its function never mentions processes."""
    return len(module.origins(devices)) == 1 and not _mentions_processes(module, module.function(devices))


@remembered(unknown=True)
def _mentions_processes(module: Module, node: ast.AST) -> bool:
    body = node.body if isinstance(node, FUNCTIONS) else [node]
    return any(last_name(part) in _PROCESS_NAMES for part in run_by(body))


def _items(module: Module, devices: ast.AST) -> list[ast.expr]:
    """Return the targets that a loop or an unpacking binds to the devices of the list."""
    owner, field = module.slot(devices)
    if isinstance(devices, ast.Tuple | ast.List):
        return devices.elts
    if field == "iter" and isinstance(owner, ast.For | ast.comprehension):
        return [owner.target]
    if isinstance(owner, ast.Call) and field == "args" and module.callee(owner) in ("enumerate", "zip"):
        position = 1 if module.callee(owner) == "enumerate" else owner.args.index(devices)  # type: ignore[arg-type]
        loop = module.parent(owner)
        if isinstance(loop, ast.For | ast.comprehension) and isinstance(loop.target, ast.Tuple):
            return loop.target.elts[position : position + 1]
    return []


def _uses(module: Module, device: ast.AST) -> set[Use]:
    return {_use(module, node) for node in module.uses(device)}


def _use(module: Module, device: ast.AST) -> Use:
    """Classify one use of a device by the syntax around it."""
    owner, field = module.slot(device)
    if isinstance(owner, ast.Attribute):
        return Use.LOCAL if owner.attr in _LOCAL_METHODS else Use.DESCRIBED
    if isinstance(owner, ast.FormattedValue | ast.Compare) or field == "test":
        return Use.DESCRIBED
    calls = (node for node, _ in module.around(device) if isinstance(node, ast.Call))
    if any(last_name(call.func) in ("Mesh", "make_mesh") for call in calls):
        return Use.GLOBAL
    if isinstance(owner, ast.List | ast.Tuple):
        if sum(isinstance(item, ast.Subscript) for item in owner.elts) > 1:
            return Use.GLOBAL  # Several devices, picked by number, make a layout.
        return Use.KEPT if isinstance(module.parent(owner), ast.Return | ast.Yield) else Use.PASSED
    keyword = owner.arg if isinstance(owner, ast.keyword) else None
    call = module.parent(owner) if isinstance(owner, ast.keyword) else owner
    if not isinstance(call, ast.Call):
        return Use.KEPT
    name = module.callee(call)
    method = last_name(call.func)
    if name in ("jax.default_device", "jax.config.update") or name.startswith("jaxplace."):
        return Use.LOCAL
    if isinstance(function := module.origin(call.func), ast.FunctionDef) and isinstance(call.func, ast.Name):
        parameters = [*function.args.posonlyargs, *function.args.args]
        given = [p for p, value in zip(parameters, call.args, strict=False) if value is device]
        given += [p for p in (*parameters, *function.args.kwonlyargs) if p.arg == keyword]
        if given and _is_only_described(module, given[0]):
            return Use.DESCRIBED
    if name == "jax.device_put" or method in ("to_device", *_SHARDINGS) or keyword == "device":
        return Use.TARGET
    return Use.DESCRIBED if name in _DESCRIBERS or method in _MESSAGE_METHODS else Use.PASSED


@remembered(unknown=False)
def _is_only_described(module: Module, parameter: ast.AST) -> bool:
    """Return whether a function only looks at the device that it gets for this parameter."""
    readers = module.names.readers(getattr(parameter, "arg", ""), parameter)
    return bool(readers) and all(_uses(module, reader) == {Use.DESCRIBED} for reader in readers)


def _considers_processes(module: Module, devices: ast.AST) -> bool:
    """Return whether an index, loop or condition around this use depends on the process."""
    owner = module.parent(devices)
    parts: list[ast.AST] = []
    if isinstance(owner, ast.Subscript):
        parts.append(owner.slice)
    elif isinstance(owner, ast.For | ast.comprehension):
        parts.append(owner)
    parts += [branch.test for branch, _ in module.branches(devices) if isinstance(branch, ast.If | ast.IfExp)]
    names = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name))
    return any(_mentions_processes(module, part) for part in (*parts, *map(module.origin, names)))


def _asks_if_alone(module: Module, devices: ast.AST) -> bool:
    """Return whether this use is `len(devices) == 1` or the like. A lone device is local."""
    length = module.parent(devices)
    if module.callee(length) != "len" or not isinstance(test := module.parent(length), ast.Compare):
        return False
    return isinstance(test.ops[0], ast.Eq | ast.NotEq | ast.Gt) and module.number(test.comparators[0]) == 1


def _fix(module: Module, call: ast.Call, faults: list[ast.expr]) -> Fix | None:
    """Return a fix that calls `jax.local_devices`. It is safe if only the first device is used."""
    if len(call.args) > 1 or any(isinstance(given, ast.Starred) for given in call.args):
        return None
    # The first positional parameter of local_devices is the process index.
    keyword = [_keyword(module, call)] if call.args else []
    if None in keyword:
        return None
    on_cpu = names_cpu(module, argument(call, "backend", 0))
    harmless = {Use.LOCAL, Use.DESCRIBED}
    if on_cpu:
        harmless |= {Use.TARGET, Use.KEPT}
    is_private = isinstance(module.scope(call), FUNCTIONS)  # Other modules cannot see the list's name.
    safe = all(
        isinstance(fault, ast.Subscript)
        and module.number(fault.slice) == 0
        and (fault.value is call or (module.origin(fault.value) is call and is_private))
        and _uses(module, fault) <= harmless
        for fault in faults
    )
    return rename(module, call, "jax.local_devices", *filter(None, keyword), safe=safe)


def _keyword(module: Module, call: ast.Call) -> Edit | None:
    """Return the edit that puts `backend=` before the argument, unless that has brackets of its own."""
    gap = module.source.between(end(call.func), start(call.args[0]))
    if sum(line.partition("#")[0].count("(") for line in gap.splitlines()) != 1:
        return None
    if isinstance(call.args[0], ast.NamedExpr):
        return None
    return Edit(start(call.args[0]), start(call.args[0]), "backend=")
