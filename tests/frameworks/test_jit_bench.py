"""The benchmark's cases inside `jax.jit`, at a small size on the CPU."""

import dataclasses

import numpy as np
import pytest

from anygemm.bench.check import WrongResult
from anygemm.bench.jit_cases import JIT_CASES

jax = pytest.importorskip("jax")
jit = pytest.importorskip("anygemm.bench.jit")


@pytest.mark.parametrize("case", JIT_CASES, ids=lambda case: case.name)
def test_both_sides_are_right_and_their_checks_can_fail(case):
    small = dataclasses.replace(case, m=min(case.m, 8), n=128, k=128, chained=min(case.chained, 2))
    with jax.default_device(jax.devices("cpu")[0]):
        for racer in jit.racers_of(small, "cpu"):
            racer.check(result := racer.fetch(racer.call()))
            assert racer.seconds(2) > 0
            with pytest.raises(WrongResult):
                racer.check(np.zeros_like(result))
