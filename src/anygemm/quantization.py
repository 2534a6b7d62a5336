"""`quantize`: its arguments, its results, and a cache of all that depends on the input's signature alone."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from anygemm.arrays.library import HOST, Buffer, Library
from anygemm.arrays.reading import Reading
from anygemm.arrays.registry import SIGNERS
from anygemm.arrays.results import Result, result_storage, scratch_allocator
from anygemm.arrays.scales import WHOLE, ScaleArrays, block_counts
from anygemm.arrays.tensor import Tensor, adopt, adopt_operand
from anygemm.call_cache import ABSENT, MOST_CALLS, UNSIGNED, CallCache
from anygemm.devices import ordered
from anygemm.errors import InvalidProblem
from anygemm.formats import quantizing
from anygemm.formats.quantizing import RECIPES, Parts, Scheme
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.operands import dequantize
from anygemm.scale_arguments import read_block
from anygemm.shapes import with_rank

_SCALE_FORMATS = (Format.float32, Format.float16, Format.bfloat16, Format.e8m0, Format.e4m3)
_FLOAT_FORMATS = tuple(each for each in Format if each.bits <= 8 and each.mantissa_bits)

_calls: CallCache[_Call] = CallCache()


def quantize(
    x: Any,
    format: Any,
    *,
    block: Sequence[int] | None = None,
    axis: int = -1,
    zero_point: bool = False,
    scale_format: Any = None,
) -> Tensor:
    """Round values to a narrow format, with a scale for each block. A value is then `(code - zero) * scale`.

    NaN or infinity makes its block's scale NaN. On a GPU, the call does not wait for the result.

    Args:
        x: An array of any library, or a Tensor.
        format: An integer format of up to 16 bits, fp8, fp6 or fp4; or "mxfp4", "mxfp6", "mxfp8" or "nvfp4".
        block: The rows and columns that share a scale, with -1 for a whole axis; None is the whole matrix.
        axis: The packed axis, one of the last two. A recipe's blocks lie along it.
        zero_point: Fit each block's range, not its largest magnitude, to an integer format.
        scale_format: float32 (the default), float16, bfloat16, e4m3 or e8m0.
    """
    key: Hashable
    try:
        signature, pointer = SIGNERS[type(x)](x)
        key = (signature, format, block, axis, zero_point, scale_format)
        call = _calls.get(key)
    except UNSIGNED:
        key = call = None
    if call:
        return call.deliver(call.fill(pointer, call.current_stream(call.device) if call.device != HOST else 0))

    source = adopt_operand(x, "x")
    if source.storage.format.family == "complex":
        raise InvalidProblem(f"x is {source.storage.format}; quantize its real and imaginary parts separately")
    is_turned = _is_turned(axis, source.storage.shape)
    scheme, given_block = _read_scheme(format, block, source.storage.shape, is_turned, zero_point, scale_format)
    if source.scales:
        source, key = adopt(dequantize(x), "x"), None
    call = _prepare(source.library, source.device, source.storage, source.pointer & 15, scheme, given_block, is_turned)
    if key is not None and source.library.signer and not source.is_copy:
        _calls.remember(key, call)
    return call.run(source)


class _Call:
    """One kind of call: its allocators and its kernels. It holds no array.

    Codes are always made along the last axis, so for `axis=-2` it works on the transpose, and turns the result back.
    """

    def __init__(
        self,
        library: Library,
        device: int,
        source: Storage,
        misalignment: int,
        scheme: Scheme,
        block: tuple[int, int] | None,
        is_turned: bool,
    ) -> None:
        source = source.mT if is_turned else source
        shape = source.shape
        blocks = (*shape[:-2], *block_counts(shape, scheme.block))[-len(shape) :]
        codes, scale = result_storage(scheme.format, shape), result_storage(scheme.scale_format, blocks)
        zero = result_storage(scheme.zero_format, blocks) if scheme.zero_format else None
        global_scale = result_storage(Format.float32, ()) if scheme.has_global_scale else None
        self.device, self.current_stream = device, library.current_stream
        self._library, self._scheme, self._block, self._is_turned = library, scheme, block, is_turned
        self._parts = Parts._make(each and with_rank(each, 2) for each in (source, codes, scale, zero, global_scale))
        self._codes, self._scale = Result(library, codes, device), Result(library, scale, device)
        self._zero, self._global_scale = (
            Result(library, each, device) if each else None for each in (zero, global_scale)
        )
        self._reading = Reading(scheme.format, shape, codes.packed_axis)
        self._launcher = self._scratch = None
        if device != HOST:
            from anygemm.cuda.quantization import quantizer

            self._launcher, size = quantizer(scheme, self._parts, misalignment, device)
            self._scratch = scratch_allocator(library, size, device) if size else None

    def run(self, source: Buffer) -> Tensor:
        """Quantize an array of any kind."""
        with ordered([source], source) as (stream, held):
            arrays = self.fill(source.pointer, stream)
            held.append(arrays)
        return self.deliver(arrays, source.array)

    def fill(self, source_pointer: int, stream: int) -> tuple[Any, ...]:
        """Allocate the codes, scale, zero, global scale and workspace, and queue the work that fills them."""
        codes, codes_pointer = self._codes.allocate()
        scale, scale_pointer = self._scale.allocate()
        zero, zero_pointer = self._zero.allocate() if self._zero else ABSENT
        global_scale, global_pointer = self._global_scale.allocate() if self._global_scale else ABSENT
        workspace, workspace_pointer = self._scratch() if self._scratch else ABSENT
        pointers = (source_pointer, codes_pointer, scale_pointer, zero_pointer, global_pointer)
        if self._launcher:
            self._launcher((*pointers, workspace_pointer), 1, 1, stream)
        else:
            quantizing.quantize(self._scheme, self._parts, pointers)
        return codes, scale, zero, global_scale, workspace

    def deliver(self, arrays: tuple[Any, ...], like: Any = None) -> Tensor:
        """The Tensor of what `fill` made."""
        codes, scale, zero, global_scale, _ = arrays
        if not self._library.signer:  # Only these libraries have a handshake.
            codes = self._library.deliver(codes, like)
            global_scale = self._global_scale and self._global_scale.deliver(global_scale, like)
        parts = (self._scale.deliver(scale, like), self._zero and self._zero.deliver(zero, like), global_scale, None)
        return Tensor(codes, self._reading, self._is_turned, ScaleArrays(parts, self._block, None))


_prepare = functools.lru_cache(MOST_CALLS)(_Call)


def _is_turned(axis: Any, shape: tuple[int, ...]) -> bool:
    rank = len(shape)
    if not rank:
        raise InvalidProblem("x is a scalar, which has no axis to quantize along; reshape it to (1,)")
    if not hasattr(axis, "__index__") or axis not in range(-rank, rank) or axis % rank < rank - 2:
        raise InvalidProblem(f"axis is {axis!r}, but x has shape {shape}; use {'-1 or -2' if rank > 1 else '-1'}")
    return bool(axis % rank == rank - 2)


def _read_scheme(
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
    if format not in _FLOAT_FORMATS and (format.family not in ("signed", "unsigned") or format.bits > 16):
        raise InvalidProblem(
            f"format is {format}; quantize takes integers of 2 to 16 bits, {', '.join((*_FLOAT_FORMATS, *RECIPES))}; "
            "use ag.cast to round with no scale"
        )
    if format.family == "unsigned" and not zero_point:
        raise InvalidProblem(
            f"format is {format}, which has no negative codes; pass zero_point=True, or use {format[1:]}"
        )
    if format.family == "float" and zero_point:
        raise InvalidProblem(f"zero_point is True, but {format} is a float format; leave it out, or use an integer one")
    return format
