"""`method=` and `hessian=`: better scales and codes than those of the plain rule, in the same layout."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import numpy as np

from anygemm.arrays.buffer import HOST, Buffer, device_name
from anygemm.arrays.coded import adopt, describe
from anygemm.errors import InvalidProblem
from anygemm.formats.quantizing import Scheme
from anygemm.formats.table import Format
from anygemm.runtime.site import Site, to_host
from anygemm.tensors.casting import cast, copy_beside, dequantize, from_host
from anygemm.tensors.feedback import DAMPING, round_with_feedback
from anygemm.tensors.scale_search import search_scales
from anygemm.tensors.snapping import LIBRARIES, Snapper, dense
from anygemm.tensors.tensor import Tensor

METHODS = ("absmax", "search")
_PIECE = 1 << 24  # Elements.


def check_method(method: Any) -> None:
    """Refuse an unknown `method=`."""
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidProblem(f"method is {method!r}; use 'absmax' or 'search'")


def check_fitting(method: Any, hessian: Any, source: Buffer, is_turned: bool, scale: Any, rounding: str) -> None:
    """Refuse what contradicts itself, before any work."""
    check_method(method)
    if method == "search" and scale is not None:
        raise InvalidProblem("scale is given, but method='search' chooses it; leave one of them out")
    if hessian is None:
        return
    given, shape = describe(hessian, "hessian"), source.storage.shape
    format, sizes, inputs = given.storage.format, given.storage.shape, shape[-2 if is_turned else -1]
    if format.family != "float" or sizes not in ((inputs,), (inputs, inputs), (*shape[:-2], inputs, inputs)):
        raise InvalidProblem(
            f"hessian is {format} of shape {sizes}, but x has {inputs} elements along axis; use floats of shape "
            f"({inputs}, {inputs}), one such matrix for each of x, or a diagonal, ({inputs},)"
        )
    if given.device not in (HOST, source.device):
        raise InvalidProblem(f"x is on {device_name(source.device)}, but hessian is on {device_name(given.device)}")
    if len(sizes) == 1 and method != "search":
        raise InvalidProblem("hessian is a diagonal, which only weights the search; pass method='search' too")
    if len(sizes) > 1 and rounding != "nearest":
        raise InvalidProblem("rounding is 'stochastic', but hessian chooses each code; leave one of them out")


def fit_in_pieces(x: Any, first: Tensor, scheme: Scheme, searches: bool, hessian: Any, **rounding: Any) -> Tensor:
    """`fit`, which may overwrite `first`. Where rows are independent, only a few are held as float32 at a time."""
    home, shape = describe(first, "x"), first.shape
    height = 1 if len(shape) > 2 else (first.block or (-1,))[0]
    step = max(_PIECE // max(math.prod(shape[1:]) * abs(height), 1), 1) * height
    is_coupled = rounding or (hessian is not None and len(describe(hessian, "hessian").storage.shape) > 1)
    can_slice = home.library.name in LIBRARIES and len(shape) > first._transposed + 1
    if is_coupled or not can_slice or not 0 < step < shape[0] or not _slices_anywhere(x):
        return fit(x, first, scheme, searches, hessian, **rounding)
    # A partial last block stays with whole ones, among which its sums have the same order.
    for start, end in itertools.pairwise([*range(0, shape[0] - height + 1, step), shape[0]]):
        old = first[start:end]
        new, place = (describe(each, "x") for each in (fit(x[start:end], old, scheme, searches, hessian), old))
        Site.beside(home).copy(new, place)
        for name in new.parts.keys() & {"scale", "zero"}:
            Site.beside(home).copy(new.parts[name], place.parts[name])
    return first


def _slices_anywhere(x: Any) -> bool:
    """Whether `x[start:end]` takes any rows. A prepared weight takes none, and blocks or bytes may hold several."""
    if not (hasattr(x, "shape") and hasattr(x, "__getitem__")) or getattr(x, "block", None):
        return False
    return describe(x, "x").storage.packed_axis != -len(x.shape)


def fit(x: Any, first: Tensor, scheme: Scheme, searches: bool, hessian: Any = None, **rounding: Any) -> Tensor:
    """Quantize `x` again, starting from the scales of `first`, whose layout the result has."""
    if 0 in first.shape:
        return first
    is_turned, home = first._transposed, describe(first, "x")
    stored = first.mT if is_turned else first
    beside = home if home.library.name in LIBRARIES else adopt(np.empty(0), "x")  # Others go by way of the host.
    place = stored._array.device if home.library.name == "cupy" else contextlib.nullcontext()
    with place, np.errstate(all="ignore"):
        snapper, values = Snapper(scheme.format, beside), _floats(x, beside)
        values = values.swapaxes(-1, -2) if is_turned else values
        values = values.reshape(-1, *(1, *values.shape)[-2:])
        block = scheme.block_sizes(values.shape)
        grid = (len(values), *(-(-size // each) for size, each in zip(values.shape[1:], block, strict=True)))
        scale = _floats(stored.scale, beside).reshape(grid)
        zero: Any = None if stored.zero is None else _floats(stored.zero, beside).reshape(grid)
        factor = None if stored.global_scale is None else _floats(stored.global_scale, beside).reshape(-1, 1, 1)
        factor = None if factor is None else snapper.xp.broadcast_to(factor, (len(values), 1, 1))
        importances, hessians = _read_hessian(hessian, snapper, len(values))
        for at in range(len(values) if searches else 0):
            parts = scale[at], None if zero is None else zero[at], None if factor is None else factor[at, 0]
            search_scales(snapper, scheme, values[at], importances[at], *parts)
        whole = scale if factor is None else scale * factor
        codes = _codes(snapper, values, whole, zero, block, hessians, bool(rounding)).reshape(stored.shape)

    # Stochastic rounding draws by each element's index in the caller's own axes.
    packed = cast(codes.swapaxes(-1, -2) if is_turned and rounding else codes, scheme.format, **rounding)
    packed = cast(packed.mT, scheme.format) if is_turned and rounding else packed
    new = {
        name: copy_beside(adopt(each.reshape(old.shape), name), home, describe(old, name).storage.format)
        for name, each in (("scale", scale), ("zero", zero))
        if (old := stored._parts.get(name)) is not None
    }
    data = packed._array if beside is home else copy_beside(describe(packed, "codes"), home)
    reading = packed._reading._replace(block=stored._reading.block)
    return Tensor(data._array if isinstance(data, Tensor) else data, reading, is_turned, stored._parts | new)


def _floats(array: Any, beside: Buffer) -> Any:
    """A float32 copy in the library and on the device of `beside`."""
    source = describe(array, "array")
    if source.library.name == beside.library.name and source.device == beside.device:
        return dequantize(array)
    return from_host(to_host(adopt(dequantize(array), "array")), Format.float32, beside)


def _read_hessian(hessian: Any, snapper: Snapper, count: int) -> tuple[list[Any], list[Any] | None]:
    """For each matrix, the weights of its columns' errors, and its Hessian if that is whole."""
    if hessian is None:
        return [None] * count, None
    xp, values = snapper.xp, _floats(hessian, snapper.beside)
    matrices = None if values.ndim == 1 else list(values.reshape(-1, *values.shape[-2:]))
    diagonals = values[None] if matrices is None else xp.stack([each.diagonal() for each in matrices])
    if not (xp.isfinite(values).all() and (diagonals >= 0).all()):
        raise InvalidProblem("hessian holds NaN, infinity or a negative diagonal; pass X.T @ X of finite inputs")
    # The floor keeps inputs that the calibration never excited from being clipped without limit.
    importances = diagonals / xp.amax(diagonals, 1)[:, None].clip(1e-30, math.inf) + 1e-9
    if matrices is not None:
        importances += DAMPING * importances.mean(1)[:, None]
    repeats = count // len(diagonals)
    return list(importances) * repeats, matrices and matrices * repeats


def _codes(
    snapper: Snapper, values: Any, scale: Any, zero: Any, block: tuple[int, int], hessians: Any, is_stochastic: bool
) -> Any:
    """Numbers that `cast` turns into the codes."""
    xp = snapper.xp
    rows, columns = (
        snapper.indices(np.arange(size) // each) for size, each in zip(values.shape[1:], block, strict=True)
    )

    def spread(blocks: Any) -> Any:
        return None if blocks is None else (blocks if block[0] == 1 else blocks[:, rows])[:, :, columns]

    if hessians is not None:  # NaN must stay in its block.
        is_usable = xp.isfinite(scale) & (scale != 0)
        values = xp.where(spread(is_usable) & xp.isfinite(values), values, 0)
        return round_with_feedback(snapper, values, spread(xp.where(is_usable, scale, 1)), spread(zero), hessians)
    values = dense(values)
    values /= spread(scale)
    if zero is not None:
        values = values if is_stochastic else xp.round(values, out=values)
        values += spread(zero)
    return values
