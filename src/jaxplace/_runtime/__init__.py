"""Patches the Python process, reads its stack, and hands the context down to threads and children.

jaxplace has to reach threads and child processes that the program starts, and to change other people's
functions without fighting over them. So there is one `context`, which `threads` and `children` carry, one
registry of `patches`, and one walker of the `stack`, which decides whose line an event belongs to. Nothing
here imports JAX.
"""
