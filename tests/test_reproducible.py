"""`Preference(reproducible=True)`, and wide integers, through int8 planes."""

import dataclasses
import functools

import numpy as np
import pytest
from support.buffers import LAYOUTS
from support.devices import cuda_torch, preferring, taking_planes
from support.draws import pick
from support.hard_data import KINDS, RESULTS_HASH, WIDE, exact_errors, hard_operands, results_hash, with_specials
from support.problems import assert_everywhere, check_product, same_values

import anygemm as ag
from anygemm import reference
from anygemm.search.calls import search_arrays

REPRODUCIBLE = ag.Preference(reproducible=True)
PLAIN_LAYOUTS = list(LAYOUTS)[:8]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def multiply(a, b, device, preference=REPRODUCIBLE, **options):
    return ag.matmul(a, b, device=device, preference=preference, **options)


def stated(a, b):
    descriptor = ag.GemmDescriptor(a.shape[-2], b.shape[-1], a.shape[-1], a.dtype, b.dtype)
    return reference.matmul(descriptor, a, b, reproducible=True).stepwise


@devices
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("kind", KINDS)
def test_rational_arithmetic_judges_both_routes(rng, device, dtype, kind):
    a, b = hard_operands(rng, kind, dtype, 4, 5, int(rng.integers(40, 200)))
    ordinary = ag.plan(a, b).precision_guarantee.error_bound(a, b)
    for preference in (None, REPRODUCIBLE):
        result = multiply(a, b, device, preference)
        bound = ag.plan(a, b, device=device, preference=preference).precision_guarantee.error_bound(a, b)
        errors = exact_errors(result, a, b)
        assert_everywhere(errors <= bound, "within the bound", errors=errors, bound=bound)
    assert (bound <= ordinary).all()
    np.testing.assert_array_equal(result, stated(a, b))


@devices
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("k", [1, 2, 3, 4, 9])
def test_a_short_k_leaves_no_room_for_rounding(rng, device, dtype, k):
    a, b = hard_operands(rng, "log-normal", dtype, 9, 9, k)
    result = multiply(a, b, device)
    assert (exact_errors(result, a, b) <= ag.plan(a, b).precision_guarantee.error_bound(a, b)).all()
    np.testing.assert_array_equal(result, stated(a, b))


@devices
@pytest.mark.parametrize("dtype", WIDE)
def test_nan_infinity_and_overflow_spoil_only_their_own_lines(rng, device, dtype):
    a, b = with_specials(rng, *hard_operands(rng, "normal", dtype, 12, 11, 40))
    with np.errstate(all="ignore"):
        a[5], a[6], b[:, 4] = np.finfo(dtype).max / 8, 0, -np.finfo(dtype).smallest_subnormal
    result, expected = reference.widen(multiply(a, b, device)), stated(a, b)
    assert_everywhere(same_values(result, expected), "as stated", result=result, expected=expected)
    assert np.isfinite(result).sum() >= 8 * 8


def test_the_reference_has_the_stored_hash():
    def with_one_nan(a, b):
        result = stated(a, b).astype(a.dtype)
        parts = result.view(result.real.dtype)
        bits = parts.view(f"i{parts.itemsize}")
        bits[np.isnan(parts)] = np.iinfo(bits.dtype).max
        return result

    assert results_hash(with_one_nan) == RESULTS_HASH


@pytest.mark.gpu
@pytest.mark.parametrize("pipeline", ["wgmma", "mma_sync", None])
def test_each_pipeline_has_the_stored_hash(pipeline):
    preference = preferring(pipeline, reproducible=True)
    assert results_hash(functools.partial(multiply, device="cuda", preference=preference)) == RESULTS_HASH


@devices
@pytest.mark.parametrize("draw", range(24))
def test_every_epilogue_layout_and_batch(rng, device, draw):
    a = WIDE[draw % 4]
    b = pick(rng, [a, a, a, "float32", "bfloat16", "int4", "int32"])
    a, b = (a, b) if draw % 3 else (b, a)
    steps = ["alpha", pick(rng, ["c", "c_is_out", "beta_zero"]), "bias"] + ["relu", "gate"] * (draw % 4 < 2)
    batch, b_batch = pick(rng, [((), None), ((), None), ((2,), None), ((2, 1), (3,)), ((), (2,))])
    options = {name: pick(rng, PLAIN_LAYOUTS) for name in ("a_layout", "b_layout", "out_layout", "c_layout")}
    options |= {"epilogue": tuple(step for step in steps if rng.random() < 0.5), "batch": batch, "b_batch": b_batch}
    options["out_format"] = pick(rng, [None, None, "bfloat16", "int4"]) if draw % 4 < 2 else None
    m, n, k = (int(rng.integers(1, most)) for most in (12, 20, 300))
    plan = check_product(rng, a, b, m, n, k, device=device, preference=REPRODUCIBLE, **options)
    assert plan.precision_guarantee.bit_stable_on_same_hardware
    assert any("residues" in each for each in plan.sku.passes)


@devices
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("kind", ["normal", "log-normal", "opposed"])
def test_bits_depend_on_the_row_and_column_alone(rng, device, dtype, kind):
    a, b = hard_operands(rng, kind, dtype, 300, 270, 530)
    a[140:] = hard_operands(rng, "normal", dtype, 160, 1, 530)[0]
    whole, rows, columns = multiply(a, b, device), [0, 139, 140, 299], [0, 130, 269]
    np.testing.assert_array_equal(whole[np.ix_(rows, columns)], stated(a[rows], b[:, columns]))
    np.testing.assert_array_equal(whole, multiply(np.asfortranarray(a[::-1]), np.asfortranarray(b), "cpu")[::-1])


@devices
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_k_that_overflows_32_bit_sums(rng, device, dtype):
    a, b = hard_operands(rng, "constant", dtype, 2, 3, 140_000)
    np.testing.assert_array_equal(multiply(a, b, device), stated(a, b))


@devices
@pytest.mark.parametrize("layout", ["row", "column", "reversed"])
@pytest.mark.parametrize("share", [2, 9, 40])
def test_panels_obey_the_workspace_limit(rng, device, layout, share):
    a, b, c = (rng.standard_normal(shape, np.float32) for shape in ((2, 150, 700), (700, 290), (2, 150, 290)))
    a[:, ::7, 0], b[0] = 1e20, 0  # The guard fails in these rows.
    arrange = {"row": np.asarray, "column": lambda x: x.mT.copy().mT, "reversed": lambda x: x[..., ::-1, ::-1]}[layout]
    a, b, options = arrange(a), arrange(b), {"c": arrange(c), "bias": c[0, 0], "device": device}
    limit = ag.plan(a, b, preference=REPRODUCIBLE, **options).workspace_size // share
    preference = dataclasses.replace(REPRODUCIBLE, max_workspace_bytes=limit)
    plan = ag.plan(a, b, preference=preference, **options)
    assert plan.workspace_size <= limit
    assert "panels:" in plan.explain()
    np.testing.assert_array_equal(multiply(a, b, preference=preference, **options), multiply(a, b, **options))


@pytest.mark.parametrize("device", ["cpu", "sm_90", "sm_86"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(32768, 32768, 16384), (64, 64, 2**24), (2**22, 512, 512)])
def test_scratch_stays_under_2_gb(device, dtype, shape):
    plan = ag.GemmPlan.select(ag.GemmDescriptor(*shape, dtype, dtype), device, REPRODUCIBLE)
    assert plan.workspace_size < 2e9


@pytest.mark.parametrize("device", ["cpu", "sm_90"])
@pytest.mark.parametrize(
    ("formats", "options", "flags", "reason"),
    [
        (("float32", "float32"), {}, {"fast_accumulate": True}, "fast_accumulate"),
        (("bfloat16", "bfloat16"), {}, {}, "not bfloat16 x bfloat16"),
        (("float32", "tf32"), {}, {}, "not float32 x tf32"),
        (("float32", "int4"), {"b_scaling": ag.Scaling(scale_format="float32")}, {}, "scales"),
        (("float32", "float32"), {"grouped": True, "batch": (2,)}, {}, "grouped_matmul"),
        (("float64", "float64"), {}, {"max_workspace_bytes": 100}, "needs at least"),
    ],
)
def test_what_it_cannot_cover_is_refused(device, formats, options, flags, reason):
    with pytest.raises(ag.Unsupported, match=reason):
        ag.GemmPlan.select(
            ag.GemmDescriptor(8, 8, 64, *formats, **options), device, ag.Preference(reproducible=True, **flags)
        )


def test_a_search_does_not_ignore_it():
    with pytest.raises(ag.Unsupported, match="not searches"):
        search_arrays(np.ones((2, 8), np.float32), np.ones((5, 8), np.float32), 1, "dot", None, REPRODUCIBLE)


@devices
def test_products_that_are_empty_or_exact_anyway(rng, device):
    assert not multiply(np.ones((3, 0), np.float32), np.ones((0, 4), np.float32), device).any()
    assert multiply(np.ones((0, 3)), np.ones((3, 4)), device).shape == (0, 4)
    check_product(rng, "int8", "uint4", 9, 9, 70, device=device, preference=REPRODUCIBLE)


@pytest.mark.gpu
def test_the_guard_decides_inside_a_graph(rng):
    torch = cuda_torch()
    a, b = (torch.randn(shape, device="cuda") for shape in ((200, 300), (300, 150)))
    ag.matmul(a, b, preference=REPRODUCIBLE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ag.matmul(a, b, preference=REPRODUCIBLE)
    for kind in ("opposed", "normal"):
        x, y = hard_operands(rng, kind, "float32", 200, 150, 300)
        a.copy_(torch.from_numpy(x)), b.copy_(torch.from_numpy(y))
        graph.replay()
        np.testing.assert_array_equal(result.cpu().numpy(), multiply(x, y, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("shape", [(2048, 2048, 2048), (64, 64, 16384), (1024, 1024, 128)])
def test_the_error_is_no_more_than_that_of_cublas(dtype, shape):
    torch, (m, n, k) = cuda_torch(), shape
    torch.manual_seed(0)
    a, b = (torch.randn(each, dtype=getattr(torch, dtype), device="cuda") for each in ((m, k), (k, n)))
    exact = a[:16].cpu().numpy().astype(np.clongdouble) @ b[:, :16].cpu().numpy().astype(np.clongdouble)
    results = ag.matmul(a, b, preference=REPRODUCIBLE), a @ b
    ours, theirs = (np.linalg.norm(each[:16, :16].cpu().numpy() - exact) for each in results)
    assert ours <= theirs


@devices
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("int16", "int16"),
        ("uint16", "int8"),
        ("uint8", "int64"),
        ("int32", "int32"),
        ("uint32", "uint32"),
        ("int32", "uint16"),
        ("int64", "int64"),
        ("uint64", "uint64"),
    ],
)
def test_wide_integers_through_planes(rng, device, a, b):
    options = {name: pick(rng, PLAIN_LAYOUTS) for name in ("a_layout", "b_layout", "out_layout")}
    options["epilogue"] = pick(rng, [(), (), ("alpha", "bias")])
    with taking_planes():
        plan = check_product(rng, a, b, 150, 130, int(rng.integers(1, 400)), device=device, batch=(2,), **options)
        assert any("int8 products" in each for each in plan.sku.passes)
        # The sums of the largest magnitudes come nearest to the moduli's reach, and those of bytes overflow 32 bits.
        x, y = (np.resize(np.array([np.iinfo(each).min, np.iinfo(each).max], each), (65536, 2)) for each in (a, b))
        expected = reference.matmul(ag.GemmDescriptor(2, 2, 65536, a, b), x.T, y).stepwise
        np.testing.assert_array_equal(ag.matmul(x.T, y, device=device), expected)


def test_a_large_complex64_product_takes_planes_unless_its_rows_must_not_depend_on_m():
    def takes_planes(size, **options):
        descriptor = ag.GemmDescriptor(size, size, size, "complex64", "complex64")
        return "int8 products" in str(ag.GemmPlan.select(descriptor, "sm_90", ag.Preference(**options)).sku.passes)

    assert [takes_planes(2048), takes_planes(256), takes_planes(2048, batch_invariant=True)] == [True, False, False]


@pytest.mark.gpu
def test_complex64_through_planes_by_default(rng):
    with taking_planes():
        plan = check_product(rng, "complex64", "complex64", 150, 130, 333, device="cuda", epilogue=("alpha", "bias"))
    assert any("int8 products" in each for each in plan.sku.passes)


@pytest.mark.parametrize(("name", "products"), [("int16", 4), ("int32", 10), ("int64", 18)])
def test_wide_integers_take_planes_only_where_those_are_faster(name, products):
    def passes(*shape):
        return ag.GemmPlan.select(ag.GemmDescriptor(*shape, name, name), "sm_90").sku.passes

    assert passes(4096, 4096, 4096)[-1] == f"rebuild the sums from {products} int8 products"
    assert not any("int8 products" in each for shape in ((64, 64, 64), (1, 8192, 8192)) for each in passes(*shape))
