"""Products with more work in the same native call: quantizing the left operand, and further weights for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from string import digits
from typing import Any, NamedTuple

from anygemm import cuda
from anygemm.arrays.buffer import HOST, Buffer, by_slot
from anygemm.arrays.results import Output
from anygemm.contract.descriptor import Activation
from anygemm.contract.program import Binding
from anygemm.contract.rows import Formula
from anygemm.contract.scaling import PARTS, part_shape, scaling_of
from anygemm.formats.storage import Storage
from anygemm.formats.strides import broadcast, long_axes
from anygemm.product.call import Options, Product, Wrap
from anygemm.runtime.cache import cached
from anygemm.runtime.paths import Ladder
from anygemm.tensors.quantization import bind_quantizing, outputs_of, read_scheme


class JointProduct(Product):
    """`a @ b` for several weights. The arrays of the later ones are numbered: "b1", "bias1", "b2"."""

    def __init__(self, buffers: Mapping[str, Buffer], has_alpha: bool, options: Options, wrap: Wrap | None) -> None:
        numbers = [name[1:] for name in buffers if name.rstrip(digits) == "b"]
        members = [
            {"a": buffers["a"], **{own: buffers[own + each] for own in ("b", "bias") if own + each in buffers}}
            for each in numbers
        ]
        super().__init__(members[0], has_alpha, options, wrap)
        self.slots = tuple(by_slot(buffers))
        self._members = [Product(each, has_alpha, options, wrap) for each in members]
        own_slots = [("out", ""), ("bias", ""), ("b", ""), *(("b", f".{part}") for part in PARTS)]
        self._names = [{own + part: own + each + part for own, part in own_slots} for each in numbers]

    @property
    def _results(self) -> dict[str, Output]:
        return {names["out"]: each._results["out"] for names, each in zip(self._names, self._members, strict=True)}

    def _binder(self, rows: Formula | None) -> Callable[[], Binding]:
        members, device = list(zip(self._members, self._names, strict=True)), self._home

        def bind() -> Binding:
            products = [(*each._at_most(rows), names) for each, names in members]
            if device != HOST and (joint := cuda.bind_jointly(products, cuda.target_of(device), rows)):
                return joint
            return functools.reduce(
                Binding.then_reusing, (each._binder(rows)().renamed(names) for each, names in members)
            )

        return bind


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


class QuantizingJointProduct(QuantizingProduct, JointProduct):
    """The left operand is quantized once for all the weights."""


class LayerOptions(NamedTuple):
    """What a layer does besides multiplying. With a format, it quantizes its input."""

    activation: Activation | None
    format: str | None
    block: tuple[int, int] | None


def layer_product(buffers: Mapping[str, Buffer], layer: LayerOptions) -> Product:
    """The product of any buffers that have these signatures, in the format of "a"."""
    options, is_joint = Options(layer.activation, buffers["a"].storage.format), "b1" in buffers

    def make() -> Product:
        if layer.format is None:
            return (JointProduct if is_joint else Product)(buffers, False, options, None)
        return (QuantizingJointProduct if is_joint else QuantizingProduct)(buffers, options, layer.format, layer.block)

    return cached(("layer", tuple([(name, each.signature) for name, each in buffers.items()]), layer), make)


def _as_rows(storage: Storage, rows: int) -> Storage:
    """A matrix with the stride of these rows, whose leading axes one stride can walk."""
    row_axes = [axis for axis in long_axes(storage) if axis < len(storage.shape) - 1]
    stride = storage.strides[row_axes[-1] if row_axes else -2]
    return storage._replace(shape=(rows, storage.shape[-1]), strides=(stride, storage.strides[-1]))
