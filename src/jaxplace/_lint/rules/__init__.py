"""One module a rule, each with `check(module)`. Names, explanations and remedies are in `_findings`."""

from collections.abc import Callable, Iterable

from jaxplace._lint.outcomes import Match
from jaxplace._lint.rules import (
    import_time_array,
    late_platform_setting,
    recompile,
    remote_device,
    scope_lost,
    staged_allocation,
    sync_in_loop,
    unchecked_copy,
)
from jaxplace._source.module import Module

CHECKS: dict[str, Callable[[Module], Iterable[Match]]] = {
    "import-time-array": import_time_array.check,
    "late-platform-setting": late_platform_setting.check,
    "recompile": recompile.check,
    "remote-device": remote_device.check,
    "scope-lost": scope_lost.check,
    "staged-allocation": staged_allocation.check,
    "sync-in-loop": sync_in_loop.check,
    "unchecked-copy": unchecked_copy.check,
}
