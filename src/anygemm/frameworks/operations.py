"""The public functions that frameworks follow, and what each gives for arguments that have no memory yet."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from anygemm.arrays.buffer import HOST
from anygemm.arrays.coded import adopt, adopt_operand
from anygemm.arrays.libraries.base import Library, format_of
from anygemm.arrays.libraries.stand_ins import StandIn, items_of, stand_ins_for
from anygemm.arrays.results import Output
from anygemm.contract.scaling import PARTS
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.frameworks.flat import Flat, Statement, flatten_result
from anygemm.product.call import ARGUMENTS, PRODUCTS, Options, multiply, prepare_product
from anygemm.product.plan import resolve_preference
from anygemm.runtime.cache import cached
from anygemm.runtime.devices import parse_device
from anygemm.runtime.rehearsal import rehearsing
from anygemm.search.calls import outline_search, topk
from anygemm.tensors import Tensor, casting, quantization
from anygemm.tensors.fitting import check_fitting

# The arguments, of any of the functions, that are arrays, and those that may be either an array or a number.
OPERAND_NAMES = ("a", "b", "gate", "x", "tensor", "queries", "database", "data")
ARRAY_NAMES = (*OPERAND_NAMES, "c", "bias", "offsets", "hessian", "among", *PARTS)
NUMBER_NAMES = ("alpha", "beta", "seed")
ANY_GPU = 0  # Nothing on it is ever read, as it might be on the host.

ArrayType = tuple[Format, tuple[int, ...]]


class Followable(NamedTuple):
    """Each function takes the arguments by name.

    Attributes:
        run: Computes, on arrays that have memory.
        outline: Checks stand-ins, and gives those of the results. It depends on no device.
        shape: That of each result, in elements, from valid arguments whose sizes may be symbolic.
        differentiable: The arguments that have a gradient.
        device: Where the stand-ins of its outline are.
    """

    run: Callable[..., Any]
    outline: Callable[..., Any]
    shape: Callable[..., tuple[Any, ...]]
    differentiable: tuple[str, ...] = ()
    device: int = ANY_GPU


def _product_call(alpha: Any = None, beta: Any = None, **others: Any) -> tuple[tuple[Any, ...], Any, Any, Options]:
    return tuple([others.pop(name, None) for name in ARGUMENTS]), alpha, beta, Options(**others)


def _multiply(**arguments: Any) -> Any:
    arrays, alpha, beta, options = _product_call(**arguments)
    result = PRODUCTS.repeat(options, arrays, alpha, beta)
    return multiply(arrays, alpha, beta, options, Tensor) if result is None else result


def plan_product(**arguments: Any) -> Any:
    """Check and plan a product of stand-ins, and give that of its result."""
    planned = prepare_product(*_product_call(**arguments), Tensor)[0].result
    assert planned is not None
    result = Output(planned.library, planned.storage, ANY_GPU, Tensor)
    return result.deliver(result.new().array)


def _outline_product(preference: Any = None, **arguments: Any) -> Any:
    resolve_preference(preference)  # Whether it can be met depends on the device.
    return plan_product(**arguments)


def _product_shape(a: Any, b: Any, offsets: Any = None, **_: Any) -> tuple[Any, ...]:
    left, right = tuple(a.shape), tuple(b.shape)
    if offsets is not None:
        return left[0], right[-1]
    rank = max(len(left), len(right), 2)
    batches = [((1,) * rank + shape)[-rank:-2] for shape in (left, right)]
    batch = tuple(other if own == 1 else own for own, other in zip(*batches, strict=True))
    return batch + left[-2:-1] + (right[-1:] if len(right) > 1 else ())


def _rounding(function: Callable[..., Any], first: str, *differentiable: str) -> Followable:
    """A function whose result has the shape of its first argument."""
    signature = inspect.signature(function)

    def outline(**arguments: Any) -> Any:
        signature.bind(**arguments)
        fit = {name: arguments.pop(name, default) for name, default in (("method", "absmax"), ("hessian", None))}
        result = function(**arguments)  # A fit would read the values, and changes no shape or format.
        is_turned = arguments.get("axis", -1) in (-2, len(result.shape) - 2) and len(result.shape) > 1
        source, rounding = adopt_operand(arguments[first], first), arguments.get("rounding", "nearest")
        check_fitting(fit["method"], fit["hessian"], source, is_turned, arguments.get("scale"), rounding)
        return result

    return Followable(function, outline, lambda **arguments: tuple(arguments[first].shape), differentiable)


def _search_shape(queries: Any, k: int, **_: Any) -> tuple[Any, ...]:
    return (*queries.shape[:-1], k)


_PRODUCT = Followable(_multiply, _outline_product, _product_shape, ("a", "b", "c", "bias", "gate"), HOST)
OPERATIONS = {
    "matmul": _PRODUCT,
    "grouped_matmul": _PRODUCT,
    "cast": _rounding(casting.cast, "x"),
    "dequantize": _rounding(casting.dequantize, "tensor", "tensor"),
    "quantize": _rounding(quantization.quantize, "x"),
    "fake_quantize": _rounding(quantization.fake_quantize, "x", "x"),
    "topk": Followable(inspect.unwrap(topk), outline_search, _search_shape),
}


def arguments_of(statement: Statement, arrays: Sequence[Any], sizes: Sequence[Any]) -> dict[str, Any]:
    """All the arguments of a call, by name."""
    return Flat(statement.forms, arrays, sizes).values() | dict(statement.options)


def type_of(array: Any, name: str) -> ArrayType:
    """The format and the shape of an array."""
    return format_of(array.dtype, name), tuple(array.shape)


def outline(library: Library, statement: Statement, types: Sequence[ArrayType], sizes: Sequence[int]) -> Flat:
    """Stand-ins for the results of a call on arrays of these types. It raises what the call would."""

    def rehearse() -> Flat:
        operation = OPERATIONS[statement.name]
        with rehearsing():
            arrays = [stand_ins_for(library).new(items_of(*each), operation.device) for each in types]
            return flatten_result(operation.outline(**with_plain_numbers(arguments_of(statement, arrays, sizes))))

    return cached(("outline", library, library.index_format(), statement, tuple(types), tuple(sizes)), rehearse)


def with_plain_numbers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Checked stand-ins for numbers become 1, and the arrays themselves say where the call runs."""
    plain = dict(arguments)
    if (device := plain.pop("device", None)) is not None:
        parse_device(device)
    for name in NUMBER_NAMES:
        if isinstance(number := plain.get(name), StandIn):
            if name != "seed" and any(size != 1 for size in number.shape):
                raise InvalidProblem(f"{name} has shape {number.shape}; use one number")
            plain[name] = 1j if adopt(number, name).storage.format.family == "complex" else 1
    return plain
