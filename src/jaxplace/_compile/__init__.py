"""Turns large calls into plain data, has the hardware's compiler size them, and reads its HLO.

XLA can compile for a GPU or a TPU that is not there, and its plan gives a call's memory and its kernels.
`stage` captures each large call as one of `calls`, and `server` compiles it in a process of its own, where
the plugin cannot disturb the program. The `cache` keeps the plan. `products`, `autotuner` and `libraries` add
what a compile with no device leaves out.
"""
