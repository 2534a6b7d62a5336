"""`anygemm quantize`."""

import json
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import save_letter_tokenizer, tiny_llama, write_checkpoint

import anygemm as ag
from anygemm.cli import main

RANDOM = np.random.default_rng(0)
MODEL = {
    "embed_tokens.weight": RANDOM.standard_normal((9, 6), np.float32),
    "fc.bias": RANDOM.standard_normal(6, np.float32),
    "fc.weight": RANDOM.standard_normal((6, 200)).astype(ml_dtypes.bfloat16),
    "head.weight": RANDOM.standard_normal((9, 6), np.float32),
    "positions": np.arange(6).reshape(2, 3),
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file(MODEL, "in.safetensors")

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "format", "options", "size"),
    [
        ("", "int4", {"block": (1, 128)}, "648 B"),
        ("--format uint8 --block 1,-1 --zero-point", "uint8", {"block": (1, -1), "zero_point": True}, "1.2 kB"),
        ("--format MXFP4", "mxfp4", {}, "642 B"),
    ],
)
def test_matrices_are_quantized_and_the_rest_is_kept(run, flags, format, options, size):
    code, out, err = run(f"quantize in.safetensors out.safetensors --skip head {flags}")
    assert (code, err) == (0, "")
    loaded, original = ag.load("out.safetensors"), MODEL["fc.weight"].astype(float)
    values = ag.dequantize(loaded.pop("fc.weight"))
    np.testing.assert_array_equal(values, ag.dequantize(ag.quantize(MODEL["fc.weight"], format, **options)))
    for name in MODEL.keys() - {"fc.weight"}:
        np.testing.assert_array_equal(loaded[name], MODEL[name], strict=True)
    error = np.linalg.norm(values - original) / np.linalg.norm(original)
    assert re.search(rf"\[3/5\] fc.weight +6x200 +2.4 kB -> +{size}  error {error:.2%}\n", out)
    assert out.count("kept") == 4


def test_the_result_can_be_multiplied_by_the_command(run):
    np.save("x.npy", np.eye(200, dtype=np.float32))
    run("quantize in.safetensors out.safetensors")
    line = "matmul x.npy out.safetensors:fc.weight --transpose-b -o y.npy"
    assert "scales of its own" in run(f"{line} --b-format uint4")[2]
    assert run(line)[0] == 0
    np.testing.assert_allclose(np.load("y.npy").T, ag.dequantize(ag.load("out.safetensors")["fc.weight"]), rtol=1e-6)


def test_a_sharded_folder_becomes_a_checkpoint(run):
    source = Path("model")
    source.mkdir()
    for name in ("config.json", "tokenizer.json", "pytorch_model.bin"):
        (source / name).write_text('{"size": 3}')
    write_checkpoint(source, MODEL, shards=2)
    assert run("quantize model small --format int8")[0] == 0
    assert set(os.listdir("small")) == set(os.listdir(source)) - {"pytorch_model.bin"}
    assert json.loads(Path("small/config.json").read_text())["size"] == 3
    loaded = ag.checkpoints.load("small")
    assert loaded.keys() == MODEL.keys()
    np.testing.assert_allclose(ag.dequantize(loaded["head.weight"]), MODEL["head.weight"], atol=0.02)
    assert "never replaces" in run("quantize model small --force")[2]
    assert "already quantized" in run("quantize small smaller")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nan.safetensors old.safetensors --force", r"nan\.safetensors: 'z' holds nan at \[0, 0\]"),
        ("nan out", r"model\.safetensors: 'z' holds nan"),
        ("cut.safetensors out.safetensors", r"cut\.safetensors.*truncated in the tensor 'fc\.weight'"),
        ("absent.safetensors out.safetensors", r"absent\.safetensors does not exist"),
        ("someone/some-model out", "the folder of a downloaded model"),
        ("old.safetensors out.safetensors", "'w' is already quantized"),
        ("in.safetensors old.safetensors", "--force"),
        ("in.safetensors in.safetensors --force", "is an input"),
        ("in.safetensors out.npy", r"end in \.safetensors"),
        ("in.safetensors out.safetensors --format int9", "int9"),
        ("in.safetensors out.safetensors --block 128", "ROWS,COLUMNS"),
        ("in.safetensors out.safetensors --skip lm_head", "matches nothing"),
        ("in.safetensors out.safetensors --skip weight", "no matrix"),
    ],
)
def test_a_refusal_writes_nothing(run, line, message):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    poisoned = MODEL | {"z": np.full((2, 2), np.nan)}
    save_file(poisoned, "nan.safetensors")
    os.mkdir("nan")
    write_checkpoint(Path("nan"), poisoned)
    Path("cut.safetensors").write_bytes(Path("in.safetensors").read_bytes()[:-1])
    ag.save("old.safetensors", {"w": ag.quantize(MODEL["fc.weight"], "int8")})
    before = files()
    code, _, err = run(f"quantize {line}")
    assert (code, files()) == (1, before)
    assert re.search(message, err)


@pytest.fixture
def llama(run):
    tiny_llama().save_pretrained("llama")
    save_letter_tokenizer("llama")
    Path("text.txt").write_text("\ufeff" + "The quick brown fox jumps over the lazy dog. " * 30)


@pytest.mark.usefixtures("llama")
def test_calibrating_and_exporting_a_model(run):
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained("llama")("the lazy fox", return_tensors="pt").input_ids
    errors, full = {}, tiny_llama()(tokens).logits
    calibrated = "--method search --calibration text.txt --tokens 100"
    for name, flags in {
        "plain": "",
        "calibrated": f"{calibrated} --embeddings int8",
        "shared": f"{calibrated} --export",
    }.items():
        code, out, err = run(f"quantize llama {name} --block 1,32 {flags}")
        assert (code, "Calibrating" in err) == (0, bool(flags))
        assert re.search(rf"{name}: 689\.\d kB -> 1\d\d\.\d kB\n$", out)
        assert {"tokenizer.json", "generation_config.json"} <= set(os.listdir(name))
        errors[name] = torch.dist(ag.torch.from_pretrained(name)(tokens).logits, full)
    assert max(errors["calibrated"], errors["shared"]) < 0.7 * errors["plain"]
    assert json.loads(Path("shared/config.json").read_text())["quantization_config"]["format"] == "pack-quantized"


@pytest.mark.usefixtures("llama")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama out --calibration empty.txt", r"empty\.txt holds no text"),
        ("llama out --calibration absent.txt", r"cannot read absent\.txt"),
        ("llama out --calibration llama/model.safetensors", "not UTF-8"),
        ("llama out --format nf4 --export", "no nf4 weights"),
        ("llama out --device cuda:99", "cannot use"),
        ("in.safetensors out.safetensors --export", "--export needs a model's folder"),
    ],
)
def test_a_refusal_of_a_model_writes_nothing(run, line, message):
    Path("empty.txt").write_text(" \n")
    before = set(os.listdir())
    code, _, err = run(f"quantize {line}")
    assert (code, set(os.listdir())) == (1, before)
    assert re.search(message, err)
