"""Counts the arithmetic of one HLO instruction. A multiplication and an addition are two FLOPs."""

import math
import re
from typing import NamedTuple

from jaxplace._model import times
from jaxplace._model.hlo import Array, Computation, Instruction

# What an elementwise operation costs, in additions. Conversions, and whatever only moves data, cost none.
_WEIGHTS = {
    **dict.fromkeys(("add", "subtract", "multiply", "maximum", "minimum", "compare", "select", "clamp"), 1),
    **dict.fromkeys(("and", "or", "xor", "shift-left", "shift-right-logical", "shift-right-arithmetic"), 1),
    **dict.fromkeys(("divide", "remainder", "sqrt", "rsqrt", "exponential", "exponential-minus-one"), 8),
    **dict.fromkeys(("log", "log-plus-one", "logistic", "tanh", "erf", "sine", "cosine"), 16),
    **dict.fromkeys(("tan", "atan2", "power", "cbrt"), 32),
}
_PRECISIONS = {"f64": "float64", "c128": "float64", "f16": "float16", "bf16": "bfloat16"}
_PRECISIONS |= dict.fromkeys(("s8", "u8", "s4", "u4"), "int8")
_WIDEST_FIRST = ("float64", "float32", "tf32", "bfloat16", "float16", "fp8", "int8")
# By LAPACK's name: the FLOPs of a factorisation, as a multiple of rows * columns * the smaller of them, and
# its launches for each column. The iterative ones have textbook counts for a usual number of sweeps.
_SOLVERS = {
    "potrf": (1 / 3, 0.125),
    "getrf": (2 / 3, 1),
    **dict.fromkeys(("geqrf", "sytrd"), (4 / 3, 2)),
    **dict.fromkeys(("orgqr", "ungqr", "ormqr"), (4 / 3, 0.125)),
    **dict.fromkeys(("syevd", "heevd"), (9, 4)),
    **dict.fromkeys(("gesvd", "gesdd"), (21, 16)),
}
_PANEL = 32  # Columns that a triangular solve takes between launches.


class Arithmetic(NamedTuple):
    """The work of one instruction, with the fields of a `Task`."""

    kind: str = times.KERNEL
    flops: int = 0
    precision: str = "float32"
    operations: int = 0
    launches: int = 1


def count(instruction: Instruction, computation: Computation) -> Arithmetic | None:
    """Return the work of an instruction other than a fusion, or None for a library call that is not known."""
    opcode = instruction.opcode
    inputs = computation.inputs(instruction)
    if not instruction.arrays:
        return None if opcode == "custom-call" else Arithmetic()
    result = instruction.arrays[0]
    # jaxplace's stub of a fused attention kernel says how many FLOPs each element of the query stands for.
    if opcode in ("add", "multiply", "custom-call") and (each := instruction.find(r"jaxplace_flops_(\d+)")):
        return Arithmetic(times.ATTENTION, int(each) * result.size, "float16")
    if opcode == "custom-call":
        return _library_call(instruction, inputs)
    if opcode in ("dot", "scaled-dot"):
        return _product(instruction, inputs, instruction.numbers("lhs_contracting_dims"))
    if opcode == "convolution":
        return _convolution(instruction, inputs, inputs[1], result)
    if opcode == "triangular-solve":
        return _triangular_solve(inputs)
    if opcode == "cholesky":
        return _factorisation(result, *_SOLVERS["potrf"])
    if opcode == "fft":
        return _fft(instruction, inputs[0], result)
    if opcode in ("reduce", "select-and-scatter"):
        return _elementwise(result, inputs[0].size)
    if opcode == "reduce-window":
        window = math.prod(map(int, re.findall(r"\d+", instruction.find(r"window=\{size=([\dx]+)"))))
        return _elementwise(result, max(inputs[0].size, result.size * window))
    operations = _WEIGHTS.get(opcode, 0) * result.size
    if _is_complex(result):
        operations *= 3
    return _elementwise(result, operations)


def _is_complex(array: Array) -> bool:
    return array.dtype.startswith("c")


def _fft(instruction: Instruction, operand: Array, result: Array) -> Arithmetic:
    """Count 5 n log2(n) FLOPs for a complex transform. They pair up as fused multiply-adds."""
    size = max(result.size, operand.size)
    length = math.prod(instruction.numbers("fft_length"))
    operations = 2.5 * size * math.log2(max(length, 2))
    if "RFFT" in instruction.find(r"fft_type=(\w+)"):
        operations /= 2
    return _elementwise(result, operations)


def _elementwise(array: Array, operations: float) -> Arithmetic:
    is_wide = array.dtype in ("f64", "c128")
    return Arithmetic(precision="float64" if is_wide else "float32", operations=int(operations))


def _library_call(instruction: Instruction, inputs: list[Array]) -> Arithmetic | None:
    """Return the work of a call of cuBLAS, cuDNN, cuSOLVER or LAPACK, or None for an unknown target."""
    target = instruction.find(r'custom_call_target="(.*?)"')
    result = instruction.arrays[0]
    if target.startswith(("__cublas$gemm", "__cublas$lt")):
        return _product(instruction, inputs, instruction.numbers("lhs_contracting_dimensions"))
    if target == "__cudnn$convBackwardInput":
        return _convolution(instruction, inputs, inputs[1], inputs[0])
    if target == "__cudnn$convBackwardFilter":
        return _convolution(instruction, inputs, result, inputs[1])
    if target.startswith("__cudnn$conv"):
        return _convolution(instruction, inputs, inputs[1], result)
    if "triangularSolve" in target or "trsm" in target:
        return _triangular_solve(inputs)
    for name, costs in _SOLVERS.items():
        if name in target and inputs and len(inputs[0].shape) >= 2:
            return _factorisation(inputs[0], *costs)
    if any(name in target for name in ("TopK", "RadixSort", "lu_pivots", "AllocateBuffer", "threefry")):
        return Arithmetic()  # Memory traffic is all that these take.
    return None


def _product(instruction: Instruction, inputs: list[Array], summed: list[int]) -> Arithmetic:
    """Count a matrix product. `summed` are the contracting axes of its first operand."""
    result = instruction.arrays[0]
    flops = 2 * result.size * math.prod(inputs[0].shape[axis] for axis in summed)
    return _on_matrix_units(times.PRODUCT, flops, instruction, inputs)


def _convolution(instruction: Instruction, inputs: list[Array], kernel: Array, output: Array) -> Arithmetic:
    """Count a convolution or its gradient. `kernel` and `output` are those of the forward pass."""
    features = kernel.shape[instruction.find(r"dim_labels=\w+_(\w+)->").index("o")]
    flops = 2 * output.size * kernel.size // max(features, 1)
    # The zeros that a transposed convolution puts between its inputs are never multiplied.
    flops //= math.prod(map(int, re.findall(r"\d+", instruction.find(r"lhs_dilate=([\dx]+)"))))
    return _on_matrix_units(times.CONVOLUTION, flops, instruction, inputs)


def _on_matrix_units(kind: str, flops: int, instruction: Instruction, inputs: list[Array]) -> Arithmetic:
    """Return a product's work, in the precision that its operands and attributes ask for."""
    is_exact = bool(instruction.find(r'(?i)operand_precision"?[=:][{\[][^}\]]*(highest)'))
    precision = min((_precision(array, is_exact) for array in inputs[:2]), key=_WIDEST_FIRST.index)
    algorithm = instruction.find(r'algorithm(?:=|":"ALG_)(?i:dot_)(\w+)').lower()
    if algorithm:
        operand = algorithm.removeprefix("any_").partition("_")[0]
        precision = {"f32": "float32", "tf32": "tf32"}.get(operand) or _precision(Array(operand, (), 0), True)
        if algorithm[-2] == "x":  # As in `bf16_bf16_f32_x3`, which takes three products.
            flops *= int(algorithm[-1])
    if _is_complex(inputs[0]):
        flops *= 4
    return Arithmetic(kind, flops, precision)


def _precision(array: Array, is_exact: bool) -> str:
    if array.dtype.startswith(("f8e", "f6e", "f4e")):
        return "fp8"
    if array.dtype in ("f32", "c64") and not is_exact:
        return "tf32"  # JAX's default precision.
    return _PRECISIONS.get(array.dtype, "float32")


def _triangular_solve(inputs: list[Array]) -> Arithmetic:
    order = inputs[0].shape[-1]
    return _solver(inputs[0], order * inputs[1].size, order / _PANEL)


def _factorisation(matrices: Array, factor: float, launches: float) -> Arithmetic:
    order = min(matrices.shape[-2:])
    return _solver(matrices, factor * matrices.size * order, launches * order)


def _solver(matrices: Array, flops: float, launches: float) -> Arithmetic:
    if _is_complex(matrices):
        flops *= 4
    return Arithmetic(times.SOLVER, int(flops), _precision(matrices, True), launches=math.ceil(launches))
