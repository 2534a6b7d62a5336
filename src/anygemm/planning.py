"""Plans: a kernel chosen once for a descriptor, and run on any arguments that fit it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from anygemm import cuda
from anygemm.arguments import GemmArgs, adopt_args, contiguous_bytes
from anygemm.arrays.library import HOST, Buffer, device_name
from anygemm.arrays.overlap import OverlapGuard, overlaps
from anygemm.arrays.tensor import adopt
from anygemm.binding import bind, describe, guard_of, in_run_order, layouts_of, pointers_of, product_of
from anygemm.call_cache import CallCache
from anygemm.checks import check_offsets, check_writable, scalar
from anygemm.contract.descriptor import BitOp, Epilogue, GemmDescriptor, simplest_scaling
from anygemm.contract.layout import Order
from anygemm.contract.precision import PrecisionGuarantee
from anygemm.contract.preference import Preference
from anygemm.contract.program import WORKSPACE_ALIGNMENT, Geometry, Pointers, Program, Runner
from anygemm.contract.sku import KernelSku
from anygemm.devices import Device, ordered, parse_device, require_gpu, stream_handle
from anygemm.errors import Error, InvalidProblem, Unsupported, WorkspaceTooSmall
from anygemm.scaled import Scaled
from anygemm.shapes import Product, arrange, simplifications, swaps_operands

_MAX_PLANS = 1024
_MAX_BINDINGS = 64  # For each plan.


class GemmPlan:
    """The kernels chosen for one descriptor and device. It is reusable and thread-safe, and owns no device memory."""

    __slots__ = ("_bindings", "_descriptor", "_device", "_preference", "_program")

    def __init__(self, descriptor: GemmDescriptor, device: Device, preference: Preference, program: Program) -> None:
        self._descriptor, self._device, self._preference, self._program = descriptor, device, preference, program
        self._bindings: CallCache[_Binding] = CallCache(_MAX_BINDINGS)

    @classmethod
    def select(cls, descriptor: GemmDescriptor, device: str = "cpu", preference: Preference | None = None) -> GemmPlan:
        """Choose kernels, launching nothing.

        `device` is "cpu", "cuda", "cuda:N", or a chip such as "sm_90", which needs no GPU but gives a plan that
        cannot run.
        """
        if not isinstance(descriptor, GemmDescriptor):
            raise InvalidProblem(f"descriptor is {descriptor!r}; use a GemmDescriptor, or ag.plan(a, b) for arrays")
        return select_plan(descriptor, parse_device(device), resolve_preference(preference))

    @property
    def descriptor(self) -> GemmDescriptor:
        """The product that this plan computes."""
        return self._descriptor

    @property
    def device(self) -> str:
        """Where it runs: "cpu", "cuda:N" or the name of a chip."""
        return self._device if isinstance(self._device, str) else device_name(self._device)

    @property
    def sku(self) -> KernelSku:
        """What runs."""
        return self._program.sku

    @property
    def precision_guarantee(self) -> PrecisionGuarantee:
        """The arithmetic, and a bound on each element's error."""
        return self._program.precision_guarantee

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory that `run` needs, converted operands included."""
        return self._program.workspace_size

    def explain(self) -> str:
        """The product, and one line for each choice made."""
        lines = [f"{self._product()} on {self.device}", *self._program.explain()]
        if not any(line.lower().startswith("workspace") for line in lines):
            lines.append(f"workspace: {self.workspace_size:,} bytes")
        return "\n  ".join(lines)

    def __repr__(self) -> str:
        return f"GemmPlan({self._product()}, {self.sku})"

    def can_implement(self, args: GemmArgs) -> bool:
        """Whether `run` accepts these arguments, given enough workspace. `run` raises the reason if not."""
        try:
            self._check(args)
        except Error:
            return False
        return True

    def run(self, args: GemmArgs, workspace: Any = None, stream: Any = None) -> None:
        """Check the arguments and write `args.out`, allocating nothing.

        Args:
            args: Arrays on the plan's device.
            workspace: A contiguous array there of at least `workspace_size` bytes, aligned to 16.
            stream: A torch or CuPy stream, or a CUDA handle. By default, the current one of `out`'s library.
        """
        buffers, binding, alpha, beta = self._check(args)
        if stream is not None and self._device == HOST:
            raise InvalidProblem(f"stream is {stream!r}, but the plan is for the CPU; leave it out")
        if self.workspace_size:
            buffers["workspace"] = self._adopt_workspace(workspace, buffers)
        runner, out = binding.runner(), buffers["out"]
        with ordered(list(buffers.values()), out, None if stream is None else stream_handle(stream)) as (handle, _):
            runner(pointers_of(buffers), alpha, beta, handle)
        out.finish_write()

    def _product(self) -> str:
        d = self._descriptor
        batch = "".join(f"{size} x " for size in d.batch)
        a_format = f"scaled {d.a_format}" if d.a_scaling else d.a_format
        b_format = f"scaled {d.b_format}" if d.b_scaling else d.b_format
        a = f"{a_format}[{'' if d.grouped else batch}{d.m} x {d.k}]"
        steps = "".join(f", {step}" for step in (d.bit_op, "grouped" if d.grouped else None, *d.epilogue.steps) if step)
        return f"{a} @ {b_format}[{batch}{d.k} x {d.n}] -> {d.out_format}{steps}"

    def _check(self, args: GemmArgs) -> tuple[dict[str, Buffer], _Binding, complex, complex]:
        if isinstance(self._device, str):
            raise Unsupported(f"this plan is for the chip {self._device!r}, not a device; select with 'cuda' to run")
        buffers = adopt_args(args, self._descriptor)
        signature = tuple((name, buffer.signature) for name, buffer in buffers.items())
        if (binding := self._bindings.get(signature)) is None:
            binding = self._match(buffers)
            self._bindings.remember(signature, binding)
        binding.guard.check(pointers_of(buffers))
        if (offsets := buffers.get("offsets")) and offsets.device == HOST:
            check_offsets(offsets.storage, offsets.pointer, self._descriptor.m)
        is_complex = self._descriptor.sum_format.family == "complex"
        return buffers, binding, scalar(args.alpha, "alpha", is_complex), scalar(args.beta, "beta", is_complex)

    def _match(self, buffers: Mapping[str, Buffer]) -> _Binding:
        """Check all that depends on the arguments' signatures alone."""
        for name, buffer in buffers.items():
            if buffer.device != self._device:
                where = device_name(buffer.device)
                raise InvalidProblem(f"{name} is on {where}, but the plan is for {self.device}; move it there")
        check_writable(buffers["out"], "out")
        whole, d = product_of(buffers), self._descriptor
        given, forms = whole.geometry, simplifications(arrange(whole))
        wanted = ((*d.batch, d.m, d.k), (*d.batch, d.k, d.n))
        product = next((form for form in forms if (form.geometry.a.shape, form.geometry.b.shape) == wanted), None)
        if product is None:
            shapes = f"a has shape {given.a.shape} and b has shape {given.b.shape}"
            raise InvalidProblem(f"{shapes}, but the plan is for {self._product()}; select a plan for these shapes")
        formats = (d.a_format, d.b_format, d.out_format, d.epilogue.c_format, d.epilogue.bias_format)
        for name, storage, format in zip(Geometry._fields, product.geometry, formats, strict=False):
            if storage and storage.format is not format:
                remedy = f"use ag.cast({name}, '{format}'), or ag.view if it holds those bits"
                raise InvalidProblem(f"{name} is {storage.format}, but the plan takes {format}; {remedy}")
        operands = zip("ab", product[1:], (d.a_scaling, d.b_scaling), wanted, (-1, -2), strict=True)
        for name, scaled, planned, shape, k_axis in operands:
            if (found := scaled and simplest_scaling(scaled.scaling, shape, k_axis)) != planned:
                raise InvalidProblem(
                    f"{name} has {found or 'no scales'}, but the plan takes {planned or 'no scales'}; "
                    f"select one with that {name}_scaling, or use ag.plan on the arrays"
                )
        swapped = swaps_operands(given)
        program = self._program_for(product, in_run_order(pointers_of(buffers), swapped))
        return _Binding(guard_of(buffers), functools.cache(lambda: bind(program, product, swapped)))

    def _program_for(self, product: Product, pointers: Pointers) -> Program:
        """The plan's program, provided that it can read these layouts."""
        d = self._descriptor
        planned = (d.a_layout, d.b_layout, d.out_layout, d.c_layout)
        orders = [layout.order if layout else "row" for layout in planned]
        found = layouts_of(product, pointers, orders)
        for name, storage, layout, actual in zip(Geometry._fields, product.geometry, planned, found, strict=False):
            if not (storage and layout and actual) or 0 in storage.shape or layout.admits(actual):
                continue
            # A layout that the same kernels serve with no more scratch memory is as good as the planned one.
            try:
                descriptor = describe(product, pointers, d.epilogue, d.bit_op, orders)
                other = select_plan(descriptor, self._device, self._preference)
                if other.sku == self.sku and other.workspace_size <= self.workspace_size:
                    return other._program
            except Unsupported:
                pass
            raise InvalidProblem(
                f"{name} has {actual}, but the plan was selected for {layout}; "
                f"select one with that {name}_layout, or use ag.plan on the arrays"
            )
        return self._program

    def _adopt_workspace(self, workspace: Any, buffers: Mapping[str, Buffer]) -> Buffer:
        needed = self.workspace_size
        buffer = None if workspace is None else adopt(workspace, "workspace")
        got = contiguous_bytes(buffer.storage, "workspace") if buffer else 0
        if buffer is None or got < needed:
            message = f"workspace has {got} bytes, but the plan needs {needed}; pass plan.workspace_size bytes or more"
            raise WorkspaceTooSmall(message, needed, got)
        if buffer.device != self._device:
            where = device_name(buffer.device)
            raise InvalidProblem(f"workspace is on {where}, but the plan is for {self.device}; allocate it there")
        if not buffer.writable:
            raise InvalidProblem("workspace is read-only; pass a writable array")
        if buffer.pointer % WORKSPACE_ALIGNMENT:
            raise InvalidProblem(f"workspace starts at {buffer.pointer:#x}; align it to {WORKSPACE_ALIGNMENT} bytes")
        for name, other in buffers.items():
            if overlaps(buffer.storage, buffer.pointer, other.storage, other.pointer):
                raise InvalidProblem(f"workspace shares memory with {name}; use a separate array")
        return buffer


class _Binding(NamedTuple):
    guard: OverlapGuard
    runner: Callable[[], Runner]  # Binding may compile a kernel, which `can_implement` must not.


def resolve_preference(preference: object) -> Preference:
    """Read a `preference=` argument."""
    if not isinstance(preference, Preference | None):
        raise InvalidProblem(f"preference is {preference!r}; use ag.Preference(...)")
    return preference or Preference()


@functools.lru_cache(_MAX_PLANS)
def select_plan(descriptor: GemmDescriptor, device: Device, preference: Preference) -> GemmPlan:
    """Ask the device's back end for a program."""
    program: Program
    if device == HOST:
        from anygemm import cpu

        program = cpu.select(descriptor, preference)
    else:
        if isinstance(device, int):
            require_gpu(device)
        target = cuda.target_of(device) if isinstance(device, int) else cuda.Target.named(device)
        program = cuda.select(descriptor, target, preference)
    limit = preference.max_workspace_bytes
    if limit is not None and program.workspace_size > limit:
        passes = f" (for: {', '.join(program.sku.passes)})" if program.sku.passes else ""
        raise Unsupported(
            f"max_workspace_bytes is {limit}, but this product needs {program.workspace_size}{passes}; raise the limit"
        )
    return GemmPlan(descriptor, device, preference, program)


def plan_arrays(
    given: Geometry,
    pointers: Pointers,
    epilogue: Epilogue,
    bit_op: BitOp | None,
    device: Device,
    preference: object,
    a_scaled: Scaled | None = None,
    b_scaled: Scaled | None = None,
) -> tuple[GemmPlan, Callable[[], Runner]]:
    """The plan for arrays as a caller gave them, and a function that binds it to them and returns the runner."""
    *_, product = simplifications(arrange(Product(given, a_scaled, b_scaled)))
    swapped = swaps_operands(given)
    k_major: tuple[Order, ...] = ("row", "column", "row", "row")
    descriptor = describe(product, in_run_order(pointers, swapped), epilogue, bit_op, k_major)
    plan = select_plan(descriptor, device, resolve_preference(preference))
    return plan, functools.partial(bind, plan._program, product, swapped)
