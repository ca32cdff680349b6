"""Says where computation runs.

`jax.default_device` holds for one thread, so work that a loader hands to a thread or a process escapes it. A
`scope` is part of jaxplace's context instead, which threads, `tasks` and `workers` inherit. It holds a place
as a string, which each process resolves to a device of its own.
"""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.
