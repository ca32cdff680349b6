"""Runs a program without its large computations.

`skipping` gives hollow arrays in place of large work. Each has a recipe, from which `values` computes or
makes up its value if the program reads it.
"""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.
