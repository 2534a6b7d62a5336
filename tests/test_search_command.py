"""`anygemm search`, on files as users save them."""

import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.searching import DEVICES, assert_best, bit_scores, ranked

import anygemm as ag
from anygemm.cli import main

QUERIES, DATABASE = np.split(np.random.default_rng(0).standard_normal((304, 40), np.float32), [4])
DISTANCES = bit_scores(QUERIES > 0, DATABASE > 0, "hamming")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("anygemm.cli.search.STEP_BYTES", 1)  # Steps of 64 rows.
    for name, values in (("q", QUERIES), ("db", DATABASE)):
        packed = np.packbits(values > 0, axis=1)
        np.save(f"{name}-float.npy", values)
        np.save(f"{name}-bool.npy", values > 0)
        np.save(f"{name}-ones.npy", (values > 0).astype(int))
        np.save(f"{name}.npy", packed)
        np.save(f"{name}-binary.npy", (packed.astype(int) - 128).astype(np.int8))
        np.save(f"{name}-faiss.npy", np.asfortranarray(np.packbits(values > 0, axis=1, bitorder="little")))
        save_file({"codes": packed, "floats": values.astype(ml_dtypes.bfloat16)}, f"{name}.safetensors")
        ag.save(f"{name}-saved.safetensors", {"bits": ag.cast(values, "bin")})


@pytest.fixture
def run(capsys):
    def run(arguments):
        with pytest.raises(SystemExit) as exit:
            main(["search", *arguments.split()])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit.value.code, out=out, err=err)

    return run


def written(run, arguments):
    result = run(f"{arguments} -o found.safetensors --force")
    assert result.code == 0, result.err
    found = load_file("found.safetensors")
    return found["scores"], found["indices"]


@pytest.mark.parametrize(
    "arguments",
    [
        "db.npy q.npy",
        "db-bool.npy q-bool.npy",
        "db-ones.npy q-ones.npy --format bin",
        "db-binary.npy q-binary.npy --format binary",
        "db-faiss.npy q.npy --format bin --query-format ubinary",
        "db-float.npy q-float.npy --binarize",
        "db-binary.npy q-float.npy --format binary --binarize",
        "db.safetensors:codes q.npy",
        "db.safetensors:floats q-bool.npy --binarize",
        "db-saved.safetensors q.npy --format ubinary",
    ],
)
def test_every_way_to_store_bits_gives_one_answer(run, arguments):
    assert_best(written(run, f"{arguments} -k 70"), DISTANCES, 70, "hamming")
    similarities = bit_scores(QUERIES > 0, DATABASE > 0, "tanimoto")
    assert_best(written(run, f"{arguments} --metric tanimoto"), similarities, 10, "tanimoto")


@pytest.mark.parametrize("device", DEVICES)
def test_dot_against_a_quantized_file(run, device):
    weight = ag.quantize(DATABASE, "int8", block=(3, -1))
    ag.save("int8.safetensors", {"vectors": weight})
    scores, indices = written(run, f"int8.safetensors q-float.npy --metric dot --device {device}")
    exact = QUERIES.astype(np.float64) @ ag.dequantize(weight).T
    np.testing.assert_array_equal(indices, ranked(exact, "dot")[:, :10])
    np.testing.assert_allclose(scores, np.take_along_axis(exact, indices, 1), rtol=1e-5)


def test_the_table_the_csv_and_the_npy_agree(run):
    order = ranked(DISTANCES, "hamming")[:, :3]
    lines = [["query", "rank", "index", "score"]]
    lines += [[str(each) for each in (q, r + 1, i, DISTANCES[q, i])] for (q, r), i in np.ndenumerate(order)]
    result = run("db.npy q.npy -k 3")
    assert [line.split() for line in result.out.splitlines()] == lines
    assert "100%" in result.err
    run("db.npy q.npy -k 3 -o found.csv")
    assert [line.split(",") for line in Path("found.csv").read_text().splitlines()] == lines
    run("db.npy q.npy -k 3 -o found.npy")
    np.testing.assert_array_equal(np.load("found.npy"), order, strict=True)


def test_one_query_may_be_a_vector_and_none_give_an_empty_result(run):
    np.save("one.npy", np.load("q.npy")[2])
    assert_best(written(run, "db.npy one.npy"), DISTANCES[2:3], 10, "hamming")
    ag.save("one.safetensors", {"bits": ag.cast(QUERIES[2], "bin")})
    assert_best(written(run, "db-bool.npy one.safetensors"), DISTANCES[2:3], 10, "hamming")
    np.save("none.npy", np.load("q.npy")[:0])
    assert_best(written(run, "db.npy none.npy"), DISTANCES[:0], 10, "hamming")
    assert run("db.npy none.npy").out.split() == ["query", "rank", "index", "score"]


@pytest.mark.parametrize("name", ["large.npy", "large.safetensors"])
def test_the_database_is_never_all_in_memory(run, name, monkeypatch):
    monkeypatch.setattr("anygemm.cli.search.STEP_BYTES", 1 << 20)
    codes = np.random.default_rng(1).integers(-128, 128, (1 << 18, 128), np.int8)
    np.save(name, codes) if name.endswith("npy") else save_file({"codes": codes}, name)
    np.save("last.npy", codes[-1])
    tracemalloc.start()
    try:
        scores, indices = written(run, f"{name} last.npy --format binary -k 1")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (scores.item(), indices.item()) == (0, len(codes) - 1)
    assert peak < codes.nbytes / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("db-float.npy q-float.npy", "db-float.npy holds float32, but hamming compares bits; pass --binarize"),
        ("db-binary.npy q-binary.npy", "--format binary"),
        ("db-ones.npy q-ones.npy", "--format bin for other bits or 0s and 1s"),
        ("db.npy q-bool.npy", "db.npy holds plain bytes"),
        ("db.npy q.npy --format binary", "cannot read db.npy: data is uint8"),
        ("db.npy short.npy", "K is 32 bits in queries, but 40 in the database"),
        ("db.npy q.npy -k 0", "k is 0"),
        ("db.npy q.npy -k 301", "from 1 to 300"),
        ("cut.npy q.npy", "cannot read cut.npy: it is damaged"),
        ("cut.safetensors:codes q.npy", "cannot read cut.safetensors: it is damaged"),
        ("db.safetensors q.npy", "choose one as db.safetensors:NAME"),
        ("absent.npy q.npy", "cannot read absent.npy"),
        ("cube.npy q.npy", "cube.npy holds shape (2, 2, 5)"),
        ("db.npy q.npy --device tpu", "device is 'tpu'"),
        ("db.npy q.npy -o found.txt", "must end in .csv, .npy or .safetensors"),
        ("db.npy q.npy -o q-bool.npy", "q-bool.npy exists"),
        ("db.npy q.npy -o db.npy --force", "db.npy is an input"),
        ("db.npy q.npy -o absent/found.csv", "there is no folder"),
    ],
)
def test_bad_input_is_named_and_changes_no_file(run, arguments, message):
    np.save("short.npy", np.load("q.npy")[:, :4])
    np.save("cube.npy", np.zeros((2, 2, 5), np.uint8))
    for suffix in ("npy", "safetensors"):
        Path(f"cut.{suffix}").write_bytes(Path(f"db.{suffix}").read_bytes()[:-9])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run(arguments if " -o " in arguments else f"{arguments} -o found.csv")
    assert (result.code, result.out) == (1, "")
    assert message in result.err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
