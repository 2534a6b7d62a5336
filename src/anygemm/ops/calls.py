"""Runs an operation on the caller's arrays, and caches all that depends on their signatures alone."""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays.library import HOST, Buffer, Library
from anygemm.arrays.numpy_arrays import NUMPY
from anygemm.arrays.overlap import overlaps, same_elements
from anygemm.arrays.registry import SIGNERS
from anygemm.arrays.results import Result, scratch_allocator
from anygemm.arrays.tensor import adopt, array_of
from anygemm.call_cache import MOST_CALLS, UNSIGNED, CallCache
from anygemm.checks import check_writable
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.sku import KernelSku
from anygemm.cuda.runtime.launch import Launcher
from anygemm.cuda.target import target_of
from anygemm.devices import common_device, ordered
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.ops import gpu, host
from anygemm.ops.function import Plan, order_of
from anygemm.ops.guarantee import guarantee_of
from anygemm.ops.table import Operation
from anygemm.ops.task import Options, Task, make_task

_NUMBERS = (bool, int, float)
_MAY_BE_NUMBERS = ("a", "b", "index", "values")

_calls: CallCache[_Known] = CallCache()


class _Known(NamedTuple):
    """A GPU call that has passed its checks. Each entry of the two tuples starts with the index of an input."""

    call: _Call
    numbers: tuple[tuple[int, int], ...]  # The code that takes the place of its pointer.
    near_out: tuple[tuple[int, int, int], ...]  # Strictly between these distances from `out`, it may overlap it.


class KernelRequest(NamedTuple):
    """An operation that runs in NumPy on the host, and in our kernels on a GPU."""

    operation: Operation
    arguments: dict[str, Any]
    out: Any
    options: Options = Options()

    def run(self) -> Any:
        key, pointers = self._sign()
        known = _calls.get(key)
        if known is None or any(low < pointers[i] - pointers[-1] < high for i, low, high in known.near_out):
            return self._run_checked(key)
        call = known.call
        for i, code in known.numbers:
            pointers[i] = code
        array, _ = call.fill(pointers, call.library.current_stream(call.device))
        if self.out is None:
            return array if call.result.is_plain else call.result.deliver(array)
        call.library.note_write(array_of(self.out))
        return self.out

    def _run_checked(self, key: Hashable) -> Any:
        call, buffers, lead = self._bind()
        resident = [each for each in buffers if each.device == call.device]
        numbers = {i: _code_of(each) for i, each in enumerate(buffers) if each.device != call.device}
        with ordered(resident, lead) as (stream, held):
            array, workspace = call.fill([numbers.get(i, each.pointer) for i, each in enumerate(buffers)], stream)
            held += [array, workspace]

        is_plain = all(each.library is call.library and not each.is_copy for each in resident)
        # A signature holds the value of a Python number, but not that of a NumPy one.
        is_signed = sum(type(each) in _NUMBERS for each in self.arguments.values()) == len(numbers)
        if key and call.device != HOST and is_plain and is_signed:
            _calls.remember(key, _Known(call, tuple(numbers.items()), () if self.out is None else _near_out(buffers)))
        if self.out is None:
            return call.result.deliver(array, lead.array)
        buffers[-1].finish_write()
        return self.out

    def plan(self) -> Plan:
        call, buffers, _ = self._bind()
        task, operation = call.task, self.operation
        if call.passes:
            passes = list(call.passes.names)
            backend, architecture, kernel = "cuda", target_of(call.device).architecture, passes.pop(call.passes.main)
            instruction = {"popcount": "popc", "atomic": "red.add"}.get(operation.category, operation.ufunc)
        else:
            method = {"scan": ".accumulate", "atomic": ".at"}.get(operation.category, "")
            backend, architecture, kernel, passes = "cpu", platform.machine(), "numpy", []
            instruction = operation.ufunc + method
        storages = [*(each.storage for each in buffers[: len(task.inputs)]), task.out]
        sku = KernelSku(
            category=operation.category,
            op=operation.name,
            formats=tuple(each.format for each in storages),
            layout=tuple(order_of(each) for each in storages),
            epilogue=(),
            architecture=architecture,
            backend=backend,
            kernel=kernel,
            instruction=instruction,
            passes=tuple(passes),
        )
        return Plan(sku, guarantee_of(task, tuple(each.shape for each in storages[:-1]), call.device == HOST))

    def _sign(self) -> tuple[Hashable, list[int]]:
        """The key of a call that needs no handshake, or None, and the addresses of the inputs and of any `out`."""
        key: list[Hashable] = [self.operation.name, self.options]
        values, pointers = [*self.arguments.values(), *([] if self.out is None else [self.out])], []
        try:
            for value in values:
                signature, pointer = (repr(value), 0) if type(value) in _NUMBERS else SIGNERS[type(value)](value)
                key.append(signature)
                pointers.append(pointer)
        except (*UNSIGNED, ValueError):  # An integer may be too long to print.
            return None, []
        if self.out is not None:
            key += [each == pointers[-1] for each in pointers]
        return tuple(key), pointers

    def _bind(self) -> tuple[_Call, list[Buffer], Buffer]:
        """The call, the buffers of its inputs and of any `out`, and the one whose library leads."""
        arrays = {name: adopt(value, name) for name, value in self.arguments.items() if type(value) not in _NUMBERS}
        partner = next((each.storage.format for name, each in arrays.items() if name != "index"), None)
        inputs = {
            name: arrays.get(name) or _number(self.operation, value, name, None if name == "index" else partner)
            for name, value in self.arguments.items()
        }
        buffers = inputs if self.out is None else {**inputs, "out": adopt(self.out, "out")}
        numbers = [name for name, each in inputs.items() if name in _MAY_BE_NUMBERS and _is_number(each)]
        placed = {name: each for name, each in buffers.items() if name not in numbers} or buffers
        device = common_device(placed)
        lead = next((each for each in placed.values() if each.library is not NUMPY), next(iter(placed.values())))

        storages = tuple((name, each.storage) for name, each in inputs.items())
        out = buffers.get("out")
        task = _task(self.operation, storages, out and out.storage, self.options)
        in_place = out is not None and _check_out(task, inputs, out)
        alignments = tuple(
            math.gcd(FULL_ALIGNMENT, each.pointer) if each.device == device else gpu.BY_VALUE
            for each in buffers.values()
        )
        return _prepare(task, lead.library, device, alignments, in_place), list(buffers.values()), lead


class _Call:
    """One kind of call: its allocators and its kernels. It holds no array."""

    def __init__(self, task: Task, library: Library, device: int, alignments: tuple[int, ...], in_place: bool) -> None:
        self.task, self.library, self.device = task, library, device
        self.result = Result(library, task.out, device)
        self.passes = self._scratch = None
        if device != HOST:
            self.passes = gpu.select(task, (*alignments, FULL_ALIGNMENT), target_of(device).architecture, in_place)
            size = self.passes.workspace_size
            self._scratch = scratch_allocator(library, size, device) if size else None

    @functools.cached_property
    def _launcher(self) -> Launcher:
        assert self.passes
        return Launcher(self.device, self.passes.launches)

    def fill(self, pointers: list[int], stream: int) -> tuple[Any, Any]:
        """Queue the work. Returns the new result, if `pointers` has none for `out`, and the workspace."""
        array = None
        if len(pointers) == len(self.task.inputs):
            array, pointer = self.result.allocate()
            pointers.append(pointer)
        workspace, pointer = self._scratch() if self._scratch else (None, 0)
        if self.passes:
            self._launcher((*pointers, pointer), 1, 1, stream)
        elif 0 not in self.task.out.shape or self.task.operation.category == "atomic":
            host.run(self.task, pointers)
        return array, workspace


_prepare = functools.lru_cache(MOST_CALLS)(_Call)


@functools.lru_cache(MOST_CALLS)
def _task(operation: Operation, inputs: tuple[tuple[str, Storage], ...], out: Storage | None, options: Options) -> Task:
    return make_task(operation, dict(inputs), out, options)


def _check_out(task: Task, inputs: dict[str, Buffer], out: Buffer) -> bool:
    """Raise unless `out` can be written while the inputs are read. Returns whether it is the first of them."""
    check_writable(out, "out")
    same = []
    for name, each in inputs.items():
        may_be_out = task.operation.category != "popcount" and name not in ("index", "values")
        is_out = may_be_out and each.pointer == out.pointer and same_elements(each.storage, out.storage)
        if not is_out and each.device == out.device and overlaps(each.storage, each.pointer, out.storage, out.pointer):
            remedy = f"it may be exactly {name}, or apart from it" if may_be_out else "use a separate array for out"
            raise InvalidProblem(f"out shares memory with {name}, which it would overwrite too early; {remedy}")
        same.append(is_out)
    return same[0]


def _near_out(buffers: list[Buffer]) -> tuple[tuple[int, int, int], ...]:
    *inputs, out = buffers
    low, high = out.storage.extent
    return tuple(
        (i, low - each.storage.extent[1], high - each.storage.extent[0])
        for i, each in enumerate(inputs)
        if each.device == out.device and each.pointer != out.pointer
    )


def _is_number(buffer: Buffer) -> bool:
    """A single value on the host goes to a GPU among the kernel's parameters."""
    return buffer.device == HOST and buffer.library is NUMPY and not buffer.storage.shape


def _code_of(number: Buffer) -> int:
    code = int.from_bytes(codec.slots_at(number.storage, number.pointer).tobytes(), "little")
    return code & (1 << number.storage.format.bits) - 1


def _number(operation: Operation, value: float, name: str, partner: Format | None) -> Buffer:
    """A Python number takes the format of the array that it meets, as in NumPy, where that keeps its meaning."""
    compares = operation.category == "comparison"
    own = Format.bool if isinstance(value, bool) else Format.int64 if isinstance(value, int) else Format.float64
    format = partner or own
    if not format.is_integer:
        # fp8 and narrower would saturate, and equal numbers that they do not hold.
        format = Format.float32 if format.bits <= 8 or format is Format.tf32 else format
        format = Format.float64 if format.family == "complex" else format
    elif isinstance(value, float):
        format = own
    elif not format.lowest <= value <= format.largest:
        if not compares:
            raise InvalidProblem(f"{name} is outside the range of {format}; use a wider array, or a smaller number")
        fitting = (each for each in (Format.int32, Format.int64, Format.uint64) if each.lowest <= value <= each.largest)
        format = next(fitting, Format.float64)
        value = value if format.is_integer else math.inf if value > 0 else -math.inf
    try:
        code = np.array(codec.encode(int(value) if format.is_integer else float(value), format))
    except OverflowError:
        raise InvalidProblem(f"{name} is too large for a float; use a smaller number") from None
    return NUMPY.adopt(code, name)._replace(storage=Storage(format, (), (), code.itemsize))
