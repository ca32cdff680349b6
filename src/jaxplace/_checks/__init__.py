"""Checks conditions on arrays without making the host wait."""

from jaxplace._checks.checking import check
from jaxplace._checks.compiling import jit
from jaxplace._checks.inbox import flush, flush_all_threads
from jaxplace._checks.switch import enable_checks

__all__ = ["check", "enable_checks", "flush", "flush_all_threads", "jit"]
