"""The one `mma` function that a kernel needs. Its operand list depends on the tile, so it cannot be a template."""

from anygemm.cuda.constants import SUM_TYPES
from anygemm.cuda.routes import Route
from anygemm.formats.table import Format

_PTX_TYPES = {Format.bin: "b1", Format.float16: "f16", Format.bfloat16: "bf16", Format.float32: "f32"}
_PTX_TYPES[Format.float64] = "f64"
_DOUBLES = (Format.float64, Format.complex128)
_CONSTRAINTS = {Format.int32: "r", Format.float32: "f", Format.float64: "d"}


def wgmma_name(route: Route, columns: int, swapped: bool = False) -> str:
    """The PTX instruction, without its `wgmma.mma_async.sync.aligned`. With `swapped`, b is on the 64-row side."""
    operands = route.a.math, route.b.math
    types = ".".join(
        _ptx_type(each) for each in (route.instruction.accumulator, *(operands[::-1] if swapped else operands))
    )
    return f"m64n{columns}k{route.instruction.depth}.{types}{'.and.popc' if route.instruction.popcount else ''}"


def wgmma_wrapper(route: Route, columns: int) -> str:
    """`mma(sums, a, b, accumulate)`, where `a` and `b` describe shared memory."""
    first = columns // 2
    transposes = f", %{first + 3}, %{first + 4}" if route.a.math.bits == 16 else ""
    inputs = '"l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED))'
    return _wgmma(route, columns, False, "u64 a", f"%{first + 1}, %{first + 2}", transposes, inputs)


def register_wgmma_wrapper(route: Route, columns: int) -> str:
    """`mma(sums, a, b, accumulate)`, where `a` is in registers, and is the route's b."""
    first = columns // 2
    a = ", ".join(f"%{first + i}" for i in (1, 2, 3, 4))
    transposes = ", 0" if route.a.math.bits == 16 else ""
    inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'
    return _wgmma(route, columns, True, "const u32 (&a)[4]", f"{{{a}}}, %{first + 5}", transposes, inputs)


def _wgmma(route: Route, columns: int, swapped: bool, a: str, operands: str, transposes: str, inputs: str) -> str:
    count, accumulator = columns // 2, route.instruction.accumulator
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{_CONSTRAINTS[accumulator]}"(d[{i}])' for i in range(count))
    name, signs = wgmma_name(route, columns, swapped), "" if accumulator.is_integer else ", 1, 1"
    return f"""using MmaSum = {SUM_TYPES[accumulator]};
INLINE void mma(MmaSum (&d)[{count}], {a}, u64 b, bool accumulate) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count}, 0; "
    "wgmma.mma_async.sync.aligned.{name} {{{registers}}}, {operands}, p{signs}{transposes}; }}"
    : {outputs} : "r"(int(accumulate)), {inputs});
}}"""


def mma_sync_name(route: Route, capability: int, swapped: bool = False) -> str:
    """The PTX instruction, without its `mma.sync.aligned`. With `swapped`, b is on the 16-row side."""
    if route.accumulator in _DOUBLES:
        return f"m{8 if capability < 90 else 16}n8k4.row.col.f64.f64.f64.f64"
    operands = (route.b.math, route.a.math) if swapped else (route.a.math, route.b.math)
    types = ".".join(_ptx_type(each) for each in (route.accumulator, *operands, route.accumulator))
    name = f"m16n8k{route.instruction.depth}.row.col.{types}"
    if route.instruction.popcount:
        return f"{name}.{'xor' if route.counts_differences and 'xor' in route.instruction.popcount else 'and'}.popc"
    return name


def mma_sync_wrapper(route: Route, capability: int, promotes: bool, swapped: bool = False) -> str:
    """`mma(sums, a, b)` for 16 x 8 sums and 32 bytes of K."""
    name, has_doubles = mma_sync_name(route, capability, swapped), route.accumulator in _DOUBLES

    def issue(sums: list[str], a: list[str], b: list[str]) -> str:
        places = iter(range(16))
        d_list, a_list, b_list = ("{" + ", ".join(f"%{next(places)}" for _ in each) + "}" for each in (sums, a, b))
        outputs = ", ".join(f'"+{"d" if has_doubles else _CONSTRAINTS[route.accumulator]}"({each})' for each in sums)
        inputs = ", ".join(f'"{"d" if has_doubles else "r"}"({each})' for each in a + b)
        return (
            f'asm volatile("mma.sync.aligned.{name} {d_list}, {a_list}, {b_list}, {d_list};" : {outputs} : {inputs});'
        )

    d, a, b, part = ([f"{array}[{i}]" for i in range(size)] for array, size in zip("dabp", (4, 4, 2, 4), strict=True))
    members = (".re", ".im") if route.accumulator is Format.complex128 else ("",)
    if has_doubles:
        a, lines = [f"__hiloint2double(a[{i + 2}], a[{i}])" for i in (0, 1)], []
        for place, member in enumerate(members):
            sums, b = [each + member for each in d], [f"__hiloint2double(b[{2 * place + 1}], b[{2 * place}])"]
            is_tall = name.startswith("m16")
            lines += [issue(sums, a, b)] if is_tall else [issue(sums[:2], a[:1], b), issue(sums[2:], a[1:], b)]
    elif route.counts_differences and name.endswith("and.popc"):
        # Two ANDs are four times as fast as the emulated XOR.
        lines = [issue(d, a, [f"~{each}" for each in b]), issue(d, [f"~{each}" for each in a], b)]
    elif promotes:
        lines = ["Sum p[4] = {};", issue(part, a, b), "UNROLL for (int i = 0; i < 4; ++i) d[i] += p[i];"]
    else:
        lines = [issue(d, a, b)]
    return (
        "\n  ".join([f"INLINE void mma(Sum* d, const u32 (&a)[4], const u32 (&b)[{2 * len(members)}]) {{", *lines])
        + "\n}"
    )


def _ptx_type(format: Format) -> str:
    if format.family in ("signed", "unsigned"):
        return f"{format.family[0]}{format.bits}"
    return _PTX_TYPES.get(format, str(format))
