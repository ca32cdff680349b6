"""Describes the kernels of a compiled program, and the order in which they run.

Nothing here depends on the chip: a time is a function of a `Schedule` and some hardware. Quantities are one
device's.
"""

from typing import NamedTuple

from jaxplace._model.sites import Site

# Kinds of `Work`, besides the names of the collectives. Each comment gives the `shape`, then any `form`.
PRODUCT = "product"  # Batch, rows, columns, depth, passes. Each operand's contiguous axis: "kk" to "mn".
CONVOLUTION = "convolution"  # Positions, taps, axes, stride, groups, a group's inputs and outputs. The pass.
ATTENTION = "attention"  # Queries of all heads, keys, keys that a query sees, head size. The pass.
ELEMENTWISE = "elementwise"  # Threads.
REDUCTION = "reduction"  # Results, and the elements in each. Whether it goes along a "row" or a "column".
TRANSPOSE = "transpose"  # Elements, and the contiguous axis before and after.
COPY = "copy"
SCATTER = "scatter"  # Updates, the elements in each, and their slots. What for, such as "set" or "add".
SORT = "sort"  # Rows, their length, a key's bytes, a value's bytes. "radix", "bitonic" or "top".
FFT = "fft"  # Batch, then the length of each axis. XLA's name for the transform.
SOLVER = "solver"  # Batch, rows, columns. LAPACK's name for the routine.
OPAQUE = "opaque"  # Only its operands and results are known. The form is its name.
OFFLOAD = "offload"  # The form is "to host" or "to device".

# The passes of a convolution or of attention.
FORWARD = "forward"
BACKWARD = "backward"
FILTER_GRADIENT = "filter gradient"

# Kinds of `ScheduleEntry`.
RUN = "run"
START = "start"  # Later entries go on until one waits for it.
WAIT = "wait"
COUNTED_LOOP = "counted loop"  # XLA knows its trips.
WHILE_LOOP = "while loop"  # The host reads its condition before each trip.
BRANCH = "branch"


class Lookup(NamedTuple):
    """A gather: reads from places that depend on values."""

    rows: int
    row_bytes: int
    table_bytes: int


class Work(NamedTuple):
    """What one kernel, library call or collective does."""

    kind: str
    form: str = ""
    shape: tuple[int, ...] = ()
    # On matrix units, the precision of the operands, such as "tf32". Otherwise XLA's name for the type.
    dtype: str = "f32"
    read: int = 0  # Bytes. For a collective, the larger of its operands and its result.
    written: int = 0
    flops: int = 0  # The useful ones, in matrix products and the like.
    operations: tuple[tuple[str, int], ...] = ()  # How many of each class of scalar operation are fused in.
    lookups: tuple[Lookup, ...] = ()


class ScheduleEntry(NamedTuple):
    """One step of a schedule."""

    kind: str
    site: int  # An index into the schedule's `sites`.
    # Indices: of its work and a collective's group, of a loop's or branch's blocks, or of the entry awaited.
    links: tuple[int, ...]
    trips: int | None = 1  # A loop's, if they are known.
    may_stop_early: bool = False  # Whether `trips` is only the most that the loop could make.
    is_recomputed: bool = False  # Whether a kernel only repeats an earlier one, to save memory.


class Schedule(NamedTuple):
    """A program's kernels in the order in which they run. The last block is the program's own."""

    blocks: tuple[tuple[ScheduleEntry, ...], ...]
    works: tuple[Work, ...]
    sites: tuple[Site, ...]
    groups: tuple[tuple[int, ...], ...] = ()  # The devices of a collective, as numbered over the whole job.
    for_cpu: bool = False  # The CPU compiler made it, so the hardware's would fuse differently.
