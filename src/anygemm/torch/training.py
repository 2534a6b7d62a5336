"""`quantize_training_` and `freeze_`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from anygemm.errors import InvalidProblem, Unsupported
from anygemm.torch.choosing import choose
from anygemm.torch.offloading import attach_hook, detach_hook
from anygemm.torch.options import Rounding, read_rounding
from anygemm.torch.places import Place
from anygemm.torch.pretrained import mark_pretrained
from anygemm.torch.recipe import Recipe, options_of, write_recipe
from anygemm.torch.swapping import Replacement, check_model, install
from anygemm.torch.trainable import TrainableLinear


def quantize_training_(
    model: Any,
    *,
    weights: Any = "e4m3",
    activations: Any = "e4m3",
    gradients: Any = "e4m3",
    block: Sequence[int] | None = (1, -1),
    gradient_rounding: str = "nearest",
    skip: str | Iterable[str] = (),
) -> Any:
    """Turn a model's linear layers into `TrainableLinear`, and return the model. After an error it is unchanged.

    The layers are those that `quantize_` would take, and `skip` is as there. They keep their parameters and hooks, so
    an optimizer or a state dict made before still fits. The other options are the layer's.
    """
    check_model(model)
    recipe = write_recipe(weights, activations, gradients, block, gradient_rounding)
    places = [place for group in choose(model, _rounding_of(recipe, skip).skip, False).groups for place in group]
    layers = dict.fromkeys(place.module for place in places if isinstance(place.module, nn.Linear))
    others = [place.name for place in places if place.module not in layers]
    if not layers:
        raise Unsupported(f"model has no nn.Linear to train in narrow formats, only weights such as {others[0]!r}")
    if others:
        warnings.warn(
            f"{len(others)} weights, such as {others[0]!r}, belong to no nn.Linear, so they train in floats",
            stacklevel=2,
        )
    for layer in layers:
        hook = detach_hook(layer)  # It holds the old class's `forward`.
        layer.__class__, layer._recipe = TrainableLinear, recipe
        attach_hook(layer, hook)
    _avoid_fused_encoders(model)
    return model


def freeze_(model: Any) -> Any:
    """Turn each `TrainableLinear` of a model into a `Linear` with the same formats, and return the model.

    The master weights are dropped. For other formats, or for calibration, use `quantize_`.
    """
    check_model(model)
    groups: dict[tuple[int, Recipe], list[Place]] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, TrainableLinear):
            if layer._parameters.get("weight") is None:
                raise Unsupported(f"the weight of {path!r} is pruned or computed; make it a plain parameter first")
            place = Place(f"{path}.weight", layer, "weight", "linear")
            groups.setdefault((id(layer.weight), layer._recipe), []).append(place)
    if not groups:
        raise InvalidProblem("model has no TrainableLinear; use ag.torch.quantize_ for plain layers")
    replacements = []
    for (_, recipe), places in groups.items():
        rounding = _rounding_of(recipe)
        replacements.append(Replacement(places, rounding.round(places[0], places[0].parameter), rounding.activations))
    install(model, replacements)
    mark_pretrained(model)
    return model


def _rounding_of(recipe: Recipe, skip: Any = ()) -> Rounding:
    """The options of `quantize_` that give a trainable layer's forward pass."""
    options = {name: options_of(recipe)[name] for name in ("weights", "block", "activations")}
    return read_rounding(
        None, **options, zero_point=False, scale_format=None, skip=skip, method="absmax", embeddings=None
    )


def _avoid_fused_encoders(model: Any) -> None:
    """In `eval()`, PyTorch's encoders would multiply by the master weights themselves, and never call the layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
