"""Lets `fit` and `run` take a notebook, saved or live.

A dry run needs a process of its own, so no kernel takes part in one. `running` joins a saved notebook's cells
into one program, and maps its lines back to cells. In a live notebook, `magic` saves the cells that have run
so far and gives that file to `fit`, or else watches one cell in the kernel.
"""
