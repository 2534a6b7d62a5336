"""Writing model folders as other libraries do, with integer arithmetic that shares nothing with the readers."""

import json
import string

import numpy as np
from safetensors.numpy import save_file


def pack_words(fields, bits):
    """Each row of unsigned fields as int32 words, lowest bits first."""
    rows = [sum(int(field) << (bits * place) for place, field in enumerate(row)) for row in fields]
    size = 4 * -(-fields.shape[1] * bits // 32)
    return np.array([np.frombuffer(row.to_bytes(size, "little"), np.int32) for row in rows])


def write_checkpoint(folder, tensors, settings=None, shards=1):
    """Write tensors, dealt in turn to the shards, so that the parts of a layer lie in different files."""
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    config = folder / "config.json"
    old = json.loads(config.read_text()) if config.exists() else {}
    config.write_text(json.dumps(old | ({"quantization_config": settings} if settings else {})))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: array for name, array in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def gptq_layer(name, outputs, inputs, *, bits=4, group_size=32, act_order=False, zero_offset=1, seed=0):
    """The tensors of a random GPTQ layer, and its `[N, K]` values."""
    random, size = np.random.default_rng(seed), inputs if group_size == -1 else group_size
    groups = np.arange(inputs, dtype=np.int32) // size
    groups = random.permutation(groups) if act_order else groups
    codes = random.integers(2**bits, size=(outputs, inputs))
    zeros = random.integers(zero_offset, 2**bits, (groups.max() + 1, outputs))
    scales = random.uniform(0.005, 0.02, zeros.shape).astype(np.float16)
    tensors = {
        f"{name}.qweight": pack_words(codes, bits).T,
        f"{name}.qzeros": pack_words(zeros - zero_offset, bits),
        f"{name}.scales": scales,
        f"{name}.g_idx": groups,
    }
    return tensors, ((codes - zeros[groups].T) * scales[groups].T.astype(float)).astype(np.float32)


def compress_with_the_real_writer(model, preset, folder):
    """Have compressed-tensors quantize and save a transformers model. Returns its own reading of each weight."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    apply_quantization_config(model, QuantizationConfig(config_groups=preset, ignore=["lm_head"]), show_progress=False)
    generator, values = torch.Generator().manual_seed(0), {}
    for name, module in model.named_modules():
        if not (scheme := getattr(module, "quantization_scheme", None)):
            continue
        weights = scheme.weights
        largest = {("int", 8): 127, ("float", 8): 448, ("float", 4): 6}.get((weights.type, weights.num_bits), 7)
        for part, parameter in module.named_parameters():
            if part.endswith("global_scale"):
                parameter.data = torch.full_like(parameter, 3000.0)
            elif part.endswith("_scale"):
                scale = (torch.rand(parameter.shape, generator=generator) + 0.5) * module.weight.abs().max() / largest
                if weights.scale_dtype == torch.uint8:
                    scale = scale.log2().round().exp2()
                elif weights.strategy == "tensor_group":
                    scale = (3000 * scale).to(torch.float8_e4m3fn).float()
                parameter.data = scale.detach()
            elif part == "weight_zero_point" and not weights.symmetric:
                parameter.data = torch.randint(-2, 2, parameter.shape, generator=generator).to(parameter.dtype)
        zero, global_scale = (getattr(module, f"weight_{part}", None) for part in ("zero_point", "global_scale"))
        weight = fake_quantize(module.weight, module.weight_scale, zero, weights, global_scale=global_scale)
        values[f"{name}.weight"] = weight.detach().clone()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="200KB")
    compressor.update_config(folder)
    return values


def tiny_llama(**changes):
    """A seeded transformers model whose layers have partial blocks of 128 outputs."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, **changes)
    return transformers.LlamaForCausalLM(config).eval()


def save_letter_tokenizer(folder):
    """A tokenizer for `tiny_llama`, with a token for each printable character."""
    import tokenizers
    import transformers

    letters = tokenizers.models.BPE({letter: code for code, letter in enumerate(string.printable[:95])}, [])
    tokenizer = tokenizers.Tokenizer(letters)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0").save_pretrained(folder)
