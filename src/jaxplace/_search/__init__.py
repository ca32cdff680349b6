"""Answers a question of `fit` by dry runs of candidates.

A *candidate* is hardware, a command and edits. `DryRuns` evaluates each at most once, and everything else
here is a *goal*: a plain loop that asks for one candidate after another. A goal also names those that it
may ask for next, which spare cores run meanwhile, so its answer never depends on the number of cores.
Candidates that are only being compared get a *brief* dry run, which cuts long loops short early, and the
winner then gets a whole one. `question` chains the goals.
"""
