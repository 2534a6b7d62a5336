"""However a user saved an array, and wherever, every call and command gives the same result."""

import io
import json
import os

import numpy as np
import pytest
from support.buffers import DEVICES

import anygemm as ag
from anygemm.cli import main

# Small whole numbers, whose sums are exact in any order and float type.
RANDOM = np.random.default_rng(0)
A, W, BIAS = (RANDOM.integers(-9, 10, shape) for shape in ((5, 64), (37, 64), (37,)))
FOLDERS = ["mes données [1]", os.fsdecode(b"latin-1 caf\xe9")]

every_way_to_save = pytest.mark.parametrize(
    ("dtype", "order"), [("<f4", "F"), (">f4", "C"), (">f2", "F"), ("<f8", "C"), (">f8", "F"), (">i2", "F")]
)


@pytest.fixture
def folder(tmp_path, request):
    folder = tmp_path / getattr(request, "param", FOLDERS[0])
    folder.mkdir()
    return folder


def save_all(folder, dtype, order):
    arrays = {"a": A, "w": W, "bias": BIAS, "row": A[0]}
    for name, values in arrays.items():
        np.save(folder / f"{name} é.npy", values.astype(dtype, order))
    return [folder / f"{name} é.npy" for name in arrays]


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main([*map(str, arguments), "--force"])
    assert exit.value.code == 0


def results_of(a, w, bias, row):
    quantized = ag.quantize(w, "int4", block=(1, 32))
    scaled = ag.view(np.int8(W), "int8", zero=bias[:, None], block=(1, -1))
    return [
        ag.matmul(a, w.T, bias=bias, c=bias, out_format="float32"),
        ag.matmul(w, row, out_format="float32"),
        ag.matmul(a, ag.prepare(w).T, out_format="float32"),
        ag.grouped_matmul(a, w.T[None], [4], out_format="float32"),
        ag.matmul(a, scaled.T, out_format="float32"),
        *ag.topk(a, w, 3, metric="dot"),
        *ag.Index(w, metric="dot").search(a, 3),
        *(quantized.data, quantized.scale, ag.cast(w, "e2m1").data, ag.cast(row, "bin").data),
        *(ag.dequantize(scaled), ag.ops.greater(a, row)),
    ]


@every_way_to_save
@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_the_library(folder, dtype, order, mmap_mode):
    loaded = [np.load(path, mmap_mode) for path in save_all(folder, dtype, order)]
    expected = results_of(*(each.astype(dtype[1:]) for each in (A, W, BIAS, A[0])))
    np.testing.assert_array_equal(expected[0], A @ W.T + 2 * BIAS)
    for _ in range(2):  # The second time, calls are cached.
        for got, wanted in zip(results_of(*loaded), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", "CF")
def test_a_mapped_big_endian_file_in_and_out(folder, order, device):
    a, w, bias, _ = (np.load(path, "r") for path in save_all(folder, ">f4", order))
    out = np.lib.format.open_memmap(folder / "out.npy", "w+", ">f4", (5, 37), fortran_order=order == "F")
    for alpha in (1, 2):
        ag.matmul(a, w.T, alpha=alpha, bias=bias, out=out, device=device)
        np.testing.assert_array_equal(np.load(folder / "out.npy"), alpha * A @ W.T + BIAS)


@every_way_to_save
@pytest.mark.parametrize("folder", FOLDERS, indirect=True, ids=["utf-8", "latin-1"])
def test_the_commands(folder, dtype, order):
    a, w, bias, row = save_all(folder, dtype, order)
    model, found, product = folder / "modèle.safetensors", folder / "trouvé.safetensors", folder / "produit à.npy"
    ag.save(model, {"poids é": np.load(w, "r")})
    for weights in (w, f"{model}:poids é"):
        command("matmul", a, weights, "--transpose-b", "--bias", bias, "--out-format", "int32", "-o", product)
        np.testing.assert_array_equal(np.load(product), A @ W.T + BIAS)
        command("matmul", weights, row, "--out-format", "int32", "-o", product)
        np.testing.assert_array_equal(np.load(product), W @ A[0])
        command("search", weights, row, "--metric", "dot", "-k", "3", "-o", found)
        np.testing.assert_array_equal(ag.load(found)["indices"], np.argsort(-A[:1] @ W.T, kind="stable")[:, :3])
    if np.dtype(dtype).kind == "f":
        command("quantize", model, found, "--format", "int8", "--block", "1,32")
        expected = ag.quantize(np.float32(W), "int8", block=(1, 32))
        np.testing.assert_array_equal(np.asarray(ag.load(found)["poids é"]), np.asarray(expected))


@pytest.mark.parametrize("folder", FOLDERS, indirect=True, ids=["utf-8", "latin-1"])
def test_a_name_that_the_locale_cannot_print_is_escaped(folder, monkeypatch):
    a, _, _, row = save_all(folder, "<f4", "C")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    command("matmul", a, row, "-o", folder / "é.npy")
    assert terminal.buffer.getvalue().endswith(b"/\\xe9.npy: float32 [5]\n")


def test_the_command_refuses_a_result_too_large_for_memory_with_its_size(folder, capsys):
    np.save(folder / "a.npy", np.ones((1 << 21, 1), np.int8))
    with pytest.raises(SystemExit) as exit:
        main(["matmul", *[str(folder / "a.npy")] * 2, "--transpose-b", "-o", str(folder / "d.npy")])
    assert exit.value.code == 1
    assert "17,592,186,044,416 bytes (16,384.0 GiB)" in capsys.readouterr().err
    assert os.listdir(folder) == ["a.npy"]


# The dtypes of the safetensors format that are formats here.
CONTAINER_TYPES = {
    **{
        f"{letter}{bits}": f"{name}{bits}" for letter, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64", "BOOL": "bool"},
    **{"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0", "F4": "e2m1", "F6_E2M3": "e2m3", "F6_E3M2": "e3m2"},
}


@pytest.mark.parametrize(("dtype", "format"), CONTAINER_TYPES.items())
def test_a_container_with_an_unaligned_padded_header(folder, dtype, format):
    values = ag.cast(np.abs(A[:2, :8]), format)
    data = values.data.tobytes()
    entries = {"x": ([2, 8], [0, len(data)]), "empty": ([0, 8], [len(data)] * 2)}
    header = {name: {"dtype": dtype, "shape": shape, "data_offsets": ends} for name, (shape, ends) in entries.items()}
    text = json.dumps(header).encode().ljust(301)
    (folder / "x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    loaded = ag.load(folder / "x.safetensors")
    assert loaded["empty"].shape == (0, 8)
    assert ag.Format(getattr(loaded["x"], "format", None) or loaded["x"].dtype) is ag.Format(format)
    np.testing.assert_array_equal(np.asarray(ag.cast(loaded["x"], format)), np.asarray(values))


def test_an_entry_that_only_the_safetensors_library_would_take_is_refused(folder):
    text = b'{"x":["U8",[4],[0,4]]}'
    (folder / "x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"abcd")
    with pytest.raises(ag.InvalidProblem, match="damaged"):
        ag.load(folder / "x.safetensors")
