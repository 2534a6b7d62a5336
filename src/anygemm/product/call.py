"""The long way through `matmul`: checks, a plan and a call, which the launcher then repeats by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from anygemm import cuda
from anygemm.arrays.buffer import HOST, Buffer, by_slot
from anygemm.arrays.coded import adopt, adopt_operand
from anygemm.arrays.libraries.driver import DRIVER
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.arrays.overlap import check_apart, check_writable
from anygemm.arrays.reading import Reading
from anygemm.arrays.results import Output, result_storage
from anygemm.contract.descriptor import Activation, BitOp, Epilogue, GemmDescriptor, with_m
from anygemm.contract.operand import Operand, Operands, Parts
from anygemm.contract.products import default_result
from anygemm.contract.program import Binding, HostStep
from anygemm.contract.rows import Formula
from anygemm.contract.scaling import WHOLE_AXIS
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.forks import lazy
from anygemm.formats.storage import Storage
from anygemm.formats.strides import compact
from anygemm.formats.table import Format
from anygemm.product.checks import adopt_offsets, check_offsets, read_scalar, scalar
from anygemm.product.describing import descriptor_of, in_run_order
from anygemm.product.plan import bind_product, resolve_preference, select_plan
from anygemm.product.shapes import arrange, result_shape, simplifications, swaps_operands
from anygemm.runtime.cache import cached
from anygemm.runtime.calls import Call
from anygemm.runtime.devices import choose_device, common_device
from anygemm.runtime.following import untraced
from anygemm.runtime.paths import Ladder, Path
from anygemm.runtime.site import Site

# The arrays of a product, as its path takes them. The first three have a row for each row of the result.
ARGUMENTS = ("a", "out", "c", "bias", "b", "offsets", "gate")
PRODUCTS = Path("matmul", with_rows=3, written=ARGUMENTS.index("out"))

Wrap = Callable[[Any, Reading], Any]  # Makes a Tensor of a result that its library has no dtype for.


class Options(NamedTuple):
    """The arguments of `matmul` that are not arrays or scalars."""

    activation: Activation | None = None
    out_format: object = None
    bit_op: BitOp | None = None
    device: object = None
    preference: object = None


@untraced
def multiply(arguments: tuple[Any, ...], alpha: Any, beta: Any, options: Options, wrap: Wrap) -> Any:
    """Run a product that `PRODUCTS.repeat` could not, and have it take the next one."""
    product, buffers, *scalars = prepare_product(arguments, alpha, beta, options, wrap)
    result = product.run(buffers, *scalars)
    PRODUCTS.remember(options, arguments, by_slot(buffers), product.call, first=alpha, ladder=product.ladder)
    return result if product.result else arguments[ARGUMENTS.index("out")]


def prepare_product(
    arguments: tuple[Any, ...], alpha: Any, beta: Any, options: Options, wrap: Wrap
) -> tuple[Product, dict[str, Buffer], complex, complex]:
    """Check a call. Returns its product, its buffers, and alpha and beta as numbers."""
    given = dict(zip(ARGUMENTS, arguments, strict=True))
    buffers = {name: adopt_operand(given[name], name) for name in "ab"}
    if given["gate"] is not None:
        buffers["gate"] = adopt_operand(given["gate"], "gate")
    for name in ("out", "c", "bias", "offsets"):
        if (value := given[name]) is not None:
            buffers[name] = adopt_offsets(value) if name == "offsets" else adopt(value, name)
    product = product_for(buffers, alpha is not None, options, wrap)
    if out := buffers.get("out"):
        check_apart(out, by_slot(buffers), ("c",))
    if (offsets := buffers.get("offsets")) and offsets.device == HOST and offsets.library.has_memory:
        check_offsets(offsets.storage, offsets.pointer, product.plan.descriptor.m)
    return product, buffers, scalar(alpha, "alpha", product.is_complex), scalar(beta, "beta", product.is_complex)


def product_for(buffers: Mapping[str, Buffer], has_alpha: bool, options: Options, wrap: Wrap | None) -> Product:
    """The product of any buffers that have these signatures."""
    key = ("product", tuple([(name, buffer.signature) for name, buffer in buffers.items()]), has_alpha, options, wrap)
    return cached(key, lambda: Product(buffers, has_alpha, options, wrap))


class Product:
    """All of a product that depends on its arguments' signatures alone. It holds no array."""

    def __init__(self, buffers: Mapping[str, Buffer], has_alpha: bool, options: Options, wrap: Wrap | None) -> None:
        a, b, out, c, bias, offsets = map(buffers.get, ("a", "b", "out", "c", "bias", "offsets"))
        assert a and b  # noqa: PT018
        placed = {name: each for name, each in by_slot(buffers).items() if name != "offsets" or each.device != HOST}
        self._home = common_device(placed)
        self.device = choose_device(self._home, options.device)
        self._lead = "b" if a.library is NUMPY else "a"
        self._library, self._written = buffers[self._lead].library, out and out.library
        self.slots = tuple(by_slot({name: buffers[name] for name in ARGUMENTS if name in buffers}))

        epilogue = Epilogue(
            alpha=has_alpha,
            c_format=c.storage.format if c else None,
            bias_format=bias.storage.format if bias else None,
            activation=options.activation,
            gate="gate" in buffers,
        )
        shape = result_shape(a.storage, b.storage, offsets.storage if offsets else None)
        format = _result_format(a, b, out, epilogue, options)
        self.result = None if out else Output(self._library, result_storage(format, shape), self._home, wrap)
        if out:
            check_writable(out, "out")

        # The plan is for the arrays that the kernels see, which are fresh copies of those not on their device.
        given, pointers = {"out": Operand(self.result.storage)} if self.result else {}, {}
        for name, buffer in buffers.items():
            if buffer.device == HOST != self.device:
                given[name] = _compacted(buffer.operand)
            else:
                given[name], pointers[name] = buffer.operand, buffer.pointer
        *_, self.operands = simplifications(arrange(given))
        self._swapped, self._given = swaps_operands(given), given
        descriptor = descriptor_of(self.operands, in_run_order(pointers, self._swapped), epilogue, options.bit_op)
        self._preference = resolve_preference(options.preference)
        self.plan = select_plan(descriptor, self.device, self._preference)
        self.is_complex = descriptor.sum_format.family == "complex"

    def run(self, buffers: Mapping[str, Buffer], alpha: complex, beta: complex) -> Any:
        """Compute, for arrays of any kind. Returns the new result, unless `out` was given."""
        call, lead, out = self.call, buffers[self._lead], buffers.get("out")
        site = Site.beside(lead, call.device)
        if call.device == self._home:
            result = call.run(
                by_slot({name: site.bring(each) for name, each in buffers.items()}), alpha, beta, like=lead.array
            )
        else:
            result = self._run_on_copies(site, buffers, alpha, beta)
        if out:
            out.finish_write()
        return result

    @lazy
    def call(self) -> Call:
        """For these very shapes."""
        if isinstance(self.device, str):
            raise Unsupported(f"device is {self.device!r}, a chip that only ag.plan takes; use 'cuda' to run")
        if self.device != self._home:
            return Call(DRIVER, self.device, tuple(dict.fromkeys((*self.slots, "out"))), self._binder(None))
        return self._call_for(None)

    @property
    def ladder(self) -> Ladder | None:
        """The calls for other numbers of rows, where the product is one GPU matrix of plain rows by one `b`."""
        d, a, b = self.plan.descriptor, self._given["a"].storage, self._given["b"].storage
        is_one_matrix = len(a.shape) >= 2 and len(b.shape) == 2 and not d.batch and 0 not in (d.m, d.n, d.k)
        is_capped = self._preference.max_workspace_bytes is not None  # A rung's workspace is that of its top.
        if self._home == HOST or is_capped or not is_one_matrix or not self._has_plain_rows():
            return None
        return Ladder(d.m, functools.partial(cuda.rung_of, descriptor=d, preference=self._preference), self._call_for)

    def _has_plain_rows(self) -> bool:
        """Whether more rows would only lengthen the arrays that have them, and change no stride or block."""
        d, out = self.plan.descriptor, self.operands["out"].storage
        if (d.a_layout.order, d.out_layout.order) != ("row", "row") or out.strides[0] < out.slots[1] * out.slot_bytes:
            return False
        if self.result and not self.result.is_plain:
            return False
        if d.c_layout and (d.c_layout.packed_axis == -2 or d.c_layout.order == "column"):
            return False
        given, own = self._given["a"].scaling, self.operands["a"].scaling
        if not given:
            return True
        # Each row has its own blocks, or all share theirs.
        return bool(own and own.block[0] == given.block[0] and own.block[0] in (1, WHOLE_AXIS) and own.group_axis != -2)

    def _binder(self, rows: Formula | None) -> Callable[[], Binding]:
        """What gives the steps: for these shapes, or for any rows up to some number."""
        if rows is not None:
            descriptor, operands = self._at_most(rows)
            return functools.partial(
                select_plan(descriptor, self.device, self._preference)._program.bind, operands, rows
            )
        bind = functools.partial(bind_product, self.plan._program, self.operands, self._swapped)
        if self.device != HOST or "offsets" not in self.operands:
            return bind
        check = functools.partial(_check_offsets, self.operands["offsets"].storage, self.plan.descriptor.m)
        return lambda: Binding([HostStep(check)]).then(bind())

    def _at_most(self, rows: Formula | None) -> tuple[GemmDescriptor, Operands]:
        """The product with the most rows that there may be."""
        if rows is None:
            return self.plan.descriptor, self.operands
        top = rows.at_most_rows
        tall = {name: each.with_rows(top) if name in ARGUMENTS[:3] else each for name, each in self.operands.items()}
        return with_m(self.plan.descriptor, top), tall

    @property
    def _results(self) -> dict[str, Output]:
        return {"out": self.result} if self.result else {}

    def _call_for(self, rung: range | None) -> Call:
        return Call(
            self._library,
            self._home,
            self.slots,
            self._binder(None if rung is None else Formula.rows(rung[-1])),
            results=self._results,
            written=self._written,
            read_scalar=functools.partial(read_scalar, self.is_complex),
            rung=rung,
        )

    def _run_on_copies(self, site: Site, buffers: Mapping[str, Buffer], alpha: complex, beta: complex) -> Any:
        out = self.result.new() if self.result else buffers["out"]
        copies = {name: site.bring(each) for name, each in buffers.items() if name != "out"}
        # The last slots of a caller's packed rows may hold bits that are not the result's.
        keeps_bits = not self.result and out.storage.packed_axis is not None
        copies["out"] = site.bring(out) if keeps_bits else site.new(compact(out.storage))
        self.call.run(by_slot(copies), alpha, beta)
        site.take_back(copies["out"], out)
        return self.result and self.result.deliver(out.array, buffers[self._lead].array)


def _compacted(operand: Operand) -> Operand:
    parts = Parts({name: compact(part) for name, part in operand.parts.items()})
    return Operand(compact(operand.storage), operand.scaling, parts)


def _check_offsets(offsets: Storage, rows: int, at: dict[str, int], alpha: complex, beta: complex) -> None:
    check_offsets(offsets, at["offsets"], rows)


def _result_format(a: Buffer, b: Buffer, out: Buffer | None, epilogue: Epilogue, options: Options) -> Format:
    if options.out_format is None:
        if out:
            return out.storage.format
        signs, scaled = options.bit_op == "sign", bool(a.scaling or b.scaling)
        return default_result(a.storage.format, b.storage.format, bool(epilogue), signs=signs, scaled=scaled)
    format = Format(options.out_format)
    if out and out.storage.format is not format:
        raise InvalidProblem(
            f"out_format is {format}, but out is {out.storage.format}; leave it out, or pass ag.view(out, '{format}')"
        )
    return format
