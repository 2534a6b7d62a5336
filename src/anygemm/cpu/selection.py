"""Choosing the program for a descriptor."""

from __future__ import annotations

import math

import numpy as np

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.precision import PrecisionGuarantee
from anygemm.contract.preference import Preference
from anygemm.contract.program import Geometry, Pointers, Program, Runner
from anygemm.contract.sku import gemm_sku
from anygemm.errors import Unsupported
from anygemm.formats import codec
from anygemm.formats.table import Format


def select(descriptor: GemmDescriptor, preference: Preference) -> Program:
    for name in ("pipeline", "partition", "load_flows"):
        if getattr(preference, name) is not None:
            raise Unsupported(f"the preference {name} applies to GPU kernels; leave it out on the CPU")
    return NumpyProgram(descriptor)


class NumpyProgram:
    def __init__(self, d: GemmDescriptor) -> None:
        self.descriptor, self.workspace_size, total = d, 0, d.sum_format
        self.sku = gemm_sku(d, backend="cpu", architecture="portable", kernel="numpy", instruction="numpy", passes=())
        self.precision_guarantee = PrecisionGuarantee(
            math_precision=(total, total),
            accumulator=total,
            deterministic=True,
            bit_stable_on_same_hardware=total.is_integer,
            _descriptor=d,
            _relative_sum_error=0 if total.is_integer else (2 * d.k + 4) * 2.0**-total.precision,
        )

    def explain(self) -> list[str]:
        return ["decode, then numpy.matmul"]

    def bind(self, geometry: Geometry) -> Runner:
        d, g = self.descriptor, geometry
        real = np.dtype(str(d.epilogue_format)).type

        @np.errstate(all="ignore")
        def run(pointers: Pointers, alpha: complex, beta: complex, stream: int) -> None:
            if 0 in g.out.shape:
                return
            a, b = (codec.read(s, p).astype(str(d.sum_format)) for s, p in zip((g.a, g.b), pointers))
            if d.bit_op in ("sign", "xor"):
                a, b = (2 * x - 1 if f is Format.bin else x for x, f in ((a, d.a_format), (b, d.b_format)))
            x = (d.k - a @ b) // 2 if d.bit_op == "xor" else a @ b
            if d.epilogue:
                x = x.astype(real)
                if d.epilogue.alpha:
                    x = x * real(alpha if x.dtype.kind == "c" else alpha.real)
                if g.c and beta != 0:
                    x = x + real(beta if x.dtype.kind == "c" else beta.real) * codec.read(g.c, pointers[3]).astype(real)
                if g.bias:
                    x = x + codec.read(g.bias, pointers[4]).astype(real)
                if d.epilogue.activation == "relu":
                    x = np.maximum(x, 0)
                elif d.epilogue.activation == "silu":
                    x = x / (1 + np.exp(-x))
                elif d.epilogue.activation == "gelu":
                    x = (x / 2 * np.vectorize(math.erfc)(x.astype(float) * -(0.5**0.5))).astype(real)
            out = g.out
            if g.offsets:
                rows, start = np.zeros_like(x[0]), 0
                for group, end in enumerate(codec.read(g.offsets, pointers[5]).tolist()):
                    rows[start:end], start = x[group, start:end], end
                x, out = rows, out._replace(shape=out.shape[1:], strides=out.strides[1:])
            codec.write(x, out, pointers[2])

        return run
