"""The forms of `checkpoint` for `lax.scan` and its like, which save values at every step."""

import ast

from jaxplace._edits.editor import Editor
from jaxplace._edits.module import Module
from jaxplace._edits.tree import argument
from jaxplace._fixes import remat
from jaxplace._fixes.proposal import Variant

CHECKPOINTED_SCAN = '''def checkpointed_scan(f, init, xs=None, length=None, **options):
    """Scan in stretches of about sqrt(length) steps, so that a gradient keeps one stretch at a time."""
    length = length or len($jax.tree.leaves(xs)[0])
    size = int(length**0.5)
    whole = length - length % size

    @$jax.checkpoint
    def stretch(carry, xs):
        return $jax.lax.scan(f, carry, xs, size, **options)

    def join(ys, rest):
        return $jax.numpy.concatenate([ys.reshape(whole, *rest.shape[1:]), rest])

    stretches = $jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), xs)
    carry, ys = $jax.lax.scan(stretch, init, stretches, whole // size)
    carry, rest = $jax.lax.scan(f, carry, $jax.tree.map(lambda x: x[whole:], xs), length - whole)
    return carry, $jax.tree.map(join, ys, rest)
'''
_BODIES = {"jax.lax.scan": ("f", 0), "jax.lax.fori_loop": ("body_fun", 2), "jax.lax.map": ("f", 0)}
_LONG = 128  # Steps. From about here on, the carries alone outweigh what one step saves.


def is_scan(module: Module, node: ast.AST) -> bool:
    return module.callee(node) in _BODIES


def is_helper(function: ast.FunctionDef) -> bool:
    """Return whether a function is one that this fix wrote, or is inside one."""
    return function.name in ("checkpointed_scan", "stretch")


def variants(module: Module, call: ast.Call, steps: int) -> tuple[tuple[Variant, ...], int]:
    """Return the ways to checkpoint a scan, fastest first, and the position of the one to try first."""
    body = argument(call, *_BODIES[module.callee(call)])
    if body is None:
        return (), 0
    found = []
    is_new = not remat.has_remat([body, *module.origins(body)])
    for policy in (remat.KEEP_PRODUCTS, "") if is_new else ():
        editor = Editor(module)
        _checkpoint_body(editor, body, policy)
        kept = "the carry and the matrix products" if policy else "only the carry"
        message = f"Checkpoint this scan's body, so that the gradient keeps {kept} of each step."
        found.append(Variant(message, (editor.change(),)))
    first = len(found) - 1
    for with_body in (False, True) if is_new else (False,):
        editor = Editor(module)
        if not _nest(editor, call, body, with_body):
            break
        if not with_body and (steps >= _LONG or not is_new):
            first = len(found)
        message = (
            "Split this scan into checkpointed stretches, so that the gradient keeps one stretch at a time."
        )
        found.append(Variant(message + " Checkpoint its body too." * with_body, (editor.change(),)))
    return tuple(found), first


def _checkpoint_body(editor: Editor, body: ast.expr, policy: str) -> None:
    # A scan already keeps XLA from merging the two computations, and the usual barrier would slow it.
    editor.wrap(
        body, editor.fill("$jax.checkpoint("), f", prevent_cse=False{remat.policy_option(editor, policy)})"
    )


def _nest(editor: Editor, call: ast.Call, body: ast.expr, with_body: bool) -> bool:
    """Turn a scan or a `fori_loop` into a scan of checkpointed scans."""
    callee = editor.module.callee(call)
    if callee == "jax.lax.scan" and len(call.args) <= 4 and not argument(call, "reverse"):
        editor.replace(call.func, editor.define(CHECKPOINTED_SCAN))
        if with_body:
            _checkpoint_body(editor, body, "")
        return True
    initial = argument(call, "init_val", 3)
    lower = argument(call, "lower", 0)
    upper = argument(call, "upper", 1)
    if callee != "jax.lax.fori_loop" or not (initial and lower and upper):
        return False
    step = editor.fill(f"$jax.checkpoint({editor.text(body)})") if with_body else editor.operand(body)
    indices = f"{editor.spell('jax.numpy.arange')}({editor.text(lower)}, {editor.text(upper)})"
    scan = editor.define(CHECKPOINTED_SCAN)
    editor.replace(
        call, f"{scan}(lambda carry_, i_: ({step}(i_, carry_), None), {editor.text(initial)}, {indices})[0]"
    )
    return True
