"""The C++ module. Its sources, in launcher/ and cpu/native/, say what each field means."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

_Block: TypeAlias = tuple[int, int, int, int]  # Row, rows, column, columns.

# ---- The launcher

_Place: TypeAlias = tuple[int, int]
_Formula: TypeAlias = Sequence[tuple[Operation, int]]

MOST_PARAMETER_BYTES: int
MOST_TERMS: int

class Step: ...
class GpuStep(Step): ...

class PythonStep(Step):
    def __init__(self, function: Callable[[list[int], complex, complex], object], /) -> None: ...

class Runner:
    def __init__(self, steps: list[Step], /) -> None: ...
    def run(self, pointers: Sequence[int], first: complex, second: complex, stream: int, rows: int, /) -> None: ...

class Operation(enum.Enum):
    number = 0
    rows = 1
    add = 2
    multiply = 3
    divide = 4
    smaller = 5
    larger = 6

class Gpu:
    def __init__(
        self,
        *,
        get_context: int,
        push_context: int,
        pop_context: int,
        encode_map: int,
        launch: int,
        context: int,
        attribute: int | None,
        fail: Callable[[str, int], object],
    ) -> None: ...

class LoadedKernel:
    def __init__(self, load: Callable[[], tuple[int, Gpu]], /) -> None: ...

class TensorMap:
    def __init__(
        self,
        *,
        place: _Place,
        sizes: Sequence[_Formula],
        strides: tuple[int, int],
        box: Sequence[_Formula],
        swizzle: int,
        promotion: int,
    ) -> None: ...

class Launch(GpuStep):
    def __init__(
        self,
        *,
        kernel: LoadedKernel,
        block: bytes,
        addresses: Sequence[tuple[int, _Place]],
        scalars: Sequence[tuple[int, int]],
        counts: Sequence[tuple[int, _Formula]],
        maps: Sequence[tuple[int, TensorMap]],
        blocks: _Formula,
        threads: tuple[int, int],
        shared_bytes: int,
    ) -> None: ...

class Shortcut:
    def __init__(
        self, allocate: Callable[..., Any], type: Any, current_device: Callable[[], int] | None, device: int
    ) -> None: ...

class Allocation:
    def __init__(
        self,
        allocate: Callable[..., Any],
        sizes: tuple[int, ...],
        *,
        after_rows: bool = False,
        alignment: int = 0,
        shortcut: Shortcut | None = None,
    ) -> None: ...

class Scratch:
    def __init__(self, exchange: Any, size: int, /) -> None: ...

class Call:
    most_rows: int
    def __init__(
        self,
        *,
        runner: Runner,
        allocations: Sequence[Allocation],
        results: int,
        scratch: Scratch | None,
        least_rows: int,
        most_rows: int,
        device: int,
        current_stream: Callable[[int], int] | None,
        note_write: Callable[[Any], None] | None,
        read_scalar: Callable[[Any, int], complex] | None,
        deliver: Callable[[list[Any]], Any] | None,
    ) -> None: ...

class Path:
    def __init__(self, calls: dict[Hashable, Any], name: str, with_rows: int, written: int, /) -> None: ...
    def repeat(self, options: Any, arguments: tuple[Any, ...], first: Any, second: Any, /) -> Any: ...
    def sign(
        self, options: Any, arguments: tuple[Any, ...], first: Any, /
    ) -> tuple[Hashable, Hashable | None, list[int]] | None: ...

XLA_HANDLER: Any

def add_host_job(key: int, function: Callable[[list[int]], object], /) -> None: ...
def add_gpu_job(key: int, launches: Sequence[tuple[int, Sequence[tuple[Step, complex, complex]]]], /) -> None: ...
def end_host_jobs() -> None: ...
def read_as_numpy(type: type, library: object, /) -> None: ...
def read_as_torch(
    type: type,
    library: object,
    *,
    exchange: Any,
    is_grad_enabled: Callable[[], bool],
    is_tracing: Callable[[], bool],
    forward_ad: Any,
) -> bool: ...
def read_through(type: type, library: object, describe: Callable[[Any], tuple[Any, ...] | None], /) -> None: ...
def read_as_coded(type: type, /) -> None: ...

# ---- The CPU kernels

SUMS_BYTES: int
GATHER_BYTES: int
MOST_TERMS_AT_ONCE: int
SMALL_BYTES: int

class Number(enum.Enum):
    bits = 0
    nibbles = 1
    byte = 2
    int16 = 3
    int32 = 4
    int64 = 5
    uint64 = 6
    bfloat16 = 7
    float32 = 8
    float64 = 9
    complex64 = 10
    complex128 = 11

class Coding(enum.Enum):
    table = 0
    int8 = 1
    uint8 = 2
    int16 = 3
    uint16 = 4
    int32 = 5
    uint32 = 6
    int64 = 7
    uint64 = 8
    float16 = 9
    bfloat16 = 10
    tf32 = 11
    float32 = 12
    float64 = 13
    complex64 = 14
    complex128 = 15

class Packing(enum.Enum):
    none = 0
    along_rows = 1
    along_columns = 2

class Activation(enum.Enum):
    none = 0
    relu = 1
    gelu = 2
    silu = 3

class Access(enum.Enum):
    packed = 0
    in_place = 1
    scaled = 2
    gathered = 3

class Axis(enum.Enum):
    none = 0
    rows = 1
    columns = 2

class Kernel:
    instruction: str
    number: Number
    rows: int
    columns: int
    b_group: int
    depth_step: int
    row_step: int
    most_group: int
    unsigned_a: bool

class Matrix:
    def __init__(
        self,
        *,
        row_stride: int,
        column_stride: int,
        coding: Coding,
        bits: int,
        slot_bytes: int,
        packing: Packing,
        big_bit_order: bool,
        floats: int,
        integers: int,
        codes: int,
        limits: int,
    ) -> None: ...

class Blocks:
    def __init__(self, size: int, count: int, /) -> None: ...

class Scales:
    def __init__(
        self,
        *,
        scale: Matrix | None,
        zero: Matrix | None,
        global_scale: Matrix | None,
        group_index: Matrix | None,
        offset: Matrix | None,
        group_axis: Axis,
        down: Blocks,
        across: Blocks,
        needs_float64: bool,
    ) -> None: ...

class ScaledMatrix:
    def __init__(self, codes: Matrix, scales: Scales | None) -> None: ...

class Epilogue:
    def __init__(
        self,
        *,
        out: Matrix,
        c: Matrix | None,
        bias: Matrix | None,
        c_is_factor: bool,
        has_alpha: bool,
        activation: Activation,
        bypass_cache: bool,
        a_scales: Scales | None,
        b_scales: Scales | None,
    ) -> None: ...
    def apply(
        self,
        sums: int,
        number: Number,
        block: _Block,
        out_c_bias: tuple[int, int, int],
        alpha: complex,
        beta: complex,
        /,
    ) -> None: ...

class Metric(enum.Enum):
    hamming = 0
    tanimoto = 1
    dice = 2
    dot = 3
    l2 = 4
    cosine = 5

class SearchLoops: ...

def search_loops(vector_bits: int, /) -> SearchLoops: ...
def group_matches(
    count: int, queries: int, starts: int, owners: int, scores: int, score_bytes: int, rows: int, /
) -> None: ...
def sort_matches(
    queries: int, starts: int, scores: int, score_bytes: int, rows: int, flip: int, floats: bool, wide_rows: bool, /
) -> None: ...

class Vectors:
    def __init__(self, matrix: ScaledMatrix, length: int, data: int, parts: Sequence[int], /) -> None: ...
    def read_queries(
        self, loops: SearchLoops, metric: Metric, first: int, count: int, values: int, are_doubles: bool, /
    ) -> None: ...
    def find_centre(self, count: int, groups: int, group_rows: int, centre: int, /) -> None: ...
    def encode(
        self,
        loops: SearchLoops,
        metric: Metric,
        is_query: bool,
        rho: float,
        rounding_share: float,
        first: int,
        count: int,
        centre: int,
        codes: int,
        terms: int,
        /,
    ) -> None: ...
    def sum_squares(self, count: int, counts: int, /) -> None: ...

class Search:
    def __init__(
        self,
        *,
        loops: SearchLoops,
        metric: Metric,
        has_float_scores: bool,
        smallest_first: bool,
        query_counts: int,
        row_counts: int,
        allowed: int,
        scores: int,
        indices: int,
        index_bytes: int,
        index_base: int,
        k: int,
        first_query: int,
        lists: int,
        list_stride: int,
        row_length: int,
        least_rank: int,
        capacity: int,
        query_indices: int,
        match_count: int,
        rows: Vectors | None,
        query_values: int,
        query_terms: int,
        row_terms: int,
    ) -> None: ...
    def score_all(self, queries: int, rows: int, are_doubles: bool, /) -> None: ...
    def rescore(self, queries: int, bounds: int, candidates: int, width: int, /) -> None: ...
    def finish(self, queries: int, /) -> None: ...

class Operand:
    def __init__(
        self,
        *,
        matrix: ScaledMatrix,
        position: int,
        flip: bool,
        sum_factor: int,
        offset: int,
        slots: int,
        slot_bytes: int,
        panel_bytes: int,
    ) -> None: ...

class Splitter:
    def __init__(
        self, *, planes: Sequence[Sequence[int]], squares_bits: int, is_signed: bool, uses_avx2: bool
    ) -> None: ...
    def split(
        self,
        source: Matrix,
        address: int,
        number: Number,
        shape: Sequence[int],
        values: tuple[int, int],
        planes: tuple[int, int],
        plane_stride: int,
        magnitudes: tuple[int, int],
        facts: int,
        /,
    ) -> None: ...

class Rebuilder:
    def __init__(
        self,
        *,
        moduli: Sequence[int],
        weights: Sequence[int],
        fractions: Sequence[int],
        period: Sequence[int],
        fraction_bits: int,
        has_long_sums: bool,
        tolerance: float,
        uses_avx2: bool,
    ) -> None: ...
    def rebuild(
        self,
        epilogue: Epilogue,
        number: Number,
        shape: Sequence[int],
        sums: tuple[int, int],
        plane_stride: int,
        sizes: tuple[int, int],
        facts: Sequence[int],
        values: Sequence[tuple[int, int]],
        out_c_bias: Sequence[int],
        alpha: complex,
        beta: complex,
        /,
    ) -> None: ...

class Nest:
    def __init__(
        self,
        *,
        kernel: Kernel,
        a: Operand,
        b: Operand,
        epilogue: Epilogue,
        k: int,
        depth: int,
        group: int,
        sign: int,
        access: Access,
        across: bool,
        weights: Number,
        sum: Number,
        widens: bool,
        scale: int,
        constant: int,
        block_rows: int,
        strip_columns: int,
        depth_block: int,
        task_columns: int,
        keeps_b: bool,
        tasks_per_thread: int,
        pieces_per_round: int,
        mirrors: bool,
    ) -> None: ...

class NestStep(Step):
    def __init__(
        self,
        *,
        nest: Nest,
        pieces: bytes,
        a: _Place,
        b: _Place,
        out: _Place,
        c: _Place,
        bias: _Place,
        workspace: _Place,
        scales: Sequence[Sequence[_Place]],
        search: Search | None,
        threads: int,
    ) -> None: ...

_Batch: TypeAlias = Sequence[tuple[int, Sequence[int]]]

class SmallProducts:
    def __init__(
        self,
        *,
        kernel: Kernel,
        a: Matrix,
        b: Matrix,
        epilogue: Epilogue,
        sum: Number,
        m: int,
        n: int,
        k: int,
        own_format: tuple[bool, bool, bool],
        batch: _Batch,
        products_per_task: int,
    ) -> None: ...
    def step(self, places: Sequence[_Place], threads: int, /) -> Step: ...

class Quantizer:
    def __init__(
        self, *, source: Matrix, columns: int, group: int, span: float, is_microscaled: bool, rows: _Batch
    ) -> None: ...
    def step(self, places: Sequence[_Place], threads: int, /) -> Step: ...

class Conversion:
    def __init__(
        self, *, source: ScaledMatrix, target: Matrix, number: Number, block: _Block, batch: _Batch
    ) -> None: ...
    def step(self, places: Sequence[_Place], threads: int, /) -> Step: ...

def limit_threads(count: int, is_chosen: bool, /) -> None: ...
def borrow_threads(library: str, /) -> bool: ...
def use_row_kernels(instruction_set: str, /) -> None: ...
def kernel_sets() -> dict[str, dict[str, Kernel]]: ...
def size_of(number: Number, /) -> int: ...
def elements_in(number: Number, /) -> int: ...
