"""Runs every iteration of the program's loops, unless a loop is endless or would take too much work.

`runs` has the policy. A loop that it cannot afford is *cut short*: `forcing` runs the branches that the loop
has not come to, `deadlines` works out where a counter or a clock would have ended it, and `skipped` counts
the calls, the time and the memory of the iterations that are left out. `branches` hears every test, and keeps
a made-up value from failing a check or ending a loop.

A *run* is one execution of a loop, and a *look* is a check of its cost between two iterations. A *test* is
the condition of an `if` or a `while`, a *term* one operand of its `and` and `or`, and a *side* the code for
one outcome. A run is *held open* if a made-up value wanted to end it and was overruled.
"""
