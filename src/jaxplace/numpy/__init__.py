"""All of `jax.numpy`, with `device=` and `copy=` strictly obeyed: `from jaxplace import numpy as jnp`.

Every function that takes `device=` accepts any place (a string such as `"cpu"`, a `jax.Device` or a
`Sharding`), builds its result there and nowhere else, and commits it. Every other name is JAX's own.
"""

# ruff: noqa: F403, I001
from typing import TYPE_CHECKING

import jax.numpy as _jnp  # Before our own modules: see `patches.when_imported`.

from jaxplace.numpy import fft as fft, linalg as linalg
from jaxplace.numpy._conversion import *
from jaxplace.numpy._filled import *
from jaxplace.numpy._ranges import *

if TYPE_CHECKING:
    from jax.numpy import *  # type: ignore[no-redef, assignment]

    # Again, because mypy keeps the first binding of a name and Pyright the last.
    from jaxplace.numpy import fft as fft, linalg as linalg
    from jaxplace.numpy._conversion import *
    from jaxplace.numpy._filled import *
    from jaxplace.numpy._ranges import *
else:
    from jaxplace.numpy._overrides import inherit as _inherit

    del TYPE_CHECKING
    _inherit(globals(), _jnp)
