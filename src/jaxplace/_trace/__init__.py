"""How a recording is stored, summed, cut into steps and compared with another.

A trace is a `folder` with a file for each process. It holds tallies of equal events, so its size does not
grow with the run, and it is appended to as the run goes, so a crash loses little. `windows` cuts it to some
steps, `summary` reduces it to a baseline, and `comparison` judges two of those. Every format that was ever
released must still open: `version_1` shows how. Nothing here imports JAX.
"""
