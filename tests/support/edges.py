"""The inputs on which conversions go wrong."""

import numpy as np

from anygemm.formats.codec import value_table
from anygemm.formats.table import Format


def edge_values(format, dtype):
    """Values of a NumPy dtype at and beside the format's ties and limits, with zeros, infinities and NaNs."""
    dtype = np.dtype(dtype)
    marks = _marks(Format(format))
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        wholes = {int(mark) + step for mark in [*marks, limits.min, limits.max] for step in (-1, 0, 1)}
        return np.array(sorted(each for each in wholes if limits.min <= each <= limits.max), dtype)
    with np.errstate(over="ignore"):
        centres = np.array([*marks, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype)
        return np.concatenate([centres, *(np.nextafter(centres, dtype.type(end)) for end in (-np.inf, np.inf))])


def _marks(format):
    """Values of the format and the midpoints between neighbours: all of them up to 8 bits, else a sample."""
    marks = [0.0, 0.5, 1.5, 2.5, 1e-45, 1e30, 2.0**31, 2.0**32, 2.0**63, 2.0**64, float(format.largest)]
    if format.bits <= 8:
        values = np.unique(value_table(format).astype(np.float64))
        values = values[np.isfinite(values)]
        marks += [*values, *(values[:-1] + values[1:]) / 2]
    if format.is_integer:
        marks += [format.largest - 0.5, format.largest + 0.5, format.largest + 1.5]
    elif format.precision < Format.float64.precision:
        steps = 2**format.mantissa_bits
        halves = np.array([0, 0.5, 1, 1.5, steps - 1.5, steps - 0.5])
        marks += [*halves * format.smallest_step]
        for exponent in (1 - format.exponent_bias, -3, 0, 12, 24, 30, 52, 53, 62, 63, int(np.log2(format.largest))):
            marks += [*(1 + halves / steps) * 2.0**exponent]
    return [*marks, *(-mark for mark in marks)]
