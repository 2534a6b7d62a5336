"""The path of a `matmul` call. All that depends on the arguments' signatures alone is done once, and cached."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from anygemm import staging
from anygemm.arrays.library import HOST, Buffer
from anygemm.arrays.numpy_arrays import NUMPY
from anygemm.arrays.registry import SIGNERS
from anygemm.arrays.results import Result, result_storage, scratch_allocator
from anygemm.arrays.tensor import adopt, adopt_operand, array_of
from anygemm.binding import guard_of, pointers_of, product_of
from anygemm.call_cache import ABSENT, NO_SCALES, UNSIGNED, CallCache
from anygemm.checks import adopt_offsets, check_offsets, check_writable, scalar
from anygemm.contract.descriptor import Activation, BitOp, Epilogue
from anygemm.contract.products import default_result
from anygemm.contract.program import Geometry, Pointers, Runner
from anygemm.devices import choose_device, common_device, ordered
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.table import Format
from anygemm.planning import GemmPlan, plan_arrays, select_plan
from anygemm.scaled import with_scale_buffers
from anygemm.shapes import result_shape


class Options(NamedTuple):
    """The arguments of `matmul` that are not arrays or scalars."""

    activation: Activation | None
    out_format: object
    bit_op: BitOp | None
    device: object
    preference: object


class Call:
    """One kind of call: its plan, its runner and its allocators. It holds no array."""

    def __init__(self, buffers: Mapping[str, Buffer], has_alpha: bool, options: Options) -> None:
        a, b, out, c, bias, offsets = (buffers.get(name) for name in Geometry._fields)
        assert a and b  # noqa: PT018
        self.host_offsets = offsets.storage if offsets and offsets.device == HOST else None
        placed = {name: buffer for name, buffer in buffers.items() if name != "offsets" or not self.host_offsets}
        self.home = common_device(placed)
        self.device = choose_device(self.home, options.device)
        self.lead = "b" if a.library is NUMPY else "a"
        self.library = library = buffers[self.lead].library

        epilogue = Epilogue(
            alpha=has_alpha,
            c_format=c.storage.format if c else None,
            bias_format=bias.storage.format if bias else None,
            activation=options.activation,
        )
        shape = result_shape(a.storage, b.storage, offsets.storage if offsets else None)
        format = _result_format(a, b, out, epilogue, options)
        self.out_storage = out.storage if out else result_storage(format, shape)
        given, pointers = product_of(buffers), pointers_of(buffers)
        given = given._replace(geometry=given.geometry._replace(out=self.out_storage))
        self.a_is_scaled, self.b_is_scaled = a.scales is not None, b.scales is not None
        self.is_scaled = self.a_is_scaled or self.b_is_scaled
        self.result = None if out else Result(library, self.out_storage, self.home)
        self.guard = None
        if out:
            check_writable(out, "out")
            self.out_library = out.library
            self.guard = guard_of(buffers)

        # The plan is for the arrays that the kernels see, which are fresh copies of those not on their device.
        if self.device != self.home and self.home == HOST:
            given = staging.compact_product(given)
            pointers = (0,) * len(pointers)
        elif self.host_offsets and self.home != HOST:
            given = given._replace(geometry=given.geometry._replace(offsets=staging.compact(self.host_offsets)))
        self.plan, self._bind = plan_arrays(
            given.geometry, pointers, epilogue, options.bit_op, self.device, options.preference, *given[1:]
        )

        self.rows = a.storage.shape[0]
        self.is_complex = self.plan.descriptor.sum_format.family == "complex"
        size = self.plan.workspace_size
        self.scratch = scratch_allocator(library, size, self.home) if size and self.device == self.home else None
        self.current_stream = None if self.home == HOST else library.current_stream
        # Whether addresses are all that changes from call to call.
        self.is_direct = self.device == self.home and all(
            buffer.library.signer and buffer.device == self.home and (self.home == HOST or buffer.library is library)
            for buffer in buffers.values()
        )

    @functools.cached_property
    def runner(self) -> Runner:
        """Binding may compile a kernel, which `ag.plan` must not."""
        if isinstance(self.device, str):
            raise Unsupported(f"device is {self.device!r}, a chip that only ag.plan takes; use 'cuda' to run")
        return self._bind()

    def check(self, buffers: Mapping[str, Buffer]) -> None:
        """The checks that depend on addresses or contents."""
        if self.guard:
            self.guard.check(pointers_of(buffers))
        if self.host_offsets:
            check_offsets(self.host_offsets, buffers["offsets"].pointer, self.rows)

    def run(self, buffers: Mapping[str, Buffer], alpha: complex, beta: complex) -> Any:
        """Compute, for arrays of any kind. Returns the new result, or None if `out` was given."""
        lead, out = buffers[self.lead], buffers.get("out")
        # This comes before binding, so that a result that is too large is refused at once.
        array, out_pointer = self.result.allocate() if self.result else (None, buffers["out"].pointer)
        if self.device == self.home:
            self._run_in_place(self.runner, buffers, array, out_pointer, alpha, beta)
        else:
            self._run_on_copies(self.runner, buffers, out_pointer, alpha, beta)
        if out:
            out.finish_write()
        return self.result.deliver(array, lead.array) if self.result else None

    def _run_in_place(
        self, runner: Runner, buffers: Mapping[str, Buffer], array: Any, out_pointer: int, alpha: complex, beta: complex
    ) -> None:
        workspace, workspace_pointer = self.scratch() if self.scratch else ABSENT
        others = {"out": out_pointer, "workspace": workspace_pointer}
        resident = [buffer for buffer in buffers.values() if buffer.device == self.home]
        with ordered(resident, buffers[self.lead]) as (stream, held):
            held += [array, workspace]
            if self.host_offsets and self.home != HOST:
                size = staging.compact(self.host_offsets).extent[1]
                uploaded, others["offsets"] = scratch_allocator(self.library, max(size, 1), self.home)()
                held.append(uploaded)
                staging.upload(buffers["offsets"], self.home, others["offsets"], stream)
            runner(pointers_of(buffers, others), alpha, beta, stream)

    def _run_on_copies(
        self, runner: Runner, buffers: Mapping[str, Buffer], out_pointer: int, alpha: complex, beta: complex
    ) -> None:
        device, storage = int(self.device), self.out_storage
        with staging.Stage(device) as stage:
            copies = {"workspace": stage.reserve(self.plan.workspace_size)}
            if "out" in buffers and storage.packed_axis is not None:
                copies["out"] = stage.copy(buffers["out"])  # Its last slots may hold bits that are not the result's.
            else:
                copies["out"] = stage.reserve(staging.compact(storage).extent[1])
            copies |= {name: stage.copy(buffer) for name, buffer in buffers.items() if name != "out"}
            runner(pointers_of(buffers, copies), alpha, beta, 0)
            staging.download(device, copies["out"], storage, out_pointer)


def _result_format(a: Buffer, b: Buffer, out: Buffer | None, epilogue: Epilogue, options: Options) -> Format:
    if options.out_format is None:
        if out:
            return out.storage.format
        signs, scaled = options.bit_op == "sign", bool(a.scales or b.scales)
        return default_result(a.storage.format, b.storage.format, bool(epilogue), signs=signs, scaled=scaled)
    format = Format(options.out_format)
    if out and out.storage.format is not format:
        raise InvalidProblem(
            f"out_format is {format}, but out is {out.storage.format}; leave it out, or pass ag.view(out, '{format}')"
        )
    return format


_calls: CallCache[Call] = CallCache()


def clear_caches() -> None:
    """Forget every plan, because a setting that selection reads has changed."""
    _calls.clear()
    select_plan.cache_clear()


def multiply(
    a: Any, b: Any, out: Any, c: Any, bias: Any, offsets: Any, alpha: Any, beta: Any, options: tuple[Any, ...]
) -> Any:
    """Run a product. This is the path of every repeated call, where each tenth of a microsecond shows."""
    key: Hashable
    try:
        a_key, a_pointer = SIGNERS[type(a)](a)
        b_key, b_pointer = SIGNERS[type(b)](b)
        out_key, out_pointer = ABSENT if out is None else SIGNERS[type(out)](out)
        c_key, c_pointer = ABSENT if c is None else SIGNERS[type(c)](c)
        bias_key, bias_pointer = ABSENT if bias is None else SIGNERS[type(bias)](bias)
        offsets_key, offsets_pointer = ABSENT if offsets is None else SIGNERS[type(offsets)](offsets)
        key = (a_key, b_key, out_key, c_key, bias_key, offsets_key, alpha is None, options)
        call = _calls.get(key)
    except UNSIGNED:
        key = call = None
    if call is None:
        return _multiply_any((a, b, out, c, bias, offsets), alpha, beta, Options(*options), key)

    if type(alpha) is not float:
        alpha = 1.0 if alpha is None else scalar(alpha, "alpha", call.is_complex)
    if type(beta) is not float:
        beta = 1.0 if beta is None else scalar(beta, "beta", call.is_complex)
    if call.host_offsets:
        check_offsets(call.host_offsets, offsets_pointer, call.rows)
    result = call.result
    if result:
        out, out_pointer = result.allocate()
    _workspace, workspace_pointer = call.scratch() if call.scratch else ABSENT
    pointers: Pointers
    pointers = (a_pointer, b_pointer, out_pointer, c_pointer, bias_pointer, offsets_pointer, workspace_pointer)
    if call.is_scaled:  # Signing has brought these up to date.
        pointers += a._scales.pointers if call.a_is_scaled else NO_SCALES
        pointers += b._scales.pointers if call.b_is_scaled else NO_SCALES
    if call.guard:
        call.guard.check(pointers)
        call.out_library.note_write(array_of(out))
    call.runner(pointers, alpha, beta, call.current_stream(call.home) if call.current_stream else 0)
    return out if not result or result.is_plain else result.deliver(out)


def plan_for(arrays: tuple[Any, ...], alpha: Any, beta: Any, options: Options) -> GemmPlan:
    """The plan that `multiply` would run."""
    return _prepare(arrays, alpha, beta, options)[0].plan


def _multiply_any(arrays: tuple[Any, ...], alpha: Any, beta: Any, options: Options, key: Hashable) -> Any:
    call, buffers, alpha, beta = _prepare(arrays, alpha, beta, options)
    result = call.run(buffers, alpha, beta)
    if key is not None and call.is_direct and not any(buffer.is_copy for buffer in buffers.values()):
        _calls.remember(key, call)
    return result if call.result else arrays[2]


def _prepare(
    arrays: tuple[Any, ...], alpha: Any, beta: Any, options: Options
) -> tuple[Call, dict[str, Buffer], complex, complex]:
    buffers = {"a": adopt_operand(arrays[0], "a"), "b": adopt_operand(arrays[1], "b")}
    for name, value in zip(Geometry._fields[2:], arrays[2:], strict=True):
        if value is not None:
            buffers[name] = adopt_offsets(value) if name == "offsets" else adopt(value, name)
    buffers = with_scale_buffers(buffers)
    key = (tuple((name, buffer.signature) for name, buffer in buffers.items()), alpha is None, options)
    try:
        call = _calls.get(key)
    except TypeError:  # An unhashable option, which the checks will name.
        call = Call(buffers, alpha is not None, options)
    if call is None:
        call = Call(buffers, alpha is not None, options)
        _calls.remember(key, call)
    call.check(buffers)
    return call, buffers, scalar(alpha, "alpha", call.is_complex), scalar(beta, "beta", call.is_complex)
