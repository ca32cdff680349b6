"""Turns what JAX does, in Python and in C++, into calls on a `Listener`."""

from collections.abc import Callable

from jaxplace._jax import private
from jaxplace._jax.hooks import buffer, calls, listener, reads, transfers
from jaxplace._jax.hooks.listener import Listener, link
from jaxplace._patching import Undo

_INSTALLERS: tuple[Callable[[], list[Undo]], ...] = (
    calls.install,
    transfers.install,
    reads.install,
    buffer.install,
)

# Keeps our frames out of users' tracebacks, and out of the source lines that JAX stores in programs.
for _module in (buffer, calls, listener, reads, transfers):
    private.lookup("traceback_util", "register_exclusion")(_module.__file__)
    private.lookup("source_info_util", "register_exclusion")(_module.__file__)


def install(new_listener: Listener) -> Undo:
    """Install every hook or none. Raises `UnsupportedJaxError` if JAX has moved one."""
    undos: list[Undo] = []

    def undo() -> None:
        link.listener = None
        while undos:
            undos.pop()()

    try:
        for installer in _INSTALLERS:
            undos += installer()
    except BaseException:
        undo()
        raise
    link.listener = new_listener
    return undo
