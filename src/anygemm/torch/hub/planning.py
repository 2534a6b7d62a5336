"""Which tensors of a checkpoint `Config` would quantize, for a program that reads the files itself."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from anygemm.torch.choosing import choose
from anygemm.torch.hub.converting import renamer
from anygemm.torch.hub.models import config_of, model_class, read_config_file


def plan(config: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The axis of the inputs in each stored tensor that is to be quantized."""
    kind = model_class(settings := read_config_file(config), config)
    with torch.device("meta"):
        model = kind(config_of(kind.config_class, settings, {}, config)[0])
    choice, targets = choose(model, (), with_embeddings=False, is_loaded=False), model.state_dict()
    if choice.warning:
        warnings.warn(choice.warning.replace("embeddings='int8'", "--embeddings int8"), stacklevel=2)
    places = {place.name: place for group in choice.groups for place in group}
    rename, axes = renamer(model, targets, get_model_conversion_mapping(model)), {}
    for name, shape in shapes.items():
        if len(shape) > 1 and all(each in places for each in rename(name)):
            place = places[rename(name)[0]]
            own = tuple(place.parameter.shape)
            if len(shape) == len(own):  # A converter may turn it. One that stacks experts takes linear layers.
                is_turned = place.is_turned != (tuple(shape[-2:]) == own[:-3:-1] != own[-2:])
                axes[name] = -2 if is_turned else -1
            elif len(shape) == 2:
                axes[name] = -1
    return axes
