"""Describes and times factorisations and triangular solves, as cuSOLVER and cuBLAS run them.

Each goes through its matrix column by column, and no column is quicker than a fixed time. The rest of a large
one is matrix products. A batch of small matrices has kernels of its own, which take them side by side.
"""

import math

from jaxplace._cost.kernels import limits, products
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.hlo import Array, Instruction
from jaxplace._model.kernels import Work

# Each routine's other names, and its FLOPs as a multiple of rows * columns * the smaller of them. Those of
# the iterative ones are a textbook's, for a usual number of sweeps.
_ROUTINES = {
    "potrf": (("cholesky",), 1 / 3),
    "getrf": ((), 2 / 3),
    "geqrf": (("geqp3", "sytrd", "hetrd"), 4 / 3),
    "orgqr": (("ungqr", "ormqr", "unmqr"), 4 / 3),
    "syevd": (("heevd", "syevj"), 9),
    "gesvdj": ((), 21),
    "gesvd": (("gesdd", "geev"), 21),
    "trsm": (("triangular",), 1),
}
_SMALL = 32  # The largest order for which an SVD is batched, and one warp takes a whole matrix.
_LONG_COLUMN = 64
# JAX takes the matrices of an LU or QR one by one, if they have more rows than this for each.
_ROWS_FOR_EACH = 128


def describe(instruction: Instruction, inputs: list[Array], target: str) -> Work | None:
    """Return the work of an instruction, or None if it is no solver."""
    name = target or instruction.opcode
    found = (key for key, (others, _) in _ROUTINES.items() if any(each in name for each in (key, *others)))
    routine = next(found, None)
    if routine is None or not inputs or len(inputs[0].shape) < 2:
        return None
    *batches, rows, columns = inputs[0].shape
    batch = math.prod(batches)
    order = min(rows, columns)
    if routine == "trsm":  # The columns are those of the right-hand side.
        columns = inputs[1].size // max(batch * rows, 1)
    flops = _ROUTINES[routine][1] * batch * rows * columns * order * (4 if inputs[0].dtype[0] == "c" else 1)
    dtype = products.of_type(inputs[0].dtype)
    return Work(kernels.SOLVER, routine, (batch, rows, columns), dtype, flops=round(flops))


def seconds(work: Work, chip: Chip) -> tuple[float, float, float]:
    """Return a solver's latency, and the seconds of its arithmetic and of its memory traffic."""
    fitted = rates.of(f"solver {work.form}")
    batch, rows, columns = work.shape
    order = rows if work.form == "trsm" else min(rows, columns)
    computing = work.flops / (products.rate(chip, work.dtype) * fitted["products"])
    if work.form.startswith("gesvd"):
        is_batched = max(rows, columns) <= _SMALL
    else:
        is_batched = batch > 1 and (
            work.form not in ("getrf", "geqrf", "orgqr") or rows <= _ROWS_FOR_EACH * batch
        )
    steps = batch * order * fitted["column"]
    if is_batched:
        steps = order * fitted["batched column"] * min(order / _LONG_COLUMN, 1)
        computing += (
            batch * order * math.ceil(rows * columns / _SMALL**2) * fitted["matrix"] / limits.cycles(chip)
        )
    elif work.form == "trsm" and columns == 1:
        steps = order * fitted["vector column"]
    if work.form == "gesvdj" and work.dtype == "float64":  # It sweeps until twice the digits are right.
        steps *= 2
    return steps / limits.clock(chip), computing, (work.read + work.written) / chip.memory_bandwidth
