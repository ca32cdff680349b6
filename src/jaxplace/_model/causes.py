"""Why the memory at a peak is held."""

from typing import NamedTuple

from jaxplace._model.sites import Line, Site

PARAMETERS = "parameters"
OPTIMISER_STATE = "optimiser-state"
GRADIENTS = "gradients"
SAVED_FOR_GRADIENT = "saved-for-gradient"
ATTENTION_SCORES = "attention-scores"
LOGITS = "logits"
SCAN_OUTPUTS = "scan-outputs"
MAPPED_AXIS = "mapped-axis"
CACHE = "cache"
WORKSPACE = "library-workspace"
BATCH = "batch"
NEW_STATE = "new-state"  # Results that would reuse an argument's memory if it were donated.
KEPT_ARRAYS = "kept-arrays"  # Any other array that the program holds between calls.
TEMPORARIES = "temporaries"  # Any other array inside a compiled program.


class Cause(NamedTuple):
    """The bytes that one line holds on the fullest device at the peak, for one reason."""

    cause: str
    site: Site  # The innermost line of the user's that made the arrays.
    nbytes: int
    name: str = ""  # The arrays' pytree path, or their layer in JAX's name stack.
    shape: str = ""  # Of the largest array, as XLA spells it: `f32[8,2048]`.
    arrays: int = 1
    callers: tuple[Line, ...] = ()  # The user's lines that led to `site`, outermost first.
    operation: str = ""  # The largest array's whole name stack: `jit(step)/jvp(Block)/vmap()/while`.
