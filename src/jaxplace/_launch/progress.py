"""Shows on a terminal what a dry run is doing, on one line below the program's own output."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from jaxplace._dry_run.settings import PROGRESS
from jaxplace._sizes import format_size
from jaxplace._text import printable

_ERASE_LINE = b"\r\x1b[K"


class StatusLine:
    """The last line of the terminal, which is redrawn as the dry run goes on."""

    def __init__(self, scratch: Path, name: str) -> None:
        self._file = scratch / PROGRESS
        self._name = name
        self._began = time.monotonic()
        self._activity = "starting"
        self._peak = 0
        self._is_shown = False
        self._is_at_line_start = True

    def relay(self, output: bytes) -> None:
        """Write some of the program's output above the line."""
        self.erase()
        _write(output)
        self._is_at_line_start = output.endswith(b"\n")

    def refresh(self) -> None:
        """Redraw the line with what the program's process last published."""
        with contextlib.suppress(OSError, ValueError):  # It is not there yet, or is half written.
            self._activity, self._peak = json.loads(self._file.read_text())
        if self._is_at_line_start:  # Otherwise the program is drawing a progress bar of its own.
            seconds = time.monotonic() - self._began
            peak = format_size(self._peak)
            text = f"jaxplace: {self._name}, {seconds:.0f} s, peak {peak}: {self._activity}"
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            _write(_ERASE_LINE + printable(text)[: width - 1].encode())
            self._is_shown = True

    def erase(self) -> None:
        if self._is_shown:
            _write(_ERASE_LINE)
            self._is_shown = False


def _write(data: bytes) -> None:
    sys.stderr.buffer.write(data)
    sys.stderr.buffer.flush()
