"""Starts the processes of dry runs, side by side, and gathers what they recorded.

This is the only part of `fit` between the command and the user's program. `_search` decides what to run,
and `_dry_run` is all that happens inside those processes.
"""
