"""`anygemm info` and `anygemm matmul`, on files as users save them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import anygemm as ag
from anygemm.cli import main

RANDOM = np.random.default_rng(0)
A = RANDOM.integers(-128, 128, (5, 24), np.int8)
B = RANDOM.integers(-128, 128, (24, 7), np.int8)
PRODUCT = A.astype(np.int32) @ B


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit.value.code, out=out, err=err)

    return run


@pytest.fixture
def product(run):
    def product(*arguments):
        outcome = run("matmul", *arguments, "-o", "d.npy", "--force")
        assert (outcome.code, outcome.err) == (0, "")
        return np.load("d.npy")

    return product


@pytest.fixture
def refusal(run):
    """The message of a command that fails in one line and changes no file."""

    def refusal(*arguments, output="d.npy"):
        before = contents()
        outcome = run("matmul", *arguments, "-o", output)
        assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
        assert contents() == before
        return outcome.err

    return refusal


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def test_info_lists_the_instruction_set_and_every_format(run):
    outcome = run("info")
    assert outcome.code == 0
    assert f"cpu: {ag.get_instruction_set()}" in outcome.out
    rows = [line.split() for line in outcome.out.splitlines()]
    assert ["e4m3", "8", "-448", "448", "float8_e4m3fn"] in rows
    assert set(ag.Format) <= {row[0] for row in rows if row}


def test_info_describes_each_gpu(run, monkeypatch):
    target = SimpleNamespace(name="A [b]card", architecture="sm_90a", multiprocessors=132, memory_bytes=80 << 30)
    monkeypatch.setattr("anygemm.cuda.device_count", lambda: 2)
    monkeypatch.setattr("anygemm.cuda.target_of", lambda index: target)
    assert "cuda:1: A [b]card, sm_90a, 132 multiprocessors, 80 GiB" in run("info").out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_int8_files_give_the_exact_product(product, device):
    assert_same(product("a.npy", "b.npy", "--device", device), PRODUCT)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">f4", ">i2"])
def test_order_and_endianness_do_not_matter(product, dtype, order):
    np.save("a.npy", A.astype(dtype, order))
    np.save("b.npy", B.astype(dtype, order))
    np.testing.assert_array_equal(product("a.npy", "b.npy"), PRODUCT)


@pytest.mark.parametrize(
    ("a", "b"), [(A[0], B), (A, B[:, 0]), (A[0], B[:, 0]), (np.stack([A, A[::-1]]), B), (A[:0], B), (A[:, :0], B[:0])]
)
def test_shapes_follow_numpy(product, a, b):
    np.save("a.npy", a)
    np.save("b.npy", b.T)
    assert_same(product("a.npy", "b.npy", "--transpose-b"), a.astype(np.int32) @ b)


def test_odd_names_are_read_written_and_printed_as_they_are(run, refusal):
    Path("données brutes").mkdir()
    a, d = "données brutes/[bold]é :smile:.npy", "données brutes/[red] :smile: ü.NPY"
    Path("a.npy").rename(a)
    assert run("matmul", a, "b.npy", "-o", d).out == f"{d}: int32 [5, 7]\n"
    assert_same(np.load(d), PRODUCT)
    assert "[/bold].npy" in refusal("[/bold].npy", "b.npy")


def test_a_layer_is_taken_from_a_checkpoint_by_name(product):
    bias = RANDOM.standard_normal(7, np.float32)
    save_file({"fc:0.weight": B.T.copy(), "fc.bias": bias, "other": A}, "model.safetensors")
    layer = ("model.safetensors:fc:0.weight", "--transpose-b", "--bias", "model.safetensors:fc.bias")
    got = product("a.npy", *layer, "--alpha", "0.00390625", "--activation", "relu", "--out-format", "int8")
    assert_same(got, np.rint(PRODUCT.astype(np.float32) / 256 + bias).clip(0, 127).astype(np.int8))


def test_choosing_a_tensor_is_explained(refusal):
    save_file({f"layer.{index}.weight": B for index in range(20)}, "model.safetensors")
    assert "20 tensors; choose one as model.safetensors:NAME" in refusal("a.npy", "model.safetensors")
    assert "from 'layer.17.weight'" in refusal("a.npy", "model.safetensors:layer17.weight")
    save_file({}, "model.safetensors")
    assert "no tensor" in refusal("a.npy", "model.safetensors")


def test_narrow_floats_load_without_pytorch():
    a, b = (A // 32).astype(ml_dtypes.bfloat16), (B // 32).astype(ml_dtypes.float8_e4m3fn)
    save_file({"a": a, "b": b}, "x.safetensors")
    without_torch = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('anygemm', run_name='__main__')"
    arguments = ["matmul", "x.safetensors:a", "x.safetensors:b", "-o", "d.safetensors"]
    subprocess.run([sys.executable, "-c", without_torch, *arguments], check=True)
    assert_same(load_file("d.safetensors")["result"], ((A // 32).astype(int) @ (B // 32)).astype(ml_dtypes.bfloat16))


def test_fp4_tensors_are_unpacked(product):
    header = json.dumps({"a": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}).encode()
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes([0x71, 0x2D]))
    np.save("b.npy", np.eye(2, dtype=np.float32))
    assert product("a.safetensors", "b.npy").tolist() == [[0.5, 6], [-3, 1]]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_npy_file_that_lost_its_type_needs_the_format(product, refusal, dtype):
    np.save("a.npy", (A // 32).astype(dtype))
    assert "name their format" in refusal("a.npy", "b.npy")
    got = product("a.npy", "b.npy", "--a-format", dtype.__name__, "--out-format", "float32")
    np.testing.assert_array_equal(got, (A // 32).astype(int) @ B)


@pytest.mark.parametrize("order", "CF")
def test_packed_bits_of_either_order_meet(product, order):
    queries, database = A > 0, B.T > 0
    np.save("a.npy", np.asarray(np.packbits(queries, axis=-1), order=order))
    np.save("b.npy", np.asarray(np.packbits(database, axis=-1, bitorder="little"), order=order))
    arguments = ("a.npy", "b.npy", "--a-format", "ubinary", "--b-format", "bin", "--transpose-b")
    np.testing.assert_array_equal(product(*arguments), (queries[:, None] != database).sum(-1))
    np.testing.assert_array_equal(product(*arguments, "--bit-op", "and"), (queries[:, None] & database).sum(-1))


def test_results_that_npy_has_no_type_for(product, run):
    rounded = PRODUCT.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert_same(product("a.npy", "b.npy", "--out-format", "bf16"), rounded)
    assert_same(product("a.npy", "b.npy", "--out-format", "bin"), np.packbits(PRODUCT > 0, -1, bitorder="little"))
    assert run("matmul", "a.npy", "b.npy", "--out-format", "e4m3", "-o", "d.safetensors").code == 0
    [(_, entry)] = safetensors.deserialize(Path("d.safetensors").read_bytes())
    assert (entry["dtype"], entry["shape"]) == ("F8_E4M3", [5, 7])


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors"])
@pytest.mark.parametrize("kept", [0, 7, 9, 40, -1])
def test_a_truncated_file_is_named(refusal, name, kept):
    save_file({"a": A}, "a.safetensors")
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    assert f"cannot read {name}" in refusal(name, "b.npy")


@pytest.mark.parametrize(
    ("old", "new"), [(b"(5, 24)", b"(5, 24 "), (b"i1", b"zz"), (b"24), }       ", b"2400000000)}")]
)
def test_a_damaged_header_is_named(refusal, old, new):
    Path("a.npy").write_bytes(Path("a.npy").read_bytes().replace(old, new, 1))
    assert "cannot read a.npy: it is damaged" in refusal("a.npy", "b.npy")


class MakesAFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    "array", [np.array([MakesAFolderWhenUnpickled()]), np.array(["text"]), np.zeros(2, "i1,i1"), np.zeros(2, "M8[s]")]
)
def test_what_is_not_numbers_is_refused(refusal, array):
    np.save("a.npy", array)
    assert "cannot read a.npy" in refusal("a.npy", "b.npy")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("missing.npy", "b.npy"), "missing.npy: No such file"),
        ((".", "b.npy"), "Is a directory"),
        (("a.npy", "a.npy"), "24"),
        (("a.npy", "b.npy", "--a-format", "bfloat61"), "did you mean 'bfloat16'"),
        (("a.npy", "b.npy", "--device", "tpu"), "tpu"),
    ],
)
def test_mistakes_are_one_line(refusal, arguments, words):
    assert words in refusal(*arguments)


def test_outputs_that_must_not_be_written(refusal):
    Path("d.npy").write_text("precious")
    Path("link.npy").symlink_to("b.npy")
    Path("folder.npy").mkdir()
    assert "--force" in refusal("a.npy", "b.npy")
    assert "is an input" in refusal("a.npy", "b.npy", "--force", output="link.npy")
    assert "is an input" in refusal("a.npy", "b.npy", "--force", "--bias", "d.npy")
    assert "not a regular file" in refusal("a.npy", "b.npy", "--force", output="folder.npy")
    assert "no folder" in refusal("a.npy", "b.npy", output="missing/d.npy")
    assert "must end in" in refusal("a.npy", "b.npy", output="d.csv")


def test_a_failed_write_keeps_the_old_file(refusal, monkeypatch):
    def fill_the_disk(file, *arguments, **options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    Path("d.npy").write_text("precious")
    monkeypatch.setattr(np, "save", fill_the_disk)
    assert "cannot write d.npy: No space left" in refusal("a.npy", "b.npy", "--force")


def test_the_output_has_ordinary_permissions(product):
    product("a.npy", "b.npy")
    assert Path("d.npy").stat().st_mode == Path("a.npy").stat().st_mode


@pytest.mark.parametrize("command", ["matmul", "quantize", "search", "bench"])
def test_every_flag_is_documented(run, command):
    page = (Path(__file__).parents[1] / "docs/command.md").read_text()
    flags = set(re.findall(r"--[a-z-]+[a-z]", run(command, "--help").out)) - {"--help"}
    assert flags
    assert {flag for flag in flags if f"`{flag}" not in page} == set()
