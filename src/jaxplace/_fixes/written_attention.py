"""Recognises attention that is written out as two products and a softmax, and rewrites it as one call."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._source.editor import Editor, has_own_lines
from jaxplace._source.module import Module
from jaxplace._source.tree import argument, end, last_name, start


class _Layout(NamedTuple):
    """The text that takes an array to JAX's `[..., length, heads, size]`, and back."""

    to_jax: str
    from_jax: str


_LENGTH_FIRST = _Layout("", "")
_HEADS_FIRST = _Layout(".swapaxes(-3, -2)", ".swapaxes(-3, -2)")
_NO_HEADS = _Layout("[:, None]", "[:, 0]")
_LAST_TWO_SWAPPED = re.compile(r"-1, -2|-2, -1|2, 3|3, 2|\(?0, 1, 3, 2\)?|\(?0, 2, 1\)?")
_VERY_NEGATIVE = re.compile(r"-.*inf|finfo.*\.min$", re.IGNORECASE)


class _Operand(NamedTuple):
    node: ast.expr
    layout: _Layout


class _NotAttention(Exception):
    """The code does something that `dot_product_attention` would not."""


@dataclass
class Attention:
    """The parts of one attention, found by following its result back to the queries and keys."""

    module: Module
    result: ast.expr
    operands: list[_Operand] = field(default_factory=list)  # The queries, keys and values.
    layout: _Layout = _LENGTH_FIRST  # Of the result.
    factors: list[tuple[ast.expr, bool]] = field(default_factory=list)  # And whether each divides.
    bias: ast.expr | None = None
    mask: ast.expr | None = None
    mask_hides: bool = False  # True stands for a position that is left out.
    is_causal: bool = False
    statements: list[ast.stmt] = field(default_factory=list)  # Those that only lead to the result.

    def rewrite(self, editor: Editor, function: str, *options: str) -> None:
        """Replace the attention with a call of a function that is like `jax.nn.dot_product_attention`."""
        arguments = [editor.operand(node) + layout.to_jax for node, layout in self.operands]
        if self.bias:
            arguments.append(f"bias={editor.text(self.bias)}")
        arguments.append(f"scale={self._scale(editor)}")
        if self.is_causal:
            arguments.append("is_causal=True")
        elif self.mask:
            negation = "~" if self.mask_hides else ""
            arguments.append(f"mask={negation}{editor.operand(self.mask)}.astype(bool)")
        statement = self.module.statement(self.result)
        margin = editor.indentation(statement)
        inner = margin + editor.indent_unit(statement)
        lines = "".join(f"{inner}{line},\n" for line in (", ".join(arguments), *options))
        editor.replace(self.result, f"{function}(\n{lines}{margin}){self.layout.from_jax}")
        for each in self.statements:
            editor.remove(each)

    def _scale(self, editor: Editor) -> str:
        """Return the scale as a Python number, which cuDNN needs: `jnp.sqrt` would give an array."""
        terms = []
        for node, divides in self.factors:
            if isinstance(node, ast.Call) and last_name(node.func) == "sqrt":
                terms.append(f"{editor.operand(node.args[0])} ** {-0.5 if divides else 0.5}")
                continue
            is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
            text = editor.text(node) if is_power else editor.operand(node)
            text = re.sub(r"\b(?:jnp|jax\.numpy)\.sqrt\(", lambda _: f"{editor.spell('math.sqrt')}(", text)
            terms.append(f"1 / {text}" if divides else text)
        return " * ".join(terms) or "1.0"

    def recognise(self) -> None:
        """Fill in the parts, or raise `_NotAttention`."""
        weights, values, output_letters = _product(self.module, self.result)
        softmax = self._value(weights)
        if not (isinstance(softmax, ast.Call) and last_name(softmax.func) == "softmax" and softmax.args):
            raise _NotAttention
        axis = argument(softmax, "axis", 1)
        if (axis and ast.unparse(axis) != "-1") or len(softmax.args) + len(softmax.keywords) > 1 + bool(axis):
            raise _NotAttention
        queries, keys, score_letters = _product(self.module, self._scores(softmax.args[0]))
        if score_letters is None:
            keys, layout = _transposed(keys)
            self.operands = [_Operand(queries, layout), _Operand(keys, layout)]
        else:
            self.operands = _einsum_operands(score_letters, queries, keys)
        if output_letters is None:
            self.layout = _NO_HEADS if self.operands[0].layout is _NO_HEADS else _HEADS_FIRST
            self.operands.append(_Operand(values, self.layout))
        else:
            of_weights, of_values, of_result = output_letters
            size = of_values[-1]
            self.layout = _layout(of_result, of_weights[:-2], of_weights[-2], size)
            self.operands.append(_Operand(values, _layout(of_values, of_weights[:-2], of_weights[-1], size)))
        self._check_order()

    def _value(self, node: ast.expr) -> ast.expr:
        """Follow variables that are used only here, and casts, back to an operation."""
        while True:
            if (
                isinstance(node, ast.Call)
                and isinstance(node.func, ast.Attribute)
                and node.func.attr == "astype"
            ):
                node = node.func.value
            elif isinstance(node, ast.Name):
                statement = self._definition(node)
                self.statements.append(statement)
                if isinstance(statement, ast.AugAssign):
                    return ast.BinOp(statement.target, statement.op, statement.value)
                node = statement.value
            else:
                return node

    def _definition(self, name: ast.Name) -> ast.Assign | ast.AugAssign:
        """Return the statement that sets a variable, if nothing but `name` reads what it sets."""
        module = self.module
        bindings = module.names.reaching(name.id, name) or []
        statement = module.parent(bindings[0]) if len(bindings) == 1 else None
        if (
            not isinstance(statement, ast.Assign | ast.AugAssign)
            or (isinstance(statement, ast.Assign) and len(statement.targets) > 1)
            or any(reader is not name for reader in module.names.readers(name.id, bindings[0]))
            or module.slot(statement) != module.slot(module.statement(self.result))
            or not has_own_lines(module, statement)
        ):
            raise _NotAttention
        return statement

    def _scores(self, node: ast.expr) -> ast.expr:
        """Note the mask and the factors that are applied to the scores, and return the product under them."""
        while True:
            node = self._value(node)
            match node:
                case ast.Call(args=[mask, kept, hidden]) if last_name(node.func) == "where" and not self.mask:
                    self.mask_hides = self._is_very_negative(kept)
                    if not self.mask_hides and not self._is_very_negative(hidden):
                        raise _NotAttention
                    self._note_mask(mask)
                    node = hidden if self.mask_hides else kept
                # JAX adds the bias to scores that are already scaled.
                case ast.BinOp(left=left, op=ast.Add(), right=right) if not self.bias and not self.factors:
                    self.bias = right
                    node = left
                case ast.BinOp(left=left, op=ast.Div() | ast.Mult() as op, right=right):
                    if isinstance(op, ast.Mult) and _has_product(self.module, right):
                        left, right = right, left
                    self.factors.append((right, isinstance(op, ast.Div)))
                    node = left
                case _:
                    return node

    def _is_very_negative(self, node: ast.expr) -> bool:
        number = self.module.number(node)
        return (
            number <= -1e4 if number else bool(_VERY_NEGATIVE.search(ast.unparse(self.module.origin(node))))
        )

    def _note_mask(self, mask: ast.expr) -> None:
        """Note a mask. For a causal one cuDNN needs no array, which would be a square itself."""
        self.mask = mask
        hides = self.mask_hides
        made: ast.AST = mask
        while True:
            match made := self.module.origin(made):
                case ast.Subscript(value=inner) if not re.search(
                    r"[^\s(),:.]", ast.unparse(made.slice).replace("None", "")
                ):
                    made = inner
                case ast.Call(func=ast.Attribute(value=inner, attr="astype" | "reshape")):
                    made = inner
                case ast.Compare(
                    left=inner, ops=[ast.Eq()], comparators=[ast.Constant(value=0 | 1 as value)]
                ):
                    hides ^= value == 0
                    made = inner
                case _:
                    break
        match made:
            case ast.Call(args=[ast.Call() as ones], keywords=[]) if last_name(made.func) == "tril":
                self.is_causal = last_name(ones.func) == "ones" and not hides
        if self.is_causal and isinstance(mask, ast.Name):
            try:
                self.statements.append(self._definition(mask))
            except _NotAttention:
                return  # Something else uses it.

    def _check_order(self) -> None:
        """Check that the parts have the same values at the result's line as at their own."""
        parts = [*(operand.node for operand in self.operands), *(node for node, _ in self.factors)]
        parts += [self.bias] if self.bias else []
        parts += [self.mask] if self.mask and not self.is_causal else []
        for name in (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)):
            if any(
                end(name) <= start(each) < start(self.module.statement(self.result))
                for each in self._stores(name)
            ):
                raise _NotAttention

    def _stores(self, name: ast.Name) -> list[ast.AST]:
        return [each for each in self.module.names.bindings(name.id) if isinstance(each, ast.Name)]


def find(module: Module, function: ast.FunctionDef) -> Iterator[Attention]:
    """Yield each attention that a function writes out."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call | ast.BinOp):
            attention = Attention(module, node)
            try:
                attention.recognise()
            except _NotAttention:
                continue
            yield attention


def _product(module: Module, node: ast.AST) -> tuple[ast.expr, ast.expr, list[str] | None]:
    """Return a product's operands and, for an `einsum`, the letters of the two and of the result."""
    match node:
        case ast.BinOp(left=left, op=ast.MatMult(), right=right):
            return left, right, None
        case ast.Call(args=[left, right]) if module.callee(node) == "jax.numpy.matmul":
            return left, right, None
        case ast.Call(args=[ast.Constant(value=str(subscripts)), left, right]) if (
            last_name(node.func) == "einsum"
        ):
            letters = re.split(",|->", subscripts.replace(" ", "").replace("...", "."))
            if len(letters) == 3 and all(len(each) >= 2 for each in letters):
                return left, right, letters
    raise _NotAttention


def _has_product(module: Module, node: ast.expr) -> bool:
    return bool(re.search("einsum|matmul| @ ", ast.unparse(module.origin(node))))


def _transposed(node: ast.expr) -> tuple[ast.expr, _Layout]:
    """Return the keys in `q @ k.mT` or its like, and the layout that this shows."""
    match node:
        case ast.Attribute(value=keys, attr="T" | "mT" as name):
            return keys, _NO_HEADS if name == "T" else _HEADS_FIRST
        case ast.Call(
            func=ast.Attribute(value=owner, attr="swapaxes" | "transpose"), args=given, keywords=[]
        ):
            for keys, axes in ((owner, given), *((first, given[1:]) for first in given[:1])):
                if _LAST_TWO_SWAPPED.fullmatch(", ".join(map(ast.unparse, axes))):
                    return keys, _HEADS_FIRST
    raise _NotAttention


def _einsum_operands(letters: list[str], left: ast.expr, right: ast.expr) -> list[_Operand]:
    of_left, of_right, of_scores = letters
    if of_scores[-1] in of_left:  # The softmax is over the keys.
        (of_left, left), (of_right, right) = (of_right, right), (of_left, left)
    shared = of_scores[:-2]
    return [
        _Operand(left, _layout(of_left, shared, of_scores[-2], of_left[-1])),
        _Operand(right, _layout(of_right, shared, of_scores[-1], of_left[-1])),
    ]


def _layout(letters: str, shared: str, position: str, size: str) -> _Layout:
    """Return an operand's layout. The last of the `shared` letters is taken for the heads."""
    if letters == shared + position + size:
        return _HEADS_FIRST if shared else _NO_HEADS
    if shared and letters == shared[:-1] + position + shared[-1] + size:
        return _LENGTH_FIRST
    raise _NotAttention
