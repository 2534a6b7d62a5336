"""Runs ragged products on every kind of GPU kernel, and searches, under compute-sanitizer. Any report is a failure.

The arrays are NumPy's, so each copy on the GPU is an allocation of its own exact size, whose edges memcheck knows.
"""

import argparse
import concurrent.futures
import functools
import itertools
import os
import shutil
import subprocess
import sys
import time

import numpy as np
from support.quantizing import check_both_ways, check_fake
from support.searching import assert_best, assert_nearly_best, assert_within, bit_scores, draw_bits, draw_vectors
from support.variants import forced, kernels_for, traits

import anygemm as ag
from anygemm import cuda
from anygemm.arrays.buffer import by_slot
from anygemm.arrays.coded import describe
from anygemm.arrays.libraries.driver import DRIVER
from anygemm.runtime.calls import Call
from anygemm.runtime.site import Site
from anygemm.search.calls import search_arrays
from anygemm.tensors import routed
from anygemm.tensors.fused import LayerOptions, layer_product

TOOLS = ("memcheck", "racecheck", "synccheck")
ROLES = ag.PlaneFlowPartition
PREFERENCES = [
    ag.Preference(),
    ag.Preference(pipeline="wgmma", partition=ROLES.main_flow_only()),
    ag.Preference(pipeline="mma_sync"),
    ag.Preference(pipeline="mma_sync", partition=ROLES.load_only_first(2)),
]


def operand(rng, format, shape, block=None):
    """A Tensor of small whole numbers, whose sums are exact in any order. Its scales are powers of two."""
    codes = ag.cast(rng.integers(-2, 3, shape), format)
    if block is None:
        return codes
    counts = ag.Scaling(block=block).blocks(*shape[-2:])
    scale = (2.0 ** rng.integers(2, size=(*shape[:-2], *counts))).astype(np.float32)
    return ag.view(codes.data, format, shape=shape, scale=scale, block=block)


def products(rng):
    """The arguments of products that end inside a tile along M, N and K."""

    def product(a, b, m, n, k, a_block=None, b_block=None, batch=(), **options):
        weights = operand(rng, b, (*batch, n, k), b_block)
        return {"a": operand(rng, a, (m, k), a_block), "b": weights.mT, "out_format": "float32", **options}

    def vector(*shape):
        return rng.integers(-9, 9, shape).astype(np.float32)

    yield product("int8", "int8", 257, 260, 656, out_format="int32")
    yield product("int8", "int8", 131, 259, 651, alpha=2.0, c=vector(131, 259), bias=vector(259))  # Nothing is aligned.
    yield product("bfloat16", "bfloat16", 257, 264, 328, out_format="bfloat16")
    yield product("float16", "float16", 130, 136, 200) | {"b": operand(rng, "float16", (200, 136))}
    yield product("float16", "float16", 70, 33, 4136)  # Long enough to split K.
    yield product("bin", "bin", 130, 260, 2176, out_format="int32")
    yield product("e4m3", "e4m3", 130, 260, 400, (1, 128), (128, 128))
    yield product("int8", "int8", 150, 72, 272, batch=(3,), offsets=[70, 70, 141], out_format="int4")
    yield product("float32", "float32", 70, 77, 99)
    yield product("float32", "float32", 3, 5, 20_011)
    yield product("float32", "float32", 1, 203, 1031) | {"b": operand(rng, "float32", (1031, 203))}
    yield product("float64", "float64", 1, 203, 1031)
    yield product("bfloat16", "int4", 70, 200, 131) | {"b": operand(rng, "int4", (131, 200), (1, 128))}
    yield product("float32", "float32", 3, 5, 7, batch=(1001,))
    yield product("bfloat16", "bfloat16", 2001, 19, 7, out_format="bfloat16")
    yield product("int8", "int8", 5, 77, 4112, out_format="int32")
    yield product("bfloat16", "bfloat16", 77, 13, 1001)
    for rows in (13, 45, 150):
        yield product("bfloat16", "int4", rows, 203, 2208, b_block=(1, 128))
    for format, rows in itertools.product(("int3", "e2m3"), (1, 13, 45)):
        yield product("bfloat16", format, rows, 203, 2176, b_block=(1, 32))
    yield product("e4m3", "int4", 150, 203, 2176, (1, -1), (1, 128))
    yield product("float32", "int4", 1, 203, 2176, b_block=(1, 128))


def product_checks():
    """The fastest kernel for each product and preference, and any other, wherever they have a trait not yet seen."""
    seen, target = set(), cuda.target_of(0)
    for arguments in products(np.random.default_rng(0)):
        descriptor = ag.plan(**arguments, device="cuda").descriptor
        # With two multiprocessors, each block takes many tiles.
        for preference, multiprocessors in itertools.product(PREFERENCES, (2, target.multiprocessors)):
            for rank, kernel in enumerate(kernels_for(descriptor, preference, multiprocessors)):
                found = traits(kernel)
                if rank == 0 and preference.partition is None:
                    found.add((kernel.pipeline, descriptor))
                if not found <= seen:
                    seen |= found
                    yield functools.partial(check_product, arguments, kernel)


def check_product(arguments, kernel):
    multiply = ag.grouped_matmul if "offsets" in arguments else ag.matmul
    a, b = (np.asarray(arguments[name], np.float64) for name in "ab")
    if "offsets" in arguments:
        rows = np.searchsorted(arguments["offsets"], np.arange(len(a)), "right")
        sums = np.stack([*(a @ b), np.zeros_like(a @ b[0])])[rows, np.arange(len(a))]
    else:
        sums = a @ (1 - b) + (1 - a) @ b if arguments["a"].format == "bin" else a @ b
    expected = ag.cast(
        arguments.get("alpha", 1) * sums + arguments.get("c", 0) + arguments.get("bias", 0), arguments["out_format"]
    )
    with forced(kernel):
        result = multiply(**arguments, device="cuda")
    np.testing.assert_array_equal(np.asarray(result, np.float64), np.asarray(expected, np.float64), kernel.name)


def layer_checks():
    for rows, format in itertools.product((1, 45, 301), (None, "int8")):
        yield functools.partial(check_siblings, rows, format)
        yield functools.partial(check_experts, rows, format)


def on_gpu(**arrays):
    site = Site(DRIVER, 0)
    return {name: site.bring(describe(each, name)) for name, each in arrays.items()}


def on_host(buffers, call):
    """The results of a call of the layers' own, which has no public form for NumPy."""
    made = {name: each.new() for name, each in call.results.items()}
    Call(DRIVER, 0, (*call.slots, *made), call.bind).run(by_slot(buffers) | made)
    return [Site(DRIVER, 0).fetch(each) for each in made.values()]


def layer_input(rng, *shape):
    """With 127 in each row, rounding to int8 is exact."""
    return np.concatenate([np.full((*shape[:-1], 1), 127), rng.integers(-2, 3, shape)[..., 1:]], -1).astype(np.float16)


def check_siblings(rows, format):
    rng, kind = np.random.default_rng(0), ("int8", (1, -1)) if format else ("int4", (1, 128))
    x, weights = layer_input(rng, rows, 416), [operand(rng, kind[0], (n, 416), kind[1]).T for n in (1000, 264, 72)]
    buffers = on_gpu(a=x, **dict(zip(("b", "b1", "b2"), weights, strict=True)))
    results = on_host(buffers, layer_product(buffers, LayerOptions(None, format, format and (1, -1))).call)
    for result, weight in zip(results, weights, strict=True):
        np.testing.assert_array_equal(result, x @ np.asarray(weight, np.float64))


def check_experts(tokens, format):
    rng, options = np.random.default_rng(0), LayerOptions(None, format, format and (1, -1))
    x, chosen = layer_input(rng, tokens, 416), rng.integers(-1, 6, (tokens, 3))
    weight = operand(rng, "int4", (5, 200, 416), (1, 128)).mT
    shares = rng.integers(2, size=chosen.shape).astype(np.float32)
    products = np.einsum("tk,tckn->tcn", x, np.asarray(weight, np.float64)[chosen % 5])
    is_known = (chosen >= 0) & (chosen < 5)
    buffers = on_gpu(a=x, chosen=chosen, b=weight)
    rows, offsets, places = on_host(buffers, routed.to_experts(buffers, options))
    np.testing.assert_array_equal(rows[places[is_known]], products[is_known])
    gathered = np.zeros((chosen.size, 416), x.dtype)
    gathered[places[is_known]] = x[np.nonzero(is_known)[0]]
    buffers = on_gpu(a=gathered, offsets=offsets, places=places, shares=shares, b=weight)
    (sums,) = on_host(buffers, routed.from_experts(buffers, options))
    np.testing.assert_array_equal(sums, np.einsum("tc,tcn->tn", shares * is_known, products).astype(x.dtype))


def wide_checks():
    for format in ("float32", "float64", "complex64", "complex128", "int16", "int64"):
        yield functools.partial(check_wide, format)


def check_wide(format):
    """The passes around the int8 products, against the CPU's bits. The first row of a float fails the guard."""
    rng, is_integer = np.random.default_rng(0), format.startswith("int")
    a, b = ((100 * rng.standard_normal(shape)).astype(format) for shape in ((771, 1003), (1003, 777)))
    if not is_integer:
        a[0, 0], b[0] = 2.0**60, 0
    multiply = functools.partial(ag.matmul, a, b, preference=ag.Preference(reproducible=not is_integer))
    np.testing.assert_array_equal(multiply(device="cuda"), multiply(device="cpu"))


def search_checks():
    for pipeline in ["mma_sync", *["wgmma"] * (cuda.target_of(0).capability == 90)]:
        for case in (("hamming", 5, 20_011, 200), ("tanimoto", 131, 1500, 1208), ("dot", 70, 3001, 208)):
            yield functools.partial(check_search, *case, ag.Preference(pipeline=pipeline))
    yield functools.partial(check_search, "hamming", 1030, 777, 256, None)
    yield check_index
    for case in (("l2", 70, 10, "random"), ("cosine", 3, 10, "not_finite"), ("dot", 130, 1, "near_duplicates")):
        yield functools.partial(check_floats, *case)


def check_floats(metric, m, k, data):
    """The certified scan with ids and a filter, its retries, and the matrix of scores."""
    queries, rows = draw_vectors(np.random.default_rng(0), m, 3001, 50, data)
    index, allowed = ag.Index(rows, metric=metric, device="cuda", ids=np.arange(3001)), np.arange(3001) % 3 > 0
    assert_nearly_best(index.search(queries, k, among=np.flatnonzero(allowed)), queries, rows, k, metric, allowed)
    assert ag.pairwise(queries, rows, metric=metric, device="cuda").shape == (m, 3001)


def check_search(metric, m, n, length, preference):
    queries, rows = draw_bits(np.random.default_rng(0), m, n, length)
    operands = (each.astype(np.int8) if metric == "dot" else ag.cast(each, "bin") for each in (queries, rows))
    assert_best(search_arrays(*operands, 7, metric, "cuda", preference), bit_scores(queries, rows, metric), 7, metric)


def check_index():
    """Rows with stored counts, in more than one segment, and a range search."""
    queries, rows = draw_bits(np.random.default_rng(0), 19, 3001, 200)
    index, scores = ag.Index(ag.cast(rows[:301], "bin"), device="cuda"), bit_scores(queries, rows, "hamming")
    index.add(ag.cast(rows[301:], "bin"))
    assert_best(index.search(ag.cast(queries, "bin"), 5), scores, 5, "hamming")
    assert_within(index.range_search(ag.cast(queries, "bin"), 85), scores, 85, "hamming")


def rounding_checks():
    for format, block in (("e4m3", (1, -1)), ("int8", (128, 128)), ("mxfp4", None), ("nvfp4", None)):
        yield functools.partial(unpooled, check_fake, (131, 523), "bfloat16", "row", format, 2, "cuda", block=block)
        yield functools.partial(unpooled, check_both_ways, (131, 264), "bfloat16", format, block, not block, 2, "cuda")


def unpooled(check, *arguments, **options):
    """These take arrays on the GPU. Without CuPy's pool, each is an allocation of its own."""
    import cupy

    with cupy.cuda.using_allocator(None):
        check(*arguments, **options)


def run_share(index, shares):
    checks = [*product_checks(), *layer_checks(), *wide_checks(), *search_checks(), *rounding_checks()][index::shares]
    for check in checks:
        check()
    print(len(checks))


def run_everywhere(tools, shares):
    """Run every share under each tool, or under None, side by side. Returns whether all of them passed."""

    def run(tool, index):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "3"] if tool else []
        command = [*sanitizer, sys.executable, __file__, "--share", str(index), str(shares)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    start, passed = time.monotonic(), True
    with concurrent.futures.ThreadPoolExecutor(len(tools) * shares) as pool:
        running = {tool: pool.map(run, [tool] * shares, range(shares)) for tool in tools}
        for tool, outcomes in running.items():
            checks = failures = 0
            for outcome in outcomes:
                lines = outcome.stdout.splitlines()
                # A warning, such as racecheck's about a possible hazard, does not set the exit status.
                if outcome.returncode or sum(line.startswith("=====") for line in lines) > 2:
                    failures += 1
                    print(*[line for line in lines if "Host Frame" not in line][:40], sep="\n")
                checks += sum(int(line) for line in lines if line.isdecimal())
            seconds = time.monotonic() - start
            print(
                f"{tool or 'compiled'}: {checks} checks ran, {failures} processes failed, {seconds:.0f} s", flush=True
            )
            passed &= checks > 0 and not failures
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=int, nargs=2, help=argparse.SUPPRESS)
    if share := parser.parse_args().share:
        return run_share(*share)
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    cores = min(os.cpu_count(), 16)
    # The first round fills the kernel cache, so that the tools do not compile the same kernels three times.
    sys.exit(not (run_everywhere([None], cores) and run_everywhere(TOOLS, max(cores // len(TOOLS), 1))))


if __name__ == "__main__":
    main()
