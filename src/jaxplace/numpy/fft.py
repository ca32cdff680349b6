"""All of `jax.numpy.fft`, with `device=` strictly obeyed."""

# ruff: noqa: F403, I001
from typing import TYPE_CHECKING

from jaxplace.numpy._ranges import fftfreq as fftfreq, rfftfreq as rfftfreq

if TYPE_CHECKING:
    from jax.numpy.fft import *

    # Again, because mypy keeps the first binding of a name and Pyright the last.
    from jaxplace.numpy._ranges import fftfreq as fftfreq, rfftfreq as rfftfreq
else:
    import jax.numpy.fft as _fft

    from jaxplace.numpy._overrides import inherit as _inherit

    del TYPE_CHECKING
    _inherit(globals(), _fft)
