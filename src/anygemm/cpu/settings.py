"""The thread count and the instruction set."""

from __future__ import annotations

import functools
import operator
import os
from dataclasses import dataclass

from anygemm.cpu.kernels import kernel_sets
from anygemm.cpu.quota import cpu_quota
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.native import native

INSTRUCTION_SETS = ("amx", "avx512_bf16", "avx512", "avx512_vnni", "avx_vnni", "avx2", "i8mm", "neon", "portable")
MOST_THREADS = 1024


@dataclass(slots=True)
class _Choices:
    threads: int | None = None
    instruction_set: str | None = None


_chosen = _Choices()


def set_num_threads(n: int) -> None:
    """Set how many threads a CPU product may use. NumPy's BLAS keeps its own count."""
    _chosen.threads = _checked_threads(n, "the thread count")
    native.limit_threads(_chosen.threads, True)


def get_num_threads() -> int:
    """The count that was set, else `ANYGEMM_NUM_THREADS`, else `OMP_NUM_THREADS`, else the processors at hand."""
    if _chosen.threads is None:
        if text := os.environ.get("ANYGEMM_NUM_THREADS", "").strip():
            count = _checked_threads(int(text) if text.isdecimal() else text, "ANYGEMM_NUM_THREADS")
        else:
            count = min(_default_threads(), MOST_THREADS)
        native.limit_threads(count, bool(text))
        _chosen.threads = count
    return _chosen.threads


def borrow_threads(library: str) -> bool:
    """Run on the threads of a loaded library's OpenMP runtime from now on. False if it has none."""
    return native.borrow_threads(library)


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this build can use on this processor, best first."""
    return tuple(kernel_sets())


def set_instruction_set(name: str | None) -> None:
    """Force the kernels of one instruction set on later plans, or return to the default with None."""
    _chosen.instruction_set = None if name is None else _checked_instruction_set(name, "the instruction set")
    native.use_row_kernels(_chosen.instruction_set or instruction_sets()[0])


def get_instruction_set() -> str:
    """The instruction set that was forced, else `ANYGEMM_CPU_ISA`, else the best one."""
    if _chosen.instruction_set is None:
        name = os.environ.get("ANYGEMM_CPU_ISA", "").strip()
        _chosen.instruction_set = _checked_instruction_set(name, "ANYGEMM_CPU_ISA") if name else instruction_sets()[0]
        native.use_row_kernels(_chosen.instruction_set)
    return _chosen.instruction_set


def _default_threads() -> int:
    # The variable is OpenMP's: it may list a count for each level of nesting, and a bad value is not ours to refuse.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return int(outermost)
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(processors or 1, cpu_quota() or MOST_THREADS)


def _checked_threads(count: object, source: str) -> int:
    if not hasattr(count, "__index__") or not 1 <= operator.index(count) <= MOST_THREADS:
        raise InvalidProblem(f"{source} is {count!r}; use a whole number from 1 to {MOST_THREADS}")
    return operator.index(count)


def _checked_instruction_set(name: str, source: str) -> str:
    spelling, usable = str(name).lower(), instruction_sets()
    if spelling not in INSTRUCTION_SETS:
        raise InvalidProblem(f"{source} is {name!r}, which is unknown; use one of {', '.join(usable)}")
    if spelling not in usable:
        raise Unsupported(f"{source} is {name!r}, which this processor or build lacks; use one of {', '.join(usable)}")
    return spelling
