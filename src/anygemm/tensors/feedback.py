"""Error feedback (GPTQ): columns are rounded in turn, and each makes up for the errors of those before it.

With `hessian = L @ L.T`, the loss is `|errors @ L|^2`. Its term j holds only the errors of columns j and later, so
going from the last column to the first, each can nearly cancel its own term. That needs no inverse.
"""

from __future__ import annotations

from typing import Any

from anygemm.errors import InvalidProblem
from anygemm.tensors.snapping import Snapper, dense

DAMPING = 0.01  # Of the mean diagonal.
_PANEL = 128  # Columns whose feedback from earlier panels is one product.
_MOST_AT_ONCE = 1 << 28  # Elements. Small matrices, such as experts, share each column's launches.


def round_with_feedback(snapper: Snapper, values: Any, scales: Any, zeros: Any, hessians: list[Any]) -> Any:
    """The codes, as floats, of `[B, N, K]` values, given each element's scale and zero point, and B Hessians."""
    xp, (count, rows, columns) = snapper.xp, values.shape
    step, codes = max(_MOST_AT_ONCE // (columns * (rows + columns)), 1), xp.empty_like(values)
    for start in range(0, count, step):
        own = slice(start, start + step)
        factored = {id(each): each for each in hessians[own]}
        factored = {key: _factor(xp, each) for key, each in factored.items()}
        orders, shares = zip(*(factored[id(each)] for each in hessians[own]), strict=True)
        arrays = (None if each is None else _columns(xp, each[own], orders) for each in (values, scales, zeros))
        for matrix, order, found in zip(codes[own], orders, _sweep(snapper, xp.stack(shares), *arrays), strict=True):
            matrix[:, order] = found.T
    return codes


def _factor(xp: Any, hessian: Any) -> tuple[Any, Any]:
    """The columns in order of rising importance, and the share that each takes of every later one's error."""
    order = xp.argsort(hessian.diagonal())
    matrix = xp.asarray(dense(hessian[order][:, order]), dtype=xp.float64)
    # An input that is always zero has only the damping, and so takes no feedback; so has each of an unused layer.
    matrix.reshape(-1)[:: len(matrix) + 1] += DAMPING * float(matrix.diagonal().mean()) or 1.0
    try:
        lower = xp.linalg.cholesky(matrix)
    except getattr(xp.linalg, "LinAlgError", ()):
        lower = None
    if lower is None or not xp.isfinite(lower).all():
        raise InvalidProblem("hessian is not positive semidefinite; pass X.T @ X of the inputs, summed in float32")
    return order, dense(xp.asarray((lower / lower.diagonal()).T, dtype=xp.float32))


def _columns(xp: Any, stack: Any, orders: tuple[Any, ...]) -> Any:
    """`[B, K, N]`, so that a column is contiguous."""
    return dense(xp.stack([matrix.T[order] for matrix, order in zip(stack, orders, strict=True)]))


def _sweep(snapper: Snapper, shares: Any, values: Any, scales: Any, zeros: Any) -> Any:
    xp, bounds = snapper.xp, snapper.bounds(None)
    errors, codes = xp.zeros_like(values), xp.empty_like(values)
    for end in range(values.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        wanted = values[:, start:end] + shares[:, start:end, end:] @ errors[:, end:]
        panel_shares, panel_errors = shares[:, start:end, start:end], errors[:, start:end]
        for column in reversed(range(start, end)):
            here, inside = slice(column, column + 1), slice(column - start, column - start + 1)
            scale = scales[:, here]
            quotients = (wanted[:, inside] + panel_shares[:, inside] @ panel_errors) / scale
            codes[:, here] = found = snapper.snap(
                quotients, bounds if zeros is None else snapper.bounds(zeros[:, here])
            )
            errors[:, here] = values[:, here] - found * scale
    return codes if zeros is None else codes + zeros
