"""The gradient rules, for every framework.

A product with no activation or gate is linear in each argument, and `transposed` gives its gradients. Any other is
taken apart by `unfused`, into such products and the framework's own functions. Both use only calls that a framework
can follow, so they can be differentiated again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from anygemm.arrays.coded import Coded
from anygemm.arrays.libraries.base import format_of
from anygemm.arrays.reading import Reading
from anygemm.contract.preference import Preference
from anygemm.contract.products import default_result, sum_format
from anygemm.errors import Unsupported
from anygemm.formats.table import Format
from anygemm.frameworks.flat import Flat, Statement
from anygemm.frameworks.framework import Framework
from anygemm.frameworks.operations import OPERATIONS, arguments_of
from anygemm.tensors import Tensor

PRODUCT_NAMES = ("matmul", "grouped_matmul")


def check_gradients(framework: Framework, name: str, flat: Flat, wanted: Sequence[bool], results: Flat) -> None:
    """Raise unless each array that is wanted has a gradient."""
    values, owners = flat.values(), flat.owners()
    for place, owner in enumerate(owners):
        if not wanted[place]:
            continue
        value, remedy = values[owner], framework.detaching.format(owner)
        if isinstance(value, Coded) and not _is_float_view(value):
            what = f"the data of {owner}" if place == owners.index(owner) else f"a scale of {owner}"
            raise Unsupported(
                f"{what} needs a gradient, but a quantized or prepared operand is a constant; "
                f"{framework.detaching.format('its arrays')}, or train through ag.fake_quantize"
            )
        if owner not in (*OPERATIONS[name].differentiable, "alpha", "beta"):
            other = ", or use ag.fake_quantize, whose gradient is the identity" * (name == "quantize" and owner == "x")
            raise Unsupported(f"{owner} needs a gradient, which {name} does not give; {remedy}{other}")
        (result,) = results.values().values()
        if isinstance(result, Coded) or _format(result).is_integer:
            raise Unsupported(
                f"{owner} needs a gradient, but a result in {_format(result)} has none; "
                f"ask for a float that {framework.library.name} has, or {remedy}"
            )


def is_linear(statement: Statement) -> bool:
    """Whether `transposed` gives the gradients of a call."""
    return not any(name in ("activation", "gate") for name, _ in (*statement.forms, *statement.options))


def has_array_scalars(statement: Statement) -> bool:
    """Whether alpha or beta is an array. Kernels take them from the host, so such a call is always `unfused`."""
    return any(name in ("alpha", "beta") for name, _ in statement.forms)


def unfused(framework: Framework, statement: Statement, flat: Flat, results: Flat) -> Any:
    """A checked product, with the steps of its epilogue as separate calls. Only the last one rounds."""
    arguments, name = arguments_of(statement, flat.arrays, flat.sizes), statement.name
    activation, gate = arguments.pop("activation", None), arguments.pop("gate", None)
    (result,) = results.values().values()
    format, wide = _format(result), _epilogue_format(arguments["a"], arguments["b"])
    is_plain_float = not isinstance(result, Coded) and format.bits >= 16 and not format.is_integer
    rounds_first = is_plain_float and activation == "relu" and gate is None and not has_array_scalars(statement)
    arguments["out_format"] = format if rounds_first else wide
    bare = {key: value for key, value in arguments.items() if key not in ("alpha", "beta", "c", "bias")}

    if has_array_scalars(statement):
        total = _with_array_scalars(framework, framework.call(name, bare), arguments, wide)
    else:
        total = framework.call(name, arguments)
    if gate is not None:
        factor = framework.call(name, bare | {"b": gate})
        total = total * (framework.activate(activation, factor) if activation else factor)
    elif activation:
        total = framework.activate(activation, total)

    if is_plain_float:
        return framework.convert(total, format)
    if isinstance(result, Coded):
        return framework.call("cast", {"x": total, "format": format})
    return framework.call("dequantize", {"tensor": total, "dtype": format})  # It saturates, as the kernels do.


def _with_array_scalars(framework: Framework, total: Any, arguments: Mapping[str, Any], wide: Format) -> Any:
    def number(name: str) -> Any:
        value = arguments.get(name, 1)
        return framework.convert(value.reshape(()), wide) if framework.is_array(value) else value

    total, (c, bias, offsets) = number("alpha") * total, map(arguments.get, ("c", "bias", "offsets"))
    if c is not None and (framework.is_array(beta := number("beta")) or beta):
        total = total + beta * _as_array(framework, c, wide)
    groups = None if offsets is None else _row_groups(framework, offsets, total)
    if bias is not None:
        bias = _as_array(framework, bias, wide)
        total = total + (framework.with_zero_row(bias)[groups] if len(bias.shape) == 2 else bias)
    return total if offsets is None else _in_groups(framework, total, groups, offsets)


def tangent(framework: Framework, statement: Statement, flat: Flat, moved: Mapping[str, Any], format: Format) -> Any:
    """How the result of a linear call moves, given the tangents of some arguments. Each term has a transpose."""
    if statement.name not in PRODUCT_NAMES:
        (value,) = moved.values()
        return framework.convert(value.data if isinstance(value, Tensor) else value, format)
    arguments = arguments_of(statement, flat.arrays, flat.sizes) | {"c": None, "bias": None, "out_format": format}
    addends = {name: moved[name] for name in ("c", "bias") if name in moved}
    first, *others = [{name: moved[name]} for name in "ab" if name in moved] or [{"alpha": 0.0}]
    total = framework.call(statement.name, arguments | first | addends)
    return total + framework.call(statement.name, arguments | others[0]) if others else total


def transposed(
    framework: Framework, statement: Statement, flat: Flat, wanted: Sequence[bool], gradient: Any
) -> list[Any]:
    """The gradient of each array that is wanted, and None for the others. Nothing is conjugated.

    That of `a` reads `b`, that of `b` reads `a`, and any may read `offsets`. Others need only a shape and a dtype.
    """
    arguments, gradients = arguments_of(statement, flat.arrays, flat.sizes), list[Any]()
    if _format(gradient).bits == 8:  # Frameworks have no arithmetic in these.
        gradient = framework.convert(gradient, Format.float32)
    for name, array, is_wanted in zip(flat.owners(), flat.arrays, wanted, strict=True):
        if not is_wanted:
            gradients.append(None)
            continue
        value, format, own = arguments[name], _format(array), gradient
        is_transposed = isinstance(value, Coded) and value._transposed
        if name in ("a", "b"):
            is_turned = framework.is_column_major(array) != is_transposed
            own = _for_operand(framework, name, arguments, gradient, format, is_turned)
        elif name in ("c", "bias"):
            own = _for_addend(framework, name, arguments, gradient)
        own = framework.convert(own.real if _format(own).family == "complex" != format.family else own, format)
        gradients.append(own.mT if is_transposed else own)
    return gradients


def _for_addend(framework: Framework, name: str, arguments: Mapping[str, Any], gradient: Any) -> Any:
    shape, offsets = tuple(arguments[name].shape), arguments.get("offsets")
    if offsets is not None:
        groups = _row_groups(framework, offsets, gradient)
        if name == "bias" and len(shape) == 2:
            wide = framework.convert(gradient, _epilogue_format(gradient, gradient))
            return framework.add_at(wide, groups, shape[0] + 1)[:-1]
        gradient = _in_groups(framework, gradient, groups, offsets)
    if name == "bias":
        return _summed_to(framework, gradient if len(arguments["b"].shape) > 1 else gradient[..., None], shape)
    total, beta = _summed_to(framework, gradient, shape), arguments.get("beta", 1)
    if not beta:  # `c` is not read, so not even NaN reaches it.
        return framework.xp.zeros_like(total)
    return total if beta == 1 else beta * total


def _for_operand(
    framework: Framework, name: str, arguments: Mapping[str, Any], gradient: Any, format: Format, is_turned: bool
) -> Any:
    a, b, offsets = arguments["a"], arguments["b"], arguments.get("offsets")
    shape, other = tuple(arguments[name].shape), b if name == "a" else a
    if format.bits == 16 and default_result(format, _format(other), True, scaled=True) is format:
        gradient = framework.convert(gradient, format)  # A wider one would take the product off the fast units.
    wide = _epilogue_format(gradient, other)
    options = _backward_options(arguments, other) | {"out_format": wide if wide.family == "complex" else format}
    if offsets is not None and name == "a":
        return framework.call("grouped_matmul", {"a": gradient, "b": b.mT, "offsets": offsets, **options})
    if offsets is not None:
        return _for_groups(framework, a, gradient, offsets, options | {"out_format": wide}, is_turned)

    if len(b.shape) == 1:
        gradient = gradient[..., None]
    if len(a.shape) == 1:
        gradient = gradient[..., None, :]
    if name == "a":
        left, right = gradient, _as_row(b) if len(b.shape) == 1 else b.mT
    else:
        left, right = (_as_row(a) if len(a.shape) == 1 else a).mT, gradient
    batch, own_batch = tuple(gradient.shape[:-2]), shape[:-2]
    if batch and all(size == 1 for size in own_batch) and not isinstance(other, Coded):
        left, right = _end_to_end(left.mT).mT, _end_to_end(right)  # One long sum, with no product for each matrix.
    elif math.prod(batch) != math.prod(own_batch):
        options["out_format"] = wide
    if _format(other) is Format.tf32 and _format(gradient) is Format.float32:
        left, right = (each if isinstance(each, Coded) else _as_tf32(each) for each in (left, right))
    product = _product(framework, left, right, options, is_turned)
    if math.prod(product.shape[:-2]) != math.prod(own_batch):
        product = _summed_to(framework, product, own_batch + tuple(product.shape[-2:]))
    return product.reshape(shape)


def _for_groups(
    framework: Framework, a: Any, gradient: Any, offsets: Any, options: dict[str, Any], is_turned: bool
) -> Any:
    """Each group's `a.T @ gradient`. Only the device knows their sizes, so they are cut into pieces of one height."""
    if isinstance(a, Coded) or _format(a).bits <= 8:
        a = _as_array(framework, a, _format(gradient))
        a = 2 * a - 1 if options.pop("bit_op", None) == "sign" else a
    xp, rows, count = framework.xp, gradient.shape[0], offsets.shape[0]
    height = rows // max(count, 1) + 1  # So there are at most two pieces for each group.
    ends = framework.group_ends(offsets, gradient)
    starts = xp.concatenate([0 * ends[:1], ends[:-1]])
    lengths = (ends - starts + (height - 1)) // height
    stops, pieces = xp.cumsum(lengths, 0), framework.arange(2 * count, gradient)
    groups = xp.clip(xp.searchsorted(stops, pieces, side="right"), None, count - 1)
    firsts = starts[groups] + (pieces - (stops - lengths)[groups]) * height
    places = firsts[:, None] + framework.arange(height, gradient)
    places = xp.where(places < ends[groups][:, None], places, rows)
    left, right = (framework.with_zero_row(each)[places] for each in (a, gradient))
    if is_turned:
        return framework.add_at(_product(framework, right.mT, left, options), groups, count).mT
    return framework.add_at(_product(framework, left.mT, right, options), groups, count)


def _product(framework: Framework, a: Any, b: Any, options: dict[str, Any], is_turned: bool = False) -> Any:
    if is_turned:
        return framework.call("matmul", {"a": b.mT, "b": a.mT, **options}).mT
    return framework.call("matmul", {"a": a, "b": b, **options})


def _backward_options(arguments: Mapping[str, Any], other: Any) -> dict[str, Any]:
    """Those of a product that hold for its gradients, whose shapes and formats may take other kernels."""
    options = {name: arguments[name] for name in ("alpha", "device") if name in arguments}
    if "bit_op" in arguments and _format(other) is Format.bin:
        options["bit_op"] = arguments["bit_op"]
    if asked := arguments.get("preference"):
        options["preference"] = Preference(batch_invariant=asked.batch_invariant, reproducible=asked.reproducible)
    return options


def _row_groups(framework: Framework, offsets: Any, rows: Any) -> Any:
    """The group of each row. Those past the last offset have the number of groups."""
    ends = framework.group_ends(offsets, rows)
    return framework.xp.searchsorted(ends, framework.arange(rows.shape[0], rows), side="right")


def _in_groups(framework: Framework, rows: Any, groups: Any, offsets: Any) -> Any:
    return framework.xp.where(groups[:, None] < offsets.shape[0], rows, 0)


def _summed_to(framework: Framework, array: Any, shape: tuple[Any, ...]) -> Any:
    """The transpose of broadcasting."""
    full = (1,) * (len(array.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(full) if size == 1 and array.shape[axis] != 1)
    wide = framework.dtype(_epilogue_format(array, array))
    return (array.sum(axes, dtype=wide) if axes else array).reshape(shape)


def _end_to_end(stack: Any) -> Any:
    return stack.reshape(math.prod(stack.shape[:-1]), stack.shape[-1])


def _as_row(vector: Any) -> Any:
    if not isinstance(vector, Coded):
        return vector[None]
    return Tensor(vector._array[None], vector._reading._replace(shape=(1, *vector.shape)), False, vector._parts)


def _as_tf32(array: Any) -> Tensor:
    return Tensor(array, Reading(Format.tf32, tuple(array.shape)))


def _as_array(framework: Framework, value: Any, format: Format) -> Any:
    if isinstance(value, Coded):
        return framework.call("dequantize", {"tensor": value, "dtype": format})
    return framework.convert(value, format)


def _is_float_view(value: Coded) -> bool:
    """Whether its values are just those of its array, or of the transpose."""
    held = _format(value._array)
    is_same = value.format is held or (value.format, held) == (Format.tf32, Format.float32)
    is_whole = value._reading.shape == tuple(value._array.shape)
    return is_same and is_whole and not value._parts and not value._is_private


def _format(value: Any) -> Format:
    return value.format if isinstance(value, Coded) else format_of(value.dtype, "an argument")


def _epilogue_format(a: Any, b: Any) -> Format:
    return sum_format(_format(a), _format(b), scaled=True)
