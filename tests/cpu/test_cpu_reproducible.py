"""Reproducible products have one hash, whatever the instruction set and the thread count."""

import functools

import numpy as np
from support.hard_data import RESULTS_HASH, hard_operands, results_hash

import anygemm as ag

multiply = functools.partial(ag.matmul, preference=ag.Preference(reproducible=True))


def test_each_instruction_set_has_the_stored_hash(instruction_set):
    assert results_hash(multiply) == RESULTS_HASH


def test_tiles_and_threads_change_no_bit(rng, instruction_set):
    a, b = hard_operands(rng, "log-normal", "float32", 130, 600, 300)
    ag.set_num_threads(3)
    result = multiply(a, b)
    ag.set_num_threads(1)
    ag.set_instruction_set("portable")
    np.testing.assert_array_equal(result[::9, ::7], multiply(a[::9], b[:, ::7]))
