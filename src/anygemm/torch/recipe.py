"""The formats of a trainable layer as lines of text, which pickles and graphs can hold."""

from __future__ import annotations

import functools
from typing import Any

from anygemm.errors import InvalidProblem
from anygemm.formats.quantizing import RECIPES, Scheme
from anygemm.tensors.quantization import read_scheme
from anygemm.tensors.rounding import check_neighbours
from anygemm.torch.products import block_beside

# The spellings of the weights, the activations and the gradients, such as "e4m3 1 -1 nearest", or None for floats.
Recipe = tuple[str, str | None, str | None]

_ANY_MATRIX = (1, 1)


def write_recipe(weights: Any, activations: Any, gradients: Any, block: Any, gradient_rounding: Any) -> Recipe:
    """Refuse bad options, and spell the others."""
    if not isinstance(gradient_rounding, str) or gradient_rounding not in ("nearest", "stochastic"):
        raise InvalidProblem(f"gradient_rounding is {gradient_rounding!r}; use 'nearest' or 'stochastic'")
    if gradient_rounding == "stochastic" and gradients is None:
        raise InvalidProblem("gradient_rounding is 'stochastic', but gradients is None; give them a format")
    sizes = read_scheme("int8", block, _ANY_MATRIX, False, False, None)[0].block
    for_weights = _spelled("weights", weights, sizes, "nearest")
    own = scheme_of(for_weights).block
    if block is not None and sizes not in (own, (1, -1)):
        raise InvalidProblem(f"block is {block}, but {weights} has blocks of its own; leave block out")
    lines = block_beside(own)  # The rule of frozen layers, so that freezing changes no result.
    return (
        for_weights,
        None if activations is None else _spelled("activations", activations, lines, "nearest"),
        None if gradients is None else _spelled("gradients", gradients, lines, gradient_rounding),
    )


def options_of(recipe: Recipe) -> dict[str, Any]:
    """The arguments of `write_recipe` that give it."""
    names = (spelling and _words(spelling)[0] for spelling in recipe)
    options: dict[str, Any] = dict(zip(("weights", "activations", "gradients"), names, strict=True))
    options["block"] = scheme_of(recipe[0]).block
    return options | {"gradient_rounding": _words(recipe[2])[-1] if recipe[2] else "nearest"}


@functools.cache
def scheme_of(spelling: str) -> Scheme:
    """With K as the last axis."""
    format, rows, columns, _ = _words(spelling)
    scheme, _ = read_scheme(format, (int(rows), int(columns)), _ANY_MATRIX, False, False, None)
    return scheme._replace(is_stochastic=is_stochastic(spelling))


def is_stochastic(spelling: str) -> bool:
    """It reads the text alone, so `torch.compile` can follow it."""
    return spelling.endswith(" stochastic")


def _words(spelling: str) -> list[str]:
    return spelling.rsplit(" ", 3)


def _spelled(role: str, format: Any, block: tuple[int, int], rounding: str) -> str:
    try:
        scheme, _ = read_scheme(format, None, _ANY_MATRIX, False, False, None)
        if rounding == "stochastic":
            check_neighbours(scheme.format)
    except InvalidProblem as error:
        raise InvalidProblem(f"{role} is {format!r}: {error}") from None
    is_recipe = isinstance(format, str) and format.lower() in RECIPES
    name, (rows, columns) = (format.lower(), scheme.block) if is_recipe else (scheme.format, block)
    return f"{name} {rows} {columns} {rounding}"
