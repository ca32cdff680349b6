"""`fused-attention`: has cuDNN compute attention in tiles, so that the square of scores is never stored."""

import ast
from collections.abc import Iterator

from jaxplace._fixes import timed, written_attention
from jaxplace._fixes.case import Case, Frame
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import causes, kernels
from jaxplace._source.editor import Change, Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import argument, last_name

FIX = "fused-attention"

# The same program then still runs on a laptop.
IMPLEMENTATION = '"cudnn" if $jax.default_backend() == "gpu" else None'
FUSED_ATTENTION = f'''def fused_attention(query, key, value, bias=None, mask=None, is_causal=False, **_):
    """Compute Flax's attention, without dropout, by cuDNN where there is a GPU."""
    mask = None if mask is None else mask.astype(bool)
    implementation = {IMPLEMENTATION}
    return $jax.nn.dot_product_attention(
        query, key, value, bias, mask, is_causal=is_causal, implementation=implementation
    )
'''
BFLOAT16_ATTENTION = '''def bfloat16_attention(
    query, key, value, bias=None, mask=None, scale=None, is_causal=False, **_
):
    """Compute attention without dropout. On a GPU, do so in bfloat16, as cuDNN has no kernel for float32."""
    lengths = query.shape[-3], key.shape[-3]  # cuDNN does not broadcast over these.
    bias, mask = $jax.tree.map(lambda x: $jax.numpy.broadcast_to(x, x.shape[:-2] + lengths), (bias, mask))
    options = {"mask": None if mask is None else mask.astype(bool), "scale": scale, "is_causal": is_causal}
    if $jax.default_backend() != "gpu":
        return $jax.nn.dot_product_attention(query, key, value, bias, **options)
    narrow = $jax.tree.map(lambda x: x.astype("bfloat16"), (query, key, value, bias))
    return $jax.nn.dot_product_attention(*narrow, **options, implementation="cudnn").astype(query.dtype)
'''
_REQUIREMENTS = "cuDNN needs queries, keys and values in bfloat16 or float16, and heads of at most 128."
_BY_HAND = f"""mixed = jax.nn.dot_product_attention(
    *(x.astype(jnp.bfloat16) for x in (queries, keys, values)),  # Each is [batch, length, heads, size].
    is_causal=True,  # Or mask=..., or neither. Pass what you add to the scores as bias=...
    scale=None,  # That is 1 / sqrt(size). Pass 1.0 if you do not scale the scores.
    implementation={IMPLEMENTATION.replace("$", "")},
)"""
_FLAX_LAYERS = ("MultiHeadDotProductAttention", "MultiHeadAttention", "SelfAttention")
_OLDEST_CAPABILITY = 8.0
_PLAIN_OPTIONS = {"query", "key", "value", "bias", "mask", "scale", "is_causal", "implementation"}
_MESSAGES = {
    False: "Use cuDNN's fused attention, which stores no square of scores. Rounding differs.",
    True: "Use cuDNN's fused attention, which stores no square of scores. It has no float32, so this "
    "computes attention in bfloat16, to about three digits.",
}


def propose(case: Case) -> Iterator[Proposal]:
    if not _has_kernel(case):
        return
    scores = case.causes(causes.ATTENTION_SCORES)
    nbytes = sum(cause.nbytes for cause in scores)
    frames = [stack[-1] for cause in scores if (stack := case.stack(cause))]
    # Scores may take much of the time and none of the peak. Their products have a batch, unlike a layer's.
    found = [k for k in timed.kernels_of(case) if k.work.kind != kernels.PRODUCT or k.work.shape[0] > 1]
    batched = dict.fromkeys(each.frame for each in found if each.work.kind == kernels.PRODUCT)
    frames = list(dict.fromkeys([*frames, *(frame for frame in batched if any(_edits(frame, False)))]))
    lines = {*frames, *timed.frames_of((f.module, node) for f in frames for node in replaced(case, f))}
    seconds = sum(each.seconds for each in found if each.frame in lines)
    is_editable = False
    for in_bfloat16, message in _MESSAGES.items():  # The second is for when cuDNN refuses the first.
        edits = dict(edit for frame in frames for edit in _edits(frame, in_bfloat16))
        if edits:
            is_editable = True
            node, change = next(iter(edits.items()))
            yield Proposal(
                FIX,
                change.file,
                node.lineno,
                nbytes,
                (Variant(message, tuple(edits.values())),),
                costs_no_time=not in_bfloat16,
                seconds=seconds,
                alternative=int(in_bfloat16),
                if_dropped=f"Fused attention failed as the program stands. {_REQUIREMENTS}",
                code=_BY_HAND,
            )
    if frames and not is_editable:
        message = f"Use cuDNN's fused attention, which stores no square of scores. {_REQUIREMENTS}"
        place = str(frames[0].module.path), frames[0].line
        yield Proposal(FIX, *place, nbytes, (Variant(message),), seconds=seconds, code=_BY_HAND)


def _has_kernel(case: Case) -> bool:
    chip = case.verdict.hardware.chip
    return chip.platform == "gpu" and float(chip.capability or 0) >= _OLDEST_CAPABILITY


def replaced(case: Case, frame: Frame) -> Iterator[ast.AST]:
    """Yield the code that this fix would rewrite, of any attention that is written out around a line."""
    function = frame.function if _has_kernel(case) else None
    for attention in written_attention.find(frame.module, function) if function else ():
        yield from (node for root in [attention.result, *attention.statements] for node in ast.walk(root))


def _edits(frame: Frame, in_bfloat16: bool) -> Iterator[tuple[ast.expr, Change]]:
    """Yield an edit for each attention that the innermost line of the user's may be computing."""
    module = frame.module
    helper = BFLOAT16_ATTENTION if in_bfloat16 else FUSED_ATTENTION
    for call in frame.calls:
        editor = Editor(module)
        callee = module.callee(call)
        if callee == "jax.nn.dot_product_attention":
            if "cudnn" in ast.unparse(module.origin(argument(call, "implementation") or call.func)):
                return
            if not in_bfloat16:
                editor.set_keyword(call, "implementation", editor.fill(IMPLEMENTATION))
            elif {keyword.arg for keyword in call.keywords} <= _PLAIN_OPTIONS:
                editor.replace(call.func, editor.define(helper))
            else:
                return
            yield call, editor.change()
            return
        is_flax = callee.startswith("flax.") and callee.endswith(".dot_product_attention")
        if is_flax and len(call.args) <= 5 and not _has_dropout(call):
            editor.replace(call.func, editor.define(helper))
            yield call, editor.change()
            return
    for layer in _flax_layers(module, frame):
        editor = Editor(module)
        editor.set_keyword(layer, "attention_fn", editor.define(helper))
        yield layer, editor.change()
    for attention in written_attention.find(module, frame.function) if frame.function else ():
        editor = Editor(module)
        if in_bfloat16:
            attention.rewrite(editor, editor.define(helper))
        else:
            function = editor.spell("jax.nn.dot_product_attention")
            attention.rewrite(editor, function, f"implementation={editor.fill(IMPLEMENTATION)}")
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
