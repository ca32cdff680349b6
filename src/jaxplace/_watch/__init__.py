"""Records what a program does as events, for a report or against a budget.

JAX's hooks and the ledger report facts. The `watcher` hands them to the modules that make events, such as
`calls`, `moves` and `host`, and `sinks` passes each event to every open `recorder` and budget. Nothing here
judges: that is for `_findings`. All this runs at every dispatch, so whatever can be worked out once for a
kind of call is kept, and a warm call only counts itself.
"""
