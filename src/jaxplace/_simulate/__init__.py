"""Simulates an accelerator on the CPU. Nothing here imports JAX until the program does.

The stand-in is a second CPU client, so arrays really move between it and the host, and a misplaced one fails
as it would on a GPU. `limit` gives it a size, `disguise` gives it the name of real hardware, and
`absent_hosts` answers for the rest of a job. What a CPU cannot run, such as cuDNN's `attention`, is replaced
by a stub with the same memory.
"""
