"""`checkpoint`: computes a repeated block's values again in the backward pass, in place of keeping them."""

import ast
import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from jaxplace._edits.editor import Editor
from jaxplace._edits.module import Module
from jaxplace._edits.tree import COMPREHENSIONS, LOOPS, argument, last_name
from jaxplace._fixes import jits, remat, scans
from jaxplace._fixes.case import Case, Frame, dimensions, is_for_gradient
from jaxplace._fixes.proposal import Proposal, Variant, advice

FIX = "checkpoint"
Node = TypeVar("Node", bound=ast.AST)


@dataclass
class _Block:
    """Code that runs many times in one forward pass: a function, a loop's body, or a scan's."""

    module: Module
    node: ast.For | ast.FunctionDef | ast.Call
    is_outermost: bool
    nbytes: int = 0
    steps: int = 0  # Of a scan, whose saved values are stacked along their first axis.
    callee: tuple[Module, ast.FunctionDef] | None = None  # The function that a loop of one statement calls.


def propose(case: Case) -> Iterator[Proposal]:
    saved = [cause for cause in case.verdict.causes if is_for_gradient(cause)]
    stacks = [case.differentiated_stack(cause) for cause in saved]
    blocks: dict[ast.AST, _Block] = {}
    for cause, stack in zip(saved, stacks, strict=True):
        for block in _blocks(case, stack, stacks):
            block = blocks.setdefault(block.node, block)
            block.nbytes += cause.nbytes
            block.steps = block.steps or [*dimensions(cause), 0][0]
    proposals = [proposal for block in blocks.values() for proposal in _proposals(block)]
    yield from proposals
    nbytes = sum(cause.nbytes for cause in saved)
    if saved and not proposals and stacks[0] and not any(_is_rematerialised(stack) for stack in stacks):
        message = (
            "These values are saved for the gradient. Split the forward pass into a few functions of arrays, "
            "and put `@jax.checkpoint` on each, so that only their arguments are kept."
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
        nodes += [call for call in frame.calls if scans.is_scan(module, call) or _has_policy(call)]
        for node in nodes:
            if node in seen:
                continue
            block = _Block(module, node, is_outermost=not seen)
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


def _has_policy(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and remat.is_remat(node) and argument(node, "policy") is not None


def _is_repeated(case: Case, module: Module, function: ast.FunctionDef, stacks: list[list[Frame]]) -> bool:
    """Return whether a function is called from several lines, or its class is built or scanned many times."""
    callers = {
        stack[index - 1]
        for stack in stacks
        for index, frame in enumerate(stack)
        if index and frame.function is function and stack[index - 1].function is not function
    }
    if len(callers) > 1 or any(_is_scan(module, each) for each in function.decorator_list):
        return True
    owner = module.parent(function)
    is_layer = isinstance(owner, ast.ClassDef) and function.name in ("__call__", "call")
    name = owner.name if isinstance(owner, ast.ClassDef) and is_layer else function.name
    built = collections.Counter[ast.AST]()  # In each function. A whole model is often built in several.
    for each in case.modules():
        uses: list[ast.expr] = [*each.all(ast.Name), *each.all(ast.Attribute)]
        for use in (use for use in uses if last_name(use) == name):
            around = [owner for owner, _ in each.around(use)]
            # A loop that calls a function may be the training loop. If not, the stack has it too.
            if any(isinstance(node, (*COMPREHENSIONS, *LOOPS)) for node in around) and is_layer:
                return True
            if any(isinstance(node, COMPREHENSIONS) for node in around) and each.slot(use)[1] != "func":
                return True
            if any(
                _is_scan(each, node) or last_name(getattr(node, "func", node)) == "reduce" for node in around
            ):
                return not scans.is_scan(each, each.parent(use))
            if is_layer and each.slot(use)[1] == "func":
                is_whole_model = isinstance(each.parent(each.parent(use)), ast.Attribute)  # `Model().init`
                built[each.scope(use)] += not is_whole_model
    return max(built.values(), default=0) > 1


def _is_scan(module: Module, node: ast.AST) -> bool:
    return jits.transform_of(module, node) in ("flax.linen.scan", "flax.nnx.scan")


def _proposals(block: _Block) -> Iterator[Proposal]:
    module = block.module
    node = block.node
    ladders: list[tuple[Variant, ...]] = []
    first = -1
    line = node.lineno
    if isinstance(node, ast.FunctionDef):
        ladders = _for_function(module, node)
    elif isinstance(node, ast.For):
        if not remat.has_remat(node.body) and not (block.callee and remat.has_remat([block.callee[1]])):
            body = _ladder(module, node, remat.wrap_loop_body, "each iteration of this loop")
            called = _for_function(*block.callee) if block.callee else []
            # A decorator is the plainest edit, and moving a function's body the least plain.
            ladders = [*called[:1], body, *called[1:]]
        elif block.callee and not remat.has_remat(node.body):
            ladders = _for_function(*block.callee)
    elif _has_policy(node):
        ladders = [_without_policy(module, node)]
    else:
        variants, first = scans.variants(module, node, block.steps)
        ladders = [variants]
    for number, variants in enumerate(filter(None, ladders)):
        yield Proposal(
            FIX,
            str(module.path),
            line,
            block.nbytes,
            variants,
            first=first % len(variants),
            safe=True,
            fallback=number > 0 or not block.is_outermost,
            spelling=str(number),
        )


def _for_function(module: Module, function: ast.FunctionDef) -> list[tuple[Variant, ...]]:
    for decorator in function.decorator_list:
        if isinstance(decorator, ast.Call) and _has_policy(decorator):
            return [_without_policy(module, decorator)]
    if remat.has_remat([function]):
        return []
    owner = module.parent(function)
    name = f"`{owner.name}`" if isinstance(owner, ast.ClassDef) else f"`{function.name}`"
    return [_ladder(module, function, write, name) for write in (remat.decorate, remat.wrap_body)]


def _ladder(
    module: Module, node: Node, write: Callable[[Editor, Node, str], bool], name: str
) -> tuple[Variant, ...]:
    """Return an edit under each policy, or nothing if it cannot be written."""
    variants = []
    for policy in (remat.KEEP_PRODUCTS, "") if remat.library_of(module, node).has_policies else ("",):
        editor = Editor(module)
        if not write(editor, node, policy):
            return ()
        kept = "its inputs and its matrix products" if policy else "only its inputs"
        variants.append(Variant(f"Checkpoint {name}, so that the gradient keeps {kept}.", (editor.change(),)))
    return tuple(variants)


def _without_policy(module: Module, call: ast.Call) -> tuple[Variant, ...]:
    editor = Editor(module)
    editor.set_keyword(call, "policy", "None")
    return (Variant("Drop this checkpoint's policy, so that it keeps only its inputs.", (editor.change(),)),)
