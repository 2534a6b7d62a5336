"""The processors' bfloat16 instructions."""

import ml_dtypes
import numpy as np
import pytest
from support.problems import check_product

import anygemm as ag


@pytest.fixture(autouse=True)
def _needs_the_instruction(every_set):
    if every_set not in ("amx", "avx512_bf16"):
        pytest.skip(f"{every_set} multiplies bfloat16 as float32")


@pytest.mark.parametrize(
    ("pair", "layout", "kind"),
    [
        (("bfloat16", "bfloat16"), "offset_column", "panel"),
        (("e4m3", "bfloat16"), "column", "panel"),
        (("bfloat16", "bfloat16"), "row", "tile"),
        (("bfloat16", "int4"), "column", "tile"),
    ],
)
def test_formats_that_bfloat16_holds(rng, pair, layout, kind):
    for m, n, k in ((65, 70, 2), (67, 139, 1157), (130, 66, 601)):
        options = {"b_layout": layout, "out_format": "float32", "data": ("special", "random")}
        plan = check_product(rng, *pair, m, n, k, device="cpu", **options)
        assert plan.sku.kernel.startswith(f"{kind} bfloat16")
        assert plan.precision_guarantee.math_precision == ("bfloat16", "bfloat16")


def test_the_bound_allows_for_subnormal_operands_and_batch_invariant_keeps_them():
    a, b = np.full((20, 64), 2.0**-130, ml_dtypes.bfloat16), np.full((20, 64), 2.0**100, ml_dtypes.bfloat16).T
    exact = 64 * 2.0**-30
    assert (np.abs(np.float64(ag.matmul(a, b)) - exact) <= ag.plan(a, b).precision_guarantee.error_bound(a, b)).all()
    assert (ag.matmul(a, b, preference=ag.Preference(batch_invariant=True)) == exact).all()
