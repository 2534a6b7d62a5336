"""The products, and the settings that they depend on."""

from __future__ import annotations

from typing import Any

from anygemm import cpu
from anygemm.arrays.libraries.base import NeedsFramework
from anygemm.contract.descriptor import Activation, BitOp
from anygemm.contract.preference import Preference
from anygemm.errors import InvalidProblem
from anygemm.product.call import ARGUMENTS, PRODUCTS, Options, multiply, prepare_product
from anygemm.product.plan import GemmPlan
from anygemm.runtime.cache import CALLS
from anygemm.runtime.following import compile_call, follow, is_compiling, untraced
from anygemm.tensors.tensor import Tensor

_repeat = PRODUCTS.repeat
_NAMES = (*ARGUMENTS, "alpha", "beta", *Options._fields)


def matmul(
    a: Any,
    b: Any,
    *,
    alpha: complex | None = None,
    beta: complex | None = None,
    c: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    out_format: Any = None,
    out: Any = None,
    bit_op: BitOp | None = None,
    device: Any = None,
    preference: Preference | None = None,
    gate: Any = None,
) -> Any:
    """`activation(alpha * (a @ b) + beta * c + bias)`, for any two formats, with the shapes of `numpy.matmul`.

    Args:
        a: `[..., M, K]` or `[K]`: an array of NumPy, torch, CuPy, JAX or any DLPack producer, a `Tensor`,
            which may have scales, or a prepared weight.
        b: `[..., K, N]` or `[K]`. Batch axes broadcast.
        alpha: Multiplies the sum.
        beta: Multiplies `c`; 1 by default. With 0, `c` is not read.
        c: Broadcasts to the result. It may be `out`.
        bias: `[N]`.
        activation: "relu", "gelu" or "silu".
        out_format: The result's format. By default, int32 for small integers and bits, else the operands' float.
        out: Where to write the result, whose format it sets.
        bit_op: For `bin` operands: "xor" (Hamming distance, the default), "and" or "sign".
        device: "cuda" or "cuda:N" computes on a GPU for host arrays, copying up and back.
        preference: Limits on the choice of kernel.
        gate: A second weight, with the shape, format and blocks of `b`. The result is then
            `activation(a @ gate) * (alpha * (a @ b) + beta * c + bias)`.

    Returns:
        `out`, or a new array of the operands' library and device; a `Tensor` if that library has no such dtype.
    """
    arguments, options = (a, out, c, bias, b, None, gate), (activation, out_format, bit_op, device, preference)
    return _product(arguments, alpha, beta, options)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    alpha: complex | None = None,
    beta: complex | None = None,
    c: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    out_format: Any = None,
    out: Any = None,
    bit_op: BitOp | None = None,
    device: Any = None,
    preference: Preference | None = None,
    gate: Any = None,
) -> Any:
    """Multiply each group of rows of `a`, `[rows, K]`, by its own matrix of `b`, `[groups, K, N]`.

    `offsets[g]` is the end row of group `g`; rows past the last offset are zero. Offsets on the host are checked.
    Offsets on the GPU are never read back, and the kernel clamps them. `bias` is `[N]` or `[groups, N]`. The other
    arguments are those of `matmul`.
    """
    if offsets is None:
        raise InvalidProblem("offsets is None; give the end row of each group, or use matmul")
    arguments, options = (a, out, c, bias, b, offsets, gate), (activation, out_format, bit_op, device, preference)
    return _product(arguments, alpha, beta, options)


def _product(arguments: tuple[Any, ...], alpha: Any, beta: Any, options: tuple[Any, ...]) -> Any:
    """`followed`, written out: the products take many keywords, and passing those on would cost host time."""
    if is_compiling():
        return compile_call(*_by_name(arguments, alpha, beta, options))
    try:
        result = _repeat(options, arguments, alpha, beta)
        return multiply(arguments, alpha, beta, Options(*options), Tensor) if result is None else result
    except NeedsFramework as need:
        framework = need.framework
    return follow(framework, *_by_name(arguments, alpha, beta, options))


def _by_name(arguments: tuple[Any, ...], alpha: Any, beta: Any, options: tuple[Any, ...]) -> tuple[str, dict[str, Any]]:
    named = dict(zip(_NAMES, (*arguments, alpha, beta, *options), strict=True))
    return "matmul" if named["offsets"] is None else "grouped_matmul", named


@untraced
def plan(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    alpha: complex | None = None,
    beta: complex | None = None,
    c: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    out_format: Any = None,
    out: Any = None,
    bit_op: BitOp | None = None,
    device: Any = None,
    preference: Preference | None = None,
    gate: Any = None,
) -> GemmPlan:
    """The plan that `matmul`, or `grouped_matmul` given `offsets`, would run. `device` may be a chip, like "sm_90"."""
    options = Options(activation, out_format, bit_op, device, preference)
    return prepare_product((a, out, c, bias, b, offsets, gate), alpha, beta, options, Tensor)[0].plan


def set_num_threads(count: int) -> None:
    """Set how many threads the CPU kernels may use. NumPy's BLAS keeps its own count."""
    cpu.set_num_threads(count)
    CALLS.clear()


def get_num_threads() -> int:
    """How many threads the CPU kernels use."""
    return cpu.get_num_threads()


def set_instruction_set(name: str | None) -> None:
    """Force the CPU kernels of one instruction set, such as "portable"; None restores the default."""
    cpu.set_instruction_set(name)
    CALLS.clear()


def get_instruction_set() -> str:
    """The instruction set of the CPU kernels in use."""
    return cpu.get_instruction_set()
