"""Measures cases on the GPU, by CUDA graph replay."""

import math
from collections.abc import Callable
from importlib import util
from typing import Any

import torch

from anygemm import cuda
from anygemm.bench.cases import Case, FirstCallCase, StallCase
from anygemm.bench.first_call import FirstCalls
from anygemm.bench.jit_cases import JitCase
from anygemm.bench.model_cases import TransformersCase
from anygemm.bench.row import Row, summarize
from anygemm.bench.search_operands import SearchWork
from anygemm.bench.stalls import time_stall
from anygemm.bench.timing import Timer, compare, wall_clock
from anygemm.bench.torch_operands import Contender
from anygemm.bench.work import work_of
from anygemm.cuda.runtime import background
from anygemm.errors import DeviceError
from anygemm.formats.table import Format

_BURST_SECONDS = 0.01
_SUITE_BURST_SECONDS = 0.005  # There are over a hundred such cases.
_JOB_BURST_SECONDS = 0.1
_HOST_BURST_SECONDS = 0.003  # Too few launches to fill the driver's queue, where the host would wait.
_GRAPH_SECONDS = 0.002  # Long enough to hide the gap between two replays.
_JAX_PLUGINS = ("jax_cuda12_plugin", "jax_cuda13_plugin")
_COPY_BYTES = 1 << 29
# TOP/s of an H100 SXM's fastest instruction that holds each format, measured with resident operands.
# float32's is derived: 132 multiprocessors, 128 fused multiply-adds a cycle, 1.98 GHz.
_H100_RATES = {
    Format.bin: 15570,
    Format.int4: 1945,
    Format.int8: 1945,
    Format.e2m1: 1830,
    Format.e4m3: 1830,
    Format.float16: 945,
    Format.bfloat16: 945,
    Format.tf32: 485,
    Format.float32: 67,
    Format.float64: 68,
}


class GpuBench:
    """Runs cases on the first GPU."""

    method = (
        "Each side replays a CUDA graph of its public call, over copies of the inputs that fill the L2 cache three "
        "times. Only quantized weights are prepared, once and untimed. Host time and whole models run with no graph, "
        "and so does a first call, in a new process that has imported PyTorch and anygemm and started CUDA. "
        "The limit is the longer of two times: "
        "the operations at an H100's measured instruction rate, and the bytes at the bandwidth of a copy."
    )
    packages: tuple[str, ...] = (
        "torch",
        "nvidia-cublas",
        "cuda-bindings",
        "nvidia-cuda-nvrtc",
        "triton",
        "humming-kernels",
        "transformers",
    )

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} sees no GPU; install a CUDA build of it to benchmark one")
        self._target = cuda.target_of(0)
        self._cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._rates = _H100_RATES if "H100" in self._target.name and self._target.multiprocessors == 132 else {}
        self._first_calls = FirstCalls("cuda")
        self._stream = torch.cuda.Stream()  # The default stream cannot be captured.
        with torch.cuda.stream(self._stream):
            self._bandwidth = _copy_bandwidth()

    def machine(self) -> dict[str, object]:
        """The hardware."""
        return {
            "name": self._target.name,
            "architecture": self._target.architecture,
            "multiprocessors": self._target.multiprocessors,
            "copy_bytes_per_second": round(self._bandwidth),
        }

    def measure(self, row: Row) -> None:
        """Check and time the row's case."""
        case = row.case
        row.target = case.target
        if isinstance(case, FirstCallCase | StallCase):
            row.peer = f"budget of {case.budget_seconds:g} s"
            row.timing = time_stall(case, "cuda") if isinstance(case, StallCase) else self._first_calls.timing(case)
            return
        if isinstance(case, JitCase):
            self._measure_in_jax(row, case)
            return
        with torch.cuda.stream(self._stream):
            work = work_of(case, "cuda")
            if sku := work.sku():
                row.kernel, row.passes = f"{sku.kernel} [{sku.instruction}]", sku.passes
            row.scratch_bytes = work.scratch_bytes if isinstance(work, SearchWork) else None
            ours = self._timer(case, work.ours())
            peer = None
            try:
                contender = work.peer()
                row.peer, row.peer_kernel, peer = contender.name, contender.kernel, self._timer(case, contender)
            except ModuleNotFoundError as error:
                row.peer_faults.append(f"{error.name} is not installed")
            except Exception as error:  # PyTorch refuses many shapes, and our own time is still of use.
                row.peer_faults.append(summarize(error))
            background.wait()  # Preparing other numbers of rows takes turns with the GIL.
            row.timing = compare(ours, peer, _burst_seconds(case))
        if case.format in self._rates and case.operations and not case.host_time:
            compute_seconds = case.operations / (self._rates[case.format] * 1e12)
            row.limit_seconds = max(compute_seconds, case.traffic_bytes(case.gpu_result) / self._bandwidth)

    def _measure_in_jax(self, row: Row, case: JitCase) -> None:
        if not (util.find_spec("jax") and any(map(util.find_spec, _JAX_PLUGINS))):
            row.peer_faults.append("JAX for CUDA is not installed")
            return
        from anygemm.bench.jit import measure_jit

        torch.cuda.empty_cache()
        measure_jit(row, case, "cuda")

    def _timer(self, case: Case, contender: Contender) -> Timer:
        inputs = contender.inputs
        first = contender.bind(*inputs)
        contender.check(first())
        if case.host_time:
            return _launch_timer(first)
        if isinstance(case, TransformersCase):  # The host's time is part of the job.
            return Timer(lambda repeats: _device_seconds(first, repeats), case.new_tokens or 1)
        read_bytes = sum(each.nbytes for each in inputs) * min(case.m / max(case.groups, 1), 1)  # Some experts idle.
        copies = max(2, math.ceil(3 * self._cache_bytes / read_bytes)) if inputs else 1
        calls = [first, *(contender.bind(*(each.clone() for each in inputs)) for _ in range(copies - 1))]
        _run_all(calls)  # Whatever is done once for an input must not be done while capturing.
        calls *= math.ceil(_GRAPH_SECONDS / _device_seconds(lambda: _run_all(calls), 1))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            result = _run_all(calls)
        result.data.zero_()  # A launch that escaped the capture would otherwise pass, and take no time.
        graph.replay()
        contender.check(result)
        return Timer(_Replay(graph, calls), len(calls))


class _Replay:
    """Times replays of a graph, and keeps alive the inputs whose addresses it holds."""

    def __init__(self, graph: Any, calls: list[Callable[[], Any]]) -> None:
        self._graph, self._calls = graph, calls

    def __call__(self, repeats: int) -> float:
        return _device_seconds(self._graph.replay, repeats)


def _burst_seconds(case: Case) -> float:
    if case.host_time:
        return _HOST_BURST_SECONDS
    if isinstance(case, TransformersCase):
        return _JOB_BURST_SECONDS
    return _SUITE_BURST_SECONDS if case.suite else _BURST_SECONDS


def _run_all(calls: list[Callable[[], Any]]) -> Any:
    for call in calls[:-1]:
        call()
    return calls[-1]()


def _launch_timer(call: Callable[[], Any]) -> Timer:
    timer = wall_clock(call)

    def run(repeats: int) -> float:
        torch.cuda.synchronize()
        return timer.run(20 * repeats)

    return Timer(run, 20)


def _device_seconds(call: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _copy_bandwidth() -> float:
    """Bytes read and written a second."""
    source = torch.randint(256, (_COPY_BYTES,), dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    return 2 * _COPY_BYTES * 8 / min(_device_seconds(lambda: destination.copy_(source), 8) for _ in range(3))
