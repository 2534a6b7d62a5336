"""A GGUF file as a model: its class, and its tensors under the model's names, by transformers' own tables."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import modeling_gguf_pytorch_utils as tables
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping, is_gguf_arch_supported

from anygemm.checkpoints.entry import Entry
from anygemm.checkpoints.gguf_file import open_gguf
from anygemm.errors import Unsupported
from anygemm.torch.experts import kind_of
from anygemm.torch.hub.gguf_config import read_config
from anygemm.torch.receiving import read_tensor
from anygemm.torch.traced import Traced

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.(weight|bias)")


def open_model(path: Path) -> tuple[Any, Any, dict[str, Entry], list[Any]]:
    """The model's class, its config, its tensors, and the conversions that those still need."""
    entries, settings = open_gguf(path)
    architecture = str(settings.get("general.architecture"))
    try:
        config = read_config(architecture, settings, entries)
        kind = _class_of(config)
        config.architectures, config.dtype = [kind.__name__], torch.float32
        if is_gguf_arch_supported(architecture):
            return kind, config, entries, get_gguf_conversion_mapping(architecture, config)
        with torch.device("meta"):
            model = kind(config)
        processor = tables.TENSOR_PROCESSORS.get(architecture, tables.TensorProcessor)(config=config.to_dict())
        names = tables.get_gguf_hf_weights_map(model, processor, "llama" if architecture == "llama" else None)
    except (ValueError, NotImplementedError, KeyError, StopIteration) as error:
        raise Unsupported(
            f"{path}: transformers cannot build the architecture {architecture!r} from it ({error}); "
            "use ag.checkpoints.load for its tensors"
        ) from error
    renamed = _experts(model, entries)
    for name, entry in entries.items():
        # A name that the model lacks stays recognizable as a part of its block, so that it is not dropped.
        target = (
            names.get(name)
            or names.get(name.removesuffix(".weight"))
            or re.sub(r"^blk\.", f"{_blocks_of(names)}.", name)
        )
        renamed[target] = entry._replace(read=partial(_processed, processor, name, entry))
    return kind, config, renamed, []


def _class_of(config: Any) -> Any:
    if config.architectures and hasattr(transformers, config.architectures[0]):
        return getattr(transformers, config.architectures[0])
    is_pair = config.is_encoder_decoder
    return (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if is_pair else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )[type(config)]


def _blocks_of(names: Mapping[str, str]) -> str:
    return next((target.partition(".0.")[0] for name, target in names.items() if name.startswith("blk.0.")), "blk")


def _processed(processor: Any, name: str, entry: Entry) -> Any:
    """transformers' processor for the architecture undoes llama.cpp's changes, such as the order of q's rows."""
    value = read_tensor(entry)
    if name == "output.weight":  # None changes it, but GPT-2's would copy its values.
        return value
    result = processor.process(weights=value if isinstance(value, Traced) else value.float().numpy(), name=name).weights
    return result if isinstance(result, torch.Tensor) else torch.from_numpy(np.array(result))


def _experts(model: Any, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Take out the experts' tensors, which transformers would join as floats."""
    modules = {re.findall(r"\d+", name)[0]: (name, each) for name, each in model.named_modules() if kind_of(each)}
    parts: dict[tuple[str, str, bool], dict[str, Entry]] = {}
    for name in list(entries):
        if (found := _EXPERTS.fullmatch(name)) and found[1] in modules:
            parts.setdefault((found[1], found[3], found[2] == "down"), {})[found[2]] = entries.pop(name)
    joined = {}
    for (block, kind, is_down), own in parts.items():
        (path, module), ordered = modules[block], [own[each] for each in sorted(own)]
        attribute = ("down_proj" if is_down else "gate_up_proj" if len(own) == 2 else "up_proj") + "_bias" * (
            kind == "bias"
        )
        read: Callable[[], Any] = partial(_joined, module, ordered)
        keys, size = tuple(each.keys[0] for each in ordered), sum(each.nbytes for each in ordered)
        joined[f"{path}.{attribute}"] = ordered[0]._replace(read=read, keys=keys, nbytes=size)
    return joined


def _joined(module: Any, entries: list[Entry]) -> Any:
    parts = [read_tensor(each) for each in entries]
    is_interleaved = not getattr(module, "is_concatenated", True)
    value = torch.stack(parts, 2).flatten(1, 2) if is_interleaved else torch.cat(parts, 1)
    return value.mT if value.ndim == 3 and getattr(kind_of(module), "is_turned", False) else value
