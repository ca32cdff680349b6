"""Checks conditions on arrays without making the host wait.

An `assert` on an array waits for the accelerator, and a callback stalls it. Here a check is traced as an
effect, and `recording` then rewrites the finished program to return one more output, a `record` of its first
failure. `dispatch` takes that output off, and the `inbox` raises the failure once the record has arrived by
itself.
"""

from jaxplace._checks.checking import check
from jaxplace._checks.compiling import jit
from jaxplace._checks.inbox import flush, flush_all_threads
from jaxplace._checks.switch import enable_checks

__all__ = ["check", "enable_checks", "flush", "flush_all_threads", "jit"]
