"""The examples that need no download."""

import functools
import re
import runpy
from pathlib import Path

import pytest

from anygemm.cli.info import has_gpu


def test_digits_are_classified_through_int8_and_through_bits(capsys):
    pytest.importorskip("sklearn")
    runpy.run_path(str(Path(__file__).parents[1] / "examples/digits.py"), run_name="__main__")
    out = capsys.readouterr().out
    int8, bits = map(float, re.findall(r"([\d.]+)% correct", out))
    assert int8 > 97
    assert bits > 90
    assert re.findall(r"kernel: (\w+)", out) == ["cuda" if has_gpu() else "cpu"] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reproducible_fit_has_one_hash_and_no_more_error(capsys, monkeypatch, device):
    monkeypatch.setattr("sys.argv", ["least_squares.py", "--device", device, "--rows", "3000", "--columns", "200"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/least_squares.py"), run_name="__main__")
    (plain, _), (reproducible, digest) = re.findall(r"coefficients (\S+), hash (\w+)", capsys.readouterr().out)
    assert float(reproducible) <= float(plain)
    assert digest == "c523accd6a0d03ca"


def accuracies_of(example, capsys, monkeypatch, *arguments):
    pytest.importorskip("sklearn")
    monkeypatch.setattr("sys.argv", [example, "--steps", "40", *arguments])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / example), run_name="__main__")
    found = dict(re.findall(r"(.+?) +([\d.]+)% correct", capsys.readouterr().out))
    assert list(found) == ["bfloat16", "fp8", "MXFP4", "MXFP4, stochastic", "own e3m0"]
    return [float(each) for each in found.values()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_digits_are_learnt_in_each_format_with_pytorch(capsys, monkeypatch, request, device):
    torch = pytest.importorskip("torch")
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # On busy cores, its threads would spend each small step waiting for one another.
    assert min(accuracies_of("train_digits.py", capsys, monkeypatch, "--device", device)) > 88


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_digits_are_learnt_in_each_format_with_jax(capsys, monkeypatch, device):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices(device)[0]):
        assert min(accuracies_of("train_digits_jax.py", capsys, monkeypatch)) > 88
