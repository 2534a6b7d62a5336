"""Seeded random products agree with the reference on every instruction set. `ANYGEMM_TEST_ROUNDS` draws more."""

import os

import pytest
from support.draws import draw_problem, pick
from support.problems import check, check_product
from support.scaled import ScaleKind, check_scaled, draw_scaled_problem, draw_scales

from anygemm.formats.table import Format

pytestmark = pytest.mark.usefixtures("every_set")

every_round = pytest.mark.parametrize("round", range(int(os.environ.get("ANYGEMM_TEST_ROUNDS", "1"))))
NARROW = [str(each) for each in Format if each.bits <= 8]
INTEGERS = [each for each in NARROW if Format(each).is_integer]
SHAPES = ["tiny", "ragged", "few_rows", "few_columns"]


def draw_pair(rng):
    a_format = pick(rng, ["int8", "int8", "uint8", "int4", "bfloat16", "float32"])
    return a_format, pick(rng, pick(rng, [INTEGERS, INTEGERS, NARROW, [a_format]]))


@every_round
@pytest.mark.parametrize("shape_class", SHAPES)
def test_plain_products(rng, shape_class, round):
    for _ in range(3):
        check(rng, draw_problem(rng, *draw_pair(rng), shape_class, device="cpu"))


@every_round
@pytest.mark.parametrize("shape_class", SHAPES)
def test_scaled_products(rng, shape_class, round):
    for _ in range(3):
        a_scales = pick(rng, [None, ScaleKind((1, -1)), ScaleKind((1, 32)), draw_scales(rng)])
        b_scales = draw_scales(rng, pick(rng, ["group", "group", None]))
        check_scaled(rng, draw_scaled_problem(rng, *draw_pair(rng), shape_class, a_scales, b_scales, device="cpu"))


@pytest.mark.parametrize("pair", [("uint8", "uint8"), ("int8", "int8"), ("bin", "bin")], ids="-".join)
def test_packed_tiles(rng, pair):
    plan = check_product(rng, *pair, 37, 131, 601, device="cpu", b_layout="row", data=("random",))
    assert plan.sku.kernel.startswith("tile")
