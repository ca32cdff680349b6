"""Names the reasons why the memory at a peak is held."""

import re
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
AUTOTUNING = "autotuning"  # The copies on which XLA times a kernel, as it compiles.
FRAGMENTATION = "fragmentation"  # Free memory in pieces that are too small for a request.
PINNED = "pinned-memory"  # Arrays on the host, when it is their limit that decides the verdict.
BROADCAST = "accidental-broadcast"  # The squares of the finding of that name.
EXPERT_COPIES = "expert-copies"  # What `ragged_dot` takes, where XLA makes a dense product of it.
WEIGHTS_COPY = "weights-copy"
EQUAL_ARRAYS = "equal-arrays"  # One line made them all, in the same way and from the same values.
BATCH = "batch"
NEW_STATE = "new-state"  # Results that would reuse an argument's memory if it were donated.
KEPT_ARRAYS = "kept-arrays"  # Any other array that the program holds between calls.
TEMPORARIES = "temporaries"  # Any other array inside a compiled program.

# The first cause with a word that is in an array's pytree path gets the array.
_WORDS = {
    OPTIMISER_STATE: "opt optim optimiser optimizer mu nu momentum moments adam ema",
    CACHE: "cache caches cached kv",
    GRADIENTS: "grad grads gradient gradients",
    PARAMETERS: "params param parameters weights weight w model net network variables trainable "
    "kernel bias embedding layers blocks experts",
    BATCH: "batch x y xs ys data inputs images labels tokens targets",
}


def of_path(path: str) -> str:
    """Return the cause that an argument's pytree path names, such as `PARAMETERS` for `state.params['w']`."""
    words = set(re.findall(r"[a-z]+", path.lower()))
    if "kv" in words and not words.isdisjoint(_WORDS[PARAMETERS].split()):
        words.remove("kv")  # It names a projection's weights.
    for cause, known in _WORDS.items():
        if not words.isdisjoint(known.split()):
            return cause
    return KEPT_ARRAYS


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

    @property
    def dimensions(self) -> list[int]:
        """The shape of its largest array."""
        return [int(size) for size in re.findall(r"\d+", self.shape.partition("[")[2].partition("]")[0])]
