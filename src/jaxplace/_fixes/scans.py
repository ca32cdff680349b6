"""The forms of `checkpoint` for `lax.scan` and its like, which save values at every step."""

import ast

from jaxplace._fixes import remat
from jaxplace._fixes.proposal import Variant
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import argument

CHECKPOINTED_SCAN = '''def checkpointed_scan(f, init, xs=None, length=None, reverse=False, unroll=1):
    """Scan in stretches of about sqrt(length) steps, so that a gradient keeps one stretch at a time."""
    length = length or len($jax.tree.leaves(xs)[0])
    size = int(length**0.5)
    whole = length - length % size
    order = -1 if reverse else 1
    xs = $jax.tree.map(lambda x: x[::order], xs)

    @$jax.checkpoint
    def stretch(carry, xs):
        return $jax.lax.scan(f, carry, xs, size, unroll=unroll)

    def join(ys, rest):
        return $jax.numpy.concatenate([ys.reshape(whole, *rest.shape[1:]), rest])[::order]

    stretches = $jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), xs)
    carry, ys = $jax.lax.scan(stretch, init, stretches, whole // size)
    carry, rest = $jax.lax.scan(f, carry, $jax.tree.map(lambda x: x[whole:], xs), length - whole)
    return carry, $jax.tree.map(join, ys, rest)
'''
CHECKPOINTED_FORI_LOOP = '''def checkpointed_fori_loop(lower, upper, body_fun, init_val):
    """Loop as `fori_loop` does, in stretches that a gradient keeps one at a time."""

    def step(carry, _):
        return (carry[0] + 1, body_fun(*carry)), None

    return checkpointed_scan(step, (lower, init_val), length=upper - lower)[0][1]
'''
_BODIES = {"jax.lax.scan": ("f", 0), "jax.lax.fori_loop": ("body_fun", 2), "jax.lax.map": ("f", 0)}
_LONG = 128  # Steps. From about here on, the carries alone outweigh what one step saves.


def is_scan(module: Module, node: ast.AST) -> bool:
    return module.callee(node) in _BODIES


def is_helper(function: ast.FunctionDef) -> bool:
    """Return whether a function is one that this fix wrote, or is inside one."""
    return function.name in ("checkpointed_scan", "checkpointed_fori_loop", "stretch")


def variants(module: Module, call: ast.Call, steps: int) -> tuple[tuple[Variant, ...], int]:
    """Return the ways to checkpoint a scan, fastest first, and the position of the one to try first."""
    body = argument(call, *_BODIES[module.callee(call)])
    if body is None:
        return (), 0
    found = []
    is_new = not remat.has_remat([body, *module.origins(body)])
    for policy in (remat.KEEP_PRODUCTS, "") if is_new else ():
        editor = Editor(module)
        _checkpoint_body(editor, call, body, policy)
        kept = "the carry and the matrix products" if policy else "only the carry"
        message = f"Checkpoint this scan's body, so that the gradient keeps {kept} of each step."
        found.append(Variant(message, (editor.change(),)))
    first = max(len(found) - 1, 0)
    for with_body in (False, True) if is_new else (False,):
        editor = Editor(module)
        if not _nest(editor, call, body, with_body):
            break
        if not with_body and (steps >= _LONG or not is_new):
            first = len(found)
        message = (
            "Split this scan into checkpointed stretches, so that the gradient keeps one stretch at a time."
        )
        if with_body:
            message += " Checkpoint its body too."
        found.append(Variant(message, (editor.change(),)))
    return tuple(found), first


def _checkpoint_body(editor: Editor, call: ast.Call, body: ast.expr, policy: str) -> None:
    before = editor.fill("$jax.checkpoint(")
    # A scan already keeps XLA from merging the two computations, and the usual barrier would slow it.
    after = f", prevent_cse=False{remat.policy_option(editor, policy)})"
    # `lax.map` traces its function at every call, so the checkpoint must get a new one. A scan does not.
    if editor.module.callee(call) == "jax.lax.map" and not isinstance(body, ast.Lambda):
        before += editor.fill("$functools.partial(")
        after = f"){after}"
    editor.wrap(body, before, after)


def _nest(editor: Editor, call: ast.Call, body: ast.expr, with_body: bool) -> bool:
    """Turn a scan or a `fori_loop` into a scan of checkpointed scans."""
    callee = editor.module.callee(call)
    options = {keyword.arg for keyword in call.keywords}  # None stands for `**options`.
    if len(call.args) > 4 or any(isinstance(each, ast.Starred) for each in call.args):
        return False
    if callee == "jax.lax.scan" and options <= {"f", "init", "xs", "length", "reverse", "unroll"}:
        editor.replace(call.func, editor.define(CHECKPOINTED_SCAN))
    elif callee == "jax.lax.fori_loop" and options <= {"lower", "upper", "body_fun", "init_val"}:
        loop = CHECKPOINTED_FORI_LOOP.replace("checkpointed_scan", editor.define(CHECKPOINTED_SCAN))
        editor.replace(call.func, editor.define(loop))
    else:
        return False
    if with_body:
        _checkpoint_body(editor, call, body, "")
    return True
