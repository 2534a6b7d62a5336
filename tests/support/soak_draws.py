"""The soak's products: each route that a product can take, in shapes that are cheap enough to check by the thousand."""

import dataclasses
import math

import anygemm as ag
from support.draws import (
    FORMATS,
    K_MAJOR,
    NATIVE_PAIRS,
    OWN,
    REAL_FORMATS,
    draw_layouts,
    draw_pair,
    draw_problem,
    neighbour,
    pick,
    reshaped,
)
from support.hard_data import WIDE
from support.scaled import SCALE_FORMATS, ScaleKind, draw_scaled_problem, draw_scales

ROUTES = ["plain"] * 7 + ["weights"] * 3 + ["scaled"] * 3 + ["reproducible", "wide"]
SMALL_SHAPES = ["tiny", "tiny", "few_rows", "few_columns", "long_k", "long_k_few_rows", "deep", "edges", "edges"]
LARGE_SHAPES = ["ragged"] * 4 + ["large", "many_tiles", "many_tiles"]
# Of the reference, which takes about a tenth of a microsecond for each.
MOST_WORK = {False: 120_000, True: 1_000_000}
_WIDE_INTEGERS = ["int16", "uint16", "int32", "uint32", "int64", "uint64"]


def draw_product(rng, route, shape_class, device, preference):
    options = {"device": device, "preference": preference, "may_group": preference.pipeline != "skinny"}
    if route == "plain":
        return draw_problem(rng, *draw_pair(rng, [*FORMATS, *[OWN] * 8]), shape_class, **options)
    if route == "weights":  # As checkpoints hold them.
        weights = pick(rng, ["int4", "int4", "uint4", "uint4", "e2m1", "int8", "e4m3", "nf4", OWN, OWN])
        shift = pick(rng, [{"zero": "uint8"}, {"offset": "float16"}]) if weights == "uint4" else {}
        block = 1, pick(rng, [32, 64, 128, -1])
        scales = ScaleKind(block, pick(rng, SCALE_FORMATS), **shift, prepared=rng.random() < 0.3)
        inputs = pick(rng, ["float16", "bfloat16"])
        problem = draw_scaled_problem(rng, inputs, weights, shape_class, None, scales, **options)
        return dataclasses.replace(problem, k=-(-problem.k // 32) * 32, **K_MAJOR)
    if route == "scaled":
        pair = pick(rng, [pick(rng, NATIVE_PAIRS), [pick(rng, [*REAL_FORMATS, *[OWN] * 8]) for _ in "ab"]])
        sides = pick(rng, ["a", "b", "ab"])
        scales = [draw_scales(rng) if side in sides else None for side in "ab"]
        return draw_scaled_problem(rng, *pair, shape_class, *scales, **options)
    if route == "wide":
        first, others, preference = pick(rng, _WIDE_INTEGERS), [*_WIDE_INTEGERS, "int8", "uint8"], ag.Preference()
    else:
        first, others = pick(rng, WIDE), ["float32", "bfloat16", "int4", "int32"]
        preference = ag.Preference(reproducible=True)
    pair = [first, pick(rng, [first, pick(rng, others)])][:: pick(rng, [1, -1])]
    return draw_problem(rng, *pair, shape_class, device=device, preference=preference, may_group=False)


def relative(rng, problem, shape_class, boldness):
    """The same formats and epilogue in a nearby shape or, if the dice allow, in any shape or with one other layout."""
    if rng.random() >= boldness:
        return dataclasses.replace(neighbour(rng, problem), data=problem.data)
    if rng.random() < 0.75:
        return reshaped(rng, problem, shape_class)
    return dataclasses.replace(problem, **dict([pick(rng, list(draw_layouts(rng).items()))]))


def work_of(problem):
    a_size, b_size, out_size = map(math.prod, problem.shapes)
    return a_size + (b_size + 5 * out_size) * (1 + ("gate" in problem.epilogue))


def traits_of(problem):
    """What a product draws on, beyond its route."""
    scales = [each for side in "ab" if (each := getattr(problem, f"{side}_scales", None))]
    traits = {
        "own formats": not all(each.is_named for each in (*problem.formats, problem.descriptor.out_format)),
        "offsets": any(each.offset for each in scales),
        "gates": "gate" in problem.epilogue,
        "groups": problem.groups is not None,
    }
    return [name for name, is_there in traits.items() if is_there]
