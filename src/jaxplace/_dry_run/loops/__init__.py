"""Shortens the program's loops once they have settled, so that a dry run reaches the program's end.

`rewriting` and `loading` make the program's code call `runtime` at each loop, comparison and branch.
`running` keeps a `History` of each loop that uses the accelerator, and does what `policy` decides from it.

These words recur:
    settled: A loop has settled once its iterations have stopped doing anything new.
    condition: A comparison, `%` or `//` in a loop. Its operands predict when a branch will next be taken.
    fire: A periodic condition, such as `step % 100 == 0`, fires in the iterations in which it holds.
    catch up: After a skip, counters and lists are given what the skipped iterations would have added.
    doubtful: A value is doubtful if it was made up, or if a shortened loop left it.
"""
