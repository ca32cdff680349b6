"""`precision`: computes products in the chip's quick 16-bit type, and 16-bit scatters in float32."""

import ast
import re
from collections.abc import Iterator

from jaxplace._cost.kernels import limits
from jaxplace._fixes import fused_attention, jits, remat, timed
from jaxplace._fixes.case import Case, Frame
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._fixes.timed import TimedKernel
from jaxplace._model import kernels
from jaxplace._model.findings import Edit
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import argument, end, last_name, start

FIX = "precision"

COMPUTED_IN = '''def computed_in(dtype, function):
    """Return a function or layer that computes in `dtype`, and gives its results in the usual type."""

    def is_float(x):
        return getattr(x, "dtype", "") in ("float32", "bfloat16", "float16")

    def cast(tree, dtype):
        return $jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, tree)

    def computed(*args, **options):
        usual = $jax.numpy.result_type(float, *filter(is_float, $jax.tree.leaves((function, args))))
        return cast(cast(function, dtype)(*cast(args, dtype), **options), usual)

    return computed
'''
_PRODUCT = re.compile(
    r"jax\.(numpy\.(dot|matmul|einsum|tensordot|inner)"
    r"|lax\.(dot|dot_general|conv|conv_general_dilated|conv_transpose|conv_with_general_padding))"
)
_FLAX_LAYER = re.compile(
    r"flax\.(linen|nnx)\.(Dense(General)?|Linear(General)?|Einsum|Conv(Transpose)?|\w*Attention)"
)
# A cell's carry stays in the type of its parameters.
_FLAX_CELL = re.compile(r"flax\.(linen|nnx)\.\w*(LSTM|GRU)Cell")
_OWN_PRECISION = ("precision", "preferred_element_type", None)  # None stands for `**options`.
_WORTH_ROUNDING = 0.8  # A kernel must take at most this share of its time in the other type.
_MINOR = 0.02  # Of the products' time. A line with less, such as a small last layer, keeps its digits.
_IN_A_GRADIENT = "A lookup's gradient is such a scatter: write `x.astype(jnp.float32)[ids].astype(x.dtype)`."
_CAUTIONS = {
    "bfloat16": "They then have about three digits.",
    "float16": "They then have about three digits, overflow at 65,504, and lose gradients under 0.00006 "
    "unless you scale the loss.",
}


def propose(case: Case) -> Iterator[Proposal]:
    found = timed.kernels_of(case)
    yield from _for_products(case, found)
    yield from _for_scatters(case, found)


def _for_products(case: Case, found: list[TimedKernel]) -> Iterator[Proposal]:
    chip = case.verdict.hardware.chip
    quick = max(_CAUTIONS, key=lambda dtype: limits.peak(chip, dtype))
    # "tf32" is a float32 product for which the program asked no precision. A factorisation needs the digits.
    slow = [
        each
        for each in found
        if each.work.kind in (kernels.PRODUCT, kernels.CONVOLUTION)
        and (
            each.work.kind == kernels.CONVOLUTION or min(each.work.shape[1:4]) > 1
        )  # A vector gains nothing.
        and each.work.dtype in ("tf32", "bfloat16")
        and limits.peak(chip, each.work.dtype) < _WORTH_ROUNDING * limits.peak(chip, quick)
    ]
    if not slow or any(each.work.kind == kernels.SOLVER and each.seconds for each in found):
        return
    seconds = dict.fromkeys((each.frame for each in slow), 0.0)
    for each in slow:
        seconds[each.frame] += each.seconds
    frames = [frame for frame in seconds if seconds[frame] > _MINOR * sum(seconds.values())]
    if not frames:
        return
    frames.sort(key=lambda frame: -seconds[frame])
    editors = {module: Editor(module) for module in [*case.imported_modules(), *(f.module for f in frames)]}
    for module, editor in editors.items():
        _narrow(case, editor, [frame for frame in frames if frame.module is module], quick)
    changes = tuple(change for editor in editors.values() if (change := editor.change()).edits)
    message = f"Compute the matrix products in {quick}, from weights that keep their type. {_CAUTIONS[quick]}"
    variant = Variant(message, changes) if changes else Variant(_by_hand(case, quick))
    first = frames[0]
    yield Proposal(FIX, str(first.module.path), first.line, 0, (variant,), seconds=sum(seconds.values()))


def _by_hand(case: Case, quick: str) -> str:
    if case.mentions(r"\b(import|from) keras"):
        return f'Call `keras.config.set_dtype_policy("mixed_{quick}")` before the model is built.'
    return f"Cast the operands of these matrix products to {quick}. {_CAUTIONS[quick]}"


def _narrow(case: Case, editor: Editor, frames: list[Frame], quick: str) -> None:
    """Edit one file's products on these lines, and its Flax layers if some line has no product of its own."""
    module = editor.module
    left_to_cudnn = {node for frame in frames for node in fused_attention.replaced(case, frame)}
    written: dict[ast.expr, None] = {}
    has_layers = False
    for frame in frames:
        products = [node for node in _covering(frame) if _is_product(module, node)]
        layers = [call.func for call in frame.calls if _may_be_layer(module, call.func)]
        layers += [call.args[0] for call in frame.calls if _maps_a_layer(module, call)]
        if remat.library_of(module, frame.statement or module.root) is remat.EQUINOX:
            products += layers
        has_layers |= bool(layers)
        written |= dict.fromkeys(node for node in products if node not in left_to_cudnn)
    for node in sorted(written, key=lambda node: (start(node), [-each for each in end(node)])):
        _compute_in(editor, node, quick)
    if has_layers:
        for call in module.all(ast.Call):
            _narrow_flax_layer(editor, call, quick)


def _covering(frame: Frame) -> list[ast.expr]:
    nodes: list[ast.expr] = frame.module.all(ast.BinOp, ast.Call)
    return [node for node in nodes if node.lineno <= frame.line <= end(node)[0]]


def _is_product(module: Module, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
    is_plain = all(keyword.arg not in _OWN_PRECISION for keyword in node.keywords)
    return is_plain and bool(_PRODUCT.fullmatch(module.callee(node)))


def _may_be_layer(module: Module, callee: ast.expr) -> bool:
    """Return whether a callee is a value, as `self.dense`, `layers[0]` and `nn.Dense(8)` are."""
    if isinstance(callee, ast.Call):
        return not jits.transform_of(module, callee).startswith(("jax.", "equinox.filter_"))
    if isinstance(callee, ast.Attribute) and last_name(callee.value) != "self":
        return isinstance(callee.value, ast.Name) and callee.attr == "apply"
    origins = module.origins(callee)
    return not module.qualified(callee) and not any(isinstance(each, ast.FunctionDef) for each in origins)


def _maps_a_layer(module: Module, call: ast.Call) -> bool:
    return module.callee(call) == "jax.vmap" and bool(call.args) and _may_be_layer(module, call.args[0])


def _compute_in(editor: Editor, node: ast.expr, dtype: str) -> None:
    """Make an operator, a library's function or a layer compute in another type."""
    opening = f"{editor.define(COMPUTED_IN)}({editor.spell(f'jax.numpy.{dtype}')}, "
    if not isinstance(node, ast.BinOp):
        is_layer = editor.module.slot(node)[1] == "func"
        editor.wrap(node.func if isinstance(node, ast.Call) and not is_layer else node, opening, ")")
        return
    between = editor.module.source.between(end(node.left), start(node.right))
    editor.wrap(node, f"{opening}{editor.spell('jax.numpy.matmul')})(", ")")
    with_comma = re.sub(r"(#.*)|[ \t]*@", lambda match: match[1] or ",", between.replace("\r\n", "\n"))
    editor.add(Edit(end(node.left), start(node.right), with_comma))


def _narrow_flax_layer(editor: Editor, call: ast.Call, quick: str) -> None:
    """Give a Flax layer its `dtype`. A result that leaves the model or meets a softmax is float32 again."""
    module = editor.module
    name = jits.transform_of(module, call)
    if not (_FLAX_LAYER.fullmatch(name) or _FLAX_CELL.fullmatch(name)):
        return
    given = argument(call, "dtype")
    is_wide = given is None or last_name(given) == "float32"
    if any(keyword.arg in _OWN_PRECISION for keyword in call.keywords) or not (is_wide or quick == "float16"):
        return
    editor.set_keyword(call, "dtype", editor.spell(f"jax.numpy.{quick}"))
    for use in module.all(ast.Call) if is_wide and _FLAX_LAYER.fullmatch(name) else ():
        if call in module.origins(use.func) and any(_is_final(module, each) for each in module.uses(use)):
            editor.wrap(use, "", f".astype({editor.spell('jax.numpy.float32')})")


def _is_final(module: Module, value: ast.AST) -> bool:
    owner = module.parent(value)
    if isinstance(owner, ast.Tuple):
        owner = module.parent(owner)
    return isinstance(owner, ast.Return) or module.callee(owner).endswith(("softmax", "sigmoid"))


def _for_scatters(case: Case, found: list[TimedKernel]) -> Iterator[Proposal]:
    """Propose float32 for 16-bit scatters, whose atomic additions retry when two share a 32-bit word."""
    seconds: dict[Frame, float] = {}
    for frame, work, spent, *_ in found:
        if work.kind == kernels.SCATTER and work.dtype in ("f16", "bf16"):
            wide = work._replace(dtype="f32", read=2 * work.read, written=2 * work.written)
            if timed.seconds_alone(case, wide) < _WORTH_ROUNDING * timed.seconds_alone(case, work):
                seconds[frame] = seconds.get(frame, 0) + spent
    for frame, spent in seconds.items():
        editor = Editor(frame.module)
        for call in frame.calls:
            match call.func:
                case _ if frame.module.callee(call) == "jax.ops.segment_sum":
                    _compute_in(editor, call, "float32")
                case ast.Attribute(ast.Subscript(ast.Attribute(ast.Name() as table, "at")), "add"):
                    editor.wrap(table, "", f".astype({editor.spell('jax.numpy.float32')})")
                    editor.wrap(call, "", f".astype({table.id}.dtype)")
        change = editor.change()
        message = "Add up this 16-bit scatter in float32, and cast the sums back. Rounding differs."
        variant = Variant(message, (change,)) if change.edits else Variant(f"{message} {_IN_A_GRADIENT}")
        yield Proposal(FIX, change.file, frame.line, 0, (variant,), seconds=spent)
