"""The NEON and i8mm micro-kernels, cross-compiled and run under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.hard_data import RESULTS_HASH, WIDE, results_hash
from support.problems import random_values

import anygemm as ag
from anygemm import reference
from anygemm.contract.residues import FRACTION_BITS, SQUARES_BITS, planes_for, tolerance_of
from anygemm.formats.codec import value_table

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
NATIVE = Path(__file__).parents[2] / "src/anygemm/cpu/native"
WEIGHTS = {
    "float32": ["float32", "bfloat16", "float16", "e4m3", "e5m2", "e2m1", "int8", "uint8", "int4", "uint4"],
    "int8": ["int8", "uint8", "int4", "uint4"],
}
WIDTHS = range(1, 9)
TILES = [*(f"neon tile {product}" for product in ("xor", "and", "int8", "float32", "float64")), "i8mm tile int8"]
SMALL = ["neon small float32", "neon small float64"]
STREAMS = [
    f"neon {kind} {product} {name}"
    for product in WEIGHTS
    for name in WEIGHTS[product]
    for kind in ("dot", "axpy")
    if (kind, product, name[-4:]) != ("dot", "float32", "int4")
]
STREAMS += ["neon dot xor bin", "neon dot and bin"]
FLOATS = [
    f"neon {kind} scaled {name}{bits}" for kind in ("dot", "panel") for name in ("whole", "table") for bits in WIDTHS
]
FLOATS += [f"neon dot scaled {name}" for name in ("mirrored6", "mirrored7", "mirrored8", "e4m3", "e5m2")]
BYTES = [
    f"{name} {kind} {product} whole{bits}"
    for name, widths in (("neon", WIDTHS), ("i8mm", [8]))
    for kind in ("dot", "panel")
    for product in ("int8", "groups")
    for bits in widths
]
ARRAYS = ("values", "scales", "zeros", "offsets", "a_scales", "a_sums", "a_starts")
SUMS_STRIDE, FIRST_SUM = 320, 7

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)


class Driver:
    def __init__(self, process):
        self.process = process
        lines = (line.decode().strip() for line in iter(process.stdout.readline, b"\n"))
        self.kernels = {name: tuple(map(int, sizes)) for name, *sizes in (line.split(",") for line in lines)}

    def run(self, kernel, a, b, sums, rows, columns, depth, group=0, sign=0, **terms):
        groups = -(-depth // group) if group else 0
        sizes = [kernel, rows, columns, depth, a.strides[0], b.strides[0], SUMS_STRIDE, groups, group, sign]
        self.process.stdin.write(np.int64(sizes).tobytes())
        padded = (terms[name].tobytes() + bytes(256) if name in terms else b"" for name in ARRAYS)
        for part in (a.tobytes(), b.tobytes(), sums.tobytes(), *padded):
            self.process.stdin.write(np.int64(len(part)).tobytes() + part)
        self.process.stdin.flush()
        return np.frombuffer(self.process.stdout.read(sums.nbytes), sums.dtype).reshape(sums.shape)

    def multiply(self, name, a, b, rows, columns, depth, **terms):
        dtype = a.dtype if a.dtype.kind == "f" else np.float32 if "scales" in terms else np.int32
        sums = np.full((rows + 1, SUMS_STRIDE), FIRST_SUM, dtype)
        got = self.run(list(self.kernels).index(name), a, b, sums, rows, columns, depth, **terms)
        return got[:rows, :columns] - (0 if "small" in name else FIRST_SUM)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neon")
    compile = [COMPILER, "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{NATIVE}"]
    for name, features in (("neon", "dotprod"), ("i8mm", "dotprod+i8mm")):
        source = NATIVE / f"kernels/{name}.cpp"
        subprocess.run([*compile, f"-march=armv8.2-a+{features}", "-c", source], cwd=folder, check=True)
    sources = [Path(__file__).with_name("kernel_driver.cpp"), NATIVE / "dispatch.cpp", NATIVE / "kernels/portable.cpp"]
    options = ["-DANYGEMM_NEON", "-DANYGEMM_I8MM", "-static", "-o", "driver"]
    subprocess.run([*compile, *options, *sources, "neon.o", "i8mm.o"], cwd=folder, check=True)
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


def padded(lines):
    return np.pad(lines, ((0, 1), (0, -lines.shape[1] % 128)))


def expected(product, a, b):
    name = {"xor": "bin", "and": "bin"}.get(product, product)
    descriptor = ag.GemmDescriptor(len(a), len(b), a.shape[1], name, name, bit_op=product if name == "bin" else None)
    return reference.matmul(descriptor, a, b.T).exact


def with_groups(rng, codes, group, is_affine):
    """Terms for some codes, and the values that they then have."""
    scales, zeros, offsets = np.float32(rng.integers(1, 4, (3, len(codes), -(-codes.shape[1] // group))))
    terms = {"scales": scales} | ({"zeros": zeros, "offsets": offsets} if is_affine else {})
    scales, zeros, offsets = (each.repeat(group, 1)[:, : codes.shape[1]] for each in (scales, zeros, offsets))
    return terms | {"group": group}, (codes - is_affine * zeros) * scales + is_affine * offsets


def test_a_set_is_chosen_only_where_the_processor_has_it(program, driver):
    tested = TILES + SMALL + STREAMS + FLOATS + BYTES
    assert sorted(name for name in driver.kernels if not name.startswith("portable")) == sorted(tested)
    for processor, best in (("cortex-a53", b"portable"), ("neoverse-n1", b"neon"), ("max", b"i8mm")):
        done = subprocess.run([EMULATOR, "-cpu", processor, program], input=b"", capture_output=True, check=True)
        assert done.stdout.split()[0] == best


@pytest.mark.parametrize("name", TILES)
def test_tiles(rng, driver, name):
    product, (rows, columns, group) = name.split()[-1], driver.kernels[name]
    format = "bin" if product in ("xor", "and") else product
    a, b = draw(rng, format, (rows, 352)), draw(rng, format, (columns, 352))
    panels = [stored(each, format).reshape(len(each), -1, group).swapaxes(0, 1) for each in (a, b)]
    got = driver.multiply(name, *panels, rows, columns, len(panels[0]) * group)
    np.testing.assert_array_equal(got, expected(product, a, b))


@pytest.mark.parametrize("name", SMALL)
def test_small_products(rng, driver, name):
    for m, n, k in ((3, 3, 3), (5, 15, 7), (2, 1, 39)):
        a, b = (stored(draw(rng, "float32", shape), name.split()[-1]) for shape in ((m, k), (k, n)))
        np.testing.assert_array_equal(driver.multiply(name, a, b, m, n, k), a @ b)


@pytest.mark.parametrize("name", STREAMS)
def test_streams(rng, driver, name):
    _, kind, product, format = name.split()
    for rows, columns, k in ((1, 16, 32), (7, 37, 200 if format == "bin" else 77)):
        a, b = draw(rng, "bin" if format == "bin" else product, (rows, k)), draw(rng, format, (columns, k))
        lines = stored(a, {"int8": "int16", "float32": "float32"}.get(product, "bin"))
        weights = stored(b if kind == "dot" else b.T, format)
        got = driver.multiply(name, padded(lines), weights, rows, columns, lines.shape[1])
        np.testing.assert_array_equal(got, expected(product, a, b))


@pytest.mark.parametrize("is_affine", [False, True])
@pytest.mark.parametrize("name", FLOATS)
def test_narrow_weights_against_floats(rng, driver, name, is_affine):
    decoder, a = name.split()[-1], np.float32(draw(rng, "float32", (5, 203)))
    bits, sign = int(decoder[-1]), 0
    if decoder in ("e4m3", "e5m2"):
        values = draw(rng, decoder, (11, 203))
        codes, table = stored(values, decoder), np.zeros(256)
    else:
        table, indices = rng.integers(-99, 99, 1 << bits), rng.integers(1 << bits, size=(11, 203))
        if decoder.startswith("whole"):
            table, sign = value_table(ag.Format(f"int{bits}")), 1 << bits - 1
        elif decoder.startswith("mirrored"):
            table[len(table) // 2 :] = -table[: len(table) // 2]
        codes, values = stored(indices, f"uint{bits}"), table[indices]
    terms, b = with_groups(rng, values, 96, is_affine)
    got = driver.multiply(
        name, padded(a), codes, 5, 11, 203, sign=sign, values=np.float32(np.resize(table, 256)), **terms
    )
    np.testing.assert_array_equal(got, a @ b.T)


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("name", BYTES)
def test_narrow_weights_against_bytes(rng, driver, name, is_signed):
    format, rows, k = f"{'' if is_signed else 'u'}int{name[-1]}", 5, 683
    a, values, sign = draw(rng, "int8", (rows, k)), draw(rng, format, (19, k)), -int(ag.Format(format).lowest)
    terms, b = {}, values + sign
    if "groups" in name:
        a[:, 64:] //= 16  # Or the sums would be rounded.
        terms, b = with_groups(rng, values, 32, not is_signed)
        sums = np.add.reduceat(np.pad(a, ((0, 1), (0, 0))), range(0, k, 32), 1)
        terms |= {"a_sums": np.float32(sums), "a_starts": np.int32(-sign * sums)}
    got = driver.multiply(name, padded(np.int8(a)), stored(values, format), rows, 19, k, sign=sign, **terms)
    np.testing.assert_array_equal(got, a @ b.T)


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1", "int4", "uint4", "int8", "uint8"])
def test_every_code(driver, format):
    values = np.resize(value_table(ag.Format(format)), 256)
    codes = np.arange(256, dtype=np.uint8)[None] if ag.Format(format).bits == 8 else stored(values[None], format)
    got = driver.multiply(f"neon axpy float32 {format}", np.ones((1, 32), np.float32), codes, 1, 256, 1)
    np.testing.assert_array_equal(got[0], values.astype(np.float32) + FIRST_SUM - FIRST_SUM)


def test_row_kernels(rng, driver):
    count, codes = 301, rng.integers(1 << 16, size=(1, 301), dtype=np.uint16)
    values = np.float32([*rng.standard_normal(count - 7) * 99, 1, 3, 257, 1e-7, 1e9, -np.inf, np.nan])
    rows = driver.run(-1, codes, codes, np.zeros((6, SUMS_STRIDE), np.float32), 1, count, count - 2, values=values)
    with np.errstate(all="ignore"):
        for row, dtype in enumerate((np.float16, ml_dtypes.bfloat16)):
            np.testing.assert_array_equal(rows[row, :count], np.float32(codes[0].view(dtype)))
            np.testing.assert_array_equal(np.float32(rows[2 + row].view(dtype)[:count]), np.float32(dtype(values)))
    np.testing.assert_array_equal(rows[4].view(np.int8)[:count], reference.convert(values / 2, ag.Format.int8))
    assert rows[5, 0] == 1e9


def test_reproducible_products_have_the_stored_hash(driver, tmp_path):
    """The passes run in a program of their own, and the int8 products between them in the NEON kernel."""
    sources = [Path(__file__).with_name("residue_driver.cpp"), NATIVE / "residues.cpp"]
    options = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{NATIVE}", "-static"]
    subprocess.run([COMPILER, *options, *sources, "-o", tmp_path / "passes"], check=True)

    def send(*arrays):
        passes.stdin.writelines(np.int64(each.nbytes).tobytes() + each.tobytes() for each in arrays)
        passes.stdin.flush()

    def receive(dtype, *shape):
        return np.frombuffer(passes.stdout.read(np.empty(shape, dtype).nbytes), dtype).reshape(shape)

    def int8_product(a, b):
        lines = padded(stored(a, "int16"))
        return driver.multiply("neon dot int8 int8", lines, b, len(a), len(b), a.shape[1])

    def multiply(a, b):
        (m, k), n = a.shape, b.shape[1]
        descriptor = ag.GemmDescriptor(m, n, k, a.dtype, b.dtype)
        planes = planes_for(descriptor)
        sizes = [WIDE.index(a.dtype.name), k, SQUARES_BITS[descriptor.sum_format], FRACTION_BITS]
        tables = [each.modulus for each in planes.a], planes.weight_words, planes.fractions, planes.words(planes.period)
        send(*map(np.int32, (sizes, planes.a, *tables)), np.float32([tolerance_of(descriptor)]))
        halves = []
        for lines in (a, b.T):
            send(lines)
            halves.append([*receive(np.int8, planes.count, len(lines), k), receive(np.int8, len(lines), -(-k // 4))])
        *sums, magnitudes = map(int8_product, *halves)
        send(np.int32(sums), magnitudes.astype(ml_dtypes.bfloat16))
        return receive(a.dtype, m, n)

    with subprocess.Popen([EMULATOR, tmp_path / "passes"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as passes:
        assert results_hash(multiply) == RESULTS_HASH
