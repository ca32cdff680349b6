"""All that a dry run does inside the user's process.

The program's own Python runs, and its large computations do not: `execution` gives hollow arrays in their
place, which take no memory. Each has a recipe, from which `values` computes or makes up its value if the
program reads it, and `doubt` follows those that were made up. A call that is like earlier ones is a `replay`,
on a predicted `clock`, so every iteration can run until the `meter` says that `loops` must cut one short.
`data` stands in for what is too large or absent, and `guards` protect files and close the network.

This package is imported before the program's own code, so importing it must not import JAX.
"""
