"""The examples that quantize models, on small random ones, so that nothing is downloaded."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support.checkpoints import save_letter_tokenizer, tiny_llama

pytest.importorskip("transformers")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    save_letter_tokenizer(tmp_path)
    tiny_llama().save_pretrained(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path), "--device", "cpu", *arguments])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_format_has_its_size_perplexity_and_speed(run, device):
    out = run("language_model.py", "--tokens", "100", "--device", device)
    rows = re.findall(r"(\w+) +([\d.]+) MB +perplexity +([\d.]+).* [1-9]\d* tokens a second", out)
    assert out.count("by ag.torch.generate") == 5 * (device == "cuda")
    names, sizes, scores = zip(*[(name, float(size), float(score)) for name, size, score in rows], strict=True)
    assert names == ("original", "int8", "fp8", "int4", "MXFP4")
    assert sizes[0] > sizes[1] > sizes[4]
    assert scores[1] == pytest.approx(scores[0], rel=0.02)
    assert scores[3] != scores[0]


def test_int8_embeddings_are_near_the_originals(run):
    out = run("embeddings.py")
    assert "7 layers in int8, 256 sentences" in out
    assert 0.99 < float(re.search(r"least ([\d.]+)", out)[1]) < 1


def test_rescoring_raises_the_recall_of_a_search_in_bits(run):
    pytest.importorskip("faiss")
    out = run("text_search.py")
    assert "distances equal faiss's" in out
    assert re.search(r"(?s)Saved and reopened.*float64 brute force.*Among the \d+ sentences.*faiss on the CPU", out)
    bits, int8, float32 = map(float, re.findall(r"recall@10 ([\d.]+)%", out))
    assert bits < int8 <= float32 + 1


def test_a_fitted_code_book_is_nearer_than_int4(run):
    errors = {
        name: float(error) for name, error in re.findall(r"(\w+) +error +([\d.]+)% +[\d.]+ us", run("own_format.py"))
    }
    assert 0 < errors["fitted"] < errors["int4"] < errors["e3m0"] < 30
