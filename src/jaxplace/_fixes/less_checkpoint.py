"""`less-checkpoint`: keeps more for the gradient where there is room, so that less is computed twice.

It only gives a checkpoint another policy. To remove one would rename a Linen layer's weights, and would run
the function's Python more often.
"""

import ast
from collections.abc import Iterator

from jaxplace._fixes import purity, remat, timed
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import kernels
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import argument

FIX = "less-checkpoint"

_KEEP_ALL = "jax.checkpoint_policies.everything_saveable"
_KEPT = {_KEEP_ALL: "all of its values", remat.KEEP_PRODUCTS: "its matrix products"}


def propose(case: Case) -> Iterator[Proposal]:
    recomputed = [each for each in timed.kernels_of(case) if each.is_recomputed]
    room = case.verdict.limit_bytes - case.verdict.peak_bytes
    for module in case.imported_modules() if recomputed and room > 0 else ():
        for node, function in _checkpoints(module):
            frames = timed.frames_of(purity.reached(case, [(module, function)]))
            inside = [each for each in recomputed if each.frame in frames]
            products = [each for each in inside if each.work.kind == kernels.PRODUCT]
            policy = argument(node, "policy") if isinstance(node, ast.Call) else None
            # What is computed again would be kept instead.
            needs = {remat.KEEP_PRODUCTS: [] if policy else products, _KEEP_ALL: inside}
            variants = tuple(
                _variant(module, node, name)
                for name, kept in needs.items()
                if kept and sum(each.runs * each.work.written for each in kept) < room
            )
            if variants:
                seconds = sum(each.seconds for each in inside)
                # To store and load every value may take longer than to compute the cheap ones again.
                place = str(module.path), node.lineno
                yield Proposal(FIX, *place, 0, variants, safe=True, seconds=seconds, is_unordered=True)


def _checkpoints(module: Module) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Yield each checkpoint that takes a policy, as a decorator or a call, with the code that it wraps."""
    for function in module.all(ast.FunctionDef):
        yield from ((each, function) for each in function.decorator_list if remat.takes_policy(module, each))
    for call in module.all(ast.Call):
        if call.args and module.slot(call)[1] != "decorator_list" and remat.takes_policy(module, call.func):
            yield call, call.args[0]


def _variant(module: Module, node: ast.expr, policy: str) -> Variant:
    editor = Editor(module)
    if isinstance(node, ast.Call):
        editor.set_keyword(node, "policy", editor.spell(policy))
    else:
        editor.wrap(node, editor.fill("$functools.partial("), f"{remat.policy_option(editor, policy)})")
    message = f"Let this checkpoint keep {_KEPT[policy]}, as there is room, so that less is computed twice."
    return Variant(message, (editor.change(),))
