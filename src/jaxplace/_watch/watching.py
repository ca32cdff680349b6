"""`watch`: records a block of code, and gives its findings and totals."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jaxplace._findings import find
from jaxplace._jax import settings
from jaxplace._model.findings import Finding
from jaxplace._model.recording import Recording
from jaxplace._runtime.context import current
from jaxplace._trace import folder
from jaxplace._trace.totals import Totals, totals
from jaxplace._watch.session import Session


class Trace:
    """What `watch` has recorded. Printing it gives the report, and a notebook shows it as HTML."""

    def __init__(self, session: Session) -> None:
        self._source: Session | Recording = session

    @property
    def _recording(self) -> Recording:
        if isinstance(self._source, Session):  # The block is still running.
            return self._source.recording()
        return self._source

    @property
    def findings(self) -> list[Finding]:
        """The faults found so far, worst first."""
        return find(self._recording)

    @property
    def totals(self) -> Totals:
        """The waits, transfers, computations and peak memory so far."""
        return totals(self._recording)

    def __str__(self) -> str:
        from jaxplace._report import text

        return text.render(self._recording).rstrip("\n")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from jaxplace._report import html

        return html.render_embedded(self._recording)


@contextlib.contextmanager
def watch(*, output: str | os.PathLike[str] | None = None) -> Iterator[Trace]:
    """Record every read, upload, move, wait and computation, in all threads and in children started inside.

    With `output`, the trace is also written to that folder as the block runs, for `jaxplace report`.

    Examples:
        >>> step, loss = jax.jit(jnp.cos), jnp.ones(())
        >>> with jaxplace.watch() as trace:
        ...     for _ in range(20):
        ...         loss = step(loss)
        ...         assert loss < 2
        >>> trace.totals.syncs, [finding.rule for finding in trace.findings]
        (20, ['sync-in-loop'])
    """
    __tracebackhide__ = True
    path = None if output is None else Path(output).absolute()
    if path is not None:
        folder.prepare(path)
    session = Session(path, folder.new_run())
    trace = Trace(session)
    try:
        session.attach()
        with contextlib.ExitStack() as stack:
            device = settings.thread_default_device()  # Of a block around ours.
            if device is not None and session.watcher and not (current.get().scope or current.get().requests):
                stack.callback(session.watcher.host.follow_request(device))
            yield trace
    except BaseException as error:
        session.note_exception(error, error.__traceback__)
        raise
    finally:
        session.stop()
        trace._source = session.recording()
        session.discard_temporary_files()
