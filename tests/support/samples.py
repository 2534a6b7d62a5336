"""A small, sound folder for each reader that anygemm has of its own, and a use of all that it holds."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import anygemm as ag
from anygemm.cli.fingerprints import read_fps
from anygemm.search.storing import batches_in
from support.checkpoints import gptq_layer, write_checkpoint

N, K = 8, 64
RANDOM = np.random.default_rng(0)
VALUES = RANDOM.standard_normal((N, K), np.float32)
FPS = b"#FPS1\n#num_bits=12\n#type=x\nff0f\tfirst\n0100\tsecond\textra\n"


class Sample(NamedTuple):
    folder: Path
    use: Callable


def write_samples(root):
    samples = []

    def new(name, use):
        samples.append(Sample(root / name, use))
        (root / name).mkdir()
        return root / name

    for name, tensor in _tensors().items():
        ag.save(new(f"saved_{name}", _use_saved) / "x.safetensors", {"x": tensor})
    for name, index in _indexes().items():
        index.save(new(f"index_{name}", _use_index) / "x.safetensors")
    for name, (tensors, settings) in _checkpoints().items():
        write_checkpoint(new(name, _use_checkpoint), tensors, settings, shards=1 + (name == "gptq"))
    (new("fps", _use_fps) / "x.fps").write_bytes(FPS)
    (new("fps_gz", _use_fps) / "x.fps.gz").write_bytes(gzip.compress(FPS, mtime=0))
    return samples


def _decode(tensors):
    for each in tensors:
        if isinstance(each, ag.Tensor) and 0 not in each.shape:
            np.asarray(each)


def _use_saved(folder):
    _decode(ag.load(folder / "x.safetensors").values())


def _use_checkpoint(folder):
    _decode(ag.checkpoints.load(folder).values())


def _use_index(folder):
    if parts := batches_in(folder / "x.safetensors"):  # As the command reads it.
        _decode(parts.batches)
    index = ag.Index.load(folder / "x.safetensors")
    assert len(index.ids) == len(index)
    index.search(None, 2, pad=True)


def _use_fps(folder):
    bits, ids = read_fps(*folder.iterdir())
    assert len(bits) == len(ids)
    _decode([bits])


def _bytes(*shape):
    return RANDOM.integers(100, size=shape, dtype=np.uint8)


def _words(*shape):
    return _bytes(*shape, 4).view(np.int32)[..., 0]


def _scales(*shape):
    return RANDOM.uniform(0.5, 2, shape).astype(np.float32)


def _text(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _tensors():
    parts = {"scale": _scales(N, 2), "offset": _scales(N, 2), "group_index": np.arange(K, dtype=np.int32) % 2}
    return {
        "zeros": ag.quantize(VALUES, "uint4", block=(1, 32), zero_point=True).T,
        "nvfp4": ag.quantize(np.stack([VALUES, VALUES]), "nvfp4"),
        "book": ag.view(_bytes(N, K // 4), ag.Format.from_values([-1, 0, 0.5, 2]), block=(1, 32), **parts),
        "unpacked": VALUES.astype(ml_dtypes.int4),
        "complex": VALUES.astype(np.complex128),
    }


def _indexes():
    indexes = {
        "bits": ag.Index(ag.cast(VALUES, "bin"), metric="tanimoto", ids=np.arange(N) * 3),
        "raw": ag.Index(_bytes(N, 8).view(np.uint32)),
        "floats": ag.Index(VALUES, metric="l2"),
        "scaled": ag.Index(ag.quantize(VALUES, "int8", block=(1, 32)), metric="dot"),
    }
    indexes["floats"].remove([2])
    indexes["scaled"].add(ag.quantize(VALUES, "int8", block=(1, 16)))
    return indexes


def _compressed(format, **weights):
    group = {"targets": ["re:f.*", "Linear"], "weights": {"symmetric": True, "type": "int", **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def _checkpoints():
    fp8, fp4 = _bytes(N, K).view(ml_dtypes.float8_e4m3fn), _bytes(N, K // 2)
    gptq = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "checkpoint_format": "gptq"}
    gptq |= {"dynamic": {"+:f.*": {"bits": 4}}, "meta": {"quantizer": ["gptqmodel"]}}
    state = {"shape": [N, K], "blocksize": 64, "nested_blocksize": 256, "nested_offset": 0.5}
    own = {"version": 1, "format": "int4", "shape": [N, K], "axis": -1, "block": [1, 32], "parts": ["codes", "scale"]}
    layers = {
        "awq": (
            {"qweight": _words(K, 1), "qzeros": _words(2, 1), "scales": _scales(2, N)},
            {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
        ),
        "words": (
            {"weight_packed": _words(N, K // 8), "weight_scale": _scales(N, 2), "weight_shape": np.array([N, K])}
            | {"weight_zero_point": _words(1, 2), "weight_g_idx": np.arange(K) % 2},
            _compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
        ),
        "blocks": (
            {"weight": fp8, "weight_scale": _scales(2, 2)},
            _compressed("float-quantized", type="float", strategy="block", block_structure=[4, 32]),
        ),
        "nvfp4": (
            {"weight_packed": fp4, "weight_scale": fp8[:, :4], "weight_global_scale": _scales(1)},
            _compressed("nvfp4-pack-quantized", strategy="tensor_group", group_size=16),
        ),
        "fp8": (
            {"weight": fp8, "weight_scale_inv": _scales(2, 2), "bias": _scales(N)},
            {"quant_method": "fp8", "weight_block_size": [4, 32], "weight_scale_method": "block"},
        ),
        "mxfp4": ({"up_blocks": _bytes(2, N, 2, 16), "up_scales": _bytes(2, N, 2)}, {"quant_method": "mxfp4"}),
        "modelopt": (
            {"weight": fp4, "weight_scale": fp8[:, :4], "weight_scale_2": _scales(1)},
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
            | {"quantized_layers": {"fc": {"quant_algo": "NVFP4", "group_size": 16}}},
        ),
        "bitsandbytes": (
            {"weight": fp4.reshape(-1, 1), "weight.absmax": _bytes(N), "weight.quant_map": _scales(16)}
            | {"weight.nested_absmax": _scales(1), "weight.nested_quant_map": _scales(256)}
            | {"weight.quant_state.bitsandbytes__nf4": _text(state)},
            {"quant_method": "bitsandbytes", "load_in_4bit": True},
        ),
        "own": (
            {"weight_codes": fp4, "weight_scale": _scales(N, 2), "weight_description": _text(own)},
            {"quant_method": "anygemm"},
        ),
    }
    return {"gptq": (gptq_layer("fc", N, K, act_order=True)[0], {"quant_method": "gptq", **gptq})} | {
        name: ({f"fc.{part}": array for part, array in parts.items()}, settings)
        for name, (parts, settings) in layers.items()
    }
