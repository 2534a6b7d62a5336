"""GGUF files, against the gguf package's own decoders."""

import numpy as np
import pytest
import torch
from support.families import TOKENS, build, distance, outputs_of, quantized_in, size_of

import anygemm as ag

gguf = pytest.importorskip("gguf")
Kind = gguf.GGMLQuantizationType

NARROW = {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5, "Q8_0": 8, "Q2_K": 2, "Q3_K": 3, "Q4_K": 4, "Q5_K": 5, "Q6_K": 6}
NARROW |= {"IQ4_NL": 4, "IQ4_XS": 4, "MXFP4": 4}
EXPERTS = {"expert_count": 4, "expert_used_count": 2}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
YARN |= {"rope.freq_base": 150000.0, "context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-5}


def random_blocks(rng, kind, shape):
    """Random bytes, less the blocks whose scales are not finite."""
    width, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // width
    blocks = rng.integers(256, size=(2 * count + 20, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[(np.abs(gguf.dequantize(blocks, kind)) < 1e30).all(1)]
    return blocks[:count].reshape(*shape[:-1], -1)


def write(path, tensors, architecture="llama", settings=(), **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(settings).items():
        {float: writer.add_float32, int: writer.add_uint32, str: writer.add_string}[type(value)](
            f"{architecture}.{key}", value
        )
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NARROW)
def test_a_type_stays_narrow_and_exact(tmp_path, rng, name):
    kind = Kind[name]
    data = {"matrix": random_blocks(rng, kind, (5, 512)), "experts": random_blocks(rng, kind, (2, 3, 256))}
    loaded = ag.checkpoints.load(write(tmp_path / "a.gguf", {key: (each, kind) for key, each in data.items()}))
    for key, each in data.items():
        assert loaded[key].format.bits == NARROW[name]
        np.testing.assert_array_equal(ag.dequantize(loaded[key]), gguf.dequantize(each, kind))


def test_other_types_are_dequantized_with_one_warning(tmp_path, rng):
    tensors = {name: (random_blocks(rng, Kind[name], (2, 256)), Kind[name]) for name in ("IQ2_XS", "TQ2_0", "BF16")}
    tensors["F16"] = np.float16([1, 2]), Kind.F16
    with pytest.warns(UserWarning, match="2 tensors.*IQ2_XS, TQ2_0") as caught:
        loaded = ag.checkpoints.load(write(tmp_path / "a.gguf", tensors))
    assert len(caught) == 1
    for name, (data, kind) in tensors.items():
        np.testing.assert_array_equal(loaded[name].astype(np.float32), gguf.dequantize(data, kind))


def test_shards_and_damage(tmp_path, rng):
    tensors = {name: (random_blocks(rng, Kind.Q4_0, (2, 32)), Kind.Q4_0) for name in "ab"}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    assert ag.checkpoints.load(first).keys() == ag.checkpoints.load(second).keys() == {"a", "b"}
    for content, message in (
        (second.read_bytes()[:-40], "damaged"),
        (b"not a model at all", "not a GGUF"),
        (b"", "damaged"),
    ):
        second.write_bytes(content)
        with pytest.raises(ag.InvalidProblem, match=f"{second.name}.*{message}"):
            ag.checkpoints.load(first)
    second.unlink()
    with pytest.raises(ag.InvalidProblem, match=second.name):
        ag.checkpoints.load(first)
    tensors["a"][0][0, :2] = 255
    with pytest.raises(ag.InvalidProblem, match=r"nan\.gguf: 'a' holds nan"):
        ag.checkpoints.load(write(tmp_path / "nan.gguf", tensors))


def convert(model, architecture):
    """The tensors and settings that llama.cpp's converter would write. The model takes the rounded values."""
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map({name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture], 2)
    for name, parameter in model.named_parameters():
        values, kind = parameter.detach().numpy(), Kind.F32
        is_turned = (architecture == "gpt2" and ".c_" in name) or (architecture == "gpt-oss" and values.ndim == 3)
        values = values.mT if is_turned and values.ndim > 1 else values
        if values.ndim > 1 and not name.endswith(("gate.weight", "router.weight", "bias")):
            kind = Kind.Q8_0 if "embed" in name else Kind.MXFP4 if values.ndim == 3 else Kind.Q4_1
            data = gguf.quantize(np.ascontiguousarray(values), kind)
            values[...] = gguf.dequantize(data, kind)
        else:
            data = values + (architecture == "gemma2")
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, config.head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        if ".experts." in name:
            halves = (data[:, ::2], data[:, 1::2]) if architecture == "gpt-oss" else np.split(data, 2, 1)
            for part, each in {"down": data}.items() if "down" in name else zip(("gate", "up"), halves, strict=True):
                suffix = "bias" if name.endswith("bias") else "weight"
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.{suffix}"] = np.ascontiguousarray(each), kind
        else:
            tensors[names.get_name(name.replace("sinks", "sinks.weight"), try_suffixes=(".weight", ".bias"))] = (
                data,
                kind,
            )
    settings = {"block_count": 2, "context_length": 32, "embedding_length": 64, "vocab_size": 48}
    settings |= {"feed_forward_length": 128, "attention.head_count": 2, "attention.key_length": 32}
    settings |= {"attention.head_count_kv": getattr(config, "num_key_value_heads", 2), "rope.freq_base": 10000.0}
    return tensors, settings | {"attention.layer_norm_rms_epsilon": 1e-6}


@pytest.mark.filterwarnings("error:.*(no place|held at full size)")
@pytest.mark.parametrize(
    ("family", "architecture", "changes", "more"),
    [
        ("LlamaForCausalLM", "llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}, {}),
        ("Qwen3MoeForCausalLM", "qwen3moe", {"norm_topk_prob": True}, EXPERTS | {"expert_feed_forward_length": 96}),
        ("MixtralForCausalLM", "llama", {"rope_theta": 10000.0, "rms_norm_eps": 1e-6}, EXPERTS),
        ("GptOssForCausalLM", "gpt-oss", {}, EXPERTS | YARN | {"expert_feed_forward_length": 64}),
        ("GPT2LMHeadModel", "gpt2", {}, {}),
        ("Gemma2ForCausalLM", "gemma2", {}, {}),
    ],
)
def test_a_file_as_a_model(tmp_path, family, architecture, changes, more):
    reference = build(family, **changes)
    tensors, settings = convert(reference, architecture)
    model = ag.torch.from_pretrained(write(tmp_path / "m.gguf", tensors, architecture, settings | more))
    assert distance(outputs_of(model), outputs_of(reference)) < 1e-4
    assert size_of(model) < 0.25 * size_of(reference)
    model.save_pretrained(tmp_path / "saved")
    again = ag.torch.from_pretrained(tmp_path / "saved")
    assert quantized_in(again).keys() == quantized_in(model).keys()
    assert torch.equal(outputs_of(again), outputs_of(model))


def test_no_tensor_of_a_file_is_dropped(tmp_path):
    reference = build("LlamaForCausalLM")
    (tensors, settings), divisors = convert(reference, "llama"), np.linspace(1, 8, 16, dtype=np.float32)
    before = outputs_of(reference)
    reference.model.rotary_emb.inv_freq /= torch.from_numpy(divisors)
    write(tmp_path / "m.gguf", tensors | {"rope_freqs.weight": (divisors, Kind.F32)}, settings=settings)
    model = ag.torch.from_pretrained(tmp_path, gguf_file="m.gguf")
    assert distance(outputs_of(model), outputs_of(reference)) < 1e-5 < distance(before, outputs_of(reference))
    assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 9)
    write(tmp_path / "more.gguf", tensors | {"blk.0.attn_q_norm.weight": (divisors, Kind.F32)}, settings=settings)
    with pytest.raises(ag.InvalidProblem, match=r"more\.gguf: 'blk\.0\.attn_q_norm\.weight'.*no place"):
        ag.torch.from_pretrained(tmp_path / "more.gguf")
    with pytest.raises(ag.Unsupported, match="architecture 'unheard'"):
        ag.torch.from_pretrained(write(tmp_path / "other.gguf", tensors, "unheard"))
