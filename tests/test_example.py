"""The examples that need no download."""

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
