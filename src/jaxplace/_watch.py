"""`watch`: records a block of code, and gives its findings and totals."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jaxplace._jax import settings
from jaxplace._observe import attachment
from jaxplace._observe.session import Session, new_run
from jaxplace._place.scope import current, requested
from jaxplace._trace import folder
from jaxplace._trace.findings import Finding, find
from jaxplace._trace.model import Recording
from jaxplace._trace.totals import Totals, totals


class Trace:
    """What `watch` has recorded. Printing it gives the report, and a notebook shows it as HTML."""

    def __init__(self, session: Session) -> None:
        self._source: Session | Recording = session

    @property
    def _recording(self) -> Recording:
        return self._source.recording() if isinstance(self._source, Session) else self._source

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
    """
    __tracebackhide__ = True
    path = None if output is None else Path(output).absolute()
    if path is not None:
        folder.prepare(path)
    session = Session(path, new_run())
    trace = Trace(session)
    try:
        session.attach()
        with contextlib.ExitStack() as stack:
            device = settings.thread_default_device()
            if device is not None and not current.get() and not requested.get():  # A block around ours.
                stack.callback(attachment.follow_request(device))
            yield trace
    except BaseException as error:
        session.note_exception(error, error.__traceback__)
        raise
    finally:
        session.stop()
        trace._source = session.recording()
        session.discard_temporary_files()
