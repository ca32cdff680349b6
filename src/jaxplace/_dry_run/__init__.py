"""All that a dry run does inside the user's process.

`skipping` gives hollow arrays in place of large work. Each has a recipe, from which `values` computes or
makes up its value if the program reads it. `guards` keep made-up values from files and the network.

This package is imported before the program's own code, so importing it must not import JAX.
"""
