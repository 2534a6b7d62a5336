"""A fusion's first result is compared with what the module's own layers give, and that decides whether it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LEAST_TOLERANCE = 1e-4


class Trust:
    """Its verdict is None until an input has told."""

    verdict: bool | None = None

    def run(self, x: Any, fused: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        """The fused result if it is trusted, from the first call on, so that equal calls give equal bits."""
        if self.verdict:
            return fused()
        expected = plain()
        if self.verdict is False or torch.compiler.is_compiling():
            return expected
        if x.is_cuda and torch.cuda.is_current_stream_capturing():  # Comparing would wait for the GPU.
            return expected
        got = fused()
        pairs = list(zip(got, expected, strict=True)) if isinstance(got, tuple) else [(got, expected)]
        sizes = [(_norm(ours - theirs), _norm(theirs)) for ours, theirs in pairs if ours.is_floating_point()]
        if not (all(size < float("inf") for _, size in sizes) and x.any()):  # NaN and zeros tell nothing.
            return expected
        tolerance = max(4 * torch.finfo(x.dtype).eps, _LEAST_TOLERANCE)  # The plain result is rounded more often.
        has_its_types = all(ours.dtype == theirs.dtype for ours, theirs in pairs)
        self.verdict = has_its_types and all(error <= tolerance * size for error, size in sizes)
        return got if self.verdict else expected


def is_inference(x: Any) -> bool:
    """Whether nothing but a result is wanted of this input: no gradient, no trace and no mere shape."""
    return type(x) is torch.Tensor and not (torch.is_grad_enabled() or torch.jit.is_tracing() or x.is_meta)


def _norm(x: Any) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)))
