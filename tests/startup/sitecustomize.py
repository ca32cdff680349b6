"""Makes the garbage collector run less often in each interpreter that the tests start.

Collections during `import jax` and at exit are a quarter of the time of a short program.
A program must wait for its slow computations: if one ends while the process exits, XLA's CPU client
aborts with "recursive_mutex lock failed".
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
