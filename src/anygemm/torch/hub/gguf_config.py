"""A GGUF file's settings as a config: transformers' reading of them, and what that leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import transformers
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf.utils import is_gguf_arch_supported

from anygemm.checkpoints.entry import Entry
from anygemm.errors import Unsupported

# A setting's names in the config. It is set under the first that the config has.
_FIELDS = {
    "context_length": ("max_position_embeddings",),
    "attention.key_length": ("head_dim",),
    "attention.sliding_window": ("sliding_window",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}


def read_config(architecture: str, settings: Mapping[str, Any], entries: dict[str, Entry]) -> Any:
    """The config. Tensors that it takes the place of leave `entries`."""
    path = next(iter(entries.values())).path
    own = {key.removeprefix(f"{architecture}."): value for key, value in settings.items()}
    if architecture == "gpt-oss":  # transformers has its table, but fails on its rope scaling.
        values = {name: own[key] for key, name in GGUF_CONFIG_MAPPING["gpt_oss"].items() if name and key in own}
        values |= {key.rpartition(".")[2]: own[key] for key in own if key.endswith(("bos_token_id", "eos_token_id"))}
        values["model_type"] = "gpt_oss"
    else:
        values, _ = transformers.PreTrainedConfig.get_config_dict(path.parent, gguf_file=path.name)
    if is_gguf_arch_supported(architecture):
        return transformers.AutoConfig.for_model(**values)
    if architecture == "llama" and own.get("expert_count"):
        values["model_type"] = "mixtral"
    values["tie_word_embeddings"] = "output.weight" not in entries
    values["vocab_size"] = values.get("vocab_size") or entries["token_embd.weight"].read().shape[0]
    usual = transformers.AutoConfig.for_model(values["model_type"])
    for key, names in _FIELDS.items():
        name = next((each for each in names if hasattr(usual, each) and not _is_derived(usual, each)), None)
        if name and isinstance(own.get(key), int | float) and own[key]:
            values[usual.attribute_map.get(name, name)] = own[key]
    if "blk.0.attn_q.bias" in entries and hasattr(usual, "attention_bias"):
        values["attention_bias"] = True
    config = transformers.AutoConfig.for_model(**values)
    if changes := _rope_scaling(own, entries):
        rope = config.rope_parameters
        rope.get("full_attention", rope).update(changes)
    return config


def _is_derived(config: Any, name: str) -> bool:
    return isinstance(getattr(type(config), name, None), property)


def _rope_scaling(settings: Mapping[str, Any], entries: dict[str, Entry]) -> dict[str, Any]:
    kind, length = settings.get("rope.scaling.type", "none"), settings.get("context_length")
    original = settings.get("rope.scaling.original_context_length", length)
    long_rope = {"rope_type": "longrope", "original_max_position_embeddings": original}

    def take(name: str) -> Any:
        return entries.pop(f"{name}.weight").read().astype(float).tolist()

    if "rope_freqs.weight" in entries:  # Llama 3.1's divisor for each frequency, which is what LongRoPE's factors are.
        factors = take("rope_freqs")
        return long_rope | {"short_factor": factors, "long_factor": factors, "factor": 1.0, "attention_factor": 1.0}
    if "rope_factors_long.weight" in entries:
        factors = {f"{each}_factor": take(f"rope_factors_{each}") for each in ("short", "long")}
        return long_rope | factors | {"factor": length / original}
    if kind == "linear":
        return {"rope_type": kind, "factor": settings["rope.scaling.factor"]}
    if kind == "yarn":
        return long_rope | {"rope_type": kind, "factor": settings["rope.scaling.factor"]}
    if kind != "none":
        raise Unsupported(
            f"{next(iter(entries.values())).path}: 'rope.scaling.type' is {kind!r}; anygemm reads linear and yarn"
        )
    return {}
