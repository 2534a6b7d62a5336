"""A product whose left operand is quantized on the way, in the same native call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from anygemm.arrays.buffer import Buffer
from anygemm.contract.program import Binding
from anygemm.contract.rows import Formula
from anygemm.contract.scaling import part_shape, scaling_of
from anygemm.formats.storage import Storage
from anygemm.formats.strides import broadcast, long_axes
from anygemm.product.call import Options, Product
from anygemm.runtime.paths import Ladder
from anygemm.tensors.quantization import bind_quantizing, outputs_of, read_scheme


class QuantizingProduct(Product):
    """`quantize(a, format, block=block) @ b`, whose codes and scales never leave the workspace."""

    def __init__(self, buffers: Mapping[str, Buffer], options: Options, format: Any, block: Any) -> None:
        values = buffers["a"]
        self._source, self._pointer, shape = values.storage, values.pointer, values.storage.shape
        self._scheme, _ = read_scheme(format, block, shape, False, False, None)
        outputs, block = outputs_of(self._scheme, shape), self._scheme.block
        codes = values._replace(storage=outputs.pop("codes"), pointer=0)
        parts = {
            name: codes._replace(storage=broadcast(storage, part_shape(name, shape, block, None)))
            for name, storage in outputs.items()
        }
        scaling = scaling_of(block, None, *((name, storage.format) for name, storage in outputs.items()))
        super().__init__({**buffers, "a": codes._replace(scaling=scaling, parts=parts)}, False, options, None)
        self.slots = tuple(slot for slot in self.slots if not slot.startswith("a."))

    @property
    def ladder(self) -> Ladder | None:
        return super().ladder if self._source.strides[-1] == self._source.slot_bytes else None

    def _binder(self, rows: Formula | None) -> Callable[[], Binding]:
        multiply, scheme, pointer, device = super()._binder(rows), self._scheme, self._pointer, self._home
        source = self._source if rows is None else _as_rows(self._source, rows.at_most_rows)
        outputs = outputs_of(scheme, source.shape)
        inputs = {"a" if name == "codes" else f"a.{name}": name for name in outputs}

        def bind() -> Binding:
            quantize = bind_quantizing(scheme, source, pointer, device, rows).renamed({"source": "a"})
            room = Binding(scratch={name: storage.extent[1] for name, storage in outputs.items()})
            return room.then(quantize).then(multiply().renamed(inputs))

        return bind


def _as_rows(storage: Storage, rows: int) -> Storage:
    """A matrix with the stride of these rows, whose leading axes one stride can walk."""
    row_axes = [axis for axis in long_axes(storage) if axis < len(storage.shape) - 1]
    stride = storage.strides[row_axes[-1] if row_axes else -2]
    return storage._replace(shape=(rows, storage.shape[-1]), strides=(stride, storage.strides[-1]))
