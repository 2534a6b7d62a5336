"""A model as a compressed-tensors checkpoint, under the names of its original one, which other programs expect."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from anygemm.checkpoints.compressing import Compression, compress, compression_of
from anygemm.checkpoints.entry import Entry
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.files.parts import put_together, take_apart
from anygemm.files.state import ENTRIES
from anygemm.tensors import Tensor
from anygemm.torch.experts import Stack, kind_of
from anygemm.torch.holder import holders_in
from anygemm.torch.linear import Linear
from anygemm.torch.receiving import divide_by_scales
from anygemm.torch.traced import Traced
from anygemm.torch.weights import from_numpy, tensor_in


def writer(model: Any) -> Callable[[Path], object]:
    """Convert the weights, and return what writes them to a folder."""
    stand_in = copy.copy(model)  # With the same modules, and settings of its own.
    stand_in._weight_conversions = getattr(vars(stand_in).pop("hf_quantizer", None), "conversions", None)
    state, layers = _original_state(stand_in), dict[Compression, dict[str, Tensor]]()
    paths: dict[Compression, list[str]] = {}
    for name in [name for name, value in state.items() if isinstance(value, Traced)]:
        traced = state.pop(name)
        tensor = traced.gathered()
        if tensor is None or traced.ndim != 2 or traced.axis != -1 or not name.endswith(".weight"):
            raise Unsupported(f"{name!r} cannot be exported: compressed-tensors stores only linear layers, not stacks")
        how = compression_of(name, tensor, traced.entry.activations())
        layers.setdefault(how, {})[name.removesuffix(".weight")] = tensor
        paths.setdefault(how, []).append(traced.entry.keys[0])
    # transformers looks a layer up by its name in the model, and other programs by its name in the file.
    ignored = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, Linear)
    ]
    ignored += [
        name.removesuffix(".weight") for name, value in state.items() if name.endswith(".weight") and value.ndim == 2
    ]
    groups: dict[str, Any] = {}
    for nominal, tensors in layers.items():
        how = nominal.dividing([each.shape[1] for each in tensors.values()])
        targets = ["Linear"] if len(layers) == 1 else sorted({*tensors, *paths[nominal]})
        if not how.suits_experts and any(isinstance(model.get_submodule(each), Stack) for each in paths[nominal]):
            warnings.warn(
                "transformers refuses or misreads experts in this scheme, though the format has it; for transformers, "
                "use integers with no zero points or activations, fp8 by rows, or mxfp4",
                stacklevel=3,
            )
        groups[f"group_{len(groups)}"] = how.settings(targets)
        for name in list(tensors):
            state |= {f"{name}.{part}": from_numpy(array) for part, array in compress(tensors.pop(name), how).items()}
    formats = {group["format"] for group in groups.values()}
    stand_in.config = copy.deepcopy(model.config)
    stand_in.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(dict.fromkeys(ignored)),
    }
    return lambda folder: stand_in.save_pretrained(folder, state_dict=state, save_original_format=False)


def _original_state(model: Any) -> dict[str, Any]:
    holders = holders_in(model)
    if not holders:
        raise InvalidProblem("model has no quantized layer; call ag.torch.quantize_ first, or use save_pretrained")
    for name, module in model.named_modules():
        if hasattr(module, "adapter_layer_names"):
            raise InvalidProblem(f"{name!r} has an adapter; merge it first, or save it apart")
        if divide_by_scales in module._forward_hooks.values():
            raise Unsupported(
                f"{name!r} cannot be exported: compressed-tensors has no scales for an activation function"
            )
    state: dict[str, Any] = {name: value for name, value in model.state_dict().items() if not name.endswith(ENTRIES)}
    if offloaded := [name for name, value in state.items() if value.is_meta]:
        raise Unsupported(f"{offloaded[0]!r} is offloaded; load the model on the CPU to export it")
    state, traced = remove_tied_weights_from_state_dict(state, model), {}
    for name, (path, holder) in holders.items():
        if isinstance(holder, nn.Embedding) or getattr(holder, "_replaces", nn.Linear) is not nn.Linear:
            kind = "embeddings" if isinstance(holder, nn.Embedding) else "Conv1D layers"
            raise Unsupported(f"{name!r} cannot be exported: compressed-tensors' readers take no quantized {kind}")
        parts, description = take_apart(tensor_in(holder._held()), name)
        tensor = put_together(parts, description or {})
        entry = Entry(Path(), lambda: None, (path,), 0, None, True, lambda own=holder.activations: own)  # type: ignore[misc]
        traced[name] = Traced.of(tensor, torch.empty(0, device="cpu"), entry)
        experts = kind_of(model.get_submodule(path.rpartition(".")[0])) if isinstance(holder, Stack) else None
        traced[name] = traced[name].mT if experts and experts.is_turned else traced[name]
    state = revert_weight_conversion(model, state | traced)
    kept = {value.entry.keys[0] for value in state.values() if isinstance(value, Traced)}
    if sum(value.numel() for value in state.values() if isinstance(value, Traced)) != sum(
        each.numel() for each in traced.values()
    ):
        name = next((name for name, (path, _) in holders.items() if path not in kept), next(iter(holders)))
        raise Unsupported(f"{name!r} cannot be exported: the original checkpoint's layout cuts across its groups")
    return state
