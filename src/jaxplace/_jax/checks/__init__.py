"""Makes a check a JAX primitive, and gives `_checks` the means to rewrite programs that hold one.

`primitive` stages a check as an effect that every transform keeps. `lanes` masks it where `vmap` runs code
for lanes that should not. `walk` gets inside JAX's higher-order primitives, and `programs` intercepts a
finished program as it is called or lowered.
"""
