"""For each interpreter that the tests start, as going over JAX's objects takes a third of a short run."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
