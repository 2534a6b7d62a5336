"""transformers' quantizer, and what lets a quantized model be counted, tied and saved."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers import HfQuantizer, register_quantizer

from anygemm.checkpoints.loading import OWN_METHOD
from anygemm.files.state import ENTRIES
from anygemm.files.stored import NOTICE
from anygemm.torch import experts
from anygemm.torch.holder import Holder, holders_in
from anygemm.torch.hub.arrivals import Arrivals, Quantizing, Restoring
from anygemm.torch.hub.config import Config, Restoration
from anygemm.torch.hub.converting import OWN_NAMES, Deliver
from anygemm.torch.options import Rounding
from anygemm.torch.pretrained import is_pretrained
from anygemm.torch.swapping import uninstall

ALL_EXPERTS_FUNCTIONS.register(experts.IMPLEMENTATION, experts.forward)

# An empty parameter for a model that has no other, such as OLMo: transformers takes its type and its device from one.
ANCHOR = "_type_and_device"


@register_quantizer(OWN_METHOD)
class Quantizer(HfQuantizer):
    """Quantizes a checkpoint as it is loaded, or restores one that is quantized."""

    is_trainable = is_compileable = True
    pre_quantized: bool
    quantization_config: Config
    _arrivals: Any = None  # Only while loading.

    def __init__(self, quantization_config: Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._is_stored = self.pre_quantized or quantization_config._restoration is not None
        self._device_map: dict[str, Any] = {}
        self.conversions: list[Any] | None = None  # Those that give the checkpoint's names back.
        # Either way transformers is to hand over one tensor at a time, in the model's own type.
        self.pre_quantized = False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict):
            self._device_map.update(device_map)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        config = self.quantization_config
        paths = [Path(each) for each in checkpoint_files or () if str(each).endswith(".safetensors")]
        with torch.device("cpu"):  # This runs where new tensors are on the meta device.
            arrivals: Arrivals = (
                Restoring(model, config._restoration or Restoration(), paths)
                if self._is_stored
                else Quantizing(model, config, paths)
            )
        self._arrivals, arrivals.device_map = arrivals, self._device_map

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> Any:
        # Loading an adapter comes here too.
        return weight_conversions if self._arrivals is None else self._arrivals.conversions(weight_conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._arrivals is not None and param_name in self._arrivals.sizes

    def param_element_size(self, model: Any, param_name: str, param: Any) -> Any:
        return (self._arrivals.sizes if self._arrivals else {}).get(param_name, param.element_size())

    def get_quantize_ops(self) -> Deliver:
        return Deliver(self._arrivals.take, self._arrivals.errors)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        arrivals, self._arrivals = self._arrivals, None
        self.quantization_config = Config.from_dict(self.quantization_config.to_dict())  # Without the batches.
        arrivals.finish()
        self.conversions = None if self._is_stored else model._weight_conversions
        mark(model)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        mark(uninstall(model))
        return model if dtype in (None, model.config.dtype) else model.to(dtype)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state = {name: value for name, value in model.state_dict().items() if not name.endswith(ANCHOR)}
        holders, seen = holders_in(model), set[Holder]()
        # A tied weight is stored under the name that the others are tied to.
        for name, (path, holder) in sorted(holders.items(), key=lambda item: item[0] in model.all_tied_weights_keys):
            keys, is_repeated = [key for each in ENTRIES if (key := f"{path}.{each}") in state], holder in seen
            seen.update(holder._twins or [holder])
            if is_repeated and name in model.all_tied_weights_keys:
                for key in keys:
                    del state[key]
            else:
                state.update({key: state[key].clone() for key in keys if is_repeated})
                state[name] = torch.tensor(list(NOTICE), dtype=torch.uint8, device="cpu")
        return state, dict(OWN_NAMES)


def mark(model: Any, rounding: Rounding | None = None) -> None:
    """Tell transformers whether a model now has quantized weights."""
    quantizer = vars(model).get("hf_quantizer")
    parts = [module for module in model.modules() if is_pretrained(module)]
    if isinstance(quantizer, Quantizer):
        model.is_quantized = False  # It only forbids casts and training, which the layers allow.
    if not any(isinstance(module, Holder) for module in model.modules()):
        if isinstance(quantizer, Quantizer):
            quantizer.remove_quantization_config(model)
            model._weight_conversions = quantizer.conversions
            for part in parts:
                part._parameters.pop(ANCHOR, None)
                for name in _OVERRIDES:
                    vars(part).pop(name, None)
                vars(part.config).pop("_is_quantized", None)
        return
    if not isinstance(quantizer, Quantizer):
        model.hf_quantizer = quantizer = Quantizer(Config.from_dict({}))
        quantizer.conversions = getattr(model, "_weight_conversions", None)
    if rounding is not None:
        quantizer.quantization_config = Config(**rounding._asdict())
    model.config.quantization_config, model._weight_conversions = quantizer.quantization_config, []
    for part in reversed(parts):
        vars(part).update({name: Override(part, function) for name, function in _OVERRIDES.items()})
        likes = [each._like for each in part.modules() if isinstance(each, Holder)]
        if likes and next(part.parameters(), None) is None:
            part.register_parameter(ANCHOR, nn.Parameter(likes[0].clone(), requires_grad=False))


class Override:
    """A method of one model, which does not keep that model alive. Pickles name this class."""

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self._model, self._function = weakref.ref(model), function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._model(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self._model(), self._function)


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """The count of the model before it was quantized."""
    count: int = type(model).num_parameters(model, only_trainable, False)
    if exclude_embeddings:
        tables = {vars(each)["_parameters"].get("weight") for each in model.modules() if isinstance(each, nn.Embedding)}
        count -= sum(each.numel() for each in tables - {None} if each.requires_grad or not only_trainable)
    for twins in () if only_trainable else {holder._twins or (holder,) for _, holder in holders_in(model).values()}:
        if not (exclude_embeddings and any(isinstance(each, nn.Embedding) for each in twins)):
            count += twins[0].weight.numel()
    return count


def get_expanded_tied_weights_keys(model: Any, *args: Any, **kwargs: Any) -> dict[str, str]:
    """The ties that `tie_weights` makes again. Quantized modules keep their own."""
    ties, holders = type(model).get_expanded_tied_weights_keys(model, *args, **kwargs), holders_in(model)
    return {target: source for target, source in ties.items() if target not in holders and source not in holders}


_OVERRIDES: dict[str, Any] = {each.__name__: each for each in (num_parameters, get_expanded_tied_weights_keys)}
