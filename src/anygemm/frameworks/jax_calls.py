"""The public calls as one JAX primitive, with its rules for types, derivatives and `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from anygemm.arrays.libraries.jax import LIBRARY, check_width
from anygemm.arrays.libraries.numpy import numpy_dtype
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.table import Format
from anygemm.frameworks import gradients, jax_lowering
from anygemm.frameworks.flat import Flat, Statement, as_result, flatten_result
from anygemm.frameworks.framework import Framework
from anygemm.frameworks.jax_stacking import Stacked, stacked_call
from anygemm.frameworks.operations import OPERAND_NAMES, ArrayType, arguments_of, outline, type_of

_ACTIVATIONS = {"relu": jax.nn.relu, "gelu": functools.partial(jax.nn.gelu, approximate=False), "silu": jax.nn.silu}

PRIMITIVE = Primitive("anygemm")
PRIMITIVE.multiple_results = True


class JaxFramework(Framework):
    """Tracers of any transform."""

    library, xp, detaching = LIBRARY, jnp, "put {} through jax.lax.stop_gradient"

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        if arguments.get("out") is not None:
            raise InvalidProblem("out is given, but JAX arrays are read-only, and have no gradient; leave it out")
        if arguments.get("device") is not None:
            raise Unsupported("device is given, but a traced call runs where JAX puts it; leave it out")
        if self.is_array(seed := arguments.get("seed")):
            arguments = arguments | {"seed": _seed_words(seed)}
        elif seed is None and arguments.get("rounding") == "stochastic":
            raise InvalidProblem(
                "seed is None, so every run of a traced call would round alike; pass a jax.random key or an integer"
            )
        return super().call(name, arguments)

    def apply(self, statement: Statement, flat: Flat) -> Any:
        results = _outline(statement, flat.arrays, flat.sizes)
        if gradients.has_array_scalars(statement):
            return gradients.unfused(self, statement, flat, results)
        arrays = PRIMITIVE.bind(*_on_same_devices(flat.arrays), statement=statement, sizes=tuple(flat.sizes))
        return as_result(results.with_arrays(arrays).values())

    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def from_host(self, array: Any, name: str, like: Any) -> Any:
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if name in OPERAND_NAMES or (array.dtype.kind in "iu" and (narrowed != array).any()):
            check_width(Format(array.dtype), name)
        return jnp.asarray(narrowed)

    def type_of(self, array: Any, name: str) -> ArrayType:
        if not all(isinstance(size, int) for size in array.shape):
            raise Unsupported(f"{name} has the symbolic shape {array.shape}, but kernels are chosen for fixed sizes")
        return type_of(array, name)

    def dtype(self, format: Format) -> Any:
        return numpy_dtype(format)

    def convert(self, array: Any, format: Format) -> Any:
        return array.astype(numpy_dtype(format))

    def activate(self, activation: str, array: Any) -> Any:
        return _ACTIVATIONS[activation](array)

    def arange(self, count: Any, like: Any) -> Any:
        return jnp.arange(count, dtype=np.int32)

    def group_ends(self, offsets: Any, rows: Any) -> Any:
        most = min(rows.shape[0], jnp.iinfo(offsets.dtype).max)
        return jax.lax.cummax(jnp.clip(offsets, 0, most).astype(np.int32))

    def add_at(self, array: Any, places: Any, count: Any) -> Any:
        return jax.ops.segment_sum(array, places, count, indices_are_sorted=True)

    def with_zero_row(self, matrix: Any) -> Any:
        return jnp.pad(matrix, ((0, 1), (0, 0)))


FRAMEWORK = JaxFramework()


def _outline(statement: Statement, arrays: Sequence[Any], sizes: Sequence[int]) -> Flat:
    names = Flat(statement.forms, arrays, sizes).owners()
    results = outline(LIBRARY, statement, list(map(FRAMEWORK.type_of, arrays, names)), sizes)
    for each in results.arrays:
        check_width(each.dtype, "the result")
    return results


def _seed_words(seed: Any) -> Any:
    """The low and the high half of a seed. `jax.random.key(n)` stands for n."""
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape:
        words = jax.random.key_data(seed)
        seed = words if words.shape == (2,) else jax.random.bits(seed, (2,), np.uint32)
    if seed.shape == (2,) and seed.dtype == np.uint32:
        return seed[::-1]
    if seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise InvalidProblem(f"seed is {seed.dtype} of shape {seed.shape}; use one jax.random key, or one integer")
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return jnp.stack([seed, high]).astype(np.uint32)


def _on_same_devices(arrays: Sequence[Any]) -> list[Any]:
    """Whole arrays, which under `shard_map` all vary along the same axes of the mesh."""
    types = [jax.typeof(array) for array in arrays]
    varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
    placed = []
    for array, own in zip(arrays, types, strict=True):
        if any(own.sharding.spec):
            array = jax.sharding.reshard(array, _whole(own.sharding, own.ndim))
        missing = tuple(sorted(varying - own.manual_axis_type.varying, key=str))
        placed.append(jax.lax.pcast(array, missing, to="varying") if missing else array)
    return placed


def _whole(sharding: Any, rank: int) -> Any:
    return sharding.update(spec=jax.sharding.PartitionSpec(*[None] * rank))


def _result_types(*types: Any, statement: Statement, sizes: tuple[int, ...]) -> list[Any]:
    like = next((each for each in types if not each.sharding.mesh.empty), types[0])
    return [
        like.update(
            shape=each.shape, dtype=numpy_dtype(each.dtype), weak_type=False, sharding=_whole(like.sharding, each.ndim)
        )
        for each in _outline(statement, types, sizes).arrays
    ]


def _jvp(primals: Any, tangents: Any, *, statement: Statement, sizes: tuple[int, ...]) -> tuple[Any, Any]:
    flat, results = Flat(statement.forms, primals, sizes), _outline(statement, primals, sizes)
    wanted = [not isinstance(each, ad.Zero) and each.dtype != jax.dtypes.float0 for each in tangents]
    gradients.check_gradients(FRAMEWORK, statement.name, flat, wanted, results)
    places = [place for place, is_wanted in enumerate(wanted) if is_wanted]

    def replaced(arrays: Sequence[Any]) -> Flat:
        new = dict(zip(places, arrays, strict=True))
        return flat.with_arrays([new.get(place, old) for place, old in enumerate(primals)])

    moving = [tangents[place] for place in places]
    if places and not gradients.is_linear(statement):
        result, tangent = jax.jvp(
            lambda *arrays: gradients.unfused(FRAMEWORK, statement, replaced(arrays), results),
            [primals[place] for place in places],
            moving,
        )
        return [result], [tangent]
    outputs = PRIMITIVE.bind(*primals, statement=statement, sizes=sizes)
    if not places:
        return outputs, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in outputs]
    owners, values, format = flat.owners(), replaced(moving).values(), results.arrays[0].dtype
    moved = {owners[place]: values[owners[place]] for place in places}
    return outputs, [gradients.tangent(FRAMEWORK, statement, flat, moved, format)]


def _transpose(cotangents: Any, *arrays: Any, statement: Statement, sizes: tuple[int, ...]) -> list[Any]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    wanted = [ad.is_undefined_primal(array) for array in arrays]
    known = [array.aval if is_wanted else array for array, is_wanted in zip(arrays, wanted, strict=True)]
    flat = Flat(statement.forms, known, sizes)
    names = {name for name, is_wanted in zip(flat.owners(), wanted, strict=True) if is_wanted}
    if statement.name not in gradients.PRODUCT_NAMES or not gradients.is_linear(statement) or {"a", "b"} <= names:
        raise Unsupported(f"this {statement.name} is not linear in {', '.join(sorted(names))}, so it has no transpose")
    gradients.check_gradients(FRAMEWORK, statement.name, flat, wanted, _outline(statement, known, sizes))
    return gradients.transposed(FRAMEWORK, statement, flat, wanted, cotangent)


def _batch(arrays: Any, axes: Any, *, statement: Statement, sizes: tuple[int, ...]) -> tuple[Any, Any]:
    is_mapped = [axis is not None for axis in axes]
    arrays = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    mapped = [array for array, each in zip(arrays, is_mapped, strict=True) if each]
    count = mapped[0].shape[0]

    def entry(own: Sequence[Any]) -> list[Any]:
        taken = iter(own)
        return [next(taken) if each else array for array, each in zip(arrays, is_mapped, strict=True)]

    one = entry([jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in mapped])
    results, stack = _outline(statement, one, sizes), entry([Stacked(array) for array in mapped])
    if together := stacked_call(statement.name, arguments_of(statement, stack, sizes), count, results):
        found = flatten_result(FRAMEWORK.call(statement.name, together)).arrays
        outputs = [array.reshape(count, *each.shape) for array, each in zip(found, results.arrays, strict=True)]
    else:
        outputs = jax.lax.map(lambda own: PRIMITIVE.bind(*entry(own), statement=statement, sizes=sizes), mapped)
    return outputs, [0] * len(outputs)


PRIMITIVE.def_impl(functools.partial(xla.apply_primitive, PRIMITIVE))
PRIMITIVE.def_abstract_eval(_result_types)
ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.primitive_batchers[PRIMITIVE] = _batch
jax_lowering.register(PRIMITIVE)
