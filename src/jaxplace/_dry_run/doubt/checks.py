"""Recognises a check in code that was not rewritten, such as a library's `assert`, from its bytecode."""

import dis
import functools
from types import CodeType, FrameType

_BEFORE_A_JUMP = ("TO_BOOL", "EXTENDED_ARG", "COPY")


def fails(frame: FrameType, outcome: bool) -> bool:
    """Return whether a frame would raise at once if the test that it is making had this outcome."""
    return _failing_outcome(frame.f_code, frame.f_lasti) is outcome


@functools.lru_cache(maxsize=1024)
def _failing_outcome(code: CodeType, offset: int) -> bool | None:
    """Return the outcome of the test at `offset` that leads straight to a `raise`, if just one does."""
    instructions = list(dis.get_instructions(code))

    def starting_at(start: int) -> list[dis.Instruction]:
        return [instruction for instruction in instructions if instruction.offset >= start]

    present = max(instruction.offset for instruction in instructions if instruction.offset <= offset)
    jump = next(each for each in starting_at(present) if each.opname not in _BEFORE_A_JUMP)
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return None
    raises_after_jump = _raises(starting_at(jump.argval))
    if raises_after_jump == _raises(starting_at(jump.offset)[1:]):
        return None
    return jump.opname.endswith("IF_TRUE") == raises_after_jump


def _raises(instructions: list[dis.Instruction]) -> bool:
    """Return whether these instructions come to a `raise` before any jump or return."""
    for instruction in instructions:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if "JUMP" in instruction.opname or instruction.opname.startswith("RETURN"):
            return False
    return False
