"""`Elem`: the contract's table, and each spelling against the real headers."""

import importlib.metadata
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import anygemm as ag
from anygemm.formats.elem import ATOMIC_FORMATS

DIALECTS = ("cuda", "hip", "metal")
PLAIN = [ag.Elem(format, lanes) for format, lanes in itertools.product(ag.Format, (1, 2))]
ELEMS = PLAIN + [ag.Elem(format, atomic=True) for format in ATOMIC_FORMATS]

# Formats, lanes, bytes, bits, and the three spellings.
TABLE = [
    ("tf32 float32", 1, 4, 32, "float", "float", "float"),
    ("float64", 1, 8, 64, "double", "double", None),
    ("float16", 1, 2, 16, "__half", "__half", "half"),
    ("float16", 2, 4, 32, "__half2", "__half2", None),
    ("bfloat16", 1, 2, 16, "__nv_bfloat16", "__hip_bfloat16", "bfloat"),
    ("bfloat16", 2, 4, 32, "__nv_bfloat162", "__hip_bfloat162", None),
    ("e2m1", 1, 1, 4, "__nv_fp4_storage_t", None, None),
    ("e2m1", 2, 1, 8, "__nv_fp4x2_storage_t", None, None),
    ("e2m3 e3m2", 1, 1, 8, "__nv_fp6_storage_t", None, None),
    ("e2m3 e3m2", 2, 2, 16, "__nv_fp6x2_storage_t", None, None),
    ("e4m3 e5m2 e8m0", 1, 1, 8, "__nv_fp8_storage_t", None, None),
    ("e4m3 e5m2 e8m0", 2, 2, 16, "__nv_fp8x2_storage_t", None, None),
    ("bool", 1, 1, 8, "bool", "bool", "bool"),
    *(
        (f"{u}int{bits}", 1, bits // 8, bits, f"{u}int{bits}_t", f"{u}int{bits}_t", u + metal)
        for bits, metal in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
        for u in ("", "u")
    ),
]


def spelling(elem, dialect):
    try:
        return elem.spell(dialect)
    except ag.Unsupported:
        return None


def size_checks(dialect, wanted):
    names = {(name, elem.size) for elem in ELEMS if (name := spelling(elem, dialect)) and wanted(name)}
    assert names
    return "".join(f'static_assert(sizeof({name}) == {size}, "{name}");\n' for name, size in sorted(names))


def compile_on_host(source, *flags):
    if not (compiler := shutil.which("c++")):
        pytest.skip("there is no C++ compiler")
    command = [compiler, "-std=c++17", "-fsyntax-only", *flags, "-x", "c++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_sizes_and_spellings_are_those_of_the_table_and_no_others():
    expected = {ag.Elem(name, lanes): tuple(row) for names, lanes, *row in TABLE for name in names.split()}
    rows = {elem: (elem.size, elem.size_bits, *(spelling(elem, each) for each in DIALECTS)) for elem in PLAIN}
    assert {elem: row for elem, row in rows.items() if any(row[2:])} == expected


def test_atomics_are_plain_types_except_in_metal():
    metal = {"int32": "atomic_int", "uint32": "atomic_uint", "uint64": "atomic_ulong", "float32": "atomic_float"}
    assert set(ATOMIC_FORMATS) == {*metal, "int64", "float16", "bfloat16", "float64"}
    for format in ATOMIC_FORMATS:
        plain, atomic = ag.Elem(format), ag.Elem(format, atomic=True)
        assert (atomic.size, atomic.spell("cuda"), atomic.spell("hip")) == (plain.size, *map(plain.spell, DIALECTS[:2]))
        assert spelling(atomic, "metal") == metal.get(format)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.Elem("float33"), "unknown format"),
        (lambda: ag.Elem("float16", 4), "lanes is 4"),
        (lambda: ag.Elem("int8", atomic=True), "the atomic types are"),
        (lambda: ag.Elem("float16", 2, atomic=True), "2 x float16"),
        (lambda: ag.Elem("int32", atomic="no"), "atomic is 'no'"),
        (lambda: ag.Elem("int32").spell("wgsl"), "dialect is 'wgsl'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        call()


def test_cuda_spellings_compile_against_the_cuda_headers():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    try:
        files = importlib.metadata.files("nvidia-cuda-runtime")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the CUDA headers come with nvidia-cuda-runtime, in the test extra")
    folder = Path(next(file for file in files if file.name == "cuda_fp16.h").locate()).parent
    headers = "".join(f"#include <cuda_{name}.h>\n" for name in ("fp16", "bf16", "fp8", "fp6", "fp4"))
    source = headers + size_checks("cuda", lambda name: "int" not in name)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"sizes.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-I{folder}".encode()])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert not status, log.decode()


def test_cuda_integers_compile_against_the_standard_header():
    compile_on_host("#include <stdint.h>\n" + size_checks("cuda", lambda name: "int" in name))


@pytest.mark.parametrize("header", ["hip_fp16.h", "hip_bf16.h"])
def test_hip_spellings_compile_against_the_hip_headers(header):
    folder = Path(os.environ.get("HIP_PATH", "/usr"), "include")
    if not (folder / "hip" / header).exists():
        pytest.skip(f"there is no {header} under {folder}; set HIP_PATH to HIP 5.7 or newer")
    checks = size_checks("hip", lambda name: ("bfloat" in name) == (header == "hip_bf16.h"))
    compile_on_host(f"#include <stdint.h>\n#include <hip/{header}>\n{checks}", "-D__HIP_PLATFORM_AMD__", f"-I{folder}")
