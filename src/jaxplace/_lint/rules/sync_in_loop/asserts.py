"""Rewrites an `assert` on a device's value as a check that does not wait."""

import ast
import re

from jaxplace._model.findings import Edit, Fix
from jaxplace._source.module import Module
from jaxplace._source.tree import end, last_name, start
from jaxplace._source.writing import spell

_PREDICATES = {"all", "allclose", "any", "array_equal", "isclose", "isfinite"}


def fix_assert(module: Module, node: ast.Assert) -> Fix | None:
    """Return a fix that turns an `assert` into `jaxplace.check`, where that means the same."""
    test = node.test
    message = node.msg
    is_boolean = (isinstance(test, ast.Compare) and len(test.ops) == 1) or (
        isinstance(test, ast.Call) and last_name(test.func) in _PREDICATES
    )
    # `check` formats its message, and raises later than a `try` would expect.
    is_plain = message is None or (
        isinstance(message, ast.Constant) and re.fullmatch("[^{}]*", str(message.value))
    )
    is_caught = any(isinstance(owner, ast.Try) for owner, _ in module.around(node))
    spelled = spell(module, "jaxplace.check", node)
    if not (is_boolean and is_plain and spelled) or is_caught:
        return None
    keyword = re.match(r"assert[ \t]*", module.source.between(start(node), end(node)))
    if keyword is None:  # In a notebook's indented cell, the tree's columns are not those of the text.
        return None
    text = ast.unparse(test).replace("{", "{{").replace("}", "}}")
    literal = f'"{text}"' if text.isascii() and '"' not in text and "\\" not in text else ascii(text)
    function, imports = spelled
    keyword_end = node.lineno, node.col_offset + keyword.end()
    closing = ")" if message else f", {literal})"
    edits = (Edit(start(node), keyword_end, f"{function}("), Edit(end(node), end(node), closing))
    return Fix("Use `jaxplace.check`", (*edits, *imports))
