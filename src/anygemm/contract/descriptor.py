"""A product without its data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from anygemm.contract.fields import flag, grown, whole_number, whole_numbers
from anygemm.contract.layout import Layout, Order
from anygemm.contract.products import default_result, sum_format
from anygemm.contract.scaling import WHOLE_AXIS, Scaling, with_block
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format

Activation = Literal["relu", "gelu", "silu"]
BitOp = Literal["xor", "and", "sign"]


@grown
@dataclass(frozen=True, slots=True, kw_only=True)
class Epilogue:
    """The steps between the sum and the result. The values of alpha and beta come with each run.

    With `gate`, the activation applies to a second product, `a @ gate`, which then multiplies the rest.
    """

    _c_is_factor: ClassVar[bool] = False

    alpha: bool = False
    c_format: Format | None = None
    bias_format: Format | None = None
    activation: Activation | None = None
    gate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", flag("alpha", self.alpha, ", and give its value to GemmArgs"))
        object.__setattr__(self, "gate", flag("gate", self.gate, ", and give the array to GemmArgs"))
        for name in ("c_format", "bias_format"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, Format(getattr(self, name)))
        if self.activation not in (None, *get_args(Activation)):
            raise InvalidProblem(f"activation is {self.activation!r}; use 'relu', 'gelu', 'silu' or None")

    @property
    def steps(self) -> tuple[str, ...]:
        """The names of the steps, in order."""
        present = {
            "alpha": self.alpha,
            "c": self.c_format,
            "bias": self.bias_format,
            self.activation: True,
            "gate": self.gate,
        }
        return tuple(name for name, value in present.items() if name and value)

    def __bool__(self) -> bool:
        return bool(self.steps)


class FactorEpilogue(Epilogue):
    """`activation(sum) * c`: the end of a gated product whose two products run apart."""

    __slots__ = ()
    _c_is_factor = True


@dataclass(frozen=True, slots=True, kw_only=True)
class ResidueEpilogue(Epilogue):
    """The residue nearest to zero of an integer sum. The last batch axis has an entry for each of the moduli."""

    moduli: tuple[int, ...]


@grown
@dataclass(frozen=True, slots=True, init=False)
class GemmDescriptor:
    """`[*batch, m, k] @ [*batch, k, n]`, counted in elements.

    A layout is a `Layout`, or "row" or "column" for a newly allocated matrix with no padding. With `grouped`,
    `batch` is `(groups,)`, `b` and `bias` have one entry for each group, and the `m` rows are shared among them.
    Defaults are resolved here: `out_format` is always a format, and `bit_op` is None only where bits count as 0 and 1.
    A gate has the format and scaling of `b`, and by default its layout.
    A block of scales that covers its whole axis becomes -1.
    """

    m: int
    n: int
    k: int
    a_format: Format
    b_format: Format
    out_format: Format
    a_layout: Layout
    b_layout: Layout
    c_layout: Layout | None
    out_layout: Layout
    batch: tuple[int, ...]
    grouped: bool
    epilogue: Epilogue
    bit_op: BitOp | None
    a_scaling: Scaling | None
    b_scaling: Scaling | None
    gate_layout: Layout | None = None

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        a_format: object,
        b_format: object,
        *,
        out_format: object = None,
        a_layout: Layout | Order = "row",
        b_layout: Layout | Order = "row",
        c_layout: Layout | Order | None = None,
        out_layout: Layout | Order = "row",
        batch: tuple[int, ...] = (),
        grouped: bool = False,
        epilogue: Epilogue | None = None,
        bit_op: BitOp | None = None,
        a_scaling: Scaling | None = None,
        b_scaling: Scaling | None = None,
        gate_layout: Layout | Order | None = None,
    ) -> None:
        m, n, k = whole_number("m", m, 0), whole_number("n", n, 0), whole_number("k", k, 0)
        batch = tuple(whole_number("batch", size, 0) for size in whole_numbers("batch", batch))
        grouped = flag("grouped", grouped)
        if not isinstance(epilogue, Epilogue | None):
            raise InvalidProblem(f"epilogue is {epilogue!r}; use ag.Epilogue(...), or None")
        if grouped and len(batch) != 1:
            raise InvalidProblem(f"batch is {batch}; a grouped product needs batch=(groups,)")
        a, b, epilogue = Format(a_format), Format(b_format), Epilogue() if epilogue is None else epilogue
        for name, scaling in (("a_scaling", a_scaling), ("b_scaling", b_scaling)):
            if not isinstance(scaling, Scaling | None):
                raise InvalidProblem(f"{name} is {scaling!r}; use ag.Scaling(...), or None")
        scaled = bool(a_scaling or b_scaling)
        default = default_result(a, b, bool(epilogue), signs=bit_op == "sign", scaled=scaled)
        out = default if out_format is None else Format(out_format)
        if scaled and "complex" in (a.family, b.family):
            raise InvalidProblem(f"{a} x {b} is complex and takes no scales; dequantize the scaled operand first")
        _check_complex(sum_format(a, b), out, epilogue)

        def resolve(layout: Layout | Order, format: Format, *shape: int) -> Layout:
            return layout if isinstance(layout, Layout) else Layout.dense(layout, format, shape)

        row_batch = () if grouped else batch
        c = epilogue.c_format
        fields = {
            "m": m,
            "n": n,
            "k": k,
            "a_format": a,
            "b_format": b,
            "out_format": out,
            "a_layout": resolve(a_layout, a, *row_batch, m, k),
            "b_layout": resolve(b_layout, b, *batch, k, n),
            "c_layout": resolve(c_layout or "row", c, *row_batch, m, n) if c else None,
            "out_layout": resolve(out_layout, out, *row_batch, m, n),
            "batch": batch,
            "grouped": grouped,
            "epilogue": epilogue,
            "bit_op": _resolve_bit_op(bit_op, a, b, epilogue, scaled),
            "a_scaling": a_scaling and simplest_scaling(a_scaling, (m, k), k_axis=-1),
            "b_scaling": b_scaling and simplest_scaling(b_scaling, (k, n), k_axis=-2),
            "gate_layout": resolve(gate_layout or b_layout, b, *batch, k, n) if epilogue.gate else None,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if out.is_packed and self.out_layout.packed_axis == -2:
            raise InvalidProblem(f"out is {out} packed along M; results are packed along N, the last axis")

    @property
    def scaled(self) -> bool:
        """Whether either operand has scales."""
        return bool(self.a_scaling or self.b_scaling)

    @property
    def sum_format(self) -> Format:
        """The arithmetic of the sum: `int64` or `uint64` for integers, else a float format."""
        return sum_format(self.a_format, self.b_format, signs=self.bit_op == "sign", scaled=self.scaled)

    @property
    def epilogue_format(self) -> Format:
        """The arithmetic of the epilogue."""
        return Format.float32 if self.sum_format.is_integer else self.sum_format


def with_m(descriptor: GemmDescriptor, m: int) -> GemmDescriptor:
    """The same formats, layouts and scalings, for another number of rows."""
    return changed(descriptor, m=m)


def changed(descriptor: GemmDescriptor, **fields: object) -> GemmDescriptor:
    """A copy with other fields, which are not checked."""
    copy = object.__new__(GemmDescriptor)
    for name in GemmDescriptor.__slots__:
        object.__setattr__(copy, name, fields[name] if name in fields else getattr(descriptor, name))
    return copy


def simplest_scaling(scaling: Scaling, shape: tuple[int, ...], k_axis: int | None = None) -> Scaling:
    """Call a block that covers its axis -1. Except along K, a block of 1 stays so, or kernels would depend on M."""
    rows, columns = (
        WHOLE_AXIS if 0 < shape[axis] <= size and (size > 1 or axis == k_axis) else size
        for axis, size in zip((-2, -1), scaling.block, strict=True)
    )
    return with_block(scaling, (rows, columns))


def _resolve_bit_op(bit_op: BitOp | None, a: Format, b: Format, epilogue: Epilogue, scaled: bool) -> BitOp | None:
    if bit_op not in (None, *get_args(BitOp)):
        raise InvalidProblem(f"bit_op is {bit_op!r}; use 'xor', 'and' or 'sign'")
    if a is b is Format.bin and not scaled:
        if epilogue:
            steps = ", ".join(epilogue.steps)
            raise InvalidProblem(f"a product of two bin operands takes no epilogue ({steps}); apply it to the result")
        return bit_op or "xor"
    if bit_op and Format.bin not in (a, b):
        raise InvalidProblem(f"bit_op is {bit_op!r}, but {a} x {b} has no bin operand; use ag.view or ag.cast for bits")
    if bit_op == "xor":
        raise InvalidProblem(
            f"bit_op 'xor' needs two bin operands with no scales, and this is {a} x {b}; "
            "use 'and' (0, 1) or 'sign' (-1, 1)"
        )
    return "sign" if bit_op == "sign" else None


def _check_complex(total: Format, out: Format, epilogue: Epilogue) -> None:
    if total.family != "complex":
        for name, format in (("c", epilogue.c_format), ("bias", epilogue.bias_format)):
            if format and format.family == "complex":
                raise InvalidProblem(f"{name} is {format}, but the product is real; make an operand complex")
    elif out.family != "complex":
        raise InvalidProblem(f"the result format {out} would drop the imaginary part; use complex64 or complex128")
    elif epilogue.activation:
        raise InvalidProblem(f"activation {epilogue.activation!r} is not defined for a complex product")
    elif epilogue.gate:
        raise InvalidProblem("gate is not defined for a complex product; multiply the two results")
