"""The C++ module. The headers under native/ say what each field means."""

import enum
from typing import TypeAlias

_Block: TypeAlias = tuple[int, int, int, int]  # Row, rows, column, columns.

SUMS_BYTES: int
GATHER_BYTES: int
SCALED_COLUMNS: int

class Number(enum.Enum):
    bits = 0
    nibbles = 1
    byte = 2
    int16 = 3
    int32 = 4
    int64 = 5
    uint64 = 6
    float32 = 7
    float64 = 8
    complex64 = 9
    complex128 = 10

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
        group_axis: Axis,
        down: Blocks,
        across: Blocks,
        needs_float64: bool,
    ) -> None: ...

class ScaledMatrix:
    def __init__(self, codes: Matrix, scales: Scales | None) -> None: ...
    def decode(
        self, source: int, scales: tuple[int, ...], block: _Block, number: Number, target: int, threads: int, /
    ) -> None: ...

class Epilogue:
    def __init__(
        self,
        *,
        out: Matrix,
        c: Matrix | None,
        bias: Matrix | None,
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
        threads: int,
        /,
    ) -> None: ...

class Metric(enum.Enum):
    hamming = 0
    tanimoto = 1
    dot = 2

class Search:
    def __init__(
        self,
        *,
        metric: Metric,
        has_float_scores: bool,
        query_counts: int,
        row_counts: int,
        scores: int,
        indices: int,
        index_bytes: int,
        index_base: int,
        k: int,
        first_query: int,
        lists: int,
        list_stride: int,
        least_rank: int,
        capacity: int,
        query_indices: int,
        match_count: int,
    ) -> None: ...
    def finish(self, queries: int, threads: int, /) -> None: ...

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

class Nest:
    def __init__(
        self,
        *,
        kernel: Kernel,
        a: Operand,
        b: Operand,
        epilogue: Epilogue,
        k: int,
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
    ) -> None: ...
    def run(
        self,
        pieces: bytes,
        a: int,
        b: int,
        out: int,
        c: int,
        bias: int,
        workspace: int,
        scales: tuple[int, ...],
        alpha: complex,
        beta: complex,
        search: Search | None,
        threads: int,
        /,
    ) -> None: ...

def kernel_sets() -> dict[str, dict[str, Kernel]]: ...
def size_of(number: Number, /) -> int: ...
def elements_in(number: Number, /) -> int: ...
