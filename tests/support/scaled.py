"""Products whose operands have distinct random scales, checked like those of `problems`.

check_scaled_product(rng, "bfloat16", "uint4", 7, 300, 1000, device="cuda", b_scales=ScaleKind((1, 128), zero="uint8"))
"""

import dataclasses

import numpy as np

import anygemm as ag
from anygemm import reference
from anygemm.formats.table import Format
from support.buffers import Guarded
from support.draws import draw_problem, pick
from support.problems import Problem, Trial, check

SCALE_FORMATS = ["float32", "float16", "bfloat16", "e8m0", "e4m3"]
SCALE_LAYOUTS = ["row", "column", "padded", "offset", "strided", "reversed"]
# Along M or N, and then along K.
BLOCKS = {
    "tensor": [None, (-1, -1)],
    "row": [(1, -1)],
    "group": [(1, 16), (1, 32), (1, 64), (1, 128), (1, 7), (1, 100)],
    "block": [(128, 128), (16, 32), (3, 5), (32, -1), (-1, 32), (-1, 1), (1, 1), (8, 1)],
}


@dataclasses.dataclass(frozen=True)
class ScaleKind:
    """The scales of one operand. `scale`, `zero`, `offset`, `global_scale` and `group_index` are formats, or None.

    Attributes:
        block: The elements that share a scale along M or N, and then along K, for `a` and `b` alike.
        layout: That of the scales and zero points, with K as their last axis.
        shared: Whether all the matrices of a batch have the same scales.
        prepared: Whether the operand goes through `ag.prepare`.
    """

    block: tuple | None
    scale: str | None = "float32"
    _: dataclasses.KW_ONLY
    zero: str | None = None
    offset: str | None = None
    global_scale: str | None = None
    group_index: str | None = None
    layout: str = "row"
    shared: bool = False
    prepared: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledProblem(Problem):
    """With "small" data the scales are powers of two and the zero points whole, so results must be equal."""

    a_scales: ScaleKind | None = None
    b_scales: ScaleKind | None = None

    @property
    def scalings(self):
        """Enough for the reference to know which operands are given as values."""
        return {"a_scaling": self.a_scales and ag.Scaling(), "b_scaling": self.b_scales and ag.Scaling()}


def check_scaled_product(rng, a_format, b_format, m, n, k, **options):
    """Check the `ScaledProblem` that these arguments describe, and return the plan that ran."""
    return check_scaled(rng, ScaledProblem(a_format, b_format, m, n, k, **options))


def check_scaled(rng, problem):
    """Check a problem once for each of its kinds of data, and return the plan that ran."""
    return check(rng, problem, _ScaledTrial)


def draw_scales(rng, granularity=None):
    """Scales of one of the kinds in `BLOCKS`, with everything else left to chance."""
    block = pick(rng, BLOCKS[granularity or pick(rng, list(BLOCKS))])
    zero = pick(rng, [None, None, None, "uint8", "int8", "int32", "float32", "float16"])
    return ScaleKind(
        block,
        pick(rng, ["float32", *SCALE_FORMATS]) if not zero or rng.random() < 0.9 else None,
        zero=zero,
        offset=pick(rng, [None] * 9 + ["float32", "float16", "bfloat16"]),
        global_scale=pick(rng, [None, None, None, "float32", "float32", "bfloat16"]),
        group_index=pick(rng, [None] * 6 + ["int32", "int64"]) if block else None,
        layout=pick(rng, ["row", "row", *SCALE_LAYOUTS]),
        shared=rng.random() < 0.25,
        prepared=rng.random() < 0.15,
    )


def draw_scaled_problem(rng, a_format, b_format, shape_class, a_scales, b_scales, **options):
    """Like `draw_problem`, for operands with these scales."""
    plain = draw_problem(rng, a_format, b_format, shape_class, scaled=True, **options)
    fields = {each.name: getattr(plain, each.name) for each in dataclasses.fields(plain)}
    # Scales that are applied to partial sums meet an infinity in another order than the reference's do.
    return ScaledProblem(**fields | {"data": ("small", "random")}, a_scales=a_scales, b_scales=b_scales)


def scaled_operand(rng, codes, format, kind, *, k_axis=-1, layout="row", device="cpu", data="random", signs=False):
    """A Tensor of these codes with random scales, its values in float64, and its guarded buffers by name."""
    guarded = {"codes": Guarded(codes, format, layout, device)}
    group_axis = guarded["codes"].packed_axis or k_axis
    block = kind.block and kind.block[:: 1 if k_axis == -1 else -1]
    scaling = ag.Scaling(
        block=block or (-1, -1), group_index_format=kind.group_index, group_axis=kind.group_index and group_axis
    )
    batch = () if kind.shared else codes.shape[:-2]
    counts = scaling.blocks(*codes.shape[-2:])
    parts = {}
    if kind.scale:
        parts["scale"] = _random_scales(rng, kind.scale, (*batch, *counts), data, 1 / _typical_code(format))
    if kind.zero:
        parts["zero"] = _random_zeros(rng, kind.zero, (*batch, *counts), data, Format(format))
    if kind.offset:
        offsets = rng.uniform(-3, 3, (*batch, *counts))
        parts["offset"] = reference.convert(offsets if data == "random" else np.round(offsets), Format(kind.offset))
    if kind.global_scale:
        parts["global_scale"] = _random_scales(rng, kind.global_scale, (*batch, 1, 1), data, 1)
    if kind.group_index:
        parts["group_index"] = rng.integers(max(counts[group_axis], 1), size=codes.shape[group_axis])

    turned = {"row": "column", "column": "row", "padded": "padded_column", "offset": "offset_column"}
    scale_layout = kind.layout if k_axis == -1 else turned.get(kind.layout, kind.layout)
    for name, values in parts.items():
        guarded[name] = Guarded(values, getattr(kind, name), scale_layout, device)
    operand = guarded["codes"].with_scales(k_axis, block=block, **{name: guarded[name].operand for name in parts})
    if kind.prepared and (group_axis == k_axis or not kind.group_index):
        operand = ag.prepare(operand) if k_axis == -1 else ag.prepare(operand.mT).mT
    numbers = 2 * codes - 1 if signs and Format(format) is Format.bin else codes
    return operand, reference.apply_scales(scaling, numbers, **parts), guarded


def _typical_code(format):
    format = Format(format)
    return min(max(format.largest / 4, 1), 2**14) if format.is_integer else 1


def _random_scales(rng, format, shape, data, size):
    scales = size * 2 ** rng.uniform(-2, 2, shape) if data == "random" else 2.0 ** rng.integers(-1, 2, shape)
    signs = 1 if Format(format) is Format.e8m0 else np.where(rng.random(shape) < 0.1, -1, 1)
    return reference.convert(np.maximum(scales, Format(format).smallest_step) * signs, Format(format))


def _random_zeros(rng, format, shape, data, codes):
    limit = 255 if data == "random" and codes.is_integer else 3
    low, high = max(codes.lowest, Format(format).lowest, -limit), min(codes.largest, Format(format).largest, limit)
    zeros = rng.uniform(*sorted((low, high)), shape)
    return reference.convert(zeros if data == "random" else np.round(zeros), Format(format))


class _ScaledTrial(Trial):
    def _place(self, name, values, format, layout):
        kind = getattr(self.problem, "b_scales" if name == "gate" else f"{name}_scales", None)
        if kind is None:
            return super()._place(name, values, format, layout)
        options = {"layout": layout, "device": self.problem.device, "data": self.data}
        options |= {"k_axis": -1 if name == "a" else -2, "signs": self.problem.bit_op == "sign"}
        operand, self.values[name], guarded = scaled_operand(self.rng, values, format, kind, **options)
        if kind.offset:
            self.for_bound[name] = operand
        self.inputs |= {f"{name}.{part}": buffer for part, buffer in guarded.items()}
        return operand
