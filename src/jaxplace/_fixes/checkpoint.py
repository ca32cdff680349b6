"""`checkpoint`: computes a repeated block's values again in the backward pass, in place of keeping them."""

import ast
import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from jaxplace._fixes import jits, purity, remat, scans
from jaxplace._fixes.case import Case, Frame, is_for_gradient
from jaxplace._fixes.proposal import Proposal, Variant, advice
from jaxplace._model import causes
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import COMPREHENSIONS, LOOPS, last_name

FIX = "checkpoint"
_IF_DROPPED = (
    "A checkpoint here would help, but the program failed with one. Make the block a function that takes "
    "its weights, inputs and random key as arguments, and changes nothing outside itself. Then ask again."
)
Node = TypeVar("Node", bound=ast.AST)


@dataclass
class _Block:
    """Code that runs many times in one forward pass: a function, a loop's body, or a scan's."""

    module: Module
    node: ast.For | ast.FunctionDef | ast.Call
    is_outermost: bool
    nbytes: int = 0
    inside: list[purity.Code] = field(default_factory=list)  # The functions that it was seen to call.
    steps: int = 0  # Of a scan, whose saved values are stacked along their first axis.
    callee: tuple[Module, ast.FunctionDef] | None = None  # The function that a loop of one statement calls.


class _Way(NamedTuple):
    """One way to checkpoint a block."""

    variants: tuple[Variant, ...]
    wrapped: remat.Wrapped = remat.Wrapped(passes_modules=True, doubt="")


def propose(case: Case) -> Iterator[Proposal]:
    saved = [cause for cause in case.verdict.causes if is_for_gradient(cause)]
    stacks = [case.differentiated_stack(cause) for cause in saved]
    blocks: dict[ast.AST, _Block] = {}
    for cause, stack in zip(saved, stacks, strict=True):
        for block in _blocks(case, stack, stacks):
            inside = block.inside
            block = blocks.setdefault(block.node, block)
            block.inside = [*block.inside, *inside]
            block.nbytes += cause.nbytes
            block.steps = block.steps or next(iter(cause.dimensions), 0)
    proposals = [proposal for block in blocks.values() for proposal in _proposals(case, block)]
    yield from proposals
    # With no repeated block, attention's scores would all be alive again in the backward pass.
    nbytes = sum(cause.nbytes for cause in saved if cause.cause != causes.ATTENTION_SCORES)
    if saved and not proposals and stacks[0] and not any(_is_rematerialised(stack) for stack in stacks):
        message = (
            "These values are saved for the gradient. Split the forward pass into a few functions of arrays, "
            "and call each as `jax.checkpoint(lambda: f(x))()`, so that only its inputs are kept."
        )
        yield advice(FIX, *case.original(saved[0].site.location), nbytes, message)


def _is_rematerialised(stack: list[Frame]) -> bool:
    return any(frame.function and remat.has_remat([frame.function]) for frame in stack)


def _blocks(case: Case, stack: list[Frame], stacks: list[list[Frame]]) -> Iterator[_Block]:
    """Yield the repeated blocks on a stack, outermost first."""
    seen: set[ast.AST] = set()
    for index, frame in enumerate(stack):
        module = frame.module
        function = frame.function
        if function and scans.is_helper(function):
            continue
        nodes: list[ast.For | ast.FunctionDef | ast.Call] = []
        is_inside = index > 0 and function is not stack[0].function
        if function and is_inside and _is_repeated(case, module, function, stacks):
            nodes.append(function)
        loop = _loop_around(frame)
        if loop and is_inside:
            nodes.append(loop)
        nodes += [
            call for call in frame.calls if scans.is_scan(module, call) or remat.has_policy(module, call)
        ]
        for node in nodes:
            if node in seen:
                continue
            block = _Block(module, node, is_outermost=not seen)
            block.inside = [
                (f.module, f.function)
                for f in stack[index + 1 :]
                if f.function and f.function is not function and not scans.is_helper(f.function)
            ]
            seen.add(node)
            inner = stack[index + 1] if index + 1 < len(stack) else None
            if (
                isinstance(node, ast.For)
                and len(node.body) == 1
                and inner
                and inner.function not in (None, function)
            ):
                assert inner.function is not None
                block.callee = inner.module, inner.function
                seen.add(inner.function)
            yield block


def _loop_around(frame: Frame) -> ast.For | None:
    statement = frame.statement
    if statement is None or frame.function is None:
        return None
    return next((owner for owner, _ in frame.module.around(statement) if isinstance(owner, ast.For)), None)


def _is_repeated(case: Case, module: Module, function: ast.FunctionDef, stacks: list[list[Frame]]) -> bool:
    """Return whether a function runs several times in a forward pass, other than from a loop on its stack."""
    callers = {
        outer
        for stack in stacks
        for outer, inner in itertools.pairwise(stack)
        if inner.function is function and outer.function is not function
    }
    if len(callers) > 1 or any(_is_flax_scan(module, each) for each in function.decorator_list):
        return True
    owner = module.parent(function)
    if isinstance(owner, ast.ClassDef) and function.name in ("__call__", "call"):
        uses = _uses(case, owner.name)
        return _is_built_many_times(uses) or any(_is_passed_to_repeat(*use) for use in uses)
    return any(_is_passed_to_repeat(*use) for use in _uses(case, function.name))


def _uses(case: Case, name: str) -> list[tuple[Module, ast.expr]]:
    found: list[tuple[Module, ast.expr]] = []
    for module in case.modules():
        nodes: list[ast.expr] = [*module.all(ast.Name), *module.all(ast.Attribute)]
        found += [(module, node) for node in nodes if last_name(node) == name]
    return found


def _is_built_many_times(uses: list[tuple[Module, ast.expr]]) -> bool:
    """Return whether a layer is built as in `[Block() for _ in range(n)]`, or twice in one function."""
    built = collections.Counter[ast.AST]()
    for module, use in uses:
        call, slot = module.slot(use)
        if slot == "func" and not isinstance(module.parent(call), ast.Attribute):  # Not `Model().init`.
            built[module.scope(use)] += 1
            if any(isinstance(owner, (*COMPREHENSIONS, *LOOPS)) for owner, _ in module.around(use)):
                return True
    return max(built.values(), default=0) > 1


def _is_passed_to_repeat(module: Module, use: ast.expr) -> bool:
    """Return whether a use is as in `nn.scan(Block)`, `reduce(block, ...)` or `[block for _ in range(n)]`."""
    if scans.is_scan(module, module.parent(use)):  # `scans.py` has better edits for the body of a `lax.scan`.
        return False
    for owner, _ in module.around(use):
        if isinstance(owner, COMPREHENSIONS) and module.slot(use)[1] != "func":
            return True
        if isinstance(owner, ast.Call) and (
            _is_flax_scan(module, owner) or last_name(owner.func) == "reduce"
        ):
            return True
    return False


def _is_flax_scan(module: Module, node: ast.AST) -> bool:
    return jits.transform_of(module, node) in ("flax.linen.scan", "flax.nnx.scan")


def _proposals(case: Case, block: _Block) -> Iterator[Proposal]:
    """Yield the ways to checkpoint a block, plainest first. The others are for when that one crashes."""
    module = block.module
    node = block.node
    first = None
    code: list[ast.AST] = [node]
    if isinstance(node, ast.FunctionDef):
        ways = [_for_function(module, node)]
    elif isinstance(node, ast.For):
        ways = _for_loop(module, node, block.callee)
        code = [*node.body]
    elif remat.has_policy(module, node):
        ways = [_without_policy(module, node)]
    else:
        variants, first = scans.variants(module, node, block.steps)
        ways = [_Way(variants)]
    for number, (variants, wrapped) in enumerate(way for way in ways if way.variants):
        reached = [*((module, each) for each in code), *block.inside]
        doubt = wrapped.doubt or (purity.doubt_of_returns(*block.callee) if block.callee else "")
        yield Proposal(
            FIX,
            str(module.path),
            node.lineno,
            block.nbytes,
            variants,
            first=len(variants) - 1 if first is None else first,
            fallback=number > 0 or not block.is_outermost,
            alternative=number,
            if_dropped=_IF_DROPPED,
        ).safe_unless(doubt or purity.doubt(case, reached, wrapped.passes_modules))


def _for_loop(module: Module, loop: ast.For, callee: tuple[Module, ast.FunctionDef] | None) -> list[_Way]:
    if remat.has_remat(loop.body):
        return []
    if callee and remat.has_remat([callee[1]]):
        return [_for_function(*callee)]
    each_iteration = _by_policy(module, loop, remat.wrap_loop_body, "each iteration of this loop")
    return [each_iteration, _for_function(*callee)] if callee else [each_iteration]


def _for_function(module: Module, function: ast.FunctionDef) -> _Way:
    for decorator in (each for node in ast.walk(function) for each in getattr(node, "decorator_list", ())):
        if remat.has_policy(module, decorator):
            return _without_policy(module, decorator)
    if remat.has_remat([function]):
        return _Way(())
    owner = module.parent(function)
    name = f"`{owner.name}`" if isinstance(owner, ast.ClassDef) else f"`{function.name}`"
    return _by_policy(module, function, remat.wrap_body, name)


def _by_policy(
    module: Module, node: Node, write: Callable[[Editor, Node, str], remat.Wrapped | None], name: str
) -> _Way:
    """Return an edit under each policy, or none if it cannot be written."""
    way = _Way(())
    for policy in (remat.KEEP_PRODUCTS, "") if remat.library_of(module, node).has_policies else ("",):
        editor = Editor(module)
        if wrapped := write(editor, node, policy):
            kept = "its inputs and its matrix products" if policy else "only its inputs"
            variant = Variant(f"Checkpoint {name}, so that the gradient keeps {kept}.", (editor.change(),))
            way = _Way((*way.variants, variant), wrapped)
    return way


def _without_policy(module: Module, call: ast.Call) -> _Way:
    editor = Editor(module)
    editor.set_keyword(call, "policy", "None")
    message = "Drop this checkpoint's policy, so that it keeps only its inputs."
    return _Way((Variant(message, (editor.change(),)),))
