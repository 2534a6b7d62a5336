"""`quantize_` and `dequantize_`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from anygemm.torch.calibration import round_all
from anygemm.torch.choosing import choose
from anygemm.torch.migrating import accept_earlier_states
from anygemm.torch.options import read_batches, read_rounding
from anygemm.torch.pretrained import mark_pretrained
from anygemm.torch.swapping import check_model, install, uninstall

_GROUPS = (1, 128)


def quantize_(
    model: Any,
    weights: Any = "int4",
    block: Sequence[int] | None = _GROUPS,
    activations: Any = None,
    *,
    zero_point: bool = False,
    scale_format: Any = None,
    skip: str | Iterable[str] = (),
    method: str = "absmax",
    calibration: Iterable[Any] | None = None,
    embeddings: Any = None,
) -> Any:
    """Quantize a model's linear layers and experts, and return the model. After an error it is unchanged.

    Routers, adapters and task heads stay as they are. One warning lists any large weight that stays, and why.

    Args:
        model: A module, on any device.
        weights: A format or a recipe, as for `ag.quantize`.
        block: The outputs and inputs that share a scale. A recipe has its own.
        activations: A format or recipe, such as "int8", to which each layer quantizes its input.
        zero_point: As for `ag.quantize`.
        scale_format: As for `ag.quantize`; or "auto", which gives formats of under 8 bits a 16-bit scale.
        skip: Glob patterns for layers to leave, such as "lm_head" or "layers.0.*_proj".
        method: As for `ag.quantize`. "search" loses less.
        calibration: Batches of inputs: tensors, or dicts of keyword arguments. Weights are then rounded so as to
            change the layers' outputs least.
        embeddings: A format or recipe for embeddings, and for the heads that are tied to them.
    """
    check_model(model)
    rounding = read_rounding(
        _GROUPS,
        weights=weights,
        block=block,
        activations=activations,
        zero_point=zero_point,
        scale_format=scale_format,
        skip=skip,
        method=method,
        embeddings=embeddings,
    )
    batches, choice = read_batches(calibration), choose(model, rounding.skip, rounding.embeddings is not None)
    replacements = round_all(model, choice.groups, rounding, batches)
    choice.warn()
    install(model, replacements)
    accept_earlier_states(model)
    mark_pretrained(model, rounding)
    return model


def dequantize_(model: Any) -> Any:
    """Turn every quantized module of a model back into a plain one with the same values, and return the model."""
    check_model(model)
    uninstall(model)
    mark_pretrained(model)
    return model


def _widen_modules_to_save(parent: Any, name: str, child: Any) -> Any:
    """peft trains a copy of each of `modules_to_save`, which must therefore have parameters."""
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        child._holds_trained_copies = True
    elif child is not None and vars(parent).get("_holds_trained_copies"):
        return uninstall(child)
    return None


nn.modules.module.register_module_module_registration_hook(_widen_modules_to_save)
