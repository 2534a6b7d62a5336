"""The formats of a trainable layer as a line of text, which is all that pickles and graphs can hold."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

from anygemm.errors import InvalidProblem
from anygemm.formats.quantizing import RECIPES, Scheme
from anygemm.tensors.quantization import read_scheme
from anygemm.tensors.rounding import check_neighbours

_ANY_MATRIX = (1, 1)


class TrainingRecipe(NamedTuple):
    """Checked options, as JSON can hold them."""

    weights: str
    activations: str | None
    gradients: str | None
    block: tuple[int, int] | None
    gradient_rounding: str


def write_recipe(weights: Any, activations: Any, gradients: Any, block: Any, gradient_rounding: Any) -> str:
    """Refuse bad options, and spell the others."""
    if not isinstance(gradient_rounding, str) or gradient_rounding not in ("nearest", "stochastic"):
        raise InvalidProblem(f"gradient_rounding is {gradient_rounding!r}; use 'nearest' or 'stochastic'")
    if gradient_rounding == "stochastic" and gradients is None:
        raise InvalidProblem("gradient_rounding is 'stochastic', but gradients is None; give them a format")
    name, (_, sizes) = _format_name("weights", weights), read_scheme("int8", block, _ANY_MATRIX, False, False, None)
    if name in RECIPES and sizes not in (None, (1, -1), RECIPES[name].block):
        raise InvalidProblem(f"block is {block}, but {name} has blocks of its own; leave block out")
    recipe = TrainingRecipe(
        name,
        None if activations is None else _format_name("activations", activations),
        None if gradients is None else _format_name("gradients", gradients),
        None if name in RECIPES else sizes,
        gradient_rounding,
    )
    if (scheme := scheme_in(text := json.dumps(recipe), "gradients")) and scheme.is_stochastic:
        check_neighbours(scheme.format)
    return text


def read_recipe(text: str) -> TrainingRecipe:
    """What `write_recipe` was given."""
    recipe = TrainingRecipe(*json.loads(text))
    return recipe._replace(block=recipe.block and (recipe.block[0], recipe.block[1]))


@functools.cache
def scheme_in(text: str, role: str) -> Scheme | None:
    """How the "weights", "activations" or "gradients" are quantized, with K as the last axis; None if they are not."""
    recipe = read_recipe(text)
    format, block = getattr(recipe, role), recipe.block
    if format is None:
        return None
    if role != "weights":  # The rule of frozen layers, so that freezing changes no result.
        block = 1, block[1] if block and block[0] > 1 else -1
    scheme, _ = read_scheme(format, None if format in RECIPES else block, _ANY_MATRIX, False, False, None)
    return scheme._replace(is_stochastic=role == "gradients" and recipe.gradient_rounding == "stochastic")


def _format_name(role: str, format: Any) -> str:
    try:
        scheme, own_block = read_scheme(format, None, _ANY_MATRIX, False, False, None)
    except InvalidProblem as error:
        raise InvalidProblem(f"{role} is {format!r}: {error}") from None
    return str(format).lower() if own_block else str(scheme.format)
