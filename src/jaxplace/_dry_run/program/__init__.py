"""Rewrites the program's code as it is loaded, and looks at its syntax and its variables as it runs.

`rewriting` has each loop, test and call report to the functions in `runtime`. A report names its place by a
key, for which `syntax` finds the node. `peeking` evaluates a node in a running frame, and `harmless` uses
that to say whether code that did not run could have reached the accelerator.
"""
