"""Recognises a check in code that was not rewritten, such as a library's `assert`, from its bytecode."""

import dis
import functools
import itertools
from types import CodeType, FrameType

_BEFORE_A_JUMP = ("TO_BOOL", "EXTENDED_ARG", "COPY")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_RAISES = ("RAISE_VARARGS", "RERAISE")


def fails(frame: FrameType, outcome: bool) -> bool:
    """Return whether a frame would have to raise if the test that it is making had this outcome."""
    return _failing_outcome(frame.f_code, frame.f_lasti) is outcome


@functools.lru_cache(maxsize=1024)
def _failing_outcome(code: CodeType, offset: int) -> bool | None:
    """Return the outcome of the test at `offset` that can only lead to a `raise`, if just one does."""
    instructions = list(dis.get_instructions(code))
    present = max(instruction.offset for instruction in instructions if instruction.offset <= offset)
    # Since Python 3.13, a comparison takes the truth of its own result, so step past it.
    present += any(each.offset == present and each.argrepr.startswith("bool(") for each in instructions)
    jump = next(each for each in instructions if each.offset >= present and each.opname not in _BEFORE_A_JUMP)
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return None
    following = {each.offset: after.offset for each, after in itertools.pairwise(instructions)}
    by_offset = {each.offset: each for each in instructions}

    def must_raise(start: int) -> bool:
        """Return whether no path from an offset returns, or comes back to the test."""
        pending = [start]
        seen = set()
        while pending:
            each = by_offset[pending.pop()]
            if each is jump or each.opname.startswith(("RETURN", "YIELD")):
                return False
            if each.offset not in seen and each.opname not in _RAISES:
                seen.add(each.offset)
                pending += [each.argval] if each.opcode in dis.hasjrel else []
                pending += [] if each.opname in _ALWAYS_JUMP else [following[each.offset]]
        return True

    raises_after_jump = must_raise(jump.argval)
    if raises_after_jump == must_raise(following[jump.offset]):
        return None
    return jump.opname.endswith("IF_TRUE") == raises_after_jump
