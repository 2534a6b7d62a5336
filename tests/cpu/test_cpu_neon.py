"""The NEON micro-kernels, cross-compiled and run under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.problems import random_values

import anygemm as ag
from anygemm import reference
from anygemm.formats.codec import value_table

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
NATIVE = Path(__file__).parents[2] / "src/anygemm/cpu/native"
WEIGHTS = {
    "float32": ["float32", "bfloat16", "float16", "e4m3", "e5m2", "e2m1", "int8", "uint8", "int4", "uint4"],
    "int8": ["int8", "uint8", "int4", "uint4"],
}
TILES = [f"tile {product}" for product in ("xor", "and", "int8", "float32", "float64")]
STREAMS = [f"{kind} {product} {name}" for product in WEIGHTS for name in WEIGHTS[product] for kind in ("dot", "axpy")]
STREAMS += ["dot xor bin", "dot and bin"]
SCALED = [f"dot scaled {name}" for name in ("e4m3", "e5m2", "e2m1", *WEIGHTS["int8"])]
SCALED += [f"dot affine {name}" for name in WEIGHTS["int8"]]
SUMS_STRIDE, FIRST_SUM = 320, 7

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)


class Driver:
    def __init__(self, process):
        self.process = process
        self.set_name, *lines = (line.decode().strip() for line in iter(process.stdout.readline, b"\n"))
        self.kernels = {name: tuple(map(int, sizes)) for name, *sizes in (line.split(",") for line in lines)}

    def multiply(self, name, a, b, rows, columns, depth, scales=(), group=0):
        scales = np.float32(scales)
        sums = np.full((rows, SUMS_STRIDE), FIRST_SUM, a.dtype if a.dtype.kind == "f" else np.int32)
        sizes = [
            rows,
            columns,
            depth,
            a.nbytes,
            b.nbytes,
            b.nbytes // len(b),
            sums.nbytes,
            SUMS_STRIDE,
            scales.nbytes,
            group,
        ]
        for part in (np.array([list(self.kernels).index(name), *sizes], np.int64), a, b, sums, scales):
            self.process.stdin.write(part.tobytes())
        self.process.stdin.flush()
        return (
            np.frombuffer(self.process.stdout.read(sums.nbytes), sums.dtype).reshape(sums.shape)[:, :columns]
            - FIRST_SUM
        )


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neon")
    compile = [COMPILER, "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-DANYGEMM_NEON", f"-I{NATIVE}"]
    subprocess.run(
        [*compile, "-O1", "-march=armv8.2-a+dotprod", "-c", NATIVE / "kernels/neon.cpp"], cwd=folder, check=True
    )
    sources = [Path(__file__).with_name("kernel_driver.cpp"), NATIVE / "dispatch.cpp", NATIVE / "kernels/portable.cpp"]
    subprocess.run([*compile, "-static", *sources, "neon.o", "-o", "driver"], cwd=folder, check=True)
    return folder / "driver"


@pytest.fixture(scope="module")
def driver(program):
    with subprocess.Popen([EMULATOR, "-cpu", "max", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Driver(process)


def draw(rng, name, shape):
    """Values whose sums are exact in float32, so that every kernel can be held to equality."""
    return random_values(rng, name, shape, "random" if ag.Format(name).is_integer else "small")


def stored(values, name):
    return np.ascontiguousarray(ag.cast(values, name).data)


def expected(product, a, b):
    name = {"xor": "bin", "and": "bin"}.get(product, product)
    descriptor = ag.GemmDescriptor(len(a), len(b), a.shape[1], name, name, bit_op=product if name == "bin" else None)
    return reference.matmul(descriptor, a, b.T).exact


def test_the_set_is_chosen_only_where_the_processor_has_sdot(program, driver):
    assert (driver.set_name, sorted(driver.kernels)) == ("neon", sorted(TILES + STREAMS + SCALED))
    older = subprocess.run([EMULATOR, "-cpu", "cortex-a53", program], input=b"", capture_output=True, check=True)
    assert older.stdout.startswith(b"portable\n")


@pytest.mark.parametrize("name", TILES)
def test_tiles(rng, driver, name):
    product, (rows, columns, group) = name.split()[1], driver.kernels[name]
    format = "bin" if product in ("xor", "and") else product
    a, b = draw(rng, format, (rows, 352)), draw(rng, format, (columns, 352))
    panels = [stored(each, format).reshape(len(each), -1, group).swapaxes(0, 1) for each in (a, b)]
    got = driver.multiply(name, *panels, rows, columns, len(panels[0]) * group)
    np.testing.assert_array_equal(got, expected(product, a, b))


@pytest.mark.parametrize("name", STREAMS)
def test_streams(rng, driver, name):
    kind, product, format = name.split()
    for rows, columns, k in ((1, 16, 32), (7, 37, 200 if format == "bin" else 77)):
        a, b = draw(rng, "bin" if format == "bin" else product, (rows, k)), draw(rng, format, (columns, k))
        lines = stored(a, {"int8": "int16", "float32": "float32"}.get(product, "bin"))
        padded = np.pad(lines, ((0, 0), (0, -lines.shape[1] % 32)))
        got = driver.multiply(name, padded, stored(b if kind == "dot" else b.T, format), rows, columns, lines.shape[1])
        np.testing.assert_array_equal(got, expected(product, a, b))


@pytest.mark.parametrize("name", SCALED)
def test_scaled_streams(rng, driver, name):
    _, product, format = name.split()
    a, codes = draw(rng, "float32", (7, 80)), draw(rng, format, (11, 80))
    scales, zeros = rng.integers(1, 9, (2, 11, 3))
    b = (codes - (product == "affine") * zeros.repeat(32, 1)[:, :80]) * scales.repeat(32, 1)[:, :80]
    got = driver.multiply(name, np.float32(a), stored(codes, format), 7, 11, 80, (scales, zeros), 32)
    np.testing.assert_array_equal(got, a @ b.T)


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1", "int4", "uint4", "int8", "uint8"])
def test_every_code(driver, format):
    values = np.resize(value_table(ag.Format(format)), 256)
    codes = np.arange(256, dtype=np.uint8)[None] if ag.Format(format).bits == 8 else stored(values[None], format)
    got = driver.multiply(f"axpy float32 {format}", np.ones((1, 32), np.float32), codes, 1, 256, 1)
    np.testing.assert_array_equal(got[0], values.astype(np.float32) + FIRST_SUM - FIRST_SUM)
