"""Pieces, batches, groups, results and the workspace, on both routes."""

import numpy as np
import pytest
from support.buffers import Guarded
from support.edges import edge_values
from support.kernels import dense_operands, run_at
from support.problems import assert_everywhere, check_product, same_values

import anygemm as ag
from anygemm import cpu, reference
from anygemm.contract.descriptor import Epilogue
from anygemm.cpu import blas, nest
from anygemm.formats.table import Format

EPILOGUE = ("alpha", "c_is_out", "bias", "relu")


def check(rng, *problem, **options):
    return check_product(rng, *problem, device="cpu", **options)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(nest, "PIECE_BYTES", 6000)
    monkeypatch.setattr(blas, "PIECE_BYTES", 30_000)
    ag.set_instruction_set(None)  # Drops the cached plans.


@pytest.mark.usefixtures("small_pieces", "instruction_set")
@pytest.mark.parametrize("name", ["int4", "uint8", "e4m3"])
@pytest.mark.parametrize("shape", [(101, 205, 131), (9, 205, 1031), (205, 3, 1031)], ids=str)
def test_operands_larger_than_the_workspace(rng, name, shape):
    check(rng, name, name, *shape, epilogue=EPILOGUE, out_format="int4", batch=(2,), data=("random",))
    check(rng, name, name, *shape, epilogue=EPILOGUE, a_layout="column", b_layout="row", data=("random",))


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    "pair", [("float32", "float32"), ("e2m1", "float16"), ("float64", "int16"), ("e4m3", "complex64")], ids="-".join
)
@pytest.mark.parametrize("layout", ["padded", "padded_column", "reversed"])
def test_blas_in_pieces(rng, pair, layout):
    options = {"a_layout": layout, "b_layout": layout, "out_layout": layout}
    for epilogue in ((), EPILOGUE[:3]):
        assert check(rng, *pair, 261, 275, 37, epilogue=epilogue, **options).sku.architecture == "blas"


@pytest.mark.parametrize("layout", ["padded", "padded_column"])
def test_blas_writes_groups_in_place(rng, layout):
    plan = check(rng, "float32", "float32", 200, 140, 150, groups=(70, 0, 3, 90), out_layout=layout)
    assert (plan.sku.architecture, plan.sku.passes) == ("blas", ())


def test_blas_uses_its_own_formats_in_place(rng):
    plan = check(rng, "float32", "tf32", 130, 140, 150, batch=(2,), b_batch=(2, 1))
    assert (plan.sku.architecture, plan.sku.passes, plan.workspace_size) == ("blas", (), 0)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("batches", [((5,), (5,)), ((5,), ()), ((), (5,)), ((3, 1), (4,)), ((2, 3), (2, 1))], ids=str)
@pytest.mark.parametrize("rows", [2, 35])
def test_batches_that_share_operands(rng, batches, rows):
    check(rng, "uint8", "uint8", rows, 67, 45, batch=batches[0], b_batch=batches[1], data=("random",))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["bin", "uint8", "int4", "bfloat16", "float32"])
@pytest.mark.parametrize(("n", "a_layout"), [(70, "row"), (3, "row"), (3, "column")])
def test_groups_of_few_and_many_rows(rng, name, n, a_layout):
    epilogue = () if name == "bin" else EPILOGUE
    check(
        rng,
        name,
        name,
        140,
        n,
        600,
        groups=(3, 0, 75, 1, 16, 33),
        epilogue=epilogue,
        a_layout=a_layout,
        data=("small",),
    )


@pytest.mark.parametrize("format", Format, ids=str)
def test_results_are_converted_at_ties_and_limits(format):
    for dtype in ("float32", "float64", "int64", "uint64"):
        values = edge_values(format, dtype)[None]
        out = Guarded(values.shape, format, packed_along_n=True)
        ag.matmul(np.ones((1, 1), dtype), values, out=out.operand)
        with np.errstate(invalid="ignore"):
            got, expected = out.values(), reference.convert(values + values.dtype.type(0), format)  # A sum has no -0.
        assert_everywhere(same_values(got, expected), f"right from {dtype}", value=values, got=got, expected=expected)
        assert not len(out.stray_bytes())


@pytest.mark.parametrize("activation", ["gelu", "silu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_are_accurate_everywhere(rng, activation, dtype):
    tails = np.geomspace(1e-30, 1e38, 500)
    x = np.concatenate([rng.standard_normal(60_000), rng.uniform(-110, 20, 40_000), tails, -tails, [0, np.inf, np.nan]])
    one, x = np.ones((1, 1), dtype), x.astype(dtype)[None]
    descriptor = ag.GemmDescriptor(1, x.size, 1, dtype, dtype, epilogue=Epilogue(activation=activation))
    got, exact = ag.matmul(one, x, activation=activation), reference.matmul(descriptor, one, x).exact
    with np.errstate(invalid="ignore"):
        close = np.abs(got - exact) <= 3 * np.finfo(dtype).eps * np.abs(x)
    assert_everywhere(close | same_values(got, exact), "within 3 ulps of the argument", x=x, got=got, exact=exact)
    np.testing.assert_allclose(got, exact, rtol=2e-5, atol=1e-34)


def test_a_result_that_bypasses_the_cache(rng):
    a, b = rng.integers(-128, 128, (2051, 2), np.int8), rng.integers(-128, 128, (2, 4099), np.int8)
    arena = np.full((2053, 4101), -1, np.int32)
    ag.matmul(a, b, out=arena[1:-1, 1:-1])
    np.testing.assert_array_equal(arena, np.pad(a.astype(np.float32) @ b.astype(np.float32), 1, constant_values=-1))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "complex64"])
@pytest.mark.parametrize("shape", [(3, 1, 70, 33), (3, 70, 2, 33), (4, 41, 67, 130), (1, 259, 263, 33)], ids=str)
def test_a_run_stays_within_its_workspace(rng, dtype, shape):
    count, m, n, k = shape
    a, b = (rng.integers(0, 4, each).astype(dtype) for each in ((count, m, k), (count, k, n)))
    descriptor = ag.GemmDescriptor(m, n, k, dtype, dtype, batch=(count,))
    program = cpu.select(descriptor, ag.Preference())
    out = np.empty((count, m, n), descriptor.out_format.dtype_name)
    binding, at = (
        program.bind(dense_operands(descriptor)),
        {"a": a.ctypes.data, "b": b.ctypes.data, "out": out.ctypes.data},
    )
    for misalignment in range(0, 64, 16):
        arena = np.full(program.workspace_size + 512, 0xFF, np.uint8)
        start = 128 + -arena.ctypes.data % 64 + misalignment
        out[...] = 99
        run_at(binding, -1, at, arena.ctypes.data + start)
        np.testing.assert_array_equal(out, reference.matmul(descriptor, a, b).stepwise)
        assert (np.delete(arena, np.s_[start : start + program.workspace_size]) == 0xFF).all()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["bin", "int8", "bfloat16"])
def test_the_workspace_is_bounded(name):
    def size(m, n, k):
        return cpu.select(ag.GemmDescriptor(m, n, k, name, name, b_layout="column"), ag.Preference()).workspace_size

    assert size(10**6, 10**6, 4096) <= 3 * blas.PIECE_BYTES
    assert size(1, 10**6, 4096) <= 4 * 4096 + 64


@pytest.mark.parametrize(
    "choice",
    [{"pipeline": "skinny"}, {"partition": ag.PlaneFlowPartition.main_flow_only()}],
    ids=lambda choice: next(iter(choice)),
)
def test_gpu_preferences_are_refused(choice):
    with pytest.raises(ag.Unsupported, match=next(iter(choice))):
        cpu.select(ag.GemmDescriptor(4, 4, 4, "int8", "int8"), ag.Preference(**choice))
