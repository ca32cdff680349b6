"""Wraps JAX's private names, which no other package uses.

A release of JAX may move any of them, so each is looked up through `private`, which raises a clear error. A
module here gives typed names to one part of JAX and leaves decisions to its callers. A function that several
parts of jaxplace intercept has a single hook, in `points`.
"""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.
