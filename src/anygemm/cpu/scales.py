"""Where each operand's scales are applied, and their description for the native module."""

from __future__ import annotations

from typing import NamedTuple

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.scaling import WHOLE_AXIS, Scales, Scaling
from anygemm.cpu.kernels import native
from anygemm.cpu.matrices import matrix
from anygemm.formats.scaling import scaling_format
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

SCALE_ROUNDINGS = 4  # The zero point, the scale, the global scale, and one conversion to the sum's format.
NO_ADDRESSES = (0,) * 2 * len(Scales._fields)
_ENDLESS_BLOCK = 1 << 40

_AXES = {None: native.Axis.none, -2: native.Axis.rows, -1: native.Axis.columns}


class OperandScales(NamedTuple):
    """One operand's scales with their strides, in the axes `[lines, k]`."""

    scaling: Scaling
    arrays: Scales
    codes: Format

    def describe(self, *, transposed: bool = False) -> native.Scales:
        """The same for the native module. With `transposed`, in the axes `[k, lines]`."""
        scaling, arrays = (self.scaling.mT, self.arrays.mT) if transposed else (self.scaling, self.arrays)
        blocks, index = arrays.scale or arrays.zero, arrays.group_index
        counts = blocks.shape[-2:] if blocks else (1, 1)
        down, across = (_ENDLESS_BLOCK if size == WHOLE_AXIS else size for size in scaling.block)
        return native.Scales(
            scale=arrays.scale and matrix(arrays.scale),
            zero=arrays.zero and matrix(arrays.zero),
            global_scale=arrays.global_scale and matrix(arrays.global_scale),
            group_index=index and matrix(index._replace(shape=(1, *index.shape), strides=(0, *index.strides))),
            group_axis=_AXES[scaling.group_axis],
            down=native.Blocks(down, counts[0]),
            across=native.Blocks(across, counts[1]),
            needs_float64=needs_float64(self.codes, scaling),
        )

    @property
    def batched(self) -> tuple[Storage | None, ...]:
        """The arrays that have batch axes."""
        return self.arrays[:-1]


BothScales = tuple[OperandScales | None, OperandScales | None]


def bind_scales(descriptor: GemmDescriptor, scales: tuple[Scales, Scales]) -> BothScales:
    """Join a call's strides to the descriptor's scalings."""
    a, b = descriptor.a_scaling, descriptor.b_scaling
    return (
        OperandScales(a, scales[0], descriptor.a_format) if a else None,
        OperandScales(b.mT, scales[1].mT, descriptor.b_format) if b else None,
    )


def needs_float64(codes: Format, scaling: Scaling) -> bool:
    """Whether float32 would lose bits of the codes or of their scales."""
    formats = scaling.scale_format, scaling.zero_format, scaling.global_scale_format
    return scaling_format(Format.float32, codes, *formats) is Format.float64


def early_scalings(descriptor: GemmDescriptor) -> tuple[Scaling | None, Scaling | None]:
    """The scalings of a and b, as `[lines, k]`, that must be applied before the sum. Others wait for the epilogue."""

    def early(codes: Format, scaling: Scaling | None) -> Scaling | None:
        if scaling is None:
            return None
        constant = scaling.block[1] == WHOLE_AXIS and scaling.group_axis != -1 and not scaling.zero_format
        # The sums of wider codes could overflow where those of their values do not.
        narrow = codes.bits <= 8 and codes is not Format.e8m0 and not needs_float64(codes, scaling)
        return None if constant and narrow and descriptor.k else scaling

    b_scaling = descriptor.b_scaling and descriptor.b_scaling.mT
    return early(descriptor.a_format, descriptor.a_scaling), early(descriptor.b_format, b_scaling)
