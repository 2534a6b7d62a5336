"""The primitive as a call of the native handler, on XLA's buffers.

On a GPU, its job is launches that were selected, compiled and loaded here. On the CPU, it is the ordinary call.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from anygemm.arrays.buffer import HOST
from anygemm.arrays.libraries.jax import LIBRARY, byte_each
from anygemm.arrays.libraries.numpy import numpy_dtype
from anygemm.arrays.libraries.stand_ins import items_of, stand_ins_for
from anygemm.errors import Unsupported
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.frameworks.flat import Flat, Statement, as_result, flatten_result
from anygemm.frameworks.gradients import PRODUCT_NAMES
from anygemm.frameworks.operations import OPERATIONS, arguments_of, outline, plan_product, with_plain_numbers
from anygemm.native import native
from anygemm.runtime.rehearsal import ScalarLaunch, link, rehearsing

TARGET = "anygemm"

_workspace_bytes: dict[int, int] = {}  # By the key of each job that the handler has.


class XlaCall(NamedTuple):
    """All that a job depends on."""

    statement: Statement
    sizes: tuple[int, ...]
    arguments: tuple[Storage, ...]
    results: tuple[Storage, ...]

    def key(self, platform: str) -> int:
        """The same in every process, so that JAX's persistent cache finds the computation again."""
        return int.from_bytes(hashlib.sha256(repr((platform, self)).encode()).digest()[:8], signed=True)

    def outline(self) -> Flat:
        """Stand-ins for the results."""
        return outline(LIBRARY, self.statement, [(each.format, each.shape) for each in self.arguments], self.sizes)


def register(primitive: Any) -> None:
    """Teach XLA the handler, and JAX the primitive's lowering."""
    for platform, xla_name, add_job in (("cpu", "cpu", add_host_job), ("cuda", "CUDA", add_gpu_job)):
        jax.ffi.register_ffi_target(TARGET, native.XLA_HANDLER, platform=xla_name)
        # A cached lowering would not see where its operands come from.
        mlir.register_lowering(primitive, functools.partial(lower, add_job), platform, cacheable=False)
    atexit.register(native.end_host_jobs)


def lower(
    add_job: Callable[[int, XlaCall], int], context: Any, *operands: Any, statement: Statement, sizes: tuple[int, ...]
) -> Any:
    """The custom call, whose last result is its workspace if it needs one."""
    forms, types, values, arguments = dict(statement.forms), [], [], []
    for name, own, value in zip(Flat(statement.forms, (), ()).owners(), context.avals_in, operands, strict=True):
        format, order, held = Format(own.dtype), tuple(range(own.ndim)), own.dtype
        if format.is_packed:
            spread, held = mlir.lower_fun(functools.partial(byte_each, format=format), False), np.dtype(np.uint8)
            (value,) = spread(context.replace(avals_in=[own], avals_out=[own.update(dtype=held)]), value)
        elif forms[name] is None:
            value, order = _untransposed(value, order)
        values.append(value)
        types.append(jax.core.ShapedArray([own.shape[axis] for axis in order], held))
        arguments.append(items_of(format, own.shape, order))
    results = tuple(items_of(Format(each.dtype), each.shape) for each in context.avals_out)
    call = XlaCall(statement, sizes, tuple(arguments), results)
    if (key := call.key(add_job.__name__)) not in _workspace_bytes:
        _workspace_bytes[key] = add_job(key, call)
    size = _workspace_bytes[key]
    workspace = [jax.core.ShapedArray((size,), np.uint8)] if size else []
    context = context.replace(avals_in=types, avals_out=[*context.avals_out, *workspace])
    return list(jax.ffi.ffi_lowering(TARGET)(context, *values, job=np.int64(key)))[: len(results)]


def _untransposed(value: Any, axes: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
    """The source of a transpose, and the axes that it holds. Kernels take any strides, so they need no copy of it."""
    source = value.owner
    if getattr(getattr(source, "operation", None), "name", None) != "stablehlo.transpose":
        return value, axes
    permutation = list(source.attributes["permutation"])
    return _untransposed(source.operands[0], tuple(axes[permutation.index(axis)] for axis in range(len(axes))))


def add_host_job(key: int, call: XlaCall) -> int:
    """Have the handler make the call on NumPy views."""
    statement, run = call.statement, OPERATIONS[call.statement.name].run
    is_product, results = statement.name in PRODUCT_NAMES, call.outline()
    if is_product:  # A preference that the CPU cannot meet is refused now, with its type.
        with rehearsing():
            arrays = [stand_ins_for(LIBRARY).new(each, HOST) for each in call.arguments]
            plan_product(**arguments_of(statement, arrays, call.sizes))

    def job(pointers: list[int]) -> None:
        views = list(map(_view, (*call.arguments, *call.results), pointers))
        arguments = arguments_of(statement, views[: len(call.arguments)], call.sizes)
        outputs = views[len(call.arguments) :]
        if isinstance(seed := arguments.get("seed"), np.ndarray):
            arguments["seed"] = int(seed[0]) | int(seed[1]) << 32
        if is_product and results.forms[0][1] is None:
            run(**arguments, out=as_result(results.with_arrays(outputs).values()))
            return
        for output, found in zip(outputs, flatten_result(run(**arguments)).arrays, strict=True):
            # NumPy has wider indices than JAX, and dtypes for formats that JAX holds as bytes.
            output[...] = found.view(output.dtype) if found.itemsize == output.itemsize else found

    native.add_host_job(key, job)
    return 0


def _view(storage: Storage, pointer: int) -> Any:
    return codec.slots_at(storage, pointer).view(numpy_dtype(storage.format))


def add_gpu_job(key: int, call: XlaCall) -> int:
    """Give the handler the launches for each of this process's GPUs. Returns the bytes of their workspace."""
    rehearsed = {device: _launches(call, device) for device in local_gpus()}
    native.add_gpu_job(key, [(device, launches) for device, (launches, _) in rehearsed.items()])
    return max(size for _, size in rehearsed.values())


def local_gpus() -> Sequence[int]:
    """The driver's index of each."""
    return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]


def _launches(call: XlaCall, device: int) -> tuple[list[ScalarLaunch], int]:
    with rehearsing() as notes:
        arrays = [stand_ins_for(LIBRARY).new(each, device) for each in call.arguments]
        arguments = arguments_of(call.statement, arrays, call.sizes)
        if "hessian" in arguments or arguments.get("method", "absmax") != "absmax":
            raise Unsupported("method='search' and hessian wait for the GPU, which XLA cannot; quantize outside jit")
        results = flatten_result(OPERATIONS[call.statement.name].run(**with_plain_numbers(arguments))).arrays
    if tuple(each.storage for each in results) != call.results:
        raise Unsupported("jax_enable_x64 has changed since this call was traced; trace it again")
    seed = arguments.get("seed")
    return link(notes, [*arrays, *results], None if isinstance(seed, int) else seed)
