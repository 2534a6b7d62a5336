"""Tiny transformers models of many families, with random weights, and inputs for them."""

import copy

import torch
import transformers

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {
    "vocab_size": 48,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 32}
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
PAIR = {"d_model": 64, "vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PAIR |= {"decoder_start_token_id": 1}
HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 128}.items()
}
TOKENS = (torch.arange(14).reshape(2, 7) * 3) % 40 + 3
PIXELS = torch.arange(2 * 3 * 64.0).sin().reshape(2, 3, 8, 8)
INPUTS = {
    "text": {"input_ids": TOKENS},
    "pair": {"input_ids": TOKENS, "decoder_input_ids": TOKENS[:, :4]},
    "image": {"pixel_values": PIXELS},
    "spectrum": {"input_features": PIXELS[:, 0], "decoder_input_ids": TOKENS[:, :4]},
    "wave": {"input_values": PIXELS.flatten(1)},
    "image and text": {"input_ids": torch.cat([torch.full((2, 4), 47), TOKENS], 1), "pixel_values": PIXELS},
}

FAMILIES = {
    "LlamaForCausalLM": ("text", DECODER),
    "Qwen3ForCausalLM": ("text", DECODER | {"tie_word_embeddings": True}),
    "Gemma2ForCausalLM": ("text", DECODER),
    "Phi3ForCausalLM": ("text", DECODER),
    "GPT2LMHeadModel": ("text", TEXT),
    "GPTNeoXForCausalLM": ("text", TEXT),
    "FalconForCausalLM": ("text", TEXT),
    "BloomForCausalLM": ("text", TEXT),
    "OPTForCausalLM": ("text", TEXT | {"ffn_dim": 128}),
    "MixtralForCausalLM": ("text", EXPERTS),
    "Qwen2MoeForCausalLM": ("text", QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "Qwen3MoeForCausalLM": ("text", QWEN_EXPERTS),
    "GptOssForCausalLM": ("text", EXPERTS | {"intermediate_size": 64, "max_position_embeddings": 131072}),
    "GraniteMoeForCausalLM": ("text", EXPERTS),
    "JetMoeForCausalLM": ("text", TEXT | {"num_local_experts": 4, "num_key_value_heads": 1, "kv_channels": 32}),
    "Llama4ForCausalLM": ("text", EXPERTS | {"intermediate_size_mlp": 128}),
    "DeepseekV3ForCausalLM": (
        "text",
        TEXT
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"moe_intermediate_size": 64, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
        | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
    ),
    "BertForSequenceClassification": ("text", TEXT),
    "RobertaForMaskedLM": ("text", TEXT),
    "ModernBertForMaskedLM": ("text", TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "AlbertModel": ("text", TEXT | {"embedding_size": 32}),
    "T5ForConditionalGeneration": ("pair", PAIR | {"d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2}),
    "BartForConditionalGeneration": ("pair", PAIR | HALVES | {"max_position_embeddings": 16}),
    "ViTForImageClassification": ("image", VISION),
    "Dinov2Model": ("image", VISION),
    "SwinModel": (
        "image",
        {"image_size": 8, "patch_size": 2, "embed_dim": 32, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
    ),
    "WhisperForConditionalGeneration": (
        "spectrum",
        PAIR
        | HALVES
        | {"num_mel_bins": 8, "max_source_positions": 4, "max_target_positions": 8}
        | {"begin_suppress_tokens": None},
    ),
    "Wav2Vec2ForCTC": (
        "wave",
        SMALL | {"conv_dim": [32], "conv_stride": [16], "conv_kernel": [16], "num_conv_pos_embeddings": 4},
    ),
    "LlavaForConditionalGeneration": (
        "image and text",
        {"text_config": DECODER | {"model_type": "llama"}, "image_token_index": 47}
        | {"vision_config": VISION | {"model_type": "clip_vision_model"}},
    ),
    "Gemma3ForConditionalGeneration": (
        "image and text",
        {"text_config": DECODER, "vision_config": VISION | {"vision_use_head": False}}
        | {"image_token_index": 47, "mm_tokens_per_image": 4},
    ),
    "MambaForCausalLM": ("text", {"vocab_size": 48, "hidden_size": 64, "num_hidden_layers": 2, "state_size": 4}),
    "Mamba2ForCausalLM": (
        "text",
        {"vocab_size": 48, "hidden_size": 64, "num_hidden_layers": 1, "state_size": 8, "num_heads": 4, "head_dim": 32}
        | {"n_groups": 1, "chunk_size": 8},
    ),
    "JambaForCausalLM": (
        "text",
        TEXT
        | {"num_key_value_heads": 2, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"mamba_d_state": 4, "use_mamba_kernels": False},
    ),
}


def build(name, **changes):
    """A seeded model whose biases and norms are not all alike."""
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(FAMILIES[name][1]) | changes)).eval()
    for own, parameter in model.named_parameters():
        if parameter.ndim == 1 or own.endswith("bias") or not parameter.any():
            parameter.data += torch.randn_like(parameter) / 50
    return model


def inputs_of(model):
    inputs = INPUTS[FAMILIES[type(model).__name__][0]]
    return {
        name: each.to(model.device, model.dtype if each.is_floating_point() else None) for name, each in inputs.items()
    }


@torch.no_grad()
def outputs_of(model):
    """The logits, or the last hidden states."""
    return model(**inputs_of(model))[0].float().cpu()


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def size_of(model):
    storages = (each.untyped_storage() for each in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def quantized_in(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "weight_codes")}
