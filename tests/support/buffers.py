"""Arrays of any format and layout inside guarded byte buffers, on the host or the GPU."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm import reference
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GUARD_BYTES = 256


class Arrangement(NamedTuple):
    """How a layout differs from a new C-ordered array. The last four fields matter only under 8 bits."""

    column_major: bool = False
    spacing: str = "dense"
    crossed: bool = False  # Packed across the contiguous axis.
    slot_bytes: int = 1
    bitorder: str = "little"
    packed: bool = True


# "padded" is aligned to 16 bytes whatever the shape, and "offset" never to more than one slot.
LAYOUTS = {
    "row": Arrangement(),
    "column": Arrangement(column_major=True),
    "padded": Arrangement(spacing="padded"),
    "padded_column": Arrangement(column_major=True, spacing="padded"),
    "offset": Arrangement(spacing="offset"),
    "offset_column": Arrangement(column_major=True, spacing="offset"),
    "strided": Arrangement(spacing="strided"),
    "reversed": Arrangement(spacing="reversed"),
    "crossed": Arrangement(spacing="padded", crossed=True),
    "crossed_column": Arrangement(column_major=True, spacing="offset", crossed=True),
    "words": Arrangement(spacing="padded", slot_bytes=4),
    "big_endian": Arrangement(spacing="padded", bitorder="big"),
    "unpacked": Arrangement(packed=False),  # One value a byte, as ml_dtypes keeps them; packed on the GPU.
}


class Guarded:
    """`values` in a buffer whose every other bit is hostile: all ones (NaN in any float), or random from `rng`.

    `operand` is what anygemm takes: a NumPy or CuPy array, or a `Tensor` over one. With a shape in place of values,
    the elements are left as random as their surroundings.
    """

    def __init__(self, values, format, layout="row", device="cpu", *, rng=None, packed_along_n=False):
        self.format, self.device = Format(format), device
        self.shape = values if isinstance(values, tuple) else values.shape
        self._arrange(LAYOUTS[layout], packed_along_n)
        size = 2 * GUARD_BYTES + (math.prod(self._arena) + 1) * self._dtype.itemsize
        self._initial = _aligned_bytes(size)
        self._initial[:] = 0xFF if rng is None else np.frombuffer(rng.bytes(size), np.uint8)
        if not isinstance(values, tuple):
            self._fill(values)
        if device == "cpu":
            self._buffer = _aligned_bytes(size)
            self._buffer[:] = self._initial
        else:
            self._buffer = pytest.importorskip("cupy").asarray(self._initial)
        self.operand = self._wrap(self._carve(self._buffer))

    def values(self):
        """The elements as they are now."""
        current = self._download()
        with np.errstate(invalid="ignore"):  # Poison may be a signalling NaN.
            return reference.widen(codec.read(*self._locate(current)))

    def with_scales(self, axis, **scales):
        """The operand as a scaled Tensor. `axis` is that of its `group_index`, unless it has a packed one."""
        data = self.operand.data if isinstance(self.operand, ag.Tensor) else self.operand
        reading = {"shape": self.shape, "axis": self.packed_axis or axis, "bitorder": self._bitorder}
        return ag.view(data, self.format, **reading, **scales)

    @property
    def packed_axis(self):
        """The axis of the bit stream, if there is one."""
        return self._packed_axis

    def changed_bytes(self):
        """The offsets from the first slot of the bytes that are not as they were."""
        return self._offsets(self._download() != self._initial)

    def stray_bytes(self):
        """The same for bytes outside the elements, and for bytes inside that are not the codes' one true spelling."""
        current, expected = self._download(), self._initial.copy()
        if self.format.bits <= 8:
            codec.write(codec.read(*self._locate(current)), *self._locate(expected))
        else:
            self._carve(expected)[...] = self._carve(current)
        return self._offsets(current != expected)

    def _arrange(self, arrangement, packed_along_n):
        format = self.format
        self._spacing = arrangement.spacing
        self._swapped = arrangement.column_major and len(self.shape) > 1
        self._bitorder = arrangement.bitorder if format is Format.bin else "little"
        unpacked = not arrangement.packed and format.dtype_name and self.device == "cpu"
        self._packed_axis = None
        if format.is_packed and not unpacked:
            across = self._swapped != arrangement.crossed and len(self.shape) > 1 and not packed_along_n
            self._packed_axis = -2 if across else -1
        self._dtype = np.dtype(f"u{arrangement.slot_bytes}") if format.is_packed else codec.code_dtype(format)

        slots = list(Storage(format, self.shape, (), self._dtype.itemsize, self._packed_axis).slots)
        if self._swapped:
            slots[-2:] = slots[-1], slots[-2]
        self._slots, self._arena = slots, list(slots)
        if self._spacing == "padded":
            unit = 16 // self._dtype.itemsize
            self._arena = [*(size + 1 for size in slots[:-1]), (slots[-1] // unit + 1) * unit]
        elif self._spacing == "offset":
            self._arena[-1] = (slots[-1] + 1) | 1
        elif self._spacing == "strided":
            self._arena = [2 * size + 1 for size in slots]

    def _carve(self, buffer):
        start = GUARD_BYTES + (self._spacing == "offset") * self._dtype.itemsize
        arena = buffer[start : start + math.prod(self._arena) * self._dtype.itemsize].view(self._dtype)
        steps = {"strided": slice(1, None, 2), "reversed": slice(None, None, -1)}
        slots = arena.reshape(self._arena)[tuple(steps.get(self._spacing, slice(size)) for size in self._slots)]
        return slots.swapaxes(-1, -2) if self._swapped else slots

    def _locate(self, buffer):
        slots = self._carve(buffer)
        storage = Storage(self.format, self.shape, slots.strides, slots.itemsize, self._packed_axis, self._bitorder)
        return storage, slots.ctypes.data

    def _fill(self, values):
        storage, pointer = self._locate(self._initial)
        slots = self._carve(self._initial)
        if self.format is Format.tf32:  # Users view any float32 as tf32, so keep the low bits.
            slots[...] = values
            return
        codec.write(values, storage, pointer)
        if self.format is Format.bool:
            slots *= (np.arange(slots.size) * 37 % 255 + 1).astype(np.uint8).reshape(slots.shape)
        if self._packed_axis and (used := self.shape[self._packed_axis] * self.format.bits % (8 * slots.itemsize)):
            padding = np.packbits(np.arange(8 * slots.itemsize) >= used, bitorder=self._bitorder)
            slots.swapaxes(self._packed_axis, -1)[..., -1] |= padding.view(self._dtype)[0]

    def _wrap(self, slots):
        format = self.format
        if self._packed_axis:
            return ag.view(slots, format, shape=self.shape, axis=self._packed_axis, bitorder=self._bitorder)
        if slots.dtype.name == format.dtype_name:
            return slots
        if self.device == "cpu" and format.dtype_name:
            return slots.view(getattr(ml_dtypes, format.dtype_name, format.dtype_name))
        return ag.view(slots, format)

    def _download(self):
        return self._buffer if self.device == "cpu" else self._buffer.get()

    def _offsets(self, mask):
        return np.flatnonzero(mask) - (self._locate(self._initial)[1] - self._initial.ctypes.data)


def on_device(array, device):
    """A NumPy array, or its copy in CuPy."""
    return np.asarray(array) if device == "cpu" else pytest.importorskip("cupy").asarray(array)


def host_values(result):
    """The values of any array or `Tensor` that anygemm returns, widened, on the host."""
    if hasattr(result, "get"):
        result = result.get()
    elif hasattr(result, "cpu"):
        result = result.cpu()
        result = result.double() if result.is_floating_point() else result
    return reference.widen(result)


def _aligned_bytes(size):
    spare = np.empty(size + GUARD_BYTES, np.uint8)
    return spare[-spare.ctypes.data % GUARD_BYTES :][:size]
