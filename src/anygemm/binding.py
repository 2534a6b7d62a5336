"""From the buffers of a call to what a back end takes: a descriptor, strides and pointers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anygemm.arrays.library import Buffer
from anygemm.arrays.overlap import OverlapGuard
from anygemm.contract.descriptor import BitOp, Epilogue, GemmDescriptor
from anygemm.contract.layout import Layout, Order
from anygemm.contract.program import Geometry, Pointers, Program, Runner
from anygemm.contract.scaling import Scales
from anygemm.scaled import scaled_of
from anygemm.shapes import Product, one_group

_PLAIN_NAMES = (*Geometry._fields, "workspace")
_SCALED_NAMES = (*_PLAIN_NAMES, *(f"{operand}.{field}" for operand in "ab" for field in Scales._fields))
_A_SCALES, _B_SCALES = _SCALED_NAMES.index("a.scale"), _SCALED_NAMES.index("b.scale")


def product_of(buffers: Mapping[str, Buffer]) -> Product:
    """The arguments' storages, in the shapes that the caller gave them."""
    geometry = Geometry._make(buffers[name].storage if name in buffers else None for name in Geometry._fields)
    return Product(geometry, scaled_of(buffers["a"]), scaled_of(buffers["b"]))


def pointers_of(buffers: Mapping[str, Buffer], others: Mapping[str, int] | None = None) -> Pointers:
    """A runner's addresses, with 0 for those that are absent. `others` take the place of the buffers' own."""
    addresses = {name: buffer.pointer for name, buffer in buffers.items()} | dict(others or {})
    return tuple(addresses.get(name, 0) for name in _pointer_names(buffers))


def guard_of(buffers: Mapping[str, Buffer]) -> OverlapGuard:
    """The check that `out` is apart from the other arrays on its device."""
    near = {name: buffer.storage for name, buffer in buffers.items() if buffer.device == buffers["out"].device}
    return OverlapGuard({name: near.get(name) for name in _pointer_names(buffers)})


def _pointer_names(buffers: Mapping[str, Buffer]) -> tuple[str, ...]:
    return _SCALED_NAMES if buffers["a"].scales or buffers["b"].scales else _PLAIN_NAMES


def describe(
    product: Product, pointers: Pointers, epilogue: Epilogue, bit_op: BitOp | None, orders: Sequence[Order]
) -> GemmDescriptor:
    """The descriptor of arranged arrays. `orders` settles those of a, b, out and c where they are vectors."""
    geometry, a_scaled, b_scaled = product
    *batch, m, k = geometry.a.shape
    a_layout, b_layout, out_layout, c_layout = layouts_of(product, pointers, orders)
    assert a_layout and b_layout and out_layout  # noqa: PT018
    return GemmDescriptor(
        m,
        geometry.b.shape[-1],
        k,
        geometry.a.format,
        geometry.b.format,
        out_format=geometry.out.format,
        a_layout=a_layout,
        b_layout=b_layout,
        c_layout=c_layout,
        out_layout=out_layout,
        batch=tuple(batch),
        grouped=geometry.offsets is not None,
        epilogue=epilogue,
        bit_op=bit_op,
        a_scaling=a_scaled.scaling if a_scaled else None,
        b_scaling=b_scaled.scaling if b_scaled else None,
    )


def layouts_of(product: Product, pointers: Pointers, orders: Sequence[Order]) -> list[Layout | None]:
    """The layouts of a, b, out and c."""
    geometry, layouts = product.geometry, []
    for name, storage, pointer, order in zip(Geometry._fields, geometry, pointers, orders, strict=False):
        if storage and geometry.offsets is not None and name != "b":
            storage = one_group(storage)
        layouts.append(storage and Layout.of(storage, pointer, order))
    for index, scaled in enumerate(product[1:]):
        if scaled and (layout := layouts[index]):  # Codes that repeat under other scales are other values.
            repeats = (axis for axis in layout.broadcast if not any(part.strides[axis] for part in scaled.stacked))
            layouts[index] = replace(layout, broadcast=tuple(repeats))
    return layouts


def bind(program: Program, product: Product, swapped: bool) -> Runner:
    """A runner that takes pointers in the caller's order."""
    geometry, a_scaled, b_scaled = product
    if 0 in geometry.out.shape:
        return lambda pointers, alpha, beta, stream: None
    if a_scaled or b_scaled:
        scales = (a_scaled.scales if a_scaled else Scales(), b_scaled.scales if b_scaled else Scales())
        runner = program.bind(geometry, scales)
    else:
        runner = program.bind(geometry)
    if not swapped:
        return runner
    return lambda pointers, alpha, beta, stream: runner(in_run_order(pointers, True), alpha, beta, stream)


def in_run_order(pointers: Pointers, swapped: bool) -> Pointers:
    """The addresses for a product that may run with its operands exchanged."""
    if not swapped:
        return pointers
    return (pointers[1], pointers[0], *pointers[2:_A_SCALES], *pointers[_B_SCALES:], *pointers[_A_SCALES:_B_SCALES])
