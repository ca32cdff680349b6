"""How a check travels through JAX.

`primitive` stages a check as an effect that every transform keeps. `lanes` masks it where `vmap` runs
code for lanes that should not. Once all transforms are done, `rewrite` turns the checks of a program into
one hidden output, whose format is in `record`, and `dispatch` takes that output off again.
"""
