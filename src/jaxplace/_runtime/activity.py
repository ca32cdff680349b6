"""Records what JAX is tracing or compiling, for a display of progress."""

import contextlib
from collections.abc import Iterator


class _Activity:
    text = ""  # Such as "compiling step". Empty while JAX does neither.

    @contextlib.contextmanager
    def doing(self, verb: str, name: str) -> Iterator[None]:
        """Set `text` for the length of a block, unless an outer block has set it."""
        outer = self.text
        self.text = outer or f"{verb} {name}"
        try:
            yield
        finally:
            self.text = outer


activity = _Activity()
