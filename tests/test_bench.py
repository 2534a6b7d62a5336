"""The benchmark's table, checks, timing and report. No test reads a clock's verdict."""

import dataclasses
import importlib.util
import json
import sys
import weakref

import numpy as np
import pytest

from anygemm.bench import cases, cpu_peers
from anygemm.bench.case_table import CASES, select_cases
from anygemm.bench.cases import Case, FirstCallCase
from anygemm.bench.check import Samples, WrongResult, group_ends
from anygemm.bench.cpu import CpuBench
from anygemm.bench.cpu_cases import ModelCase
from anygemm.bench.first_call import FirstCalls
from anygemm.bench.jit_cases import JitCase
from anygemm.bench.model_cases import TransformersCase
from anygemm.bench.precompile import product_of
from anygemm.bench.report import as_record
from anygemm.bench.row import Row
from anygemm.bench.timing import ROUNDS, Timer, Timing, compare
from anygemm.cli import main
from anygemm.errors import DeviceError, InvalidProblem
from anygemm.formats.table import Format


def shrunk(case):
    """The same kind of case, at a size that PyTorch takes on every device."""
    if isinstance(case, TransformersCase):
        config = {**case.config, "num_attention_heads": 8, "num_experts": 8, "vocab_size": 500}
        return dataclasses.replace(
            case, m=9, n=64, k=128, batch=1, layers=1, new_tokens=min(case.new_tokens, 2), config=config
        )
    if isinstance(case, ModelCase):
        return dataclasses.replace(case, n=384, k=256, layers=2, heads=4, cached_heads=2, vocabulary=50, context=9)
    if isinstance(case, cases.SearchCase):
        return dataclasses.replace(case, m=min(case.m, 5), n=300, k=256)
    return dataclasses.replace(case, m=min(case.m, 40), n=48, k=256, batch=min(case.batch, 3), preference=None)


def distinct_kinds(device):
    """The suites repeat other kinds, and Triton, JAX and the first calls have tests of their own."""
    apart = [case for case in CASES[device] if case.suite or case.preference or case.gpu_peer == "Triton"]
    table = [case for case in CASES[device] if case not in apart and not isinstance(case, FirstCallCase | JitCase)]
    return list({shrunk(case).name: shrunk(case) for case in table}.values())


def unscaled(table):
    return [case for case in table if type(case) is Case]


def widen(values):
    return values.astype(np.float64)


@pytest.mark.parametrize("device", CASES)
def test_case_names_are_distinct(device):
    assert len({case.name for case in CASES[device]}) == len(CASES[device])


def test_filters_add_up_and_keep_the_tables_order():
    names = [case.name for case in select_cases("cuda", ["4096x4096x4096 mma_sync", "int4 8192"])]
    assert names == ["int4 8192x8192x8192", "bfloat16 4096x4096x4096 mma_sync", "int8 4096x4096x4096 mma_sync"]


def test_a_filter_that_matches_nothing_lists_the_cases():
    with pytest.raises(InvalidProblem, match=r"'int9'.*int8 2048x2048x2048"):
        select_cases("cpu", ["int8", "int9"])


def test_work_counts_bits_batches_and_groups():
    assert Case(Format.bin, 2, 3, 64).traffic_bytes(Format.int32) == 16 + 24 + 24
    assert Case(Format.int8, 2, 3, 4, groups=5).traffic_bytes(Format.int32) == 8 + 60 + 24
    assert Case(Format.int8, 2, 3, 4, batch=5).operations == 240


def test_groups_are_ragged_and_cover_every_row():
    sizes = np.diff(group_ends(Case(Format.bfloat16, 8192, 1, 1, groups=32)), prepend=0)
    assert (len(sizes), sizes.sum()) == (32, 8192)
    assert 0 <= sizes.min() < 128 < 512 < sizes.max()


@pytest.mark.parametrize("fault", ["zeroed row", "missing tile of K", "NaN corner", "tf32"])
def test_the_check_catches(fault):
    a, w = np.random.default_rng(1).standard_normal((2, 30, 4096), np.float32)
    format = Format.float32 if fault == "tf32" else Format.bfloat16
    samples, result = Samples(Case(format, 30, 30, 4096), a, w, widen), a @ w.T
    samples.check(result, format)
    if fault == "zeroed row":
        result[17] = 0
    elif fault == "missing tile of K":
        result = a[:, 32:] @ w[:, 32:].T
    elif fault == "NaN corner":
        result[-1, -1] = np.nan
    else:
        result = widen(a.astype(np.float16)).astype(np.float32) @ w.T
    with pytest.raises(WrongResult):
        samples.check(result, format)


def test_the_check_allows_integers_no_error():
    a, w = np.random.default_rng(1).integers(-128, 128, (2, 9, 4096), np.int32)
    with pytest.raises(WrongResult, match=r"260 of 260 .* \[0, 0\]"):
        Samples(Case(Format.int8, 9, 9, 4096), a, w, widen).check(a @ w.T + 1, Format.int8)


def test_sides_alternate_in_equal_bursts_and_an_outlier_is_ignored():
    log = []

    def timer(name, seconds, calls):
        def run(repeats):
            log.append((name, repeats))
            return seconds * repeats * (50 if len(log) == 9 else 1)

        return Timer(run, calls)

    timing = compare(timer("ours", 1.0, 4), timer("peer", 5.0, 2), burst_seconds=10)
    assert timing == Timing(seconds=0.25, peer_seconds=2.5, ratio=10)
    assert log[4:8] == [("ours", 10), ("peer", 2), ("peer", 2), ("ours", 10)]
    assert len(log) == 4 + 2 * ROUNDS


def test_a_record_derives_rate_share_and_verdict():
    row = Row(Case(Format.int8, 10, 10, 10), target=1.5, timing=Timing(2.0, 2.8, 1.4), limit_seconds=0.5)
    record = as_record(row)
    assert (record["operations_per_second"], record["share_of_limit"], record["meets_target"]) == (1000, 0.25, False)


@pytest.mark.parametrize("case", unscaled(distinct_kinds("cuda")), ids=lambda case: case.name)
def test_the_gpu_cases_operands_and_calls_are_right_on_the_cpu(case):
    pytest.importorskip("torch")
    from anygemm.bench.torch_operands import TorchOperands

    operands = TorchOperands(case, "cpu")
    for contender in (operands.peer(), operands.ours()):
        result = contender.bind(*(each.clone() for each in contender.inputs))()
        contender.check(result)
        assert contender.name == "fill" or contender.inputs[1].stride(-1 if case.row_major_b else -2) == 1
    assert operands.sku().formats == (case.format, case.format, case.gpu_result)
    assert Format(result.dtype) is case.gpu_result
    assert product_of(case, "cpu").plan.sku == operands.sku()


@pytest.mark.parametrize(
    "case",
    [case for case in distinct_kinds("cuda") if type(case) not in (Case, cases.StallCase)],
    ids=lambda case: case.name,
)
def test_the_quantized_cases_are_right_on_the_cpu_and_their_checks_can_fail(case):
    pytest.importorskip("torch")
    from anygemm.bench.work import work_of

    work = work_of(case, "cpu")
    has_cpu_peer = not (isinstance(case, cases.ScaledCase) and case.format is Format.e4m3)
    for contender in (work.ours(), work.peer())[: 1 + has_cpu_peer]:
        result = contender.bind(*(each.clone() for each in contender.inputs))()
        contender.check(result)
        result.data.zero_()
        with pytest.raises(WrongResult):
            contender.check(result)


@pytest.mark.parametrize("case", unscaled(CASES["cuda"]), ids=lambda case: case.name)
def test_every_gpu_case_has_a_plan_on_hopper(case):
    plan = product_of(case, "sm_90").plan
    assert (plan.sku.backend, plan.descriptor.k, plan.descriptor.grouped) == ("cuda", case.k, bool(case.groups))


@pytest.mark.gpu
@pytest.mark.parametrize("host_time", [False, True])
def test_a_gpu_case_is_measured(host_time):
    pytest.importorskip("torch")
    from anygemm.bench.gpu import GpuBench

    row = Row(Case(Format.bfloat16, 1024, 1024, 1024, host_time=host_time))
    GpuBench().measure(row)
    assert row.peer_faults == []
    assert row.timing.ratio > 0


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["triton", "humming"])
def test_an_optional_gpu_peer_is_measured_or_reported_missing(module):
    pytest.importorskip("torch")
    from anygemm.bench.gpu import GpuBench

    case = next(case for case in CASES["cuda"] if str(case.gpu_peer).lower() == module)
    row = Row(dataclasses.replace(case, m=300, n=1024, k=1024))
    GpuBench().measure(row)
    installed = importlib.util.find_spec(module) is not None
    assert row.peer_faults == ([] if installed else [f"{module} is not installed"])
    assert (row.timing.ratio is not None) == installed


def test_the_fills_check_can_fail():
    pytest.importorskip("torch")
    from anygemm.bench.torch_operands import TorchOperands

    fill = TorchOperands(Case(Format.bin, 5, 7, 64, gpu_peer="fill"), "cpu").peer()
    result = fill.bind()()
    assert (result.shape, Format(result.dtype)) == ((5, 7), Format.int32)
    result[-1, -1] = 0
    with pytest.raises(WrongResult):
        fill.check(result)


def test_both_first_calls_come_from_one_set_of_new_processes(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("anygemm.bench.first_call._WARM_PROCESSES", 1)
    calls, case = FirstCalls("cpu"), FirstCallCase(Format.bfloat16, 8, 16, 32, warm=False, budget_seconds=3)
    cold = calls.timing(case)
    monkeypatch.setattr(sys, "executable", "no second set")
    warm = calls.timing(dataclasses.replace(case, warm=True, budget_seconds=0.05))
    assert (cold.ratio, warm.ratio) == (3 / cold.seconds, 0.05 / warm.seconds)
    assert cold.seconds != warm.seconds


@pytest.mark.parametrize("job", ["matmul", "plan", "Linear", "prompts"])
def test_a_stall_is_timed_against_its_budget(job):
    pytest.importorskip("torch")
    from anygemm.bench.stalls import time_stall

    timing = time_stall(cases.StallCase(Format.int4, 50, 64, 64, job=job, budget_seconds=3), "cpu")
    assert timing.ratio == 3 / timing.seconds


def test_a_new_process_that_fails_gives_an_error_and_no_time(monkeypatch, tmp_path):
    (tmp_path / "probe.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr("anygemm.bench.first_call._PROBE", tmp_path / "probe.py")
    with pytest.raises(DeviceError, match="exited with 3"):
        FirstCalls("cpu").timing(FirstCallCase(Format.bfloat16, 8, 16, 32, warm=True, budget_seconds=3))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("m", [1, 7])
@pytest.mark.parametrize(
    ("name", "module", "dtype"),
    [
        ("NumKong", "numkong", np.uint8),
        ("faiss", "faiss", np.uint8),
        ("NumKong", "numkong", np.int8),
        ("onnxruntime u8u8", "onnxruntime", np.int8),
    ],
)
def test_a_cpu_peer_computes_every_element(name, module, dtype, m, threads):
    pytest.importorskip(module)
    a, w = np.split(np.random.default_rng(2).integers(256, size=(m + 11, 32)).astype(dtype), [m])
    peer = cpu_peers.PEERS[name](a, w, threads)
    peer.call()
    expected = np.bitwise_count(a[:, None] ^ w).sum(-1) if dtype is np.uint8 else a.astype(int) @ w.T
    np.testing.assert_array_equal(peer.read(), expected)


def test_onnxruntimes_call_keeps_the_result_that_it_writes_alive():
    pytest.importorskip("onnxruntime")
    ones = np.ones((3, 8), np.int8)
    call, read = cpu_peers.PEERS["onnxruntime u8u8"](ones, ones, 1)
    result = weakref.ref(read())
    del read
    assert result() is not None
    call()
    assert (result() == 8).all()


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command on the given CPU cases, with peers of the test's own."""

    def numpy_peer(a, w, threads, error=0):
        return cpu_peers.Peer(lambda: None, lambda: a.astype(np.int32) @ w.T + error)

    monkeypatch.setitem(cpu_peers.PEERS, "exact", numpy_peer)
    monkeypatch.setitem(cpu_peers.PEERS, "inexact", lambda *arguments: numpy_peer(*arguments, error=1))
    monkeypatch.setitem(cpu_peers.PEERS, "absent", lambda *arguments: __import__("an_absent_peer"))
    monkeypatch.setattr(CpuBench, "burst_seconds", 1e-4)

    def run(table, *arguments):
        monkeypatch.setitem(CASES, "cpu", table)
        with pytest.raises(SystemExit) as exit:
            main(["bench", "--device", "cpu", *map(str, arguments)])
        return exit.value.code, *capsys.readouterr()

    return run


def test_every_kind_of_cpu_case_runs(run):
    code, out, progress = run([dataclasses.replace(case, cpu_peers=()) for case in distinct_kinds("cpu")])
    assert code == 0
    for case in distinct_kinds("cpu"):
        assert case.name in out
        assert case.name in progress


def test_a_failure_or_a_missing_peer_stays_in_its_row(run, tmp_path):
    table = [
        Case(Format.int8, 4, 5, 64, note="[red]alone", cpu_peers=("absent",)),
        Case(Format.int8, -1, 5, 64),
        Case(Format.int8, 6, 5, 64, cpu_peers=("inexact", "exact")),
    ]
    code, out, _ = run(table, "--json", tmp_path / "results.json")
    alone, failed, compared = (next(line for line in out.splitlines() if case.name in line) for case in table)
    assert code == 1
    assert "an_absent_peer is not installed" in alone
    assert "FAILED" in failed
    assert " exact " in compared
    text = (tmp_path / "results.json").read_text()
    report = json.loads(text)
    assert [case["peer"] for case in report["cases"]] == [None, None, "exact"]
    assert report["cases"][2]["peer_faults"] == ["inexact is not exact"]
    assert report["versions"]["numpy"] == np.__version__
    assert report["machine"]["threads"] >= 1
    assert str(tmp_path) not in text


def test_a_merge_replaces_what_ran_again_and_keeps_the_rest(run, tmp_path):
    table, path = [Case(Format.int8, m, 5, 64, cpu_peers=("exact",)) for m in (4, 6, 8)], tmp_path / "results.json"
    run(table, "--json", path, "--only", "6x5", "--only", "8x5")
    before = json.loads(path.read_text())["cases"]
    code, _, _ = run(table, "--json", path, "--merge", "--only", "4x5", "--only", "8x5")
    after = json.loads(path.read_text())["cases"]
    assert code == 0
    assert [record["case"] for record in after] == [case.name for case in table]
    assert after[1] == before[0]
    assert after[2]["seconds"] != before[1]["seconds"]


@pytest.mark.parametrize(("part", "key"), [("machine", "name"), ("versions", "numpy")])
def test_a_merge_with_another_machine_or_version_is_refused_before_any_timing(run, tmp_path, part, key):
    table, path = [Case(Format.int8, 4, 5, 64)], tmp_path / "results.json"
    run(table, "--json", path)
    stored = json.loads(path.read_text())
    stored[part][key] = "another"
    path.write_text(json.dumps(stored))
    code, _, error = run(table, "--json", path, "--merge")
    assert (code, json.loads(path.read_text())) == (1, stored)
    assert error.startswith(f"anygemm: cannot merge: the stored results have {key} 'another'")


def test_a_wrong_result_is_never_timed(run, monkeypatch):
    monkeypatch.setattr("anygemm.matmul", lambda a, b, out: np.zeros_like(out))
    code, out, _ = run([Case(Format.int8, 4, 5, 64)])
    assert code == 1
    assert "sampled elements are wrong" in out
    assert " us " not in out


def test_a_gpu_bench_without_torch_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr("anygemm.cuda.device_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit, match="1"):
        main(["bench"])
    assert "pip install torch" in capsys.readouterr().err
