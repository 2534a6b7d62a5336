"""`quantize` and `fake_quantize`: their arguments, their results and their steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from anygemm import cpu, cuda
from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.coded import adopt, adopt_operand
from anygemm.arrays.reading import Reading
from anygemm.arrays.results import Output, result_storage
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.operand import Operand, Parts
from anygemm.contract.program import Binding, HostStep
from anygemm.contract.rows import Formula
from anygemm.contract.scaling import WHOLE, block_counts, part_shape, scaling_of
from anygemm.errors import InvalidProblem
from anygemm.formats import quantizing
from anygemm.formats.quantizing import RECIPES, Scheme
from anygemm.formats.stochastic import element_indices
from anygemm.formats.storage import Storage
from anygemm.formats.strides import broadcast, with_rank
from anygemm.formats.table import Format
from anygemm.runtime.cache import cached
from anygemm.runtime.calls import Call
from anygemm.runtime.paths import Path
from anygemm.tensors.casting import cast, copy_beside, dequantize
from anygemm.tensors.fitting import check_fitting, fit_in_pieces
from anygemm.tensors.rounding import check_neighbours, read_seed
from anygemm.tensors.scale_arguments import read_block, read_scale
from anygemm.tensors.tensor import Tensor

_SCALE_FORMATS = (Format.float32, Format.float16, Format.bfloat16, Format.e8m0, Format.e4m3)
_WIDE_FLOATS = (Format.float16, Format.bfloat16, Format.float32, Format.float64)

_PATH, _FAKE_PATH = Path("quantize"), Path("fake_quantize")


def quantize(
    x: Any,
    format: Any,
    *,
    block: Sequence[int] | None = None,
    axis: int = -1,
    zero_point: bool = False,
    scale_format: Any = None,
    scale: Any = None,
    rounding: str = "nearest",
    seed: int | None = None,
    method: str = "absmax",
    hessian: Any = None,
) -> Tensor:
    """Round values to a narrow format, with a scale for each block. A value is then `(code - zero) * scale`.

    NaN or infinity makes its block's scale NaN. On a GPU, only `method` and `hessian` make the call wait.

    Args:
        x: An array of any library, or a Tensor.
        format: An integer format of up to 16 bits, a float of up to 8 or a code book; or a recipe: "mxfp4", "mxfp6",
            "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "mxint8" or "nvfp4".
        block: The rows and columns that share a scale, with -1 for a whole axis; None is the whole matrix.
        axis: The packed axis, one of the last two. A recipe's blocks lie along it.
        zero_point: Fit each block's range, not its largest magnitude, to an integer format.
        scale_format: float32 (the default), float16, bfloat16, e4m3 or e8m0.
        scale: Your own scales, in the shape that `view` takes. They are copied, and values beyond them saturate.
        rounding: "nearest", or "stochastic", as for `cast`.
        seed: For stochastic rounding.
        method: "absmax", or "search", which picks each block's scale for the least squared error. It may be negative.
        hessian: `X.T @ X` of the inputs that will meet `axis`. Each code then makes up for the errors of others, and
            the search weights errors by the diagonal. A diagonal alone does only that.
    """
    if hessian is not None or not isinstance(method, str) or method != "absmax":
        source = adopt_operand(x, "x")
        is_turned = _is_turned(axis, source.storage.shape)
        check_fitting(method, hessian, source, is_turned, scale, rounding)
        dice: dict[str, Any] = {"rounding": rounding, "seed": seed} if read_seed(rounding, seed) else {}
        plain = quantize(
            x, format, block=block, axis=axis, zero_point=zero_point, scale_format=scale_format, scale=scale
        )
        scheme, _ = read_scheme(format, block, source.storage.shape, is_turned, zero_point, scale_format)
        return fit_in_pieces(x, plain, scheme, method == "search", hessian, **dice)

    scalars = () if seed is None and rounding == "nearest" else read_seed(rounding, seed)
    options, (first, second) = (format, block, axis, zero_point, scale_format), scalars or (None, None)
    repeated: Tensor | None = _PATH.repeat(options, (x,), first, second) if scale is None else None
    if repeated is not None:
        return repeated

    source = adopt_operand(x, "x")
    if source.storage.format.family == "complex":
        raise InvalidProblem(f"x is {source.storage.format}; quantize its real and imaginary parts separately")
    is_turned = _is_turned(axis, source.storage.shape)
    scheme, given_block = read_scheme(format, block, source.storage.shape, is_turned, zero_point, scale_format)
    if scalars:
        check_neighbours(scheme.format)
        scheme = scheme._replace(is_stochastic=True)
    values = adopt(dequantize(x), "x") if source.scaling else source
    buffers, kept = {"source": values}, {}
    if scale is not None:
        scheme, kept["scale"] = _with_own_scale(scheme, scale, scale_format, values, given_block, is_turned)
        buffers["scale"] = adopt(kept["scale"], "scale")
    key = ("quantize", values.signature, scheme, given_block, is_turned)
    call = cached(key, lambda: _call_for(values, scheme, given_block, is_turned))
    tensor: Tensor = call.run(buffers, *scalars, like=values.array)
    if kept:
        return Tensor(tensor._array, tensor._reading, is_turned, kept | tensor._parts)
    _PATH.remember(options, (x,), buffers, call, first=first)
    return tensor


def fake_quantize(
    x: Any,
    format: Any,
    *,
    block: Sequence[int] | None = None,
    axis: int = -1,
    zero_point: bool = False,
    scale_format: Any = None,
    scale: Any = None,
    rounding: str = "nearest",
    seed: int | None = None,
    method: str = "absmax",
    hessian: Any = None,
) -> Any:
    """The values of `dequantize(quantize(x, format, ...))`, in the type of `x`. Its gradient is the identity.

    `x` is an array of float16, bfloat16, float32 or float64. The options are those of `quantize`.
    """
    if hessian is not None or not isinstance(method, str) or method != "absmax":
        check_roundable(kind := (values := adopt(x, "x")).storage.format)
        layout: dict[str, Any] = {"block": block, "axis": axis, "zero_point": zero_point, "scale_format": scale_format}
        fit = quantize(x, format, **layout, scale=scale, rounding=rounding, seed=seed, method=method, hessian=hessian)
        return dequantize(fit, kind) if values.library.has_dtype(kind) else cast(fit, kind)

    scalars = () if seed is None and rounding == "nearest" else read_seed(rounding, seed)
    options, (first, second) = (format, block, axis, zero_point, scale_format), scalars or (None, None)
    if scale is None and (repeated := _FAKE_PATH.repeat(options, (x,), first, second)) is not None:
        return repeated

    values = adopt(x, "x")
    check_roundable(values.storage.format)
    is_turned = _is_turned(axis, values.storage.shape)
    scheme, given_block = read_scheme(format, block, values.storage.shape, is_turned, zero_point, scale_format)
    if is_turned:  # No codes are stored, so `axis` only turns the blocks.
        scheme, given_block = scheme._replace(block=scheme.block[::-1]), given_block and given_block[::-1]
    if scalars:
        check_neighbours(scheme.format)
        scheme = scheme._replace(is_stochastic=True)
    buffers = {"source": values}
    if scale is not None:
        scheme, own = _with_own_scale(scheme, scale, scale_format, values, given_block, False)
        buffers["scale"] = adopt(own, "scale")
    call = cached(("fake_quantize", values.signature, scheme), lambda: _fake_call_for(values, scheme))
    result = call.run(buffers, *scalars, like=values.array)
    if scale is None:
        _FAKE_PATH.remember(options, (x,), buffers, call, first=first)
    return result


def check_roundable(kind: Format) -> None:
    """Refuse an `x` whose type could not hold the results of `fake_quantize`."""
    if kind not in _WIDE_FLOATS:
        raise InvalidProblem(
            f"x is {kind}, which cannot hold the rounded values; convert it to one of {', '.join(_WIDE_FLOATS)}"
        )


def _with_own_scale(
    scheme: Scheme, scale: Any, scale_format: Any, values: Buffer, block: tuple[int, int] | None, is_turned: bool
) -> tuple[Scheme, Any]:
    """A dense copy of a caller's scales, in the axes that the codes are made in."""
    if scheme.has_global_scale:
        raise InvalidProblem("scale is given, but nvfp4 chooses it together with a global scale; quantize to 'e2m1'")
    shape, shown = values.storage.shape, block and (block[::-1] if is_turned else block)
    own = adopt(read_scale(scale, values, shown), "scale")
    if scale_format is None and not scheme.is_microscaled and own.storage.format in _SCALE_FORMATS:
        scheme = scheme._replace(scale_format=own.storage.format)
    full = broadcast(own.storage, part_shape("scale", shape, shown or WHOLE, None)[-len(shape) :])
    copy = copy_beside(own._replace(storage=full.mT if is_turned else full), values, scheme.scale_format)
    return scheme._replace(is_scale_given=True), copy


def outputs_of(scheme: Scheme, shape: tuple[int, ...]) -> dict[str, Storage]:
    """The storages of the codes and of their parts, for values of this shape."""
    blocks = (*shape[:-2], *block_counts(shape, scheme.block))[-len(shape) :]
    outputs = {"codes": result_storage(scheme.format, shape), "scale": result_storage(scheme.scale_format, blocks)}
    if scheme.zero_format:
        outputs["zero"] = result_storage(scheme.zero_format, blocks)
    if scheme.has_global_scale:
        outputs["global_scale"] = result_storage(Format.float32, ())
    return outputs


def arrays_of(scheme: Scheme, source: Storage, is_turned: bool = False) -> dict[str, Storage]:
    """All that a back end's `quantize` takes. With `is_turned`, the source is the transpose of the caller's array."""
    indices = element_indices(source.mT.shape).mT if is_turned else element_indices(source.shape)
    arrays = {"source": source, "indices": indices, **outputs_of(scheme, source.shape)}
    return {name: with_rank(each, 2) for name, each in arrays.items()}


def bind_quantizing(
    scheme: Scheme, source: Storage, pointer: int, device: int, rows: Formula | None = None, is_turned: bool = False
) -> Binding:
    """The steps that fill `outputs_of` from the slot "source", whose alignment is that of `pointer`."""
    arrays = arrays_of(scheme, source, is_turned)
    if device == HOST:
        in_numpy = Binding([HostStep(functools.partial(quantizing.quantize, scheme, arrays))])
        return cpu.bind_int8_quantizing(scheme, arrays) or in_numpy
    return cuda.quantize(scheme, arrays, math.gcd(FULL_ALIGNMENT, pointer), cuda.target_of(device).architecture, rows)


def _call_for(values: Buffer, scheme: Scheme, block: tuple[int, int] | None, is_turned: bool) -> Call:
    """Codes are always made along the last axis, so for `axis=-2` it works on the transpose, and turns that back."""
    library, device, source = values.library, values.device, values.storage.mT if is_turned else values.storage
    outputs, given = outputs_of(scheme, source.shape), ("scale",) * scheme.is_scale_given
    outputs = {name: storage for name, storage in outputs.items() if name not in given}
    results = {
        name: Output(library, storage, device, None if name == "codes" else Tensor, part=True)
        for name, storage in outputs.items()
    }
    _, *part_names = outputs
    reading = Reading(scheme.format, source.shape, outputs["codes"].packed_axis, block=block)

    def assemble(arrays: list[Any]) -> Tensor:
        return Tensor(arrays[0], reading, is_turned, dict(zip(part_names, arrays[1:], strict=True)))

    bind = functools.partial(bind_quantizing, scheme, source, values.pointer, device, None, is_turned)
    return Call(library, device, ("source", *given), bind, results=results, assemble=assemble)


def _fake_call_for(values: Buffer, scheme: Scheme) -> Call:
    library, device, source = values.library, values.device, values.storage
    result = Output(library, result_storage(source.format, source.shape), device, Tensor)
    bind = functools.partial(_bind_fake_quantizing, scheme, source, values.pointer, device)
    return Call(library, device, ("source", *("scale",) * scheme.is_scale_given), bind, results={"values": result})


def _bind_fake_quantizing(scheme: Scheme, source: Storage, pointer: int, device: int) -> Binding:
    """The steps that fill the dense slot "values". On the host, the codes pass through the workspace."""
    arrays = arrays_of(scheme, source)
    shape = arrays["source"].shape
    values = result_storage(source.format, shape)
    if device != HOST:
        alignment, architecture = math.gcd(FULL_ALIGNMENT, pointer), cuda.target_of(device).architecture
        return cuda.quantize(scheme, arrays | {"values": values}, alignment, architecture)
    outputs = outputs_of(scheme, shape)
    made = {name: each.extent[1] for name, each in outputs.items() if name != "scale" or not scheme.is_scale_given}
    codes = outputs.pop("codes")
    parts = Parts(
        {name: broadcast(each, part_shape(name, shape, scheme.block, None)) for name, each in outputs.items()}
    )
    scaling = scaling_of(scheme.block, None, *((name, each.format) for name, each in outputs.items()))
    slots = {"source": "codes", "target": "values"} | {f"source.{name}": name for name in parts}
    decode = cpu.bind_conversion(Operand(codes, scaling, parts), values).renamed(slots)
    return Binding(scratch=made).then(bind_quantizing(scheme, source, pointer, device)).then(decode)


def _is_turned(axis: Any, shape: tuple[int, ...]) -> bool:
    rank = len(shape)
    if not rank:
        raise InvalidProblem("x is a scalar, which has no axis to quantize along; reshape it to (1,)")
    if not hasattr(axis, "__index__") or axis not in range(-rank, rank) or axis % rank < rank - 2:
        raise InvalidProblem(f"axis is {axis!r}, but x has shape {shape}; use {'-1 or -2' if rank > 1 else '-1'}")
    return bool(axis % rank == rank - 2)


def read_scheme(
    format: Any, block: Any, shape: tuple[int, ...], is_turned: bool, zero_point: Any, scale_format: Any
) -> tuple[Scheme, tuple[int, int] | None]:
    """The scheme, and the block that the result shows, both with the packed axis last."""
    if zero_point is not True and zero_point is not False:
        raise InvalidProblem(f"zero_point is {zero_point!r}; use True or False, and quantize chooses the zero points")
    sizes = read_block(block, shape)
    if sizes and is_turned:
        sizes = sizes[1], sizes[0]
    scale_format = None if scale_format is None else Format(scale_format)
    if isinstance(format, str) and (recipe := RECIPES.get(format.lower())):
        for name, value, agrees in (
            ("block", block, sizes in (None, recipe.block)),
            ("zero_point", zero_point, not zero_point),
            ("scale_format", scale_format, scale_format in (None, recipe.scale_format)),
        ):
            if not agrees:
                raise InvalidProblem(
                    f"{name} is {value}, but {format} has {recipe.scale_format} scales for blocks of {recipe.block[1]} "
                    f"along axis, and no zero points; leave {name} out"
                )
        return recipe, recipe.block

    format = _read_format(format, zero_point)
    if scale_format not in (None, *_SCALE_FORMATS):
        raise InvalidProblem(f"scale_format is {scale_format}; use one of {', '.join(_SCALE_FORMATS)}")
    zero_format = Format(f"{format.family[0]}{max(format.bits, 8)}") if zero_point else None
    return Scheme(format, sizes or WHOLE, scale_format or Format.float32, zero_format), sizes


def _read_format(name: Any, zero_point: bool) -> Format:
    try:
        format = Format(name)
    except InvalidProblem as error:
        raise InvalidProblem(f"{error} (the recipes are {', '.join(RECIPES)})") from None
    is_narrow = format.bits <= (16 if format.is_integer else 8) and format is not Format.e8m0
    if not is_narrow or format.family in ("bit", "bool") or format.lowest == format.largest == 0:
        raise InvalidProblem(
            f"format is {format}; quantize takes integers of up to 16 bits, floats of up to 8, code books, "
            f"{', '.join(RECIPES)}; use ag.cast to round with no scale"
        )
    if format.is_integer and 0 in (format.lowest, format.largest) and not zero_point:
        lack, remedy = ("positive", "int2") if format.lowest else ("negative", f"int{max(format.bits, 2)}")
        raise InvalidProblem(f"format is {format}, which has no {lack} codes; pass zero_point=True, or use {remedy}")
    if not format.is_integer and zero_point:
        kind = "a code book" if format.family == "book" else "a float format"
        raise InvalidProblem(f"zero_point is True, but {format} is {kind}; leave it out, or use an integer one")
    return format
