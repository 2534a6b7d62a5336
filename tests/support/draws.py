"""Random problems: formats, layouts, epilogues, and shapes at the edges of the kernels."""

import dataclasses

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.formats.table import Format
from support.buffers import LAYOUTS
from support.problems import ACTIVATIONS, Problem

FORMATS = [str(each) for each in Format]
REAL_FORMATS = [str(each) for each in Format if each.family != "complex"]
# In a list of formats, these stand for one that a user defines.
OWN, OWN_FLOAT = "own", "own_float"
# Tensor cores take these as they are. A code book needs scales for that, since its values are then rounded.
EXACT_NARROW_FORMATS = [str(each) for each in Format if each.bits <= 8 and each.family != "book"] + [OWN_FLOAT] * 4
COMMON_RESULTS = ["int32", "int8", "uint8", "e4m3", "e5m2", "float16", "bfloat16", "float32"]
# The pairs that have an instruction of their own on some chip.
NATIVE_PAIRS = [
    *((name, name) for name in ("bin", "int4", "int8", "uint8", "e4m3", "e5m2", "float16", "bfloat16", "tf32")),
    ("uint8", "int8"),
    ("e4m3", "e5m2"),
]
K_MAJOR = {"a_layout": "padded", "b_layout": "padded_column"}
STAGE_BITS = 128 * 8

# The ranges of M and N, and of K counted in pipeline stages.
SHAPES = {
    "tiny": ((1, 40), (1, 40), (0, 1)),
    "ragged": ((129, 400), (257, 540), (0, 3)),
    "large": ((225, 256), (449, 512), (4, 10)),  # Nearly whole tiles of the largest size.
    "deep": ((17, 200), (17, 280), (8, 12)),
    "ragged_and_deep": ((65, 330), (130, 330), (8, 40)),
    "few_rows": ((1, 16), (17, 700), (0, 12)),
    "few_columns": ((17, 700), (1, 16), (0, 12)),
    "long_k": ((17, 48), (17, 48), (32, 80)),
    "long_k_few_rows": ((1, 16), (1, 48), (32, 80)),
    "many_tiles": ((17, 24), (17, 24), (0, 2.5)),  # In a batch of more tiles than a GPU has multiprocessors.
    "empty": ((1, 150), (1, 150), (0, 2)),
}
_SOAK_SHAPES = {"edges": ((17, 140), (17, 140), (0, 3))}  # Cheap to check.
SKINNY_SHAPES = ["few_rows", "few_columns", "long_k_few_rows"]


def pick(rng, choices):
    """One of the choices, as it is."""
    return choices[rng.integers(len(choices))]


def draw_own_format(rng, may_be_book=True):
    """A float or a code book, as a user might define it."""
    if may_be_book and rng.random() < 0.5:
        count = pick(rng, [2, 3, 4, 7, 8, 13, 16, 16, 20, 64, 100, 256])
        return str(Format.from_values(rng.standard_normal(count) * pick(rng, [0.1, 1, 30])))
    exponent_bits = int(rng.integers(0, 5))
    mantissa_bits = int(rng.integers(exponent_bits < 2, 8 - exponent_bits))
    has_room = exponent_bits > 1 and mantissa_bits > 0
    specials = pick(rng, ["none", "none", "fnuz", *(["nan", "ieee"] if has_room else [])])
    bias = pick(rng, [None, None, 2**exponent_bits // 2 + int(rng.integers(-2, 3))])
    return str(Format.from_fields(exponent_bits, mantissa_bits, bias=bias, specials=specials))


def resolve(rng, name):
    """The name itself, or for `OWN`, that of a format drawn now."""
    return draw_own_format(rng, name == OWN) if name in (OWN, OWN_FLOAT) else name


def draw_pair(rng, formats):
    """Two formats: a native pair half of the time, else any two of these."""
    return pick(rng, NATIVE_PAIRS) if rng.random() < 0.5 else tuple(resolve(rng, pick(rng, formats)) for _ in "ab")


def draw_problem(rng, a_format, b_format, shape_class, *, device, preference=None, may_group=True, scaled=False):
    """A problem of these formats and one of `SHAPES`, with everything else left to chance."""
    a_format, b_format = resolve(rng, a_format), resolve(rng, b_format)
    sizes = _draw_sizes(rng, a_format, b_format, shape_class)
    options = draw_layouts(rng) | _draw_arithmetic(rng, a_format, b_format, scaled)
    if shape_class == "many_tiles":
        options |= {"batch": (17, 18), "b_batch": pick(rng, [None, (18,), (17, 1)])}
    elif may_group and rng.random() < 0.15:
        options["groups"] = _draw_groups(rng, sizes[0])
    elif shape_class not in ("ragged", "large") and rng.random() < 0.25:
        batches = [((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (2,)), ((1, 2, 1), (2, 1, 1))]
        options["batch"], options["b_batch"] = pick(rng, [*batches, ((0,), ())] if shape_class == "empty" else batches)
    # Whether an infinite complex product is infinite or NaN depends on the formula.
    is_real = "complex" not in (Format(a_format).family, Format(b_format).family)
    data = ("special" if rng.random() < 0.2 and is_real else "small", "random")
    return Problem(a_format, b_format, *sizes, device=device, preference=preference, data=data, **options)


def neighbour(rng, problem):
    """A problem of a nearby shape and the same alignments, which most likely needs no new kernel."""
    layouts = {problem.a_layout, problem.b_layout, problem.c_layout, problem.out_layout}
    if layouts <= {"padded", "padded_column", "offset", "offset_column", "crossed", "words", "big_endian"}:
        m, n, k = (size - int(rng.integers(size // 8 + 1)) for size in (problem.m, problem.n, problem.k))
    else:
        m, n, k = problem.m, problem.n, problem.k + 128 * (problem.k > 1)
    groups = problem.groups and _draw_groups(rng, m, len(problem.groups))
    return dataclasses.replace(problem, m=m, n=n, k=k, groups=groups, data=("small",))


def reshaped(rng, problem, shape_class):
    """The same problem in any shape of a class. Half of them keep the alignment of dense rows."""
    sizes = _draw_sizes(rng, problem.a_format, problem.b_format, shape_class)
    m, n, k = sizes
    if rng.random() < 0.5 and shape_class != "empty":
        m, n, k = (
            new + (old - new) % unit if old > unit else new
            for new, old, unit in zip(sizes, (problem.m, problem.n, problem.k), (16, 16, 32), strict=True)
        )
    groups = problem.groups and _draw_groups(rng, m)
    return dataclasses.replace(problem, m=m, n=n, k=k, groups=groups)


def _draw_sizes(rng, a_format, b_format, shape_class):
    rows, columns, stages = (SHAPES | _SOAK_SHAPES)[shape_class]
    stage = STAGE_BITS // max(Format(a_format).bits, Format(b_format).bits)
    sizes = [int(rng.integers(*limits, endpoint=True)) for limits in (rows, columns)]
    sizes.append(int(rng.uniform(*stages) * stage) + 1)
    if rng.random() < 0.25:  # Whole fragments and stages take the paths that have no edge checks.
        sizes = [-(-size // unit) * unit for size, unit in zip(sizes, (16, 16, stage), strict=True)]
    if shape_class == "empty":
        sizes[pick(rng, [0, 1, 2, 2])] = 0
    return sizes


def draw_layouts(rng):
    """A layout for each array of a problem."""

    def layout(*usual):
        return pick(rng, usual if rng.random() < 0.55 else list(LAYOUTS))

    return {
        "a_layout": layout("padded", "padded", "padded", "row", "padded_column"),
        "b_layout": layout("padded_column", "padded_column", "padded_column", "column", "padded"),
        "c_layout": layout("padded"),
        "out_layout": layout("padded", "padded", None),
        "bias_layout": pick(rng, ["row", "row", "offset", "strided", "reversed"]),
    }


def _draw_arithmetic(rng, a_format, b_format, scaled):
    is_complex = GemmDescriptor(0, 0, 0, a_format, b_format).sum_format.family == "complex"
    results = (
        ["complex64", "complex128"] if is_complex else pick(rng, [COMMON_RESULTS, [*FORMATS, draw_own_format(rng)]])
    )
    options = {"out_format": pick(rng, [None, pick(rng, results), pick(rng, results)])}
    if a_format == b_format == "bin" and not scaled:
        return options | {"bit_op": pick(rng, [None, "xor", "and", "sign"])}
    if "bin" in (a_format, b_format):
        options["bit_op"] = pick(rng, [None, "and", "sign"])
    if rng.random() < 0.4:
        return options

    addends = [["float32", "float16", "bfloat16", "int32"], FORMATS if is_complex else REAL_FORMATS]
    steps = [
        pick(rng, [None, "alpha", "alpha"]),
        pick(rng, [None, None, "c", "c", "c_is_out", "beta_zero"]),
        pick(rng, [None, "bias"]),
        None if is_complex else pick(rng, [None, None, "relu", *ACTIVATIONS]),
        None if is_complex else pick(rng, [None, None, None, "gate"]),
    ]
    if "c_is_out" in steps and not is_complex and (options["out_format"] or "").startswith("complex"):
        options["out_format"] = None  # A real product takes no complex c.
    return options | {
        "epilogue": tuple(step for step in steps if step),
        "c_format": pick(rng, pick(rng, addends)),
        "bias_format": pick(rng, pick(rng, addends)),
    }


def _draw_groups(rng, rows, count=None):
    """Ragged groups, some of them empty, which may leave rows over."""
    count = count or int(rng.integers(1, 7))
    ends = sorted(pick(rng, [0, rows, *rng.integers(0, rows + 1, 5).tolist()]) for _ in range(count))
    ends[-1] = pick(rng, [ends[-1], rows])
    return tuple(end - start for start, end in zip([0, *ends], ends, strict=False))
