"""`donate`: lets a step write its results over the arguments that they replace."""

import ast
from collections.abc import Iterator

from jaxplace._findings import missing_donation
from jaxplace._fixes import jits
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant, advice
from jaxplace._model.programs import Argument, Program
from jaxplace._source.editor import Editor

FIX = "donate"


def propose(case: Case) -> Iterator[Proposal]:
    if case.verdict.process is None:
        return
    for program, leaves in missing_donation.donatable(case.verdict.process):
        nbytes = min(sum(leaf.nbytes for leaf in leaves), program.reusable_bytes)
        names = " and ".join(f"`{name}`" for name in dict.fromkeys(leaf.root for leaf in leaves))
        message = f"Donate {names} to {program.function}, which then writes the new over the old."
        jit = jits.jit_of(case, program)
        if jit is None:
            name, value = _option(program, leaves)
            message += f" Give its `jit` the option `{name}={value}`."
            yield advice(FIX, *case.original(program.site.location), nbytes, message)
            continue
        name, value = _option(program, leaves)
        if jit.transform == jits.EQUINOX_JIT:  # It cannot name arguments, so it donates the batch as well.
            needed = missing_donation.needed_parameters(case.verdict.process, program)
            positions = {leaf.position for leaf in program.arguments if leaf.parameter in needed}
            if positions - {0}:
                message += (
                    " Put the arguments that are used again first, in one tuple, and use "
                    '`donate="all-except-first"`.'
                )
                yield advice(FIX, str(jit.module.path), jit.node.lineno, nbytes, message)
                continue
            name = "donate"
            value = '"all-except-first"' if positions else '"all"'
        editor = Editor(jit.module)
        _add_option(editor, jit, name, value)
        variant = Variant(message, (editor.change(),))
        yield Proposal(
            FIX, str(jit.module.path), jit.node.lineno, nbytes, (variant,), safe=True, costs_no_time=True
        )


def _option(program: Program, leaves: list[Argument]) -> tuple[str, str]:
    donated = [*leaves, *(argument for argument in program.arguments if argument.donated)]
    if any(leaf.position is None for leaf in donated):
        return "donate_argnames", repr(tuple(dict.fromkeys(leaf.parameter for leaf in donated)))
    positions = sorted({leaf.position or 0 for leaf in donated})
    return "donate_argnums", str(positions[0] if len(positions) == 1 else tuple(positions))


def _add_option(editor: Editor, jit: jits.Jit, name: str, value: str) -> None:
    if isinstance(jit.node, ast.Call):
        other = {"donate_argnums": "donate_argnames", "donate_argnames": "donate_argnums"}.get(name)
        for keyword in jit.node.keywords:
            if keyword.arg == other:  # Given both, JAX would not infer one from the other.
                editor.replace(keyword, f"{name}={value}")
                return
        editor.set_keyword(jit.node, name, value)
    elif jit.transform.endswith(("pmap", "pjit")):
        editor.wrap(jit.node, editor.fill("$functools.partial("), f", {name}={value})")
    else:
        editor.wrap(jit.node, "", f"({name}={value})")
