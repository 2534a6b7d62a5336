"""The table of benchmark cases."""

from collections.abc import Sequence
from typing import Literal

from anygemm.bench.cases import (
    INT4_GROUPS,
    Case,
    Device,
    ElementCase,
    FirstCallCase,
    GatedCase,
    LayerCase,
    OrdinaryCase,
    QuantizeCase,
    ScaledCase,
    Scheme,
    SearchCase,
    StallCase,
    in_groups,
)
from anygemm.bench.cpu_cases import CPU_JOBS
from anygemm.bench.jit_cases import JIT_CASES
from anygemm.bench.model_cases import MODEL_CASES
from anygemm.bench.search_cases import CPU_SEARCHES, GPU_SEARCHES
from anygemm.bench.suites import SUITES
from anygemm.bench.training_cases import TRAINING_CASES
from anygemm.contract.preference import Preference
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format

_SEARCH = (Format.bin, 4096, 2**20, 1024)
_CPU_SEARCH = (200_000, 1024)
_HARD_DATA: tuple[Literal["clustered", "identical", "sorted"], ...] = ("clustered", "identical", "sorted")
_INT8_ROWS, _FP8_ROWS = Scheme("int8/row", "int8", (1, -1), 8), Scheme("e4m3/row", "e4m3", (1, -1), 8)
_FP8_GROUPS, _FP8_BLOCKS = Scheme("e4m3/128", "e4m3", (1, 128), 8.25), Scheme("e4m3/128x128", "e4m3", (128, 128), 8)
_MXFP4, _MXFP8 = Scheme("mxfp4", "mxfp4", None, 4.25), Scheme("mxfp8", "mxfp8", None, 8.25)
_NVFP4 = Scheme("nvfp4", "nvfp4", None, 4.5)
_INT4_ROWS = Scheme("int4/row", "int4", (1, -1), 4)
# Weights, and their targets by M.
_NARROW = {
    in_groups("int2", 64): {1: 3.3, 64: 1.9},
    in_groups("int3", 128): {1: 3.0, 64: 1.8},
    in_groups("nf4", 64): {1: 2.3},
    in_groups("e2m3", 32): {1: 1.9, 64: 1.5},
    _NVFP4: {16: 2.3},
    **{
        scheme: {1: 1.4, 16: 1.4}
        for scheme in (
            *(in_groups(name, 128) for name in ("int5", "int7", "e5m2", "e4m3fnuz")),
            in_groups(Format.from_fields(3, 1), 128, "own e3m1"),
            in_groups(Format.from_values([-1, 1]), 128, "signs"),
            in_groups(Format.from_values([-1, 0, 1]), 128, "ternary"),
            in_groups(Format.from_values([(i / 128) ** 3 for i in range(-128, 128)]), 128, "book of 256"),
        )
    },
}
_LARGE, _MEDIUM = (8192, 8192, 8192), (4096, 4096, 4096)
_LAYER = (14336, 4096)  # N and K of a Llama 3 8B feed-forward weight.
_VECTOR = (2**14, 1, 2**14)
_MMA_SYNC, _FAST = Preference(pipeline="mma_sync"), Preference(fast_accumulate=True)
_REPRODUCIBLE = Preference(reproducible=True)
_WIDE_FLOATS = (
    (Format.float32, _LARGE, 2.8),
    (Format.float32, _MEDIUM, 2.3),
    (Format.float64, _LARGE, 1.25),
    (Format.complex64, _MEDIUM, 2.8),
    (Format.complex128, _MEDIUM, 1.5),
)
_INT8_PEERS = ("NumKong", "onnxruntime u8u8", "onnxruntime u8s8", "torch._int_mm")

CASES: dict[Device, tuple[Case, ...]] = {
    "cuda": (
        Case(Format.bin, 8192, 8192, 65536, 11.5, peer_format=Format.int8),
        Case(Format.bin, 16384, 16384, 1024, peer_format=Format.int8),
        Case(Format.bin, 16384, 16384, 1024, 0.85, "against a fill", gpu_peer="fill"),
        Case(Format.int4, *_LARGE, 1.3, peer_format=Format.int8),
        Case(Format.e2m1, *_LARGE, 1.4, peer_format=Format.bfloat16),
        *(Case(Format.int8, *shape, 1.55) for shape in (_LARGE, _MEDIUM)),
        *(Case(Format.int8, *shape, 1.1, "against Triton", gpu_peer="Triton") for shape in (_LARGE, _MEDIUM)),
        Case(Format.int8, *_MEDIUM, row_major_b=True),
        Case(Format.e4m3, *_LARGE, 1.0),
        Case(Format.e4m3, *_LARGE, 0.9, "fast_accumulate", preference=_FAST),
        Case(Format.bfloat16, *_LARGE, 0.95),
        Case(Format.bfloat16, *_MEDIUM, 0.95),
        Case(Format.bfloat16, *_MEDIUM, row_major_b=True),
        Case(Format.bfloat16, 4095, 4097, 4099, 3.0),
        Case(Format.bfloat16, 1024, 1024, 1024, 0.85),
        Case(Format.bfloat16, 512, 512, 512, 0.85, batch=64),
        Case(Format.bfloat16, 8192, 4096, 4096, 0.95, groups=32),
        Case(Format.float16, *_MEDIUM),
        Case(Format.tf32, *_MEDIUM),
        Case(Format.float32, *_MEDIUM, 0.95),
        Case(Format.float64, *_MEDIUM, 0.95),
        *(
            OrdinaryCase(format, *shape, 0.5 if is_hard else target, preference=_REPRODUCIBLE, is_hard=is_hard)
            for is_hard in (False, True)
            for format, shape, target in _WIDE_FLOATS
        ),
        OrdinaryCase(Format.float32, *_MEDIUM, 2.3, preference=_REPRODUCIBLE, layout="nn"),
        *(
            OrdinaryCase(format, *_MEDIUM, target)
            for format, target in ((Format.int16, 3.5), (Format.int32, 1.4), (Format.int64, 0.6))
        ),
        Case(Format.bfloat16, *_MEDIUM, 0.6, "mma_sync", preference=_MMA_SYNC),
        Case(Format.int8, *_MEDIUM, 0.9, "mma_sync", preference=_MMA_SYNC),
        *(Case(Format.bfloat16, m, *_LAYER, 0.95, "skinny") for m in (1, 16, 128)),
        *(Case(Format.e4m3, m, *_LAYER, 0.95, "skinny") for m in (1, 16, 128)),
        *(Case(Format.int8, m, *_LAYER, 1.7, "skinny", peer_format=Format.bfloat16) for m in (1, 16)),
        Case(Format.bfloat16, 14336, 16, 4096, note="skinny"),
        Case(Format.bfloat16, 64, 64, 64, 1.6, "host time", host_time=True),
        LayerCase(Format.bfloat16, 1, 256, 256, 1.5),
        LayerCase(Format.bfloat16, 1, 256, 256, 1.1, activations="int8"),
        StallCase(Format.bfloat16, *_MEDIUM, 1.0, job="matmul", budget_seconds=80e-6),
        StallCase(Format.int4, *_MEDIUM, 1.0, job="Linear", budget_seconds=80e-6),
        StallCase(Format.int4, *_MEDIUM, 1.0, job="plan", budget_seconds=400e-6),
        *(
            StallCase(each, 2048, *_LAYER, 1.0, job="prompts", budget_seconds=3.0)
            for each in (Format.int4, Format.int8)
        ),
        FirstCallCase(Format.bfloat16, *_MEDIUM, 1.0, warm=False, budget_seconds=3.0),
        FirstCallCase(Format.bfloat16, *_MEDIUM, 1.0, warm=True, budget_seconds=0.05),
        *(
            ScaledCase(Format.bfloat16, m, *_LAYER, target, w_scheme=INT4_GROUPS)
            for m, target in ((1, 3.3), (16, 2.5), (128, 1.3), (4096, 0.97))
        ),
        *(ScaledCase(Format.bfloat16, m, *_LAYER, 1 / 1.5, w_scheme=INT4_GROUPS, prepared=False) for m in (1, 16)),
        *(ScaledCase(Format.bfloat16, m, *_LAYER, 2.3, w_scheme=_MXFP4) for m in (1, 16)),
        *(ScaledCase(Format.bfloat16, 16, *_LAYER, w_scheme=each) for each in (_INT8_ROWS, _FP8_ROWS)),
        *(
            ScaledCase(Format.bfloat16, m, *_LAYER, target, w_scheme=scheme)
            for scheme, targets in _NARROW.items()
            for m, target in targets.items()
        ),
        *(
            ScaledCase(Format(a.format), m, *_LAYER, target, a_scheme=a, w_scheme=w, quantizes_a=True)
            for a, w, m, target in (
                (_FP8_ROWS, INT4_GROUPS, 256, 1.2),
                (_FP8_ROWS, INT4_GROUPS, 4096, 1.35),
                (_INT8_ROWS, _INT4_ROWS, 4096, 1.7),
            )
        ),
        ScaledCase(Format.bfloat16, 64, *_LAYER, 1.5, "mma_sync", preference=_MMA_SYNC, w_scheme=INT4_GROUPS),
        ScaledCase(Format.float32, 1, *_LAYER, 3.0, w_scheme=INT4_GROUPS),
        ScaledCase(Format.bfloat16, 8, 1536, 2048, 2.2, groups=128, w_scheme=INT4_GROUPS),
        GatedCase(Format.bfloat16, 4096, *_LAYER, 1.1),
        ScaledCase(Format.int8, *_MEDIUM, 1.45, a_scheme=_INT8_ROWS, w_scheme=_INT8_ROWS, bias_and_gelu=True),
        ScaledCase(Format.e4m3, *_MEDIUM, 0.95, a_scheme=_FP8_ROWS, w_scheme=_FP8_ROWS),
        ScaledCase(Format.e4m3, *_MEDIUM, 0.95, a_scheme=_FP8_GROUPS, w_scheme=_FP8_BLOCKS),
        *(ScaledCase(Format.bfloat16, *_LARGE, 0.85, a_scheme=each, w_scheme=each) for each in (_MXFP8, _MXFP4)),
        *(QuantizeCase(format, 8192, 1, 8192, 0.75) for format in (Format.int8, Format.e4m3)),
        *MODEL_CASES,
        SearchCase(*_SEARCH, 28.0, peer="float16"),
        SearchCase(*_SEARCH, indexed=True),
        SearchCase(*_SEARCH, 1 / 1.5, metric="tanimoto"),
        SearchCase(*_SEARCH, 1 / 2, best=100),
        *(SearchCase(*_SEARCH, 1 / 5, data=data) for data in _HARD_DATA),
        SearchCase(Format.bin, 4096, 10 * 2**20, 1024),  # Shows that the scratch memory stays the same.
        SearchCase(Format.bin, 1, 2**24, 1024, 0.75, peer="copy"),
        *GPU_SEARCHES,
        *TRAINING_CASES,
        *JIT_CASES,
        ElementCase(Format.int32, *_VECTOR, 0.85, operation="bitwise_xor", result=Format.int32),
        ElementCase(Format.bool, *_VECTOR, 0.85, operation="logical_and", result=Format.bool),
        ElementCase(Format.float32, *_VECTOR, 0.85, operation="less", result=Format.bool),
        ElementCase(Format.bfloat16, *_VECTOR, 0.85, operation="less", result=Format.bin),
        ElementCase(Format.int32, *_VECTOR, 0.8, operation="cumsum", result=Format.int32, inputs=1),
        *(case for suite in SUITES for case in suite.cases),
    ),
    "cpu": (
        *CPU_JOBS,
        Case(Format.bin, 2048, 16384, 1024, 3.5, cpu_peers=("NumKong", "faiss"), avx512_target=1.0),
        Case(Format.int8, 2048, 2048, 2048, 1.2, cpu_peers=("NumKong",), avx512_target=1.0),
        Case(Format.int8, 2048, 2048, 2048, note="any peer", cpu_peers=_INT8_PEERS, avx512_target=1.0),
        Case(Format.int8, 1, 4096, 4096, note="skinny", cpu_peers=_INT8_PEERS),
        Case(Format.e4m3, 1, 4096, 4096, 3.0, "skinny", cpu_peers=("NumKong",), avx512_target=3.0),
        ScaledCase(
            Format.float32, 1, 4096, 4096, 2.5, w_scheme=INT4_GROUPS, cpu_peers=("float32 BLAS",), avx512_target=2.5
        ),
        Case(Format.float32, 3, 3, 3, 0.4, "host time", host_time=True, cpu_peers=("numpy.matmul",), avx512_target=0.4),
        SearchCase(Format.bin, 1000, *_CPU_SEARCH, 5, peer="faiss", avx512_target=6),
        *(SearchCase(Format.bin, m, *_CPU_SEARCH, least, peer="faiss") for m, least in ((16, 2), (1, 1))),
        *(SearchCase(Format.bin, 1000, *_CPU_SEARCH, 1 / 5, data=data) for data in _HARD_DATA),
        *CPU_SEARCHES,
    ),
}


def select_cases(device: Device, filters: Sequence[str]) -> list[Case]:
    """The cases whose names contain any of the filters, or all of them if there is none."""
    cases = CASES[device]
    for text in filters:
        if not any(text in case.name for case in cases):
            names = ", ".join(dict.fromkeys(case.suite or case.name for case in cases))
            raise InvalidProblem(f"no {device} case has {text!r} in its name; the cases are {names}")
    return [case for case in cases if not filters or any(text in case.name for text in filters)]
