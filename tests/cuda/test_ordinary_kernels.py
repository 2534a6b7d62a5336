"""The kernels for thin, tiny and transposed products, and the one order of strict float32."""

import numpy as np
import pytest
from support.buffers import LAYOUTS
from support.draws import pick
from support.problems import Problem, check
from support.variants import forced, kernels_for, traits

import anygemm as ag

pytestmark = pytest.mark.gpu
DIRECT, MMA_SYNC = ag.Preference(pipeline="direct"), ag.Preference(pipeline="mma_sync")
PLAIN_LAYOUTS = list(LAYOUTS)[:8]


def varied(rng, kernels, most):
    """Some kernels, each of which brings a choice that the ones before it lack."""
    chosen, seen = [], set()
    for place in rng.permutation(len(kernels)):
        if len(chosen) < most and not traits(kernels[place]) <= seen:
            chosen.append(kernels[place])
            seen |= traits(kernels[place])
    assert chosen
    return chosen


@pytest.mark.parametrize("name", ["float32", "float64", "complex64", "complex128", "bfloat16", "int8", "int32"])
@pytest.mark.parametrize(
    ("shape", "batch"), [((1, 1, 40_001), ()), ((3, 264, 1100), ()), ((300, 16, 16), ()), ((5, 8, 7), (3, 70))], ids=str
)
def test_the_direct_kernel(rng, name, shape, batch):
    options = {each: pick(rng, PLAIN_LAYOUTS) for each in ("a_layout", "b_layout", "out_layout")}
    options["epilogue"] = pick(rng, [(), ("alpha", "c_is_out", "bias")])
    problem = Problem(name, name, *shape, device="cuda", preference=DIRECT, batch=batch, **options)
    for kernel in varied(rng, kernels_for(check(rng, problem).descriptor, DIRECT), 2):
        with forced(kernel):
            check(rng, problem)


@pytest.mark.parametrize("name", ["float64", "complex64", "complex128", "int32"])
@pytest.mark.parametrize("shape", [(1, 203, 1283), (70, 1, 4100), (2, 3, 40_001)], ids=str)
def test_teams_that_interleave_along_k(rng, name, shape):
    layouts = {"a_layout": pick(rng, ["row", "offset"]), "b_layout": pick(rng, ["column", "padded_column"])}
    problem = Problem(name, name, *shape, device="cuda", preference=DIRECT, epilogue=("bias",), **layouts)
    kernels = kernels_for(check(rng, problem).descriptor, DIRECT)
    for kernel in varied(rng, [each for each in kernels if each.interleaves], 2):
        with forced(kernel):
            check(rng, problem)


@pytest.mark.parametrize("name", ["float32", "float64", "complex128", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("shape", "batch"), [((2001, 19, 7), ()), ((13, 9, 11), (3, 71)), ((70, 33, 5), (9,))], ids=str
)
def test_small_matrices_that_pass_through_shared_memory(rng, name, shape, batch):
    for a_layout, b_layout in (("row", "row"), ("offset", "offset_column"), ("padded", "row")):
        options = {"a_layout": a_layout, "b_layout": b_layout, "out_layout": a_layout, "batch": batch}
        options["epilogue"] = pick(rng, [(), ("alpha", "c_is_out", "bias")])
        problem = Problem(name, name, *shape, device="cuda", preference=DIRECT, **options)
        kernels = kernels_for(check(rng, problem).descriptor, DIRECT)
        with forced(pick(rng, [each for each in kernels if "staged" in each.name])):
            check(rng, problem)


@pytest.mark.parametrize("shape", [(3, 64, 354), (3, 64, 128), (9, 40, 100), (17, 21, 19)], ids=str)
def test_batches_whose_rows_are_far_below_the_top_of_their_rung(rng, shape):
    for batch in (18, 700):
        check(rng, Problem("float32", "float32", *shape, device="cuda", batch=(batch,)))


@pytest.mark.parametrize("name", ["float32", "float64", "complex64", "complex128", "int64"])
@pytest.mark.parametrize(
    "layouts", [("column", "row"), ("row", "offset"), ("padded", "padded"), ("padded_column", "offset_column")], ids=str
)
def test_transposed_and_unaligned_operands(rng, name, layouts):
    options = {"device": "cuda", "preference": MMA_SYNC, "a_layout": layouts[0], "b_layout": layouts[1]}
    options["epilogue"] = pick(rng, [(), (), ("gate",) if name.startswith("float") else ("bias",)])
    problem = Problem(name, name, *pick(rng, [(141, 77), (140, 280)]), int(rng.integers(30, 700)), **options)
    for kernel in varied(rng, kernels_for(check(rng, problem).descriptor, MMA_SYNC), 5):
        with forced(kernel):
            check(rng, problem)


@pytest.mark.parametrize("name", ["float32", "float64", "complex64", "int32", "bfloat16"])
@pytest.mark.parametrize("a_layout", ["row", "padded_column"])
def test_groups_that_start_on_odd_rows(rng, name, a_layout):
    problem = Problem(name, name, 176, 72, 504, device="cuda", a_layout=a_layout, groups=(11, 130, 29))
    for kernel in varied(rng, kernels_for(check(rng, problem).descriptor, ag.Preference()), 6):
        with forced(kernel):
            check(rng, problem)


@pytest.mark.parametrize("k", [500, 1030, 32768, 32772, 300_000])
def test_every_kernel_adds_strict_float32_in_one_order(rng, cupy, k):
    a, b = (cupy.asarray(rng.standard_normal(shape, np.float32)) for shape in ((8, k), (k, 40)))
    expected = ag.matmul(a, b).get()
    kernels = kernels_for(ag.plan(a, b).descriptor, ag.Preference())
    kinds = {(each.pipeline, each.splits): each for each in kernels}
    for kernel in [*kinds.values(), *varied(rng, kernels, 3)]:
        with forced(kernel):
            np.testing.assert_array_equal(ag.matmul(a, b).get(), expected, kernel.name)
    np.testing.assert_array_equal(ag.matmul(cupy.tile(a, (40, 1)), b)[:8].get(), expected)
    assert ag.matmul(a[0], b[:, 0]).get() == expected[0, 0]
