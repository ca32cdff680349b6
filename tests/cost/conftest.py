import textwrap

import pytest

from jaxplace._compile import hlo

_TABLES = """HloModule m, is_scheduled=true, frontend_attributes={{fingerprint_before_lhs="0"}}

FileNames
1 "/project/train.py"

FunctionNames
1 "step"

FileLocations
{locations}

StackFrames
{frames}

"""


@pytest.fixture
def module():
    """Read HLO computations, in which `@N` stands for metadata that points to line N of a user's file."""

    def read(text):
        lines = range(1, 10)
        head = _TABLES.format(
            locations="\n".join(f"{n} {{file_name_id=1 function_name_id=1 line={n}}}" for n in lines),
            frames="\n".join(f"{n} {{file_location_id={n} parent_frame_id=1}}" for n in lines),
        )
        for n in lines:
            text = text.replace(f"@{n}", f"metadata={{stack_frame_id={n}}}")
        return hlo.read(head + textwrap.dedent(text))

    return read
