"""Defines the plain data that the other packages exchange: sites, events, programs, steps, findings.

Data runs one way: a hook's fact becomes one of the `events`, a `recording` tallies those, and a finding or a
`verdict` judges the tallies. These types are what passes between the stages, and what is stored. They import
nothing else of jaxplace's and never JAX, so anything that reads a trace runs anywhere.
"""
