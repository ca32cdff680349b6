"""Finds an array that is built whole on the default device, only to be moved or split."""

import ast
import math
import re
from collections.abc import Iterator

from jaxplace._lint.outcomes import Match
from jaxplace._lint.values import is_repaired, is_traced, names_cpu, scopes_around
from jaxplace._model.findings import Edit, Fix
from jaxplace._source.module import Module, remembered
from jaxplace._source.tree import argument, end, last_name, start
from jaxplace._source.writing import insert, is_located, rename, spell

_SMALL = 2**18  # Elements: 1 MiB of float32.

_FILLS = {f"jax.numpy.{name}{like}" for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")}
# These build the whole array on the default device, and only then apply `device=`.
_STAGED = _FILLS | {f"jax.numpy.{name}" for name in ("arange", "eye", "fft.fftfreq", "fft.rfftfreq")}
_CREATORS = _STAGED | {f"jax.numpy.{name}" for name in ("identity", "linspace", "tri")}
_UPLOADS = {"jax.numpy.array", "jax.numpy.asarray"}
_SAMPLERS = {  # With the position of `shape`.
    **dict.fromkeys(("bits", "exponential", "gumbel", "laplace", "normal", "randint", "uniform"), 1),
    "bernoulli": 2,
    "truncated_normal": 3,
}
_DEVICE_COUNTS = ("jax.device_count", "jax.local_device_count", "jax.process_count")
_USUAL_DEVICES = 8
_SHARDING = re.compile(r"(?i)shard|^(p|partition_?)?spec$|^P$")


def check(module: Module) -> Iterator[Match]:
    if not is_repaired(module):
        yield from _check_device_arguments(module)
    yield from _check_puts(module)


def _check_device_arguments(module: Module) -> Iterator[Match]:
    """Find calls such as `jnp.zeros(shape, device=other)`."""
    for call in module.calls(*sorted(_STAGED)):
        name = module.callee(call)
        target = argument(call, "device")
        if target is None or not _is_staged(module, call, target):
            continue
        # Given a sharding, these build one shard at a time.
        if not (name in _FILLS and "empty" not in name and _is_sharding(module, target)):
            yield Match(
                call,
                f"`{name.rpartition('.')[2]}` builds the whole array on the default device before it "
                "applies `device=`.",
                rename(module, call, name.replace("jax", "jaxplace", 1)),
                doubtful=_may_be_small(module, call, target),
            )


def _check_puts(module: Module) -> Iterator[Match]:
    """Find calls such as `jax.device_put(jnp.zeros(shape), other)`."""
    for call in module.calls("jax.device_put"):
        value = argument(call, "x", 0)
        target = argument(call, "device", 1)
        if value is None or target is None or (creation := _creation(module, value)) is None:
            continue
        is_placed = argument(creation, "device") or argument(creation, "out_sharding")
        if not is_placed and _is_staged(module, creation, target):
            fix = None if module.callee(creation) in _UPLOADS else _fix(module, call, value, target)
            yield Match(
                call,
                "This array is built whole on the default device, only for `device_put` to move it.",
                fix,
                doubtful=_may_be_small(module, creation, target),
            )


def _is_staged(module: Module, creation: ast.Call, target: ast.expr) -> bool:
    """Return whether an array that is meant for `target` may be large, and is first built elsewhere."""
    size = _size(module, creation)
    return not (
        (size is not None and size < _SMALL)
        or _is_default_device(module, target)
        or (_is_short_vector(module, creation) and not names_cpu(module, target))
        or any(scopes_around(module, creation))
        or _is_in_scope_for(module, creation, target)
        or is_traced(module, creation)
    )


def _may_be_small(module: Module, creation: ast.Call, target: ast.expr) -> bool:
    """Return whether nothing shows that the array is large. Asking for the CPU by name usually does."""
    is_for_cpu = names_cpu(module, target) or "cpu" in last_name(target).lower()
    return _size(module, creation) is None and not is_for_cpu


def _is_short_vector(module: Module, creation: ast.Call) -> bool:
    """Return whether the array has one entry for each of something, such as `num_chains`."""
    length = argument(creation, "shape", 0) if module.callee(creation) in _FILLS else None
    if length is None or module.number(length) is not None:
        return False
    origin = module.origin(length)
    counted = isinstance(origin, ast.Call) and re.search(r"(^len|size|count)$", last_name(origin.func))
    return bool(counted or last_name(length).startswith(("num_", "n_")))


def _is_in_scope_for(module: Module, creation: ast.Call, target: ast.expr) -> bool:
    """Return whether a `with` around the call is given the target, and so may make it the default."""
    blocks = (owner for owner, _ in module.around(creation) if isinstance(owner, ast.With))
    given = (
        value for block in blocks for item in block.items for value in getattr(item.context_expr, "args", ())
    )
    return ast.dump(target) in map(ast.dump, given)


@remembered(unknown=None)
def _creation(module: Module, node: ast.AST) -> ast.Call | None:
    """Return the call that made the array at `node`, if nothing else has a use for that array."""
    name = module.callee(node)
    match node:
        case ast.Call() if name in _CREATORS or name.removeprefix("jax.random.") in _SAMPLERS:
            return node
        case ast.Call(args=[data, *_]) if name in _UPLOADS:
            return node if module.callee(module.origin(data)).startswith("numpy.") else None
        case ast.Call(func=ast.Attribute(attr="astype" | "reshape", value=array)):
            return _creation(module, array)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
            return _creation(module, node.left) or _creation(module, node.right)
        case ast.Name() if (origin := module.origin(node)) is not node and module.uses(origin) == [node]:
            return _creation(module, origin) if module.function(origin) is module.function(node) else None
    return None


@remembered(unknown=None)
def _size(module: Module, node: ast.AST) -> float | None:
    """Return an upper bound on the number of elements in the array at `node`, where that is evident."""
    call = module.origin(node)
    if isinstance(call, ast.List | ast.Tuple | ast.Constant):
        return 1 if not any(isinstance(part, ast.Name) for part in ast.walk(call)) else None
    if not isinstance(call, ast.Call):
        return None
    package, _, name = module.callee(call).rpartition(".")
    first = call.args[0] if call.args else None
    if package == "jax.random" and name in _SAMPLERS:
        shape = argument(call, "shape", _SAMPLERS[name])
        return 1 if shape is None else _product(module, shape)
    if name in ("empty", "full", "ones", "zeros"):
        return _product(module, argument(call, "shape", 0))
    if name.endswith("_like") or name in ("array", "asarray"):
        shape = argument(call, "shape")
        return _product(module, shape) if shape or first is None else _size(module, first)
    if name in ("eye", "identity", "tri"):
        rows = argument(call, "N", 0) or argument(call, "n")
        columns = None if name == "identity" else argument(call, "M", 1)
        return _product(module, rows, columns or rows)
    if name == "linspace":
        count = argument(call, "num", 2)
        return _product(module, count) if count else 50  # NumPy's default.
    if name == "arange":
        stop = argument(call, "stop", 1)
        step = argument(call, "step", 2)
        low = _product(module, first) if stop and first else 0
        high = _product(module, stop or first)
        stride = _product(module, step) if step else 1
        return None if low is None or high is None or not stride else abs((high - low) / stride)
    return _product(module, first) if name.endswith("fftfreq") else None


def _product(module: Module, *shapes: ast.AST | None) -> float | None:
    """Return the product of all the lengths in some shapes, or None if any is not evident."""
    lengths: list[float] = []
    for shape in shapes:
        if shape is None:
            return None
        shape = module.origin(shape)
        axes = shape.elts if isinstance(shape, ast.Tuple | ast.List) else [shape]
        for axis in axes:
            length = _USUAL_DEVICES if _counts_devices(module, module.origin(axis)) else module.number(axis)
            if length is None:
                return None
            lengths.append(length)
    return math.prod(lengths)


def _counts_devices(module: Module, node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and module.callee(node) == "len" and node.args:
        return last_name(getattr(node.args[0], "func", node.args[0])).endswith("devices")
    return module.callee(node) in _DEVICE_COUNTS


def _is_default_device(module: Module, target: ast.expr) -> bool:
    match module.origin(target):
        case ast.Subscript(value=devices, slice=index) if module.number(index) == 0:
            call = module.origin(devices)
            listed = module.callee(call) in ("jax.devices", "jax.local_devices")
            return listed and isinstance(call, ast.Call) and not call.args and not call.keywords
    return False


def _is_sharding(module: Module, target: ast.expr) -> bool:
    names = [last_name(getattr(node, "func", node)) for node in module.origins(target)]
    if any("single" in name.lower() for name in names):
        return False
    return any(_SHARDING.search(name) for name in (last_name(target), *names))


def _fix(module: Module, put: ast.Call, value: ast.expr, target: ast.expr) -> Fix | None:
    """Return a fix that creates the array in place, with `device=` or with `jaxplace.create`."""
    if len(put.args) + len(put.keywords) != 2 or not put.args or not is_located(module, put):
        return None
    if not _creates_inline(module, value):
        return None
    opening = module.source.between(end(put.func), start(value))
    middle = module.source.between(end(value), start(target))
    if (
        "#" in opening + middle
        or opening.count("(") != 1
        or not re.fullmatch(r"\s*,\s*(device\s*=\s*)?", middle)
    ):
        return None
    keyword = start(put.keywords[0]) if put.keywords else start(target)
    if isinstance(value, ast.Call) and module.callee(value) in _STAGED:
        merged = _merge(module, put, value, target, keyword)
        if merged:
            return merged
    unfit = (ast.Await, ast.NamedExpr, ast.Yield, ast.YieldFrom)
    if isinstance(module.scope(put), ast.ClassDef) or any(isinstance(n, unfit) for n in ast.walk(put)):
        return None
    return rename(
        module, put, "jaxplace.create", insert(value, "lambda: "), Edit(keyword, start(target), "to=")
    )


def _creates_inline(module: Module, value: ast.expr) -> bool:
    """Return whether the array is created in this very expression, and not earlier."""
    creation = _creation(module, value)
    return creation is not None and (creation is value or module.contains(value, creation))


def _merge(
    module: Module, put: ast.Call, creation: ast.Call, target: ast.expr, keyword: tuple[int, int]
) -> Fix | None:
    """Return a fix that turns `device_put(zeros(n), d)` into `zeros(n, device=d)`.

    Unlike `jaxplace.create` with a lambda, that does not compile anew on each call.
    """
    name = module.callee(creation).replace("jax", "jaxplace", 1)
    spelled = spell(module, name, put)
    given = [*creation.args, *creation.keywords]
    if not spelled or not given or any(k.arg in (None, "device") for k in creation.keywords):
        return None
    last = max(map(end, given))
    if module.source.between(last, end(creation)) != ")":
        return None
    opening = module.source.between(end(put.func), start(creation)).removeprefix("(")
    bracket = module.source.between(end(creation.func), min(map(start, given)))
    if opening.strip() or bracket != "(":
        return None
    function, imports = spelled
    edits = (
        Edit(start(put.func), end(put.func), function),
        Edit(start(creation), min(map(start, given)), ""),
        Edit(last, end(creation), ""),
        Edit(keyword, start(target), "device="),
    )
    return Fix(f"Use `{name}`", (*edits, *imports))
