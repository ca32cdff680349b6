"""`donate`: lets a step write its results over the arguments that they replace."""

import ast
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from jaxplace._findings import missing_donation
from jaxplace._findings.missing_donation import CAUTION, option, savings
from jaxplace._fixes import jits
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant, advice
from jaxplace._model.programs import Argument, Program
from jaxplace._source import donation
from jaxplace._source.donation import Need
from jaxplace._source.editor import Editor

FIX = "donate"


def propose(case: Case) -> Iterator[Proposal]:
    if case.verdict.process is None:
        return
    for program, leaves in missing_donation.donatable(case.verdict.process):
        jit = jits.jit_of(case, program)
        frame = case.frame(program.site.location)
        if jit is None or frame is None:
            name, value = option(program, leaves)
            message = f"{_message(program, leaves)} Give its `jit` the option `{name}={value}`. {CAUTION}"
            yield advice(FIX, *case.original(program.site.location), savings(program, leaves), message)
            continue
        needs = donation.needs(case.project, frame.module, frame.line, program, jit.node)
        if jit.transform == donation.EQUINOX_JIT:
            needed = missing_donation.needed_parameters(case.verdict.process, program)
            yield _for_equinox(case, jit, program, leaves, needs, needed)
            continue
        shown = [leaf for leaf in leaves if leaf.parameter not in needs]
        for number, chosen in enumerate([leaves, shown] if 0 < len(shown) < len(leaves) else [leaves]):
            proposal = _proposal(jit, program, chosen, *option(program, chosen))
            yield dataclasses.replace(proposal, alternative=number).safe_unless(_doubt(case, chosen, needs))


def _for_equinox(
    case: Case,
    jit: jits.Jit,
    program: Program,
    leaves: list[Argument],
    needs: dict[str, Need],
    needed: set[str],
) -> Proposal:
    """Equinox cannot name arguments, so it donates the batch as well."""
    positions = {leaf.position for leaf in program.arguments if leaf.parameter in needed}
    if positions - {0}:
        message = (
            f"{_message(program, leaves)} Put the arguments that are used again first, in one tuple, and use "
            f'`donate="all-except-first"`. {CAUTION}'
        )
        return advice(FIX, str(jit.module.path), jit.node.lineno, savings(program, leaves), message)
    donated = [leaf for leaf in program.arguments if leaf.position not in positions and leaf.sharding]
    value = '"all-except-first"' if positions else '"all"'
    return _proposal(jit, program, leaves, "donate", value).safe_unless(_doubt(case, donated, needs))


def _proposal(jit: jits.Jit, program: Program, leaves: list[Argument], name: str, value: str) -> Proposal:
    editor = Editor(jit.module)
    _add_option(editor, jit, name, value)
    variants = (Variant(_message(program, leaves), (editor.change(),)),)
    nbytes = savings(program, leaves)
    return Proposal(FIX, str(jit.module.path), jit.node.lineno, nbytes, variants, costs_no_time=True)


def _message(program: Program, leaves: list[Argument]) -> str:
    names = " and ".join(f"`{name}`" for name in dict.fromkeys(leaf.root for leaf in leaves))
    return f"Donate {names} to {program.function}, which then writes the new over the old."


def _doubt(case: Case, leaves: list[Argument], needs: dict[str, Need]) -> str:
    for leaf in leaves:
        if need := needs.get(leaf.parameter):
            file, line = case.project.shown((need.file, need.line), {})
            return f"the old `{leaf.root}` may still be needed by way of {Path(file).name}:{line}"
    if (main := case.project.main()) and any("%timeit" in line for line in main.source.lines):
        return "`%timeit` repeats a call with the same arguments"
    return ""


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
