"""The example that `make example` runs."""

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
