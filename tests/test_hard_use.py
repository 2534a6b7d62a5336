"""Threads, streams, forks, Ctrl-C and exhausted memory: each works or gives a clear error, and the next call works."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.buffers import DEVICES, host_values, on_device
from support.devices import cuda_torch, skip_unless_runnable
from support.processes import run_python
from support.variants import forced, kernels_for

import anygemm as ag
from anygemm.arrays import results
from anygemm.runtime.cache import CALLS

ONES = np.ones((96, 128), np.int8)


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def run_script(name, *arguments):
    done = subprocess.run([sys.executable, Path(__file__).with_name(name), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.usefixtures("eager_thread_switches")
@pytest.mark.parametrize("device", DEVICES)
def test_threads_that_evict_each_others_calls(monkeypatch, device):
    monkeypatch.setattr(CALLS, "capacity", 9)

    def work(seed):
        rng = np.random.default_rng(seed)
        a, w = rng.integers(-127, 128, (17 + seed % 5, 64), np.int8), rng.integers(-127, 128, (48, 64), np.int8)
        a[:, 0] = 127  # So that each row's scale is 1.
        expected, (x, y) = a.astype(np.int64) @ w.T, (on_device(each, device) for each in (a, w))
        np.testing.assert_array_equal(host_values(ag.matmul(x, y.T, alpha=float(seed))), np.float32(expected) * seed)
        np.testing.assert_array_equal(host_values(ag.topk(x, y, 2, metric="dot")[0]), -np.sort(-expected)[:, :2])
        np.testing.assert_array_equal(host_values(ag.quantize(x, "int8", block=(1, -1)).data), a)

    work(0)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(200)))
    assert 0 < len(CALLS) <= 9


@pytest.mark.gpu
@pytest.mark.usefixtures("eager_thread_switches")
def test_threads_on_streams_of_their_own():
    """Each product needs a workspace, and reads what the one before it wrote, with no wait in between."""
    torch = cuda_torch()

    def work(seed):
        rng = np.random.default_rng(seed)
        start, order = rng.integers(-128, 128, (200, 512), np.int8), rng.permutation(512)
        with torch.cuda.stream(torch.cuda.Stream()):
            x, shuffle = torch.tensor(start).cuda(), torch.tensor(np.eye(512, dtype=np.int8)[:, order].copy()).cuda()
            assert ag.plan(x, shuffle, out_format="int8").workspace_size
            for _ in range(100):
                x, start = ag.matmul(x, shuffle, out_format="int8"), start[:, order]
            np.testing.assert_array_equal(x.cpu(), start)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


def test_forked_workers_inherit_calls_and_an_index():
    code = """
        import multiprocessing
        a = np.ones((300, 300), np.int8)
        index = ag.Index(a, metric="dot")

        def work(_):
            products = (ag.matmul(each, each).min() for each in (a, np.float32(a)))
            return int(min(*products, index.search(a, 3)[0].min(), ag.topk(a, a, 3, metric="dot")[0].min()))

        print(work(0))
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(*pool.map(work, range(6)), work(0))
    """
    assert run_python(code, ANYGEMM_NUM_THREADS="3") == ["300"] * 8


@pytest.mark.gpu
def test_a_worker_forked_after_cuda_started_is_told_to_spawn():
    code = """
        import multiprocessing
        a = np.ones((96, 128), np.int8)

        def work(array, device):
            globals().pop("index", None)  # The parent's GPU memory is not the child's to free.
            try:
                print(ag.matmul(array, array.T, device=device)[0, 0], flush=True)
            except ag.DeviceError as error:
                print("spawn" if "'spawn'" in str(error) else error, flush=True)

        def forked(*arguments):
            child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
            child.start()
            child.join()

        forked(a, "cuda")
        work(a, "cuda")
        index = ag.Index(a, metric="dot", device="cuda")
        forked(a, "cuda")
        forked(a[:50], "cuda")
        import cupy
        ag.matmul(resident := cupy.asarray(a), resident.T, out=(out := cupy.empty((96, 96), np.int32)))
        if os.fork() == 0:
            try:
                ag.matmul(resident, resident.T, out=out)
            except ag.DeviceError as error:
                print("spawn" if "'spawn'" in str(error) else error, flush=True)
            os._exit(0)
        os.wait()
        work(a, "cuda")
    """
    assert run_python(code) == ["128", "128", "spawn", "spawn", "spawn", "128"]


def test_ctrl_c_stops_every_kind_of_long_call():
    """Each call would take many minutes. The rows of an operand share their memory."""
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def ones(dtype, rows, k):
            return np.broadcast_to(np.ones(k, dtype), (rows, k))

        small = ones("int8", 300, 300)
        bits = ag.view(ones("uint8", 1 << 28, 128), "bin")
        for call in (
            lambda: ag.matmul(ones("complex128", 64, 1 << 18), ones("complex128", 1 << 18, 1 << 18).T),
            lambda: ag.matmul(ones("int8", 2, 1 << 20), ones("int8", 1 << 24, 1 << 20).T),
            lambda: ag.topk(bits[: 1 << 16], bits, 3),
        ):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            try:
                call()
            except KeyboardInterrupt:
                print(ag.matmul(small, small).min(), ag.topk(bits[:9], bits[:99], 3)[1].max())
    """
    assert run_python(code, ANYGEMM_NUM_THREADS="2") == ["300", "2"] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["numpy", "torch", "cupy"])
def test_a_gpu_that_is_too_small(library):
    """A broadcast operand is tiny, but its converted copy is not."""
    arrays = cuda_torch() if library == "torch" else pytest.importorskip(library)
    ones = arrays.asarray(ONES, device="cuda") if library == "torch" else arrays.asarray(ONES)
    wide = arrays.broadcast_to(ones[0, 0], (1 << 21, 1 << 20))
    needed = ag.plan(wide, wide[:32].T, device="cuda").workspace_size
    assert needed >= 1 << 41
    for _ in range(2):
        with pytest.raises(ag.Error, match=f"{needed:,} bytes.*fewer rows"):
            ag.matmul(wide, wide[:32].T, device="cuda")
        assert (host_values(ag.matmul(ones, ones.T, device="cuda")) == 128).all()


def test_a_result_is_refused_before_the_work_of_binding_a_huge_batch():
    stack = np.broadcast_to(np.int8(1), (1 << 40, 2, 2))
    with pytest.raises(MemoryError, match="17,592,186,044,416 bytes"):
        ag.matmul(stack, stack)


def test_a_result_that_the_system_would_promise_but_not_hold(monkeypatch, tmp_path):
    limits = tmp_path / "unlimited", tmp_path / "limited", tmp_path / "absent"
    limits[0].write_text("max\n")
    limits[1].write_text("1000000\n")
    monkeypatch.setattr(results, "_CONTAINER_LIMITS", limits)
    monkeypatch.setattr(results, "_host_bytes", results._host_bytes.__wrapped__)
    CALLS.clear()
    column = np.ones((1001, 1), np.int8)
    assert ag.plan(column, column.T).descriptor.m == 1001
    with pytest.raises(ag.Unsupported, match="4,008,004 bytes"):
        ag.matmul(column, column.T)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.int32, (1001, 1001))
    assert (ag.matmul(column, column.T, out=out) == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("splits_k", [False, True])
@pytest.mark.parametrize(
    ("pipeline", "weights", "rows"),
    [
        ("wgmma", "float16", 300),
        ("mma_sync", "float16", 300),
        ("skinny", "float16", 13),
        ("skinny", "int4", 13),
        ("weight_only", "int4", 45),
    ],
)
def test_a_thousand_repeats_are_bit_equal(cupy, pipeline, weights, rows, splits_k):
    preference = ag.Preference(pipeline=pipeline)
    skip_unless_runnable(preference)
    rng, (n, k) = np.random.default_rng(0), (200, 32_896) if splits_k else (20_008, 640)
    x, w = (cupy.asarray(rng.standard_normal((count, k), np.float32).astype(np.float16)) for count in (rows, n))
    w = ag.quantize(w, "int4", block=(1, 128), scale_format="float16") if weights == "int4" else w
    out = cupy.empty((rows, n), np.float32)
    descriptor = ag.plan(x, w.T, out=out, preference=preference).descriptor
    kernel = next(each for each in kernels_for(descriptor, preference) if (each.splits > 1) == splits_k)
    with forced(kernel):
        first = ag.matmul(x, w.T, out=out).copy()
        differences = cupy.zeros(out.shape, np.int32)
        for _ in range(1000):
            out.data.memset_async(0xFF, out.nbytes)
            differences |= ag.matmul(x, w.T, out=out).view(np.int32) ^ first.view(np.int32)
        guarantee = ag.plan(x, w.T, out=out).precision_guarantee
    assert not differences.get().any()
    assert (abs(first.get() - host_values(x) @ host_values(w).T) <= guarantee.error_bound(x, w.T)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_changing_shapes_and_addresses_leak_nothing(device):
    report = run_script("leaks.py", "--only", "calls", "--device", device, "--calls", "6000", "--cache-size", "8")
    assert "after 6,000 calls" in report


def test_damaged_files_open_or_are_refused_by_name():
    opened, refused = map(int, run_script("fuzz.py", "--cases", "750").split()[:4:2])
    assert opened + refused == 750
    assert min(opened, refused) > 50


def test_cached_calls_do_not_each_hold_a_table_of_their_batch():
    stack = np.ones((20_000, 2, 2), np.int8)
    tracemalloc.start()
    try:
        for count in (*range(19_900, 20_000), 19_900):
            assert (ag.matmul(stack[:count], stack[:count]) == 2).all()
        assert tracemalloc.get_traced_memory()[0] < 50e6  # A table is 2.4 MB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("device", "count"), [("cpu", "25"), pytest.param("cuda", "50", marks=pytest.mark.gpu)])
def test_the_soak_counts_what_it_checks(device, count):
    report = run_script("soak.py", "--device", device, "--problems", count, "--workers", "1")
    assert f"{count} problems agree with the reference on {device}; 0 failed" in report
