"""`fused-attention`: has cuDNN compute attention in tiles, so that the square of scores is never stored."""

import ast
from collections.abc import Iterator

from jaxplace._edits.editor import Change, Editor
from jaxplace._edits.module import Module
from jaxplace._edits.tree import argument, last_name
from jaxplace._fixes import written_attention
from jaxplace._fixes.case import Case, Frame
from jaxplace._fixes.proposal import Proposal, Variant, advice
from jaxplace._model import causes

FIX = "fused-attention"

# The same program then still runs on a laptop.
IMPLEMENTATION = '"cudnn" if $jax.default_backend() == "gpu" else None'
FUSED_ATTENTION = f'''def fused_attention(query, key, value, bias=None, mask=None, **_):
    """Compute Flax's attention, without dropout, by cuDNN where there is a GPU."""
    mask = None if mask is None else mask.astype(bool)
    implementation = {IMPLEMENTATION}
    return $jax.nn.dot_product_attention(query, key, value, bias, mask, implementation=implementation)
'''
REQUIREMENTS = "cuDNN needs queries, keys and values in bfloat16 or float16, and heads of at most 128."
_BY_HAND = f"""mixed = jax.nn.dot_product_attention(
    *(x.astype(jnp.bfloat16) for x in (queries, keys, values)),  # Each is [batch, length, heads, size].
    is_causal=True,  # Or mask=..., or neither.
    implementation={IMPLEMENTATION.replace("$", "")},
)"""
_FLAX_LAYERS = ("MultiHeadDotProductAttention", "MultiHeadAttention", "SelfAttention")
_OLDEST_CAPABILITY = 8.0


def propose(case: Case) -> Iterator[Proposal]:
    chip = case.verdict.hardware.chip
    scores = case.causes(causes.ATTENTION_SCORES)
    if not scores or chip.platform != "gpu" or float(chip.capability or 0) < _OLDEST_CAPABILITY:
        return
    nbytes = sum(cause.nbytes for cause in scores)
    frames = list(dict.fromkeys(stack[-1] for cause in scores if (stack := case.stack(cause))))
    edits: dict[ast.AST, Change] = {}
    for frame in frames:
        edits |= dict(_edits(frame))
    if edits:
        node, change = next(iter(edits.items()))
        message = "Use cuDNN's fused attention, which stores no square of scores. Rounding differs."
        variant = Variant(message, tuple(edits.values()))
        line = getattr(node, "lineno", 0)
        yield Proposal(FIX, change.file, line, nbytes, (variant,), free=True, code=_BY_HAND)
    elif frames:
        message = f"Use cuDNN's fused attention, which stores no square of scores. {REQUIREMENTS}"
        yield advice(FIX, str(frames[0].module.path), frames[0].line, nbytes, message, _BY_HAND)


def _edits(frame: Frame) -> Iterator[tuple[ast.AST, Change]]:
    """Yield an edit for each attention that the innermost line of the user's may be computing."""
    module = frame.module
    for call in frame.calls:
        editor = Editor(module)
        callee = module.callee(call)
        if callee == "jax.nn.dot_product_attention":
            if "cudnn" not in ast.unparse(module.origin(argument(call, "implementation") or call.func)):
                editor.set_keyword(call, "implementation", editor.fill(IMPLEMENTATION))
                yield call, editor.change()
            return
        if (
            callee.startswith("flax.")
            and callee.endswith(".dot_product_attention")
            and not _has_dropout(call)
        ):
            editor.replace(call.func, editor.define(FUSED_ATTENTION))
            yield call, editor.change()
            return
    for layer in _flax_layers(module, frame):
        editor = Editor(module)
        editor.set_keyword(layer, "attention_fn", editor.define(FUSED_ATTENTION))
        yield layer, editor.change()
    for attention in written_attention.find(module, frame.function) if frame.function else ():
        editor = Editor(module)
        attention.rewrite(editor, editor.fill(IMPLEMENTATION))
        yield attention.result, editor.change()


def _flax_layers(module: Module, frame: Frame) -> Iterator[ast.Call]:
    """Yield the calls that built the Flax attention layers that a line calls."""
    for call in frame.calls:
        for made in module.origins(call.func):
            if not (isinstance(made, ast.Call) and module.callee(made).startswith("flax.")):
                continue
            is_plain = not _has_dropout(made) and not argument(made, "attention_fn")
            if is_plain and last_name(made.func) in _FLAX_LAYERS:
                yield made


def _has_dropout(call: ast.Call) -> bool:
    """Return whether attention may drop weights, which the fused kernel would silently leave out."""
    rate = argument(call, "dropout_rate")
    unpacks = any(keyword.arg is None for keyword in call.keywords)
    return unpacks or (rate is not None and not (isinstance(rate, ast.Constant) and rate.value == 0))
