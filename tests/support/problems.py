"""Runs one product on random data in guarded buffers, and checks each element against the reference.

check_product(rng, "int4", "e4m3", 130, 70, 300, device="cuda", b_layout="offset", epilogue=("alpha", "relu"))
"""

import dataclasses
import math

import numpy as np

import anygemm as ag
from anygemm import reference
from anygemm.contract.descriptor import Epilogue, GemmDescriptor
from anygemm.formats.table import Format
from support.buffers import Guarded, host_values, on_device

ACTIVATIONS = ("relu", "gelu", "silu")
STEPS = ("alpha", "c", "c_is_out", "beta_zero", "bias", "gate", *ACTIVATIONS)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A product to check. Layouts are the keys of `buffers.LAYOUTS`.

    Attributes:
        out_layout: None lets anygemm allocate the result.
        epilogue: Names from `STEPS`. "beta_zero" passes a `c` full of NaN.
        batch: The batch shape of `a`, and of `b` unless `b_batch` gives another that broadcasts with it.
        groups: The rows in each group, `m` or fewer in all.
        data: One run for each entry. "random" fills the formats' precision. "small" is small whole numbers, whose sums
            are exact in any order, so float products must be equal too. "special" adds NaN and infinities to those.
    """

    a_format: str
    b_format: str
    m: int
    n: int
    k: int
    _: dataclasses.KW_ONLY
    device: str
    preference: object = None
    a_layout: str = "row"
    b_layout: str = "column"
    out_layout: str | None = "padded"
    out_format: str | None = None
    bit_op: str | None = None
    epilogue: tuple = ()
    c_format: str = "float32"
    c_layout: str = "padded"
    bias_format: str = "float32"
    bias_layout: str = "row"
    batch: tuple = ()
    b_batch: tuple | None = None
    groups: tuple | None = None
    data: tuple = ("small", "random")

    def __str__(self):
        chosen = [each for each in dataclasses.fields(self) if getattr(self, each.name) != each.default]
        return ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in chosen)

    @property
    def formats(self):
        """Those of `a` and `b`."""
        return Format(self.a_format), Format(self.b_format)

    @property
    def shapes(self):
        """The shapes of `a`, `b` and the result."""
        if self.groups is not None:
            return (self.m, self.k), (len(self.groups), self.k, self.n), (self.m, self.n)
        b_batch = self.batch if self.b_batch is None else self.b_batch
        out_batch = np.broadcast_shapes(self.batch, b_batch)
        return (*self.batch, self.m, self.k), (*b_batch, self.k, self.n), (*out_batch, self.m, self.n)

    @property
    def descriptor(self):
        """The formats and steps, for the reference; its layouts mean nothing."""
        assert set(self.epilogue) <= set(STEPS), f"unknown step in {self.epilogue}"
        epilogue = Epilogue(
            alpha="alpha" in self.epilogue,
            c_format=self.c_format if {"c", "c_is_out", "beta_zero"} & set(self.epilogue) else None,
            bias_format=self.bias_format if "bias" in self.epilogue else None,
            gate="gate" in self.epilogue,
            activation=next((step for step in self.epilogue if step in ACTIVATIONS), None),
        )
        options = {"out_format": self.out_format, "epilogue": epilogue, "bit_op": self.bit_op}
        return GemmDescriptor(self.m, self.n, self.k, self.a_format, self.b_format, **options, **self.scalings)

    @property
    def scalings(self):
        """The descriptor's arguments for scales, which `scaled.ScaledProblem` has."""
        return {}


def check_product(rng, a_format, b_format, m, n, k, **options):
    """Check the `Problem` that these arguments describe, and return the plan that ran."""
    return check(rng, Problem(a_format, b_format, m, n, k, **options))


def check(rng, problem, trial_type=None):
    """Check a problem once for each of its kinds of data, and return the plan that ran."""
    for data in problem.data:
        trial = (trial_type or Trial)(rng, problem, data)
        try:
            trial.run()
        except Exception as error:
            error.add_note(f"problem: {problem}\ndata: {data}\n{trial.plan.explain() if trial.plan else 'no plan'}")
            raise
    return trial.plan


def random_values(rng, format, shape, data="random", scale=1.0):
    """Values of a format, widened. `scale` is the typical size of random floats."""
    format = Format(format)
    if format.family == "complex":
        part = "float32" if format is Format.complex64 else "float64"
        return random_values(rng, part, shape, data, scale) + 1j * random_values(rng, part, shape, data, scale)
    if format.is_integer:
        limit = math.inf if data == "random" else 3
        dtype = np.uint64 if format is Format.uint64 else np.int64
        return rng.integers(max(format.lowest, -limit), min(format.largest, limit), shape, dtype, endpoint=True)
    if format is Format.e8m0:
        values = 2.0 ** (rng.integers(-6, 7, shape) if data == "random" else rng.integers(0, 2, shape))
    elif format.family == "book" or (data == "random" and not format.is_named):
        values = rng.choice([each for each in format.values if math.isfinite(each)], shape)
    elif data == "random":
        values = rng.standard_normal(shape) * scale * (2 if format.bits <= 8 else 1)
    else:
        values = rng.integers(-3, 4, shape).astype(np.float64)
    if data == "special" and values.size and format.specials != "none":
        # Encoding to fp8 turns infinity into a large number, which would make the sums inexact.
        specials = [np.nan, np.inf, -np.inf] if format.bits > 8 else [np.nan]
        values.flat[rng.integers(values.size, size=len(specials))] = specials
    return reference.convert(values, Format.float32 if format is Format.tf32 else format)


def has_whole_values(format):
    """Whether "small" data is so coarse in this format that its sums are exact."""
    return format.family != "book" and not np.any(reference.convert(np.arange(-3, 4), format).real * 4 % 1)


def same_values(got, expected, *, signed_zeros=True):
    """Where two widened arrays hold the same value. Any NaN equals any other."""
    if expected.dtype.kind == "c":
        parts = ((got.real, expected.real), (got.imag, expected.imag))
        return np.logical_and(*(same_values(*part, signed_zeros=signed_zeros) for part in parts))
    if expected.dtype.kind != "f":
        return got == expected
    equal = (got == expected) & (np.signbit(got) == np.signbit(expected)) if signed_zeros else got == expected
    return equal | (np.isnan(got) & np.isnan(expected))


def assert_everywhere(passed, claim, **arrays):
    """Fail with the count and the extent of the elements that did not pass, and a few values from each array."""
    if np.all(passed):
        return
    wrong = np.argwhere(~np.atleast_1d(passed))
    lines = [f"{len(wrong)} of {np.size(passed)} elements of {np.shape(passed)} are not {claim}"]
    for axis, indices in enumerate(wrong.T, -wrong.shape[1]):
        distinct, name = np.unique(indices), {-1: "columns", -2: "rows"}.get(axis, f"batch axis {axis}")
        lines.append(f"{name}: {len(distinct)} in {distinct[0]}..{distinct[-1]}, first {distinct[:12].tolist()}")
    spread = np.linspace(0, len(wrong) - 1, 4).astype(int)
    for index in wrong[np.union1d(np.arange(min(len(wrong), 3)), spread)].tolist():
        found = (f"{name} {np.atleast_1d(array)[tuple(index)].item()!r}" for name, array in arrays.items())
        lines.append(f"at {index}: {', '.join(found)}")
    raise AssertionError("\n".join(lines))


class Trial:
    """One run of a problem: its values on the host, and the buffers that hold them on its device."""

    states_sums = True  # Whether a reproducible product must have the reference's very bits.

    def __init__(self, rng, problem, data):
        self.rng, self.problem, self.data = rng, problem, data
        self.descriptor, self.plan = problem.descriptor, None
        self.inputs, self.values, self.scalars = {}, {}, {}
        self.for_bound = {}  # Operands whose error depends on more than their values.
        self.out = None

    def run(self):
        problem = self.problem
        arguments = self._make_operands() | self._make_epilogue()
        if problem.out_layout and not self.out:
            self.out = self._make_out(problem.shapes[2])
        arguments |= {"out": self.out.operand} if self.out else {"out_format": problem.out_format}
        self.plan = ag.plan(**arguments)
        result = (ag.matmul if problem.groups is None else ag.grouped_matmul)(**arguments)

        assert self.plan.sku.formats[-1] is self.descriptor.out_format
        assert Format(result.format if isinstance(result, ag.Tensor) else result.dtype) is self.descriptor.out_format
        assert tuple(result.shape) == problem.shapes[2]
        self._compare(self.out.values() if self.out else host_values(result))
        if self.out:
            stray = self.out.stray_bytes()
            assert not len(stray), f"{len(stray)} stray bytes (guards, padding or spelling) in out, at {stray[:16]}"
        for name, guarded in self.inputs.items():
            changed = guarded.changed_bytes()
            assert not len(changed), f"{len(changed)} bytes of the input {name} changed, at {changed[:16]}"

    def _make_operands(self):
        problem, out_format = self.problem, self.descriptor.out_format
        a = random_values(self.rng, problem.a_format, problem.shapes[0], self.data)
        b = random_values(self.rng, problem.b_format, problem.shapes[1], self.data)
        if self.data != "random" and out_format.largest < 1000 and "alpha" not in problem.epilogue:
            # A result that always saturates would prove nothing, so shorten the sums.
            kept = self.rng.random(a.shape) * problem.k < max(out_format.largest / 4, 2)
            a = np.where(kept, a, 0) if reference.convert(0, Format(problem.a_format)) == 0 else a
        arguments = {
            "a": self._place("a", a, problem.a_format, problem.a_layout),
            "b": self._place("b", b, problem.b_format, problem.b_layout),
            "bit_op": problem.bit_op,
            "preference": problem.preference,
        }
        if "gate" in problem.epilogue:
            gate = random_values(self.rng, problem.b_format, problem.shapes[1], self.data)
            arguments["gate"] = self._place("gate", gate, problem.b_format, problem.b_layout)
        if problem.groups is not None:
            self.values["offsets"] = np.cumsum(problem.groups, dtype=np.int32)
            arguments["offsets"] = on_device(self.values["offsets"], problem.device)
        return arguments

    def _make_epilogue(self):
        problem, rng, descriptor = self.problem, self.rng, self.descriptor
        steps, shape, arguments = problem.epilogue, problem.shapes[2], {}
        # Bring every term to the size at which the activation bends, or at which an integer result has detail.
        out_format = descriptor.out_format
        size = min(out_format.largest / 2, 1000 if out_format.is_integer else 2)
        if "alpha" in steps:
            typical_sum = _typical(self.values["a"]) * _typical(self.values["b"]) * math.sqrt(max(problem.k, 1))
            self.scalars["alpha"] = self._scalar() * size / min(typical_sum, 2.0**63)
        if descriptor.epilogue.c_format:
            c_format = out_format if "c_is_out" in steps else Format(problem.c_format)
            c = random_values(rng, c_format, shape, "random", size)
            self.scalars["beta"] = 0 if "beta_zero" in steps else self._scalar() * size / _typical(c)
            if "beta_zero" in steps and c_format.specials != "none":
                c[...] = np.nan
            if "c_is_out" in steps:
                self.values["c"], self.out = c, self._make_out(c)
                arguments["c"] = self.out.operand
            else:
                arguments["c"] = self._place("c", c, c_format, problem.c_layout)
        if "bias" in steps:
            bias_shape = (problem.n,) if problem.groups is None else (len(problem.groups), problem.n)
            data = "small" if Format(problem.bias_format).is_integer else "random"
            bias = random_values(rng, problem.bias_format, bias_shape, data, size)
            arguments["bias"] = self._place("bias", bias, problem.bias_format, problem.bias_layout)
        return arguments | self.scalars | {"activation": descriptor.epilogue.activation}

    def _scalar(self):
        real, imaginary = (self.rng.uniform(0.5, 1.5, 2) * self.rng.choice([-1, 1], 2)).tolist()
        return complex(real, imaginary) if self.descriptor.sum_format.family == "complex" else real

    def _place(self, name, values, format, layout):
        self.values[name], self.inputs[name] = values, Guarded(values, format, layout, self.problem.device)
        return self.inputs[name].operand

    def _make_out(self, contents):
        layout, device = self.problem.out_layout or "row", self.problem.device
        return Guarded(contents, self.descriptor.out_format, layout, device, rng=self.rng, packed_along_n=True)

    def _compare(self, got):
        descriptor, out_format = self.descriptor, self.descriptor.out_format
        is_reproducible = bool(self.states_sums and self.problem.preference and self.problem.preference.reproducible)
        exact, stepwise = reference.matmul(descriptor, **self.values, **self.scalars, reproducible=is_reproducible)
        integer_sum = descriptor.sum_format.is_integer
        same = same_values(got, stepwise, signed_zeros=integer_sum)
        is_exact = integer_sum or (self.data != "random" and all(map(has_whole_values, self.problem.formats)))
        if (is_exact or is_reproducible) and descriptor.epilogue.activation in (None, "relu"):
            assert_everywhere(same, "equal to the reference", got=got, expected=stepwise, exact=exact)

        bound = self.plan.precision_guarantee.error_bound(**self.values | self.for_bound, **self.scalars)
        with np.errstate(all="ignore"):
            target = clamp(exact, out_format)
            # With no finite bound, expect the reference's NaN or infinity, or a result on the brink of one.
            on_the_brink = (np.abs(got) > out_format.largest / 2) & (np.sign(got) == np.sign(stepwise))
            # After large terms cancel, the error alone may pass float16's range, which leaves no bound either.
            cancelled = (out_format is Format.float16) & (np.abs(exact) <= Format.float16.largest) & ~np.isnan(got)
            excused = same | on_the_brink | cancelled | self._is_lost_infinity(got, exact) | self._may_overflow_sums()
            passed = np.where(np.isfinite(bound), np.abs(got * 1.0 - target) <= bound, excused)
        assert_everywhere(passed, "within the error bound", got=got, exact=target, bound=bound)

    def _may_overflow_sums(self):
        """Random 64-bit integers, squared by a gate or by each other, reach the end of float32's range on the way."""
        longest = [each.is_integer and each.bits == 64 for each in self.problem.formats]
        return self.data == "random" and (all(longest) or (any(longest) and self.descriptor.epilogue.gate))

    def _is_lost_infinity(self, got, exact):
        """A smooth activation of a negative gate may underflow to 0, and that times an infinity is NaN."""
        epilogue = self.descriptor.epilogue
        if not epilogue.gate or epilogue.activation in (None, "relu"):
            return False
        return np.isinf(exact) & same_values(got, reference.convert(np.full(1, np.nan), self.descriptor.out_format))


class BoundedTrial(Trial):
    """Spares a large reproducible product the slow reference of its sums."""

    states_sums = False


def clamp(exact, format):
    """What `error_bound` measures from: the exact result, brought into the format's range."""
    if format.family in ("bit", "bool"):
        return reference.convert(exact, format) * 1.0
    if format.family == "complex":
        return exact
    return np.clip(exact * 1.0, float(format.lowest), float(format.largest))


def _typical(values):
    finite = np.abs(values[np.isfinite(values)] * 1.0)
    return float(finite.mean()) if finite.any() else 1.0
