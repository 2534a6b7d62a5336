"""A Tensor or a prepared weight as a pytree, whose leaves are its arrays.

`vmap`, `scan` and `shard_map` change the leaves' shapes, so the shape is read from them wherever they hold it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax

from anygemm.arrays.coded import Coded
from anygemm.arrays.reading import Reading
from anygemm.contract.scaling import PARTS


class _Node(NamedTuple):
    """All but the arrays."""

    reading: Reading  # With no shape.
    is_transposed: bool
    lengths: tuple[tuple[int, int], ...]  # The negative axes that end in padding, and their sizes in elements.
    parts: tuple[str, ...]
    short_parts: tuple[tuple[str, int, int], ...]  # Those with fewer axes than the codes: how many, and how many fewer.


def _flatten(tensor: Coded) -> tuple[tuple[Any, ...], _Node]:
    """A compiled function does this to each argument at each call."""
    try:
        node = tensor._node
    except AttributeError:
        node = tensor._node = _node_of(tensor)
    return (tensor._array, *tensor._parts.values()), node


def _flatten_with_keys(tensor: Coded) -> tuple[list[tuple[Any, Any]], _Node]:
    children, node = _flatten(tensor)
    return list(zip(map(jax.tree_util.GetAttrKey, ("data", *node.parts)), children, strict=True)), node


def _node_of(tensor: Coded) -> _Node:
    reading, parts = tensor._reading, tensor._parts
    shape, rank = reading.shape, len(reading.shape)
    bits = _bits_along_axes(tensor._array, reading)
    lengths = tuple((axis, shape[axis]) for axis in range(-rank, 0) if shape[axis] * reading.format.bits != bits[axis])
    short = tuple(
        (name, len(part.shape), rank - len(part.shape))
        for name, part in parts.items()
        if PARTS[name] != "line" and _is_array(part) and len(part.shape) < rank
    )
    block = reading.block
    if rank == 1 and parts:  # In a stack of such vectors, each is a row with its own blocks.
        block = (1, block[1] if block else -1)
    return _Node(reading._replace(shape=(), block=block), tensor._transposed, lengths, tuple(parts), short)


def _unflatten(kind: type[Coded], node: _Node, children: Any) -> Coded:
    array, *others = children
    reading, parts = node.reading, dict(zip(node.parts, others, strict=True))
    least_rank = max(2 * node.is_transposed, -(reading.axis or 0), *(-axis for axis, _ in node.lengths))
    if not all(map(_is_array, (array, *others))) or len(array.shape) < least_rank:
        shapeless = kind(array, reading, node.is_transposed, parts)  # Such as the `in_axes` of one.
        shapeless._node = node
        return shapeless
    # Rounding up makes an array that was cut inside an element too short, which is an error when it is used.
    shape = [-(-bits // reading.format.bits) for bits in _bits_along_axes(array, reading)]
    for axis, length in node.lengths:
        shape[axis] = length
    for name, rank, missing in node.short_parts:
        sizes = tuple(parts[name].shape)
        if 0 < (added := len(sizes) - rank) == len(shape) - rank - missing and hasattr(parts[name], "reshape"):
            # Broadcasting would otherwise match the new axes with the last ones of the codes.
            parts[name] = parts[name].reshape(sizes[:added] + (1,) * missing + sizes[added:])
    return kind(array, reading._replace(shape=tuple(shape)), node.is_transposed, parts)


def _bits_along_axes(array: Any, reading: Reading) -> list[int]:
    item_bits = 8 * array.dtype.itemsize
    return [
        size * (item_bits if axis == reading.axis else reading.format.bits)
        for axis, size in enumerate(array.shape, -len(array.shape))
    ]


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, Coded):
        return _is_array(leaf._array)
    return hasattr(leaf, "shape") and hasattr(getattr(leaf, "dtype", None), "itemsize")


def _register(kind: type[Coded]) -> None:
    jax.tree_util.register_pytree_with_keys(kind, _flatten_with_keys, functools.partial(_unflatten, kind), _flatten)
    for subclass in kind.__subclasses__():
        _register(subclass)


_register(Coded)
