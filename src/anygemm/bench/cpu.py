"""Measures cases on the CPU."""

import platform
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import anygemm as ag
from anygemm.arrays.libraries.numpy import numpy_dtype
from anygemm.bench.cases import ScaledCase, SearchCase
from anygemm.bench.check import Samples, WrongResult
from anygemm.bench.cpu_cases import JobCase, ModelCase
from anygemm.bench.cpu_jobs import job_of
from anygemm.bench.cpu_peers import PEERS, Array, Peer
from anygemm.bench.cpu_search import measure_search
from anygemm.bench.row import Row, summarize
from anygemm.bench.timing import Timer, compare, wall_clock
from anygemm.formats.table import Format


class CpuBench:
    """Runs cases on the CPU, with the same number of threads on both sides."""

    method = (
        "Wall clock, on the same inputs at every call. In a case of one plain product, both sides write into a "
        "result that already exists, unless host time is measured; in the others, both make a new one, except "
        "onnxruntime. "
        "The peers' weights are packed once, untimed; ours are prepared only where they are scaled. "
        "Each burst follows a rest, in which the other side's threads stop spinning. "
        "Where several peers are exact, the fastest counts. No hardware limit is known."
    )
    packages: tuple[str, ...] = ("numkong", "faiss-cpu", "onnxruntime", "torch", "transformers")
    burst_seconds = 0.1

    def machine(self) -> dict[str, object]:
        """The hardware."""
        return {"name": _processor_name(), "architecture": ag.get_instruction_set(), "threads": ag.get_num_threads()}

    def measure(self, row: Row) -> None:
        """Check and time the row's case."""
        case, random = row.case, np.random.default_rng(0)
        if isinstance(case, JobCase | ModelCase):
            return self._measure_job(row, case)
        row.target = case.avx512_target if _has_avx512() else case.target
        if isinstance(case, SearchCase):
            return measure_search(row, case, self.burst_seconds)
        a, a_values = _random(random, case.format, case.m, case.k)
        w, w_values = _random(random, case.format, case.n, case.k)
        operands: tuple[Any, Any] = (ag.view(a, "bin"), ag.view(w, "bin").T) if case.format is Format.bin else (a, w.T)
        if isinstance(case, ScaledCase):
            weight = ag.prepare(ag.quantize(w, case.w_scheme.format, block=case.w_scheme.block))
            w = w_values = ag.dequantize(weight)
            operands = (a, weight.T)
        samples = Samples(case, a_values, w_values, lambda values: values.astype(np.float64))
        out = np.empty((case.m, case.n), np.int32 if case.format.is_integer else np.float32)  # NumKong's types.
        sku = ag.plan(*operands, out=out).sku
        row.kernel, row.passes = f"{sku.kernel} [{sku.instruction}]", sku.passes
        ours = partial(ag.matmul, *operands) if case.host_time else partial(ag.matmul, *operands, out=out)
        samples.check(ours(), case.format)
        peers = {name: partial(PEERS[name], a, w, ag.get_num_threads()) for name in case.cpu_peers}
        self._time(row, wall_clock(ours), self._contenders(row, peers, partial(samples.check, format=case.format)))

    def _measure_job(self, row: Row, case: JobCase | ModelCase) -> None:
        row.target = (_has_avx512() and case.avx512_target) or case.target
        try:
            job = job_of(case)
        except ModuleNotFoundError as error:
            row.peer_faults.append(f"{error.name} is not installed")
            return
        if job.plan:
            row.kernel, row.passes = f"{job.plan.sku.kernel} [{job.plan.sku.instruction}]", job.plan.sku.passes
        job.check(job.ours.read())
        peers = self._contenders(row, {name: job.peers[name] for name in case.cpu_peers}, job.check)
        peers = {name: timer._replace(calls=job.steps) for name, timer in peers.items()}
        self._time(row, wall_clock(job.ours.call)._replace(calls=job.steps), peers)

    def _time(self, row: Row, ours: Timer, peers: Mapping[str, Timer]) -> None:
        timings = {
            name: compare(ours, peer, self.burst_seconds, 2 * self.burst_seconds) for name, peer in peers.items()
        }
        if timings:
            row.peer, row.timing = min(timings.items(), key=lambda each: each[1].ratio or 0)
        else:
            row.timing = compare(ours, None, self.burst_seconds)

    def _contenders(
        self, row: Row, makers: Mapping[str, Callable[[], Peer]], check: Callable[[Any], None]
    ) -> dict[str, Timer]:
        """The exact peers that may be the fastest. One trial cannot rank those that are close."""
        peers: dict[str, tuple[Timer, float]] = {}
        for name, make in makers.items():
            try:
                peer = make()
                timer = wall_clock(peer.call)
                trials = [timer.run(1)]
                check(peer.read())
                while sum(trials) < 5 * self.burst_seconds:
                    trials.append(timer.run(1))
            except ModuleNotFoundError as error:
                row.peer_faults.append(f"{name}: {error.name} is not installed")
            except WrongResult:
                row.peer_faults.append(f"{name} is not exact")
            except Exception as error:  # Another library's fault should not cost us our own time.
                row.peer_faults.append(f"{name}: {summarize(error)}")
            else:
                peers[name] = timer, min(trials)
        least = min((seconds for _, seconds in peers.values()), default=0)
        return {name: timer for name, (timer, seconds) in peers.items() if seconds <= 2.5 * least}


def _has_avx512() -> bool:
    return ag.get_instruction_set().startswith(("avx512", "amx"))


def _random(random: np.random.Generator, format: Format, rows: int, k: int) -> tuple[Array, Array]:
    """Random rows as they are stored, and their values."""
    if format is Format.bin:
        packed = random.integers(256, size=(rows, k // 8), dtype=np.uint8)
        return packed, np.unpackbits(packed, axis=-1, bitorder="little")
    values: Array
    if format is Format.int8:
        values = random.integers(-128, 128, size=(rows, k), dtype=np.int8)
    else:
        values = random.standard_normal((rows, k), np.float32).astype(numpy_dtype(format))
    return values, values


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")  # On Linux, `platform` knows only the architecture.
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
