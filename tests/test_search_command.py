"""`anygemm search`, on files as users save them."""

import csv
import gzip
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.searching import DEVICES, assert_best, assert_within, bit_scores, ranked

import anygemm as ag
from anygemm import reference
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


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_ids_filters_and_a_saved_index(run, metric):
    ids, mask = np.arange(300)[::-1] * 10, np.arange(300) % 70 > 60
    np.save("ids.npy", ids), np.save("mask.npy", mask), np.save("wanted.npy", np.r_[ids[mask], 7])
    Path("wanted.txt").write_text("\r\n".join(map(str, ids[mask])))
    index = ag.Index(DATABASE, metric=metric, ids=ids)
    index.save("index.safetensors")
    expected = ids[mask][ranked(reference.scores(QUERIES, DATABASE[mask], metric), metric)[:, :10]]
    for among in ("mask.npy", "wanted.npy", "wanted.txt"):
        for database in (f"db-float.npy --metric {metric} --ids ids.npy", "index.safetensors"):
            assert run(f"{database} q-float.npy --among {among} -o hits.npy --force").code == 0
            np.testing.assert_array_equal(np.load("hits.npy"), expected)
    assert "--among allows 36 rows" in run("index.safetensors q-float.npy --among mask.npy -k 37").err
    assert "mask.npy: it is bool" in run("db.npy q.npy --ids mask.npy").err


@pytest.mark.parametrize("device", DEVICES)
def test_a_threshold_finds_every_match(run, device):
    assert run(f"db.npy q.npy --threshold 15 -o hits.safetensors --device {device}").code == 0
    found = load_file("hits.safetensors")
    assert_within((found["starts"], found["scores"], found["indices"]), DISTANCES, 15, "hamming")
    assert len(run("db.npy q.npy --threshold 15 -k 2").out.splitlines()) == 1 + 8
    assert len(run("db.npy q.npy --threshold -1").out.splitlines()) == 1
    assert "use .csv or .safetensors" in run("db.npy q.npy --threshold 15 -o hits.npy").err


def fps_lines(values, name):
    codes = np.packbits(values[:, :37] > 0, axis=1, bitorder="little")
    return ["#FPS1", "#num_bits=37", *(f"{row.tobytes().hex()}\t{name} é,{i}" for i, row in enumerate(codes))]


def test_fps_files_as_chemists_save_them(run):
    clean = fps_lines(DATABASE, "mol")
    untidy = [*clean[:2], "", *(f"{line[:10].upper()}{line[10:]}\textra\r\n " for line in clean[2:])]
    Path("q.fps").write_text("\n".join(fps_lines(QUERIES, "query")), "utf-8")
    Path("clean.fps").write_text("\n".join(clean) + "\n", "utf-8")
    Path("untidy.FPS").write_text("\r\n".join(untidy), "utf-8-sig")
    Path("packed.fps.gz").write_bytes(gzip.compress(Path("clean.fps").read_bytes()))
    scores = bit_scores(QUERIES[:, :37] > 0, DATABASE[:, :37] > 0, "tanimoto")
    expected = [
        (f"query é,{i}", f"mol é,{j}")
        for i, row in enumerate(ranked(scores, "tanimoto"))
        for j in row
        if scores[i, j] >= 0.5
    ]
    for name in ("clean.fps", "untidy.FPS", "packed.fps.gz"):
        assert run(f"{name} q.fps --threshold 0.5 -o hits.csv --force").code == 0
        assert [(hit["query_id"], hit["id"]) for hit in read_csv("hits.csv")] == expected
    Path("escape.fps").write_text("ff\ta\x1b[2Jb")
    assert run("escape.fps escape.fps -k 1 --metric hamming").out.split()[-3:] == ["0", r"a\x1b[2Jb", r"a\x1b[2Jb"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("00112233zz\tx", "hexadecimal"),
        ("001122330\tx", "hexadecimal"),
        ("00112233\tx", "has 8 digits"),
        ("00112233ff\tx", "past the 37"),
        ("0011223300", "no id"),
        ("#num_bits=many", "positive whole number"),
    ],
)
def test_a_malformed_fps_line_is_named(run, line, message):
    Path("bad.fps").write_text("\n".join([*fps_lines(QUERIES, "mol"), "", line]), "utf-8")
    result = run("bad.fps bad.fps -k 1")
    assert result.code != 0
    assert "bad.fps: line 8" in result.err
    assert message in result.err
