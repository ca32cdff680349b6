"""The accelerators that a program can be sized for, as plain data with its sources.

`chips` has what makers publish, `allocator` what JAX lets a program have of it, and `prices` what clouds
charge. `rates` has what was fitted to measurements, as efficiencies against a chip's own limits, so that they
carry over to chips that were not measured. A user's own chip is a table of the same fields, which `settings`
checks.
"""
