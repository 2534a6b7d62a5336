"""Operands on which fixed point goes wrong, and exact arithmetic to judge their products."""

import hashlib
from fractions import Fraction

import numpy as np

WIDE = ["float32", "float64", "complex64", "complex128"]
RESULTS_HASH = "2c552b6c7b46e2d6"  # What `results_hash` gives on every machine, in every release.
KINDS = [
    "normal",
    "opposed",
    "log-normal",
    "cancelling",
    "constant",
    "large",
    "small",
    "sparse",
    "subnormal",
    "one outlier",
    "whole",
]


def hard_operands(rng, kind, dtype, m, n, k):
    """`a` and `b`. They are built from integer draws and powers of two, so that every machine gets the same bits."""
    real = np.finfo(dtype).dtype

    def bell(*shape):
        return rng.integers(-(2**51), 2**51, (4, *shape)).sum(0) * 2.0**-51

    def part():
        a, b = bell(m, k), bell(k, n)
        if kind == "opposed":
            exponents = rng.integers(-40, 41, k)
            return np.ldexp(a, exponents), np.ldexp(b, -exponents[:, None])
        if kind == "log-normal":
            return tuple(np.ldexp(x, (6 * bell(*x.shape)).astype(int)) for x in (a, b))
        if kind == "cancelling":
            a[:, 1::2], b[1::2] = -a[:, : k - 1 : 2], b[: k - 1 : 2] * (1 + 2.0**-20)
        if kind == "constant":
            return a[:, :1].repeat(k, 1), b[:1].repeat(k, 0)
        if kind == "sparse":
            return tuple(x * (rng.integers(12, size=x.shape) == 0) for x in (a, b))
        if kind == "subnormal":
            return np.ldexp(a, np.finfo(real).minexp - rng.integers(-3, 12, (m, 1))), np.ldexp(
                b, rng.integers(-9, 40, n)
            )
        if kind == "one outlier":
            a[::2, 0], b[0, ::3] = 2.0 ** (np.finfo(real).nmant + 16), 0
        if kind == "whole":
            return np.rint(3 * a), np.rint(3 * b)
        return tuple(np.ldexp(x, {"large": 40, "small": -40}.get(kind, 0)) for x in (a, b))

    operands = [each.astype(real).astype(dtype) for each in part()]
    if np.dtype(dtype).kind == "c":
        for operand, imaginary in zip(operands, part(), strict=True):
            operand.imag = imaginary
    return operands


def exact_errors(result, a, b):
    """Each element's distance from the product in rational arithmetic."""
    (ar, ai), (br, bi), (real, imag) = (
        [np.vectorize(Fraction)(np.float64(p)) for p in (x.real, x.imag)] for x in (a, b, result)
    )
    if a.dtype.kind != "c":
        return np.abs((real - ar @ br).astype(float))
    return np.hypot((real - ar @ br + ai @ bi).astype(float), (imag - ar @ bi - ai @ br).astype(float))


def with_specials(rng, a, b):
    """Copies with NaN and infinities in a few lines."""
    a, b = a.copy(), b.copy()
    for x in (a, b):
        x.flat[rng.integers(x.size, size=3)] = [np.nan, np.inf, -np.inf]
    return a, b


def results_hash(multiply):
    """Of `multiply(a, b)` on every kind of data in every format."""
    rng, digest = np.random.default_rng(15), hashlib.sha256()
    for dtype in WIDE:
        for kind in KINDS:
            a, b = hard_operands(rng, kind, dtype, 5, 7, 150)
            digest.update(multiply(*(with_specials(rng, a, b) if kind == "large" else (a, b))).tobytes())
    return digest.hexdigest()[:16]
