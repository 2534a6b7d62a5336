"""Which numbers of rows share one choice of kernel. A rung is such a range, and the choice is made for its top."""

import math

from anygemm.contract.descriptor import GemmDescriptor, with_m
from anygemm.contract.preference import Preference
from anygemm.contract.residues import LONGEST_K, may_split_integers
from anygemm.formats.storage import round_up
from anygemm.formats.table import Format

_FEW_ROWS = 16
_MOST_ROWS = 1 << 24  # Beyond this, the kernel outlasts the choosing, and a top could pass a limit that M keeps.
# From one power of two to the next. A layer has all of its rungs prepared, so it has fewer.
_RUNGS, _LAYER_RUNGS = 8, 4
_LEAST_SPLIT_PRODUCTS = 1 << 25  # Fewer take less time than the passes around the planes do.


def is_layer(descriptor: GemmDescriptor) -> bool:
    """Whether b is a quantized weight, which is likely to meet every M."""
    return descriptor.b_scaling is not None


def may_take_planes(descriptor: GemmDescriptor, preference: Preference) -> bool:
    """Whether it is a product of wide integers or of complex64 that the int8 units might do faster.

    Where the guard fails, planes cost complex64 little more than its plain kernel does, and other floats far more.
    """
    d = descriptor
    is_large = math.prod(d.batch) * d.m * d.n * d.k >= _LEAST_SPLIT_PRODUCTS and min(d.m, d.n) > _FEW_ROWS
    is_complex64 = d.a_format is d.b_format is Format.complex64 and not preference.batch_invariant
    return is_large and (may_split_integers(d) or (is_complex64 and not d.grouped and d.k <= LONGEST_K))


def rung_of(rows: int, descriptor: GemmDescriptor, preference: Preference) -> range:
    """The rung that holds these rows, in a product that is otherwise the descriptor's."""
    rung = _usual_rung(rows, descriptor, preference)
    has_planes = preference.reproducible or may_take_planes(with_m(descriptor, rung[-1]), preference)
    return range(rows, rows + 1) if has_planes else rung  # Those passes take no open number of rows.


def _usual_rung(rows: int, descriptor: GemmDescriptor, preference: Preference) -> range:
    if not 0 < rows <= _MOST_ROWS or preference.max_workspace_bytes is not None:  # A top needs more workspace.
        return range(rows, rows + 1)
    octave = 1 << (rows - 1).bit_length() >> 1  # The largest power of two below.
    if rows <= _FEW_ROWS:
        return range(octave + 1, max(2 * octave, 1) + 1)
    # Tiles are no finer than the least step.
    step = max(octave // (_LAYER_RUNGS if is_layer(descriptor) else _RUNGS), 16 if rows <= 128 else 64)
    top = round_up(rows, step)
    return range(top - step + 1, top + 1)
