"""Settings, threads, forks and signals."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run_python

import anygemm as ag
from anygemm import cpu
from anygemm.cpu.quota import cpu_quota
from anygemm.cpu.settings import INSTRUCTION_SETS


def operands(rng, m=200, n=330, k=500):
    a, b = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-128, 128, (k, n), np.int8)
    return a, b, a.astype(np.float64) @ b.astype(np.float64)


def test_a_forced_instruction_set_is_the_one_that_runs(rng, every_set):
    a, b, _ = operands(rng)
    assert ag.get_instruction_set() == ag.plan(a, b).sku.architecture == every_set


def test_bad_settings_name_the_cause():
    with pytest.raises(ag.InvalidProblem, match=r"'sse9'.*portable"):
        ag.set_instruction_set("sse9")
    with pytest.raises(ag.Unsupported, match="lacks"):
        ag.set_instruction_set(next(name for name in INSTRUCTION_SETS if name not in cpu.instruction_sets()))
    for count in (0, -1, 1.5, "2", 10**6):
        with pytest.raises(ag.InvalidProblem, match="thread count"):
            ag.set_num_threads(count)


def test_the_environment_sets_the_defaults_and_nothing_native_loads_early():
    code = """
        import sys, anygemm.cpu
        print(ag.get_num_threads(), "anygemm.cpu._native" in sys.modules, ag.get_instruction_set())
    """
    assert run_python(code, ANYGEMM_NUM_THREADS="5", ANYGEMM_CPU_ISA="Portable") == ["5", "False", "portable"]


def test_a_bad_environment_names_the_variable():
    code = """
        for setting in (ag.get_num_threads, ag.get_instruction_set):
            try:
                setting()
            except ag.InvalidProblem as error:
                print(str(error).split()[0])
    """
    variables = {"ANYGEMM_NUM_THREADS": "many", "ANYGEMM_CPU_ISA": "mmx"}
    assert run_python(code, **variables) == list(variables)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_thread_count(rng, threads):
    ag.set_num_threads(threads)
    for shape in ((300, 530, 700), (700, 20, 900), (2, 3000, 1500)):
        a, b, expected = operands(rng, *shape)
        np.testing.assert_array_equal(ag.matmul(a, b), expected)


@pytest.mark.usefixtures("instruction_set")
def test_many_callers_at_once(rng):
    ag.set_num_threads(4)
    problems = [operands(rng) for _ in range(4)] * 12
    with ThreadPoolExecutor(6) as callers:
        results = list(callers.map(lambda problem: ag.matmul(*problem[:2]), problems))
    for result, (_, _, expected) in zip(results, problems, strict=True):
        np.testing.assert_array_equal(result, expected)


def test_a_child_forked_during_a_product_can_multiply():
    code = """
        import os, threading
        a = np.ones((400, 400), np.int8)
        ag.matmul(a, a)

        def keep_busy():
            while True:
                ag.matmul(a, a)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(4):
            if (child := os.fork()) == 0:
                os._exit(0 if (ag.matmul(a, a) == 400).all() else 1)
            print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, ANYGEMM_NUM_THREADS="3") == ["0"] * 4


def test_ctrl_c_stops_a_long_product_and_other_threads_run_meanwhile():
    code = """
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        a = np.broadcast_to(np.int8(1), (4096, 1 << 15))
        out = np.zeros((4096, 4096), np.int32)

        def interrupt_once_started():
            while not out[0, 0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt_once_started, daemon=True).start()
        try:
            ag.matmul(a, a.T, out=out)
        except KeyboardInterrupt:
            print(out[-1, -1], ag.matmul(a[:99], a[:99].T).min())
    """
    assert run_python(code, ANYGEMM_NUM_THREADS="2", ANYGEMM_CPU_ISA="portable") == ["0", str(1 << 15)]


@pytest.mark.parametrize(("variable", "expected"), [("3", "3"), ("5,2", "5"), ("many", "1"), ("0", "1")])
def test_the_default_follows_openmp_and_then_the_quota(variable, expected):
    code = """
        from anygemm.cpu import settings
        settings.cpu_quota = lambda: 1
        print(ag.get_num_threads())
    """
    assert run_python(code, OMP_NUM_THREADS=variable, ANYGEMM_NUM_THREADS="") == [expected]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/1f\n3:memory:/",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("0::/", {"cpu.max": "5 0"}, None),
        (None, {}, None),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_layers_run_on_pytorchs_threads_and_survive_a_fork():
    pytest.importorskip("torch")
    code = """
        import os, torch, anygemm.torch
        torch.set_num_threads(3)
        ag.set_num_threads(1)
        layer = ag.torch.Linear(ag.quantize(torch.ones(512, 512), "int4", block=(1, 32)))
        ag.set_num_threads(3)
        x = torch.ones(4, 512)  # So few rows are one round of tasks, which no earlier stall can move to our own pool.
        works = lambda: bool(((layer(x) - 512).abs() < 0.01).all())
        torch.ones(512, 512) + 1
        before = len(os.listdir("/proc/self/task"))
        print(works(), len(os.listdir("/proc/self/task")) - before, flush=True)
        if (child := os.fork()) == 0:
            os._exit(0 if works() else 1)
        print(os.waitpid(child, 0)[1], works())
    """
    assert run_python(code, OMP_NUM_THREADS="3", ANYGEMM_NUM_THREADS="") == ["True", "0", "0", "True"]


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python always has a GIL")
def test_free_threaded_python_keeps_the_gil_off_while_threads_share_the_cache():
    code = """
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            rng = np.random.default_rng(seed)
            for turn in range(400):
                a = rng.integers(-9, 9, (rng.integers(1, 9), 64), np.int8)
                assert (ag.matmul(a, ag.cast(a, "int5").T) == a.astype(int) @ a.T).all()
                if turn % 50 == 0:
                    ag.set_num_threads(2)  # This empties the cache.

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))
        print(sys._is_gil_enabled())
    """
    assert run_python(code) == ["False"]
