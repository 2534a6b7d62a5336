"""Plans: a kernel chosen once for a descriptor, and run on any arguments that fit it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from anygemm import cpu, cuda
from anygemm.arrays.buffer import HOST, Buffer, by_slot, device_name
from anygemm.arrays.coded import adopt
from anygemm.arrays.overlap import check_apart, check_writable, overlaps
from anygemm.contract.descriptor import GemmDescriptor, simplest_scaling
from anygemm.contract.layout import Order
from anygemm.contract.operand import Operands
from anygemm.contract.preference import Preference
from anygemm.contract.program import WORKSPACE_ALIGNMENT, Binding, Program
from anygemm.contract.sku import KernelSku
from anygemm.errors import Error, InvalidProblem, Unsupported, WorkspaceTooSmall
from anygemm.product.arguments import GemmArgs, adopt_args, contiguous_bytes
from anygemm.product.checks import check_offsets, scalar
from anygemm.product.describing import descriptor_of, in_callers_order, in_run_order, layouts_of
from anygemm.product.guarantee import PrecisionGuarantee, guarantee_of
from anygemm.product.shapes import arrange, simplifications, swaps_operands
from anygemm.runtime.cache import cached
from anygemm.runtime.calls import Call
from anygemm.runtime.devices import Device, parse_device, require_gpu, stream_handle
from anygemm.runtime.following import untraced

_NO_PREFERENCE = Preference()


class GemmPlan:
    """The kernels chosen for one descriptor and device. It is reusable and thread-safe, and owns no device memory."""

    __slots__ = ("_descriptor", "_device", "_preference", "_program")

    def __init__(
        self, descriptor: GemmDescriptor, device: Device, preference: Preference, program: Program[Any]
    ) -> None:
        self._descriptor, self._device, self._preference, self._program = descriptor, device, preference, program

    @classmethod
    @untraced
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
        return guarantee_of(self._program.accuracy)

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

    @untraced
    def can_implement(self, args: GemmArgs) -> bool:
        """Whether `run` accepts these arguments, given enough workspace. `run` raises the reason if not."""
        try:
            self._check(args)
        except Error:
            return False
        return True

    @untraced
    def run(self, args: GemmArgs, workspace: Any = None, stream: Any = None) -> None:
        """Check the arguments and write `args.out`, allocating nothing.

        Args:
            args: Arrays on the plan's device.
            workspace: A contiguous array there of at least `workspace_size` bytes, aligned to 16.
            stream: A torch or CuPy stream, or a CUDA handle. By default, the current one of `out`'s library.
        """
        buffers, call, alpha, beta = self._check(args)
        if stream is not None and self._device == HOST:
            raise InvalidProblem(f"stream is {stream!r}, but the plan is for the CPU; leave it out")
        if self.workspace_size:
            buffers["workspace"] = self._adopt_workspace(workspace, buffers)
        call.run(buffers, alpha, beta, stream=None if stream is None else stream_handle(stream))
        buffers["out"].finish_write()

    def _product(self) -> str:
        d = self._descriptor
        batch = "".join(f"{size} x " for size in d.batch)
        a_format = f"scaled {d.a_format}" if d.a_scaling else d.a_format
        b_format = f"scaled {d.b_format}" if d.b_scaling else d.b_format
        a = f"{a_format}[{'' if d.grouped else batch}{d.m} x {d.k}]"
        steps = "".join(f", {step}" for step in (d.bit_op, "grouped" if d.grouped else None, *d.epilogue.steps) if step)
        return f"{a} @ {b_format}[{batch}{d.k} x {d.n}] -> {d.out_format}{steps}"

    def _check(self, args: GemmArgs) -> tuple[dict[str, Buffer], Call, complex, complex]:
        if isinstance(self._device, str):
            raise Unsupported(f"this plan is for the chip {self._device!r}, not a device; select with 'cuda' to run")
        arguments = adopt_args(args, self._descriptor)
        signature = tuple((name, buffer.signature) for name, buffer in arguments.items())
        call, buffers = cached(("run", self, signature), lambda: self._match(arguments)), by_slot(arguments)
        check_apart(buffers["out"], buffers, ("c",))
        if (offsets := buffers.get("offsets")) and offsets.device == HOST:
            check_offsets(offsets.storage, offsets.pointer, self._descriptor.m)
        is_complex = self._descriptor.sum_format.family == "complex"
        return buffers, call, scalar(args.alpha, "alpha", is_complex), scalar(args.beta, "beta", is_complex)

    def _match(self, arguments: Mapping[str, Buffer]) -> Call:
        """Check all that depends on the arguments' signatures alone."""
        buffers = by_slot(arguments)
        for name, buffer in buffers.items():
            if buffer.device != self._device:
                where = device_name(buffer.device)
                raise InvalidProblem(f"{name} is on {where}, but the plan is for {self.device}; move it there")
        check_writable(buffers["out"], "out")
        given, d = {name: buffer.operand for name, buffer in arguments.items()}, self._descriptor
        wanted = {"a": (*d.batch, d.m, d.k), "b": (*d.batch, d.k, d.n)}
        forms = simplifications(arrange(given))
        operands = next(
            (form for form in forms if all(form[name].storage.shape == wanted[name] for name in "ab")), None
        )
        if operands is None:
            shapes = f"a has shape {given['a'].storage.shape} and b has shape {given['b'].storage.shape}"
            raise InvalidProblem(f"{shapes}, but the plan is for {self._product()}; select a plan for these shapes")
        formats = {"a": d.a_format, "b": d.b_format, "out": d.out_format}
        for name, format in (formats | {"c": d.epilogue.c_format, "bias": d.epilogue.bias_format}).items():
            if name in operands and (storage := operands[name].storage).format is not format:
                remedy = f"use ag.cast({name}, '{format}'), or ag.view if it holds those bits"
                raise InvalidProblem(f"{name} is {storage.format}, but the plan takes {format}; {remedy}")
        for name, planned, k_axis in (("a", d.a_scaling, -1), ("b", d.b_scaling, -2)):
            scaling = operands[name].scaling
            if (found := scaling and simplest_scaling(scaling, wanted[name], k_axis)) != planned:
                raise InvalidProblem(
                    f"{name} has {found or 'no scales'}, but the plan takes {planned or 'no scales'}; "
                    f"select one with that {name}_scaling, or use ag.plan on the arrays"
                )
        swapped, out = swaps_operands(given), buffers["out"]
        pointers = in_run_order({slot: buffer.pointer for slot, buffer in buffers.items()}, swapped)
        bind = functools.partial(bind_product, self._program_for(operands, pointers), operands, swapped)
        return Call(out.library, out.device, tuple(buffers), bind)

    def _program_for(self, operands: Operands, pointers: Mapping[str, int]) -> Program[Any]:
        """The plan's program, provided that it can read these layouts."""
        d = self._descriptor
        planned = {"a": d.a_layout, "b": d.b_layout, "out": d.out_layout, "c": d.c_layout, "gate": d.gate_layout}
        orders: dict[str, Order] = {name: layout.order if layout else "row" for name, layout in planned.items()}
        for name, actual in layouts_of(operands, pointers, orders).items():
            if not (layout := planned[name]) or 0 in operands[name].storage.shape or layout.admits(actual):
                continue
            # A layout that the same kernels serve with no more scratch memory is as good as the planned one.
            try:
                descriptor = descriptor_of(operands, pointers, d.epilogue, d.bit_op, orders)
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


def bind_product(program: Program[Any], operands: Operands, swapped: bool) -> Binding:
    """The steps of arranged operands, on the slots as the caller named them."""
    if 0 in operands["out"].storage.shape:
        return Binding()
    return in_callers_order(program.bind(operands), swapped)


def resolve_preference(preference: object) -> Preference:
    """Read a `preference=` argument."""
    if not isinstance(preference, Preference | None):
        raise InvalidProblem(f"preference is {preference!r}; use ag.Preference(...)")
    return preference or _NO_PREFERENCE


def select_plan(descriptor: GemmDescriptor, device: Device, preference: Preference) -> GemmPlan:
    """Ask the device's back end for a program."""
    return cached(("plan", descriptor, device, preference), lambda: _select(descriptor, device, preference))


def _select(descriptor: GemmDescriptor, device: Device, preference: Preference) -> GemmPlan:
    program: Program[Any]
    if device == HOST:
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
