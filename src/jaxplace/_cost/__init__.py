"""Works out memory, time and cost from what a run recorded, and from a chip. It needs no JAX.

A dry run only records facts, and everything here is a function of those facts and a chip. For memory,
`allocations` puts the run's requests through a model of XLA's allocator, the `arena`, and `margins` says how
sure the result is. For time, `kernels` times each kernel, `timing` a call and `runs` a step and a run, with
`ranges` from measured errors. `verdicts` joins the two, if `coverage` finds that the run speaks for the whole
program.
"""
