"""The operands of plain products in any layout and wide format, beside PyTorch's `@`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import anygemm as ag
from anygemm.bench.cases import OrdinaryCase
from anygemm.bench.check import WrongResult
from anygemm.bench.torch_operands import Contender
from anygemm.contract.sku import KernelSku
from anygemm.formats.table import Format

# The error allowed in any element, as a share of a typical one, by the format's precision.
_SLACK = {53: 2.0**-36, 24: 2.0**-12}
_NARROW_SLACK = 2.0**-4


class OrdinaryWork:
    """Floats are checked whole, against float64. Integers are checked by a random vector, modulo 2^64."""

    def __init__(self, case: OrdinaryCase, device: str) -> None:
        self._case, self._source = case, {"generator": torch.Generator(device).manual_seed(0), "device": device}
        self._dtype = getattr(torch, str(case.format))
        a = self._random(case.a_rows, is_turned=case.layout in ("tn", "gram"))
        w = a if case.layout == "gram" else self._random(case.w_rows, is_turned=case.layout != "nt")
        if case.is_hard:  # Each product is near 1, but no step can serve a whole row.
            factors = 2.0 ** torch.randint(-60, 61, (case.k,), **self._source).to(a.real.dtype)
            a, w = a * factors, w / factors
        self._inputs = (a,) if case.layout == "gram" else (a, w)
        self._a, self._b = a, w.mT

    def ours(self) -> Contender:
        """The public call."""
        check = self._check_integers if self._case.format.is_integer else self._check_floats
        return Contender("anygemm", self._inputs, _binder(partial(ag.matmul, preference=self._case.preference)), check)

    def sku(self) -> KernelSku:
        """What the public call runs."""
        return ag.plan(self._a, self._b, preference=self._case.preference).sku

    def peer(self) -> Contender:
        """PyTorch has no product of wide integers, so theirs is the inexact one of float64."""
        torch.backends.cuda.matmul.allow_tf32 = False
        format = Format.float64 if self._case.format.is_integer else self._case.format
        inputs = tuple(each.to(getattr(torch, str(format))) for each in self._inputs)
        name = "cuBLAS" if self._case.suite else f"cuBLAS {format}"
        return Contender(name, inputs, _binder(torch.matmul), self._check_floats)

    def _random(self, rows: tuple[int, ...], is_turned: bool) -> Any:
        format, shape = self._case.format, (*rows, self._case.k)
        if format.is_integer:
            values = torch.randint(int(format.lowest), int(format.largest), shape, dtype=self._dtype, **self._source)
        else:
            values = torch.randn(shape, dtype=self._dtype, **self._source)
        return values.mT.contiguous().mT if is_turned else values

    def _check_floats(self, result: Any) -> None:
        wide = torch.complex128 if result.is_complex() else torch.float64
        expected = self._a.to(wide) @ self._b.to(wide)
        # A Gram matrix's diagonal is far larger than a typical sum.
        allowed = _SLACK.get(Format(result.dtype).precision, _NARROW_SLACK) * (expected.abs() + self._typical_sum())
        _require((result - expected).abs() <= allowed)

    def _typical_sum(self) -> float:
        format = self._case.format
        return float(self._case.k**0.5 * (format.largest**2 if format.is_integer else 1))

    def _check_integers(self, result: Any) -> None:
        vector = torch.randint(2**62, (self._case.n,), **self._source) | 1
        expected = (self._a * (self._b * vector).sum(-1).unsqueeze(-2)).sum(-1)
        _require((result * vector).sum(-1) == expected)


def _binder(multiply: Callable[[Any, Any], Any]) -> Callable[..., Callable[[], Any]]:
    return lambda *inputs: partial(multiply, inputs[0], inputs[-1].mT)


def _require(right: Any) -> None:
    if wrong := int((~right).sum()):
        raise WrongResult(f"{wrong} of {right.numel()} checks of the result failed")
